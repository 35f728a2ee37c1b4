#include <arm_sve.h>

void relu6(const float *x, float *y, int64_t n) {
    for (int64_t i = 0; i < n; i += svcntw()) {
        svbool_t live = svwhilelt_b32(i, n);
        svst1(live, y + i, svmin_x(live, svmax_x(live, svld1(live, x + i), 0.0f), 6.0f));
    }
}

void dot(const float *a, const float *b, float *y, int64_t n) {
    svfloat32_t sums = svdup_f32(0);
    for (int64_t i = 0; i < n; i += svcntw()) {
        svbool_t live = svwhilelt_b32(i, n);
        sums = svmla_m(live, sums, svld1(live, a + i), svld1(live, b + i));
    }
    *y = svaddv(svptrue_b32(), sums);
}

void matmul(const float *a, const float *b, float *y, int64_t m, int64_t k, int64_t n) {
    for (int64_t row = 0; row < m; row++) {
        for (int64_t column = 0; column < n; column += svcntw()) {
            svbool_t live = svwhilelt_b32(column, n);
            svfloat32_t sums = svdup_f32(0);
            for (int64_t i = 0; i < k; i++)
                sums = svmla_x(live, sums, svld1(live, b + i * n + column), a[row * k + i]);
            svst1(live, y + row * n + column, sums);
        }
    }
}
