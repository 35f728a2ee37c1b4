/* The continuous value model: m rows of k, in s sequences. A row starts with two counters. */
#include "element.h"

enum { COUNTERS = 2 };

void cvm(const DTYPE *x, const DTYPE *counters, const int64_t *offsets, DTYPE *y, int64_t m,
         int64_t k, int64_t s, int64_t use_cvm) {
    int64_t dropped = use_cvm ? 0 : COUNTERS;
    for (int64_t row = 0; row < m; row++, x += k, y += k - dropped) {
        for (int64_t j = COUNTERS; j < k; j++) y[j - dropped] = x[j];
        if (use_cvm) {
            real shows = log1p(LOAD(X, x, 0));
            STORE(Y, y, 0, shows);
            STORE(Y, y, 1, log1p(LOAD(X, x, 1)) - shows);
        }
    }
}

/* Not a derivative: every row of a sequence gets that sequence's counters. */
void cvm_backward(const DTYPE *x, const DTYPE *counters, const int64_t *offsets, const DTYPE *dy,
                  DTYPE *dx, int64_t m, int64_t k, int64_t s, int64_t use_cvm) {
    int64_t dropped = use_cvm ? 0 : COUNTERS;
    for (int64_t sequence = 0; sequence < s; sequence++) {
        for (int64_t row = offsets[sequence]; row < offsets[sequence + 1]; row++) {
            for (int64_t j = 0; j < k; j++) {
                dx[row * k + j] = j < COUNTERS ? counters[sequence * COUNTERS + j]
                                               : dy[row * (k - dropped) + j - dropped];
            }
        }
    }
}
