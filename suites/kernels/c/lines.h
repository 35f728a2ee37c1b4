/* Walking x[m,k,n] along its middle axis, and the statistics that several families share. */
#ifndef LINES_H
#define LINES_H

#include "element.h"

/* `count` elements, `step` apart. `index` numbers the line: it is where y[m,n] keeps its result. */
struct line {
    int64_t index, start, step, count;
};

INLINE struct line line_of(int64_t index, int64_t k, int64_t n) {
    return (struct line){index, index / n * k * n + index % n, n, k};
}

#define EACH_LINE(l, m, k, n)                                                                    \
    for (struct line l = {0, 0, n, k}; l.index < (m) * (n); l = line_of(l.index + 1, k, n))
#define EACH_ROW(l, m, k) EACH_LINE(l, m, k, 1)

/* `at` is the position of each element in the tensor. */
#define ALONG(l, at)                                                                             \
    for (int64_t at = (l).start; at < (l).start + (l).count * (l).step; at += (l).step)

#define AXIS_SIZES int64_t m, int64_t k, int64_t n
#define FORWARD(name) void name(const DTYPE *x, DTYPE *y, AXIS_SIZES)
#define BACKWARD(name) void name##_backward(const DTYPE *x, const DTYPE *dy, DTYPE *dx, AXIS_SIZES)

/* The first input, whatever the op calls it. */
INLINE real first_input(const DTYPE *x, int64_t at) {
    return load_real(DTYPE_OF(X) ? DTYPE_OF(X) : DTYPE_OF(LOGITS), x, at);
}

/* Σ exp(x) = exp(shift)·total, with the maximum as the shift so that nothing overflows. */
struct exponentials {
    real shift, total;
};

INLINE struct exponentials exponentials_of(const DTYPE *x, struct line l) {
    real top = -INFINITY, total = 0;
    ALONG(l, at) {
        real value = first_input(x, at);
        if (value > top) top = value;
    }
    real shift = isinf(top) ? 0 : top;
    ALONG(l, at) total += exp(first_input(x, at) - shift);
    return (struct exponentials){shift, total};
}

INLINE real probability(struct exponentials e, real x) { return exp(x - e.shift) / e.total; }

INLINE real log_probability(struct exponentials e, real x) { return x - e.shift - log(e.total); }

#endif
