#include <riscv_vector.h>

/* By comparisons, since `vfmax` and `vfmin` would turn a NaN into a number. */
void relu6(const float *x, float *y, int64_t n) {
    for (size_t lanes; n > 0; n -= lanes, x += lanes, y += lanes) {
        lanes = __riscv_vsetvl_e32m1(n);
        vfloat32m1_t value = __riscv_vle32_v_f32m1(x, lanes);
        value = __riscv_vfmerge(value, 0.0f, __riscv_vmflt(value, 0.0f, lanes), lanes);
        value = __riscv_vfmerge(value, 6.0f, __riscv_vmfgt(value, 6.0f, lanes), lanes);
        __riscv_vse32(y, value, lanes);
    }
}

void dot(const float *a, const float *b, float *y, int64_t n) {
    size_t all = __riscv_vsetvlmax_e32m1();
    vfloat32m1_t zeros = __riscv_vfmv_v_f_f32m1(0, all), sums = zeros;
    for (size_t lanes; n > 0; n -= lanes, a += lanes, b += lanes) {
        lanes = __riscv_vsetvl_e32m1(n);
        vfloat32m1_t left = __riscv_vle32_v_f32m1(a, lanes);
        sums = __riscv_vfmacc_tu(sums, left, __riscv_vle32_v_f32m1(b, lanes), lanes);
    }
    *y = __riscv_vfmv_f(__riscv_vfredusum(sums, zeros, all));
}

void matmul(const float *a, const float *b, float *y, int64_t m, int64_t k, int64_t n) {
    for (int64_t row = 0; row < m; row++) {
        for (int64_t column = 0, lanes; column < n; column += lanes) {
            lanes = __riscv_vsetvl_e32m4(n - column);
            vfloat32m4_t sums = __riscv_vfmv_v_f_f32m4(0, lanes);
            for (int64_t i = 0; i < k; i++) {
                vfloat32m4_t right = __riscv_vle32_v_f32m4(b + i * n + column, lanes);
                sums = __riscv_vfmacc(sums, a[row * k + i], right, lanes);
            }
            __riscv_vse32(y + row * n + column, sums, lanes);
        }
    }
}
