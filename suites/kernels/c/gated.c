/* Gated activations, of two tensors or of two parts of each row. A formula sees `a` and `b`. */
#include "gates.h"

INLINE real gelu(real x) { return x * normal_cdf(x); }
INLINE real gelu_slope(real x) { return normal_cdf(x) + x * normal_density(x); }
INLINE real gelu_tanh(real x) { return x / 2 * (1 + gelu_gate(x)); }
INLINE real relu(real x) { return x < 0 ? 0 : x; }

INLINE real clamped_gate(real a, real alpha, real limit) {
    a = clamp(a, -INFINITY, limit);
    return a * sigmoid(alpha * a);
}

#define CLAMPED_UP (clamp(b, -limit, limit) + 1)
#define CLAMPED (clamped_gate(a, alpha, limit) * CLAMPED_UP)
#define CLAMPED_BY_A (a > limit ? 0 : silu_slope(alpha * a) * CLAMPED_UP)
#define CLAMPED_BY_B (fabs(b) > limit ? 0 : clamped_gate(a, alpha, limit))

#define OF_TWO(name, value, by_a, by_b, ...)                                                     \
    void name(const void *as, const void *bs, void *y, int64_t n, ##__VA_ARGS__) {               \
        EACH {                                                                                   \
            real a = LOAD(A, as, i), b = LOAD(B, bs, i);                                         \
            STORE(Y, y, i, (real)(value));                                                       \
        }                                                                                        \
    }                                                                                            \
    void name##_backward(const void *as, const void *bs, const void *dy, void *da, void *db,     \
                         int64_t n, ##__VA_ARGS__) {                                             \
        EACH {                                                                                   \
            real a = LOAD(A, as, i), b = LOAD(B, bs, i), upstream = LOAD(DY, dy, i);             \
            STORE(DA, da, i, upstream * (real)(by_a));                                           \
            STORE(DB, db, i, upstream * (real)(by_b));                                           \
        }                                                                                        \
    }

OF_TWO(geglu, gelu(a) * b, gelu_slope(a) * b, gelu(a))
OF_TWO(geglu_tanh, gelu_tanh(a) * b, gelu_tanh_slope(a) * b, gelu_tanh(a))
OF_TWO(reglu, relu(a) * b, a > 0 ? b : 0, relu(a))
OF_TWO(clamped_swiglu, CLAMPED, CLAMPED_BY_A, CLAMPED_BY_B, double alpha, double limit)

/* Where a and b are in x, for element i of y. */
#define PAIR_OF(interleaved)                                                                     \
    int64_t first = interleaved ? 2 * i : i + i / k * k, second = first + (interleaved ? 1 : k); \
    real a = LOAD(X, x, first), b = LOAD(X, x, second)

#define OF_ONE(name, interleaved, value, by_a, by_b, ...)                                        \
    void name(const DTYPE *x, DTYPE *y, int64_t m, int64_t k, ##__VA_ARGS__) {                   \
        for (int64_t i = 0; i < m * k; i++) {                                                    \
            PAIR_OF(interleaved);                                                                \
            STORE(Y, y, i, (real)(value));                                                       \
        }                                                                                        \
    }                                                                                            \
    void name##_backward(const DTYPE *x, const DTYPE *dy, DTYPE *dx, int64_t m, int64_t k,       \
                         ##__VA_ARGS__) {                                                        \
        for (int64_t i = 0; i < m * k; i++) {                                                    \
            PAIR_OF(interleaved);                                                                \
            STORE(DX, dx, first, LOAD(DY, dy, i) * (real)(by_a));                                \
            STORE(DX, dx, second, LOAD(DY, dy, i) * (real)(by_b));                               \
        }                                                                                        \
    }

OF_ONE(glu, 0, a * sigmoid(b), sigmoid(b), a * sigmoid(b) * sigmoid(-b))
OF_ONE(silu_and_mul, 0, silu(a) * b, silu_slope(a) * b, silu(a))
OF_ONE(gelu_and_mul, 0, gelu(a) * b, gelu_slope(a) * b, gelu(a))
OF_ONE(gelu_tanh_and_mul, 0, gelu_tanh(a) * b, gelu_tanh_slope(a) * b, gelu_tanh(a))
OF_ONE(clamped_silu_and_mul, interleaved, CLAMPED, CLAMPED_BY_A, CLAMPED_BY_B, double alpha,
       double limit, int64_t interleaved)
