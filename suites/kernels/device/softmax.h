/* Softmax and its logarithm over the rows of x[m,k]: a block per row. */
#include "block.h"

KERNEL softmax_forward(INPUT x, OUTPUT y, int64_t m, int64_t k) {
    SHARED real scratch[BLOCK];
    int64_t row = BLOCK_X * k;
    real max = max_of(x + row, k, 1, scratch), sum = exps_of(x + row, k, 1, max, scratch);
    FOR_MY(j, k) store(y, row + j, exp(load(x, row + j) - max) / sum);
}

KERNEL softmax_backward(INPUT x, INPUT dy, OUTPUT dx, int64_t m, int64_t k) {
    SHARED real scratch[BLOCK];
    int64_t row = BLOCK_X * k;
    real max = max_of(x + row, k, 1, scratch), sum = exps_of(x + row, k, 1, max, scratch), dot = 0;
    FOR_MY(j, k) dot += exp(load(x, row + j) - max) / sum * load(dy, row + j);
    dot = block_sum(dot, scratch);
    FOR_MY(j, k) store(dx, row + j, exp(load(x, row + j) - max) / sum * (load(dy, row + j) - dot));
}

KERNEL log_softmax_forward(INPUT x, OUTPUT y, int64_t m, int64_t k) {
    SHARED real scratch[BLOCK];
    int64_t row = BLOCK_X * k;
    real max = max_of(x + row, k, 1, scratch), sum = exps_of(x + row, k, 1, max, scratch);
    FOR_MY(j, k) store(y, row + j, (load(x, row + j) - max) - log(sum));
}
