/* Sums, moments and norms along an axis: x[m,k,n] -> y[m,n]. */
#include "lines.h"

/* Σ term(value) over a line. */
#define SUM_OF(name, term)                                                                       \
    static real name(const DTYPE *x, struct line l, real centre) {                               \
        real total = 0;                                                                          \
        ALONG(l, at) {                                                                           \
            real value = LOAD(X, x, at) - centre;                                                \
            total += term;                                                                       \
        }                                                                                        \
        return total;                                                                            \
    }
SUM_OF(values, value)
SUM_OF(sizes, fabs(value))
SUM_OF(squares, value * value)

/* `result` is a line's output. `slope` is its derivative by one element, `value`; it may use `fact`
 * and `centre`, which are worked out once for the line. */
#define REDUCTION(name, line_centre, result, line_fact, slope)                                   \
    FORWARD(name) {                                                                              \
        EACH_LINE(l, m, k, n) {                                                                  \
            real centre = line_centre;                                                           \
            STORE(Y, y, l.index, result);                                                        \
        }                                                                                        \
    }                                                                                            \
    BACKWARD(name) {                                                                             \
        EACH_LINE(l, m, k, n) {                                                                  \
            real centre = line_centre, fact = line_fact, upstream = LOAD(DY, dy, l.index);       \
            ALONG(l, at) {                                                                       \
                real value = LOAD(X, x, at) - centre;                                            \
                (void)value;                                                                     \
                STORE(DX, dx, at, (slope) / fact * upstream);                                    \
            }                                                                                    \
        }                                                                                        \
    }

#define MEAN (values(x, l, 0) / k)
#define VARIANCE (squares(x, l, centre) / k)
#define LENGTH sqrt(squares(x, l, centre))

REDUCTION(mean, 0, values(x, l, centre) / k, k, 1)
REDUCTION(var, MEAN, VARIANCE, k, 2 * value)
REDUCTION(std, MEAN, sqrt(VARIANCE), k * sqrt(VARIANCE), value)
REDUCTION(l1_norm, 0, sizes(x, l, centre), 1, (value > 0) - (value < 0))
REDUCTION(l2_norm, 0, LENGTH, LENGTH, value)

FORWARD(logsumexp) {
    EACH_LINE(l, m, k, n) {
        struct exponentials e = exponentials_of(x, l);
        STORE(Y, y, l.index, e.shift + log(e.total));
    }
}

BACKWARD(logsumexp) {
    EACH_LINE(l, m, k, n) {
        struct exponentials e = exponentials_of(x, l);
        ALONG(l, at) STORE(DX, dx, at, probability(e, LOAD(X, x, at)) * LOAD(DY, dy, l.index));
    }
}
