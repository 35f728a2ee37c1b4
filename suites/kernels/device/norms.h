/* Normalisation of the rows of x[m,k]: a block per row. */
#include "block.h"

KERNEL rms_norm_forward(INPUT x, INPUT weight, OUTPUT y, int64_t m, int64_t k, float eps) {
    SHARED real scratch[BLOCK];
    int64_t row = BLOCK_X * k;
    real rstd = rsqrt(squares_of(x + row, k, 1, 0, scratch) / k + eps);
    FOR_MY(j, k) store(y, row + j, load(x, row + j) * rstd * load(weight, j));
}

KERNEL layer_norm_forward(INPUT x, INPUT weight, INPUT bias, OUTPUT y, int64_t m, int64_t k,
                          float eps) {
    SHARED real scratch[BLOCK];
    int64_t row = BLOCK_X * k;
    real mean = sum_of(x + row, k, 1, scratch) / k;
    real rstd = rsqrt(squares_of(x + row, k, 1, mean, scratch) / k + eps);
    FOR_MY(j, k) {
        real normal = (load(x, row + j) - mean) * rstd;
        store(y, row + j, normal * load(weight, j) + load(bias, j));
    }
}
