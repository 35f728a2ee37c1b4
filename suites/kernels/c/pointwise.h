/* Makes the kernels NAME_forward and NAME_backward of an elementwise op from its formulas.
 *
 *     UNARY(exp, exp(x), dy * exp(x))
 *
 * A formula sees one element of each tensor under the tensor's name, as a `real`. The ops that
 * take integers too have a formula for those, which sees `int64_t`. Attrs follow the formulas.
 */
#ifndef POINTWISE_H
#define POINTWISE_H

#include "element.h"

#define EACH for (int64_t i = 0; i < n; i++)

#define UNARY_BACKWARD(name, gradient, ...)                                                        \
    void name##_backward(const void *xs, const void *dys, void *dxs, int64_t n, ##__VA_ARGS__) {   \
        EACH {                                                                                     \
            real x = LOAD(X, xs, i);                                                               \
            real dy = LOAD(DY, dys, i);                                                            \
            STORE(DX, dxs, i, (real)(gradient));                                                   \
        }                                                                                          \
    }

#define UNARY_NUMBER(name, of_integers, of_reals, ...)                                             \
    void name##_forward(const void *xs, void *ys, int64_t n, ##__VA_ARGS__) {                      \
        if (IS_INTEGER(X)) EACH {                                                                  \
            int64_t x = LOAD_INT(X, xs, i);                                                        \
            STORE_INT(Y, ys, i, of_integers);                                                      \
        }                                                                                          \
        else EACH {                                                                                \
            real x = LOAD(X, xs, i);                                                               \
            STORE(Y, ys, i, (real)(of_reals));                                                     \
        }                                                                                          \
    }

#define UNARY(name, value, gradient, ...)                                                          \
    UNARY_NUMBER(name, 0, value, ##__VA_ARGS__)                                                    \
    UNARY_BACKWARD(name, gradient, ##__VA_ARGS__)

#define BINARY_BACKWARD(name, by_a, by_b)                                                          \
    void name##_backward(const void *as, const void *bs, const void *dys, void *das,               \
                         void *dbs, int64_t n) {                                                   \
        EACH {                                                                                     \
            real a = LOAD(A, as, i);                                                               \
            real b = LOAD(B, bs, i);                                                               \
            real dy = LOAD(DY, dys, i);                                                            \
            STORE(DA, das, i, (real)(by_a));                                                       \
            STORE(DB, dbs, i, (real)(by_b));                                                       \
        }                                                                                          \
    }

#define BINARY_NUMBER(name, of_integers, of_reals)                                                 \
    void name##_forward(const void *as, const void *bs, void *ys, int64_t n) {                     \
        if (IS_INTEGER(A)) EACH {                                                                  \
            int64_t a = LOAD_INT(A, as, i);                                                        \
            int64_t b = LOAD_INT(B, bs, i);                                                        \
            STORE_INT(Y, ys, i, of_integers);                                                      \
        }                                                                                          \
        else EACH {                                                                                \
            real a = LOAD(A, as, i);                                                               \
            real b = LOAD(B, bs, i);                                                               \
            STORE(Y, ys, i, (real)(of_reals));                                                     \
        }                                                                                          \
    }

#define BINARY(name, value, by_a, by_b)                                                            \
    BINARY_NUMBER(name, 0, value)                                                                  \
    BINARY_BACKWARD(name, by_a, by_b)

/* Unsigned arithmetic wraps, where signed overflow is undefined. */
#define WRAPPING(value) ((uint64_t)(value))

/* Neither overflows, and both keep their digits far below zero. */
INLINE real sigmoid(real x) {
    real small = exp(-fabs(x));
    return (x < 0 ? small : 1) / (1 + small);
}

INLINE real softplus(real x) { return (x > 0 ? x : 0) + log1p(exp(-fabs(x))); }

#endif
