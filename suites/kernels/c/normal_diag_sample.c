/* y = mean + scale * eps for m rows of k, and the gradients of mean and scale. */
#include "element.h"

void normal_diag_sample(const DTYPE *mean, const DTYPE *scale, const DTYPE *eps, DTYPE *y,
                        int64_t m, int64_t k) {
    for (int64_t row = 0; row < m; row++) {
        for (int64_t j = 0; j < k; j++) {
            real noise = LOAD(EPS, eps, row * k + j);
            STORE(Y, y, row * k + j, LOAD(MEAN, mean, j) + LOAD(SCALE, scale, j) * noise);
        }
    }
}

void normal_diag_sample_backward(const DTYPE *mean, const DTYPE *scale, const DTYPE *eps,
                                 const DTYPE *dy, DTYPE *dmean, DTYPE *dscale, int64_t m,
                                 int64_t k) {
    for (int64_t j = 0; j < k; j++) {
        real by_mean = 0, by_scale = 0;
        for (int64_t row = 0; row < m; row++) {
            real upstream = LOAD(DY, dy, row * k + j);
            by_mean += upstream;
            by_scale += upstream * LOAD(EPS, eps, row * k + j);
        }
        STORE(DMEAN, dmean, j, by_mean);
        STORE(DSCALE, dscale, j, by_scale);
    }
}
