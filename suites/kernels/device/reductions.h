/* Along the middle axis of x[m,k,n]: a block per output. */
#include "block.h"

/* Where the run that makes an output starts. Its elements lie n apart. */
FUNCTION int64_t run_start(int64_t output, int64_t k, int64_t n) {
    return output / n * k * n + output % n;
}

#define REDUCTION(name, value)                                                       \
    KERNEL name##_forward(INPUT x, OUTPUT y, int64_t m, int64_t k, int64_t n) {      \
        SHARED real scratch[BLOCK];                                                  \
        x += run_start(BLOCK_X, k, n);                                               \
        real result = value;                                                         \
        if (LANE_X == 0) store(y, BLOCK_X, result);                                  \
    }

FUNCTION real log_sum_exp(INPUT x, int64_t k, int64_t n, SCRATCH scratch) {
    real max = max_of(x, k, n, scratch), shift = isinf(max) ? 0 : max;
    return shift + log(exps_of(x, k, n, shift, scratch));
}

REDUCTION(sum, sum_of(x, k, n, scratch))
REDUCTION(mean, sum_of(x, k, n, scratch) / k)
REDUCTION(amax, max_of(x, k, n, scratch))
REDUCTION(var, squares_of(x, k, n, sum_of(x, k, n, scratch) / k, scratch) / k)
REDUCTION(logsumexp, log_sum_exp(x, k, n, scratch))

/* The rest need no cooperation: a thread per run. */
KERNEL argmax_forward(INPUT x, GLOBAL int64_t *y, int64_t m, int64_t k, int64_t n) {
    if (THREAD >= m * n) return;
    x += run_start(THREAD, k, n);
    int64_t best = 0;
    for (int64_t j = 1; j < k && !isnan(load(x, best * n)); j++)
        if (!(load(x, j * n) <= load(x, best * n))) best = j;
    y[THREAD] = best;
}

KERNEL cumsum_forward(INPUT x, OUTPUT y, int64_t m, int64_t k, int64_t n) {
    if (THREAD >= m * n) return;
    real sum = 0;
    for (int64_t j = 0, at = run_start(THREAD, k, n); j < k; j++, at += n)
        store(y, at, sum += load(x, at));
}
