/* Sums and products along an axis of x[m,k,n], whole and running. */
#include "accumulator.h"
#include "lines.h"

#define WHOLE_AND_RUNNING(name, start, operator)                                                 \
    FORWARD(name) {                                                                              \
        EACH_LINE(l, m, k, n) {                                                                  \
            accumulator total = start;                                                           \
            ALONG(l, at) total = total operator GET(X, x, at);                                   \
            PUT(Y, y, l.index, total);                                                           \
        }                                                                                        \
    }                                                                                            \
    FORWARD(cum##name) {                                                                         \
        EACH_LINE(l, m, k, n) {                                                                  \
            accumulator total = start;                                                           \
            ALONG(l, at) {                                                                       \
                total = total operator GET(X, x, at);                                            \
                PUT(Y, y, at, total);                                                            \
            }                                                                                    \
        }                                                                                        \
    }

WHOLE_AND_RUNNING(sum, 0, +)
WHOLE_AND_RUNNING(prod, 1, *)

BACKWARD(sum) {
    EACH_LINE(l, m, k, n) ALONG(l, at) STORE(DX, dx, at, LOAD(DY, dy, l.index));
}

BACKWARD(cumsum) {
    EACH_LINE(l, m, k, n) {
        real total = 0;
        for (int64_t at = l.start + (k - 1) * n; at >= l.start; at -= n) {
            total += LOAD(DY, dy, at);
            STORE(DX, dx, at, total);
        }
    }
}

/* The product before each element times what follows it: no division, so a 0 does no harm. */
static void products_backward(const DTYPE *x, const DTYPE *dy, DTYPE *dx, int64_t m, int64_t k,
                              int64_t n, int running) {
    real *before = malloc((k + 1) * sizeof *before);
    EACH_LINE(l, m, k, n) {
        before[0] = 1;
        for (int64_t j = 0; j < k; j++) before[j + 1] = before[j] * LOAD(X, x, l.start + j * n);
        real after = running ? 0 : LOAD(DY, dy, l.index);
        for (int64_t j = k - 1; j >= 0; j--) {
            int64_t at = l.start + j * n;
            if (running) after += LOAD(DY, dy, at);
            STORE(DX, dx, at, before[j] * after);
            after *= LOAD(X, x, at);
        }
    }
    free(before);
}

BACKWARD(prod) { products_backward(x, dy, dx, m, k, n, 0); }
BACKWARD(cumprod) { products_backward(x, dy, dx, m, k, n, 1); }
