/* relu6: y = min(max(x, 0), 6), and its gradient. Built once for each dtype. */
#include "element.h"

void relu6(const DTYPE *x, DTYPE *y, int64_t n) {
    for (int64_t i = 0; i < n; i++) {
        real value = LOAD(X, x, i);
        /* NaN fails both comparisons and stays NaN, which fmax and fmin would turn into 0. */
        if (value < 0) value = 0;
        if (value > 6) value = 6; /* The upper clamp. */
        STORE(Y, y, i, value);
    }
}

void relu6_backward(const DTYPE *x, const DTYPE *dy, DTYPE *dx, int64_t n) {
    for (int64_t i = 0; i < n; i++) {
        real value = LOAD(X, x, i);
        STORE(DX, dx, i, value > 0 && value < 6 ? LOAD(DY, dy, i) : 0);
    }
}
