/* Gated activations. A formula sees the gate as `a`, and what the gate scales as `b`. */
#include "pointwise.h"

INLINE real silu(real x) { return x * sigmoid(x); }
INLINE real silu_slope(real x) { return sigmoid(x) * (1 + x * sigmoid(-x)); }

#define EACH_PAIR                                                                                \
    for (int64_t row = 0; row < m; row++)                                                        \
        for (int64_t i = row * k, first = 2 * i, second = first + k; i < (row + 1) * k;          \
             i++, first++, second++)

#define OF_HALVES(name, value, by_a, by_b, ...)                                                  \
    void name(const DTYPE *x, DTYPE *y, int64_t m, int64_t k, ##__VA_ARGS__) {                   \
        EACH_PAIR {                                                                              \
            real a = LOAD(X, x, first), b = LOAD(X, x, second);                                  \
            STORE(Y, y, i, (real)(value));                                                       \
        }                                                                                        \
    }                                                                                            \
    void name##_backward(const DTYPE *x, const DTYPE *dy, DTYPE *dx, int64_t m, int64_t k,       \
                         ##__VA_ARGS__) {                                                        \
        EACH_PAIR {                                                                              \
            real a = LOAD(X, x, first), b = LOAD(X, x, second), upstream = LOAD(DY, dy, i);      \
            STORE(DX, dx, first, upstream * (real)(by_a));                                       \
            STORE(DX, dx, second, upstream * (real)(by_b));                                      \
        }                                                                                        \
    }

OF_HALVES(silu_and_mul, silu(a) * b, silu_slope(a) * b, silu(a))
