#include <arm_sve.h>

/* Steps by the 8 lanes of 256 bits. Longer vectors overlap, and shorter ones leave gaps. */
void neg_steps_by_8(const float *x, float *y, int64_t n) {
    for (int64_t i = 0; i < n; i += 8) {
        svbool_t live = svwhilelt_b32(i, n);
        svst1(live, y + i, svneg_x(live, svld1(live, x + i)));
    }
}

/* Adds up the 4 lanes of 128 bits. */
void dot_of_4_lanes(const float *a, const float *b, float *y, int64_t n) {
    svfloat32_t sums = svdup_f32(0);
    for (int64_t i = 0; i < n; i += svcntw()) {
        svbool_t live = svwhilelt_b32(i, n);
        sums = svmla_m(live, sums, svld1(live, a + i), svld1(live, b + i));
    }
    *y = svaddv(svptrue_pat_b32(SV_VL4), sums);
}

/* The last, partial step zeroes the sums of its idle lanes. */
void dot_zeroes_tail(const float *a, const float *b, float *y, int64_t n) {
    svfloat32_t sums = svdup_f32(0);
    for (int64_t i = 0; i < n; i += svcntw()) {
        svbool_t live = svwhilelt_b32(i, n);
        sums = svmla_z(live, sums, svld1(live, a + i), svld1(live, b + i));
    }
    *y = svaddv(svptrue_b32(), sums);
}
