#include <riscv_vector.h>

/* Asks for 8 lanes, and takes it that it got them. 128 bits have 4. */
void neg_ignores_vl(const float *x, float *y, int64_t n) {
    for (int64_t i = 0; i < n; i += 8) {
        size_t lanes = __riscv_vsetvl_e32m1(n - i < 8 ? n - i : 8);
        __riscv_vse32(y + i, __riscv_vfneg(__riscv_vle32_v_f32m1(x + i, lanes), lanes), lanes);
    }
}

/* Without `_tu`, the last step may set its idle lanes to all ones. Many chips leave them be. */
void dot_tail_agnostic(const float *a, const float *b, float *y, int64_t n) {
    size_t all = __riscv_vsetvlmax_e32m1();
    vfloat32m1_t zeros = __riscv_vfmv_v_f_f32m1(0, all), sums = zeros;
    for (size_t lanes; n > 0; n -= lanes, a += lanes, b += lanes) {
        lanes = __riscv_vsetvl_e32m1(n);
        vfloat32m1_t left = __riscv_vle32_v_f32m1(a, lanes);
        sums = __riscv_vfmacc(sums, left, __riscv_vle32_v_f32m1(b, lanes), lanes);
    }
    *y = __riscv_vfmv_f(__riscv_vfredusum(sums, zeros, all));
}
