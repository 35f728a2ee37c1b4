/* Softmax and its logarithm over the rows of x[m,k]. */
#include "lines.h"

void softmax(const DTYPE *x, DTYPE *y, int64_t m, int64_t k) {
    EACH_ROW(l, m, k) {
        struct exponentials e = exponentials_of(x, l);
        ALONG(l, at) STORE(Y, y, at, probability(e, LOAD(X, x, at)));
    }
}

void softmax_backward(const DTYPE *x, const DTYPE *dy, DTYPE *dx, int64_t m, int64_t k) {
    EACH_ROW(l, m, k) {
        struct exponentials e = exponentials_of(x, l);
        real centre = 0;
        ALONG(l, at) centre += probability(e, LOAD(X, x, at)) * LOAD(DY, dy, at);
        ALONG(l, at)
            STORE(DX, dx, at, probability(e, LOAD(X, x, at)) * (LOAD(DY, dy, at) - centre));
    }
}

void log_softmax(const DTYPE *x, DTYPE *y, int64_t m, int64_t k) {
    EACH_ROW(l, m, k) {
        struct exponentials e = exponentials_of(x, l);
        real log_total = log(e.total);
        ALONG(l, at) STORE(Y, y, at, LOAD(X, x, at) - e.shift - log_total);
    }
}

void log_softmax_backward(const DTYPE *x, const DTYPE *dy, DTYPE *dx, int64_t m, int64_t k) {
    EACH_ROW(l, m, k) {
        struct exponentials e = exponentials_of(x, l);
        real total = 0;
        ALONG(l, at) total += LOAD(DY, dy, at);
        ALONG(l, at) STORE(DX, dx, at, LOAD(DY, dy, at) - probability(e, LOAD(X, x, at)) * total);
    }
}
