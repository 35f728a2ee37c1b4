/* y[m,k] = mean[k] + scale[k] eps[m,k]. */
#include "block.h"

/* A thread per element. */
KERNEL normal_diag_sample(INPUT mean, INPUT scale, INPUT eps, OUTPUT y, int64_t m, int64_t k) {
    if (THREAD >= m * k) return;
    store(y, THREAD, load(mean, THREAD % k) + load(scale, THREAD % k) * load(eps, THREAD));
}

/* A block per column. */
KERNEL normal_diag_sample_backward(INPUT mean, INPUT scale, INPUT eps, INPUT dy, OUTPUT dmean,
                                   OUTPUT dscale, int64_t m, int64_t k) {
    SHARED real scratch[BLOCK];
    real weighted = 0;
    FOR_MY(i, m) weighted += load(eps, i * k + BLOCK_X) * load(dy, i * k + BLOCK_X);
    weighted = block_sum(weighted, scratch);
    real plain = sum_of(dy + BLOCK_X, m, k, scratch);
    if (LANE_X == 0) {
        store(dmean, BLOCK_X, plain);
        store(dscale, BLOCK_X, weighted);
    }
}
