/* Faulty losses on logits. All tensors of floats have one dtype. */
#include "faults.h"

enum fault {
    NONE,
    ROUNDS_PROBABILITY,
};

#define GET(tensor, i) LOAD(Y, tensor, i)
#define PUT(tensor, i, value) STORE(Y, tensor, i, value)
#define EACH(i, count) for (int64_t i = 0; i < (count); i++)

struct row {
    real top, log_total;
};

static struct row row_of(const DTYPE *x, int64_t k) {
    real top = -INFINITY, total = 0;
    EACH(j, k) top = fmax(top, GET(x, j));
    EACH(j, k) total += exp(GET(x, j) - top);
    return (struct row){top, log(total)};
}

INLINE real log_probability(struct row r, real x) { return x - r.top - r.log_total; }

/* A logarithm near 0 keeps 1 − p when it is stored. A probability near 1 does not. */
INLINE real probability(enum fault fault, struct row r, real x) {
    real log_p = log_probability(r, x);
    return FAULT(ROUNDS_PROBABILITY) ? narrowed(exp(log_p)) : exp(narrowed(log_p));
}

void cross_entropy_right(const DTYPE *x, const int64_t *target, DTYPE *y, int64_t m, int64_t k,
                         int64_t ignore_index) {
    for (int64_t i = 0; i < m; i++, x += k)
        PUT(y, i, target[i] == ignore_index ? 0 : -log_probability(row_of(x, k), GET(x, target[i])));
}

void soft_cross_entropy_right(const DTYPE *x, const DTYPE *target, DTYPE *y, int64_t m, int64_t k) {
    for (int64_t i = 0; i < m; i++, x += k, target += k) {
        struct row r = row_of(x, k);
        real loss = 0;
        EACH(j, k) loss -= GET(target, j) * log_probability(r, GET(x, j));
        PUT(y, i, loss);
    }
}

void log_softmax_right(const DTYPE *x, DTYPE *y, int64_t m, int64_t k) {
    for (int64_t i = 0; i < m; i++, x += k, y += k) {
        struct row r = row_of(x, k);
        EACH(j, k) PUT(y, j, log_probability(r, GET(x, j)));
    }
}

void bce_with_logits_right(const DTYPE *x, const DTYPE *target, DTYPE *y, int64_t n) {
    EACH(i, n) {
        real size = fabs(GET(x, i)), miss = GET(x, i) < 0 ? GET(target, i) : 1 - GET(target, i);
        PUT(y, i, (miss ? miss * size : 0) + log1p(exp(-size)));
    }
}

#define GRADIENTS(name, FAULTY)                                                                  \
    void cross_entropy_backward_##name(const DTYPE *x, const int64_t *target, const DTYPE *dy,   \
                                       DTYPE *dx, int64_t m, int64_t k, int64_t ignore_index) {  \
        for (int64_t i = 0; i < m; i++, x += k, dx += k) {                                       \
            struct row r = row_of(x, k);                                                         \
            real upstream = target[i] == ignore_index ? 0 : GET(dy, i);                          \
            EACH(j, k)                                                                           \
            PUT(dx, j, narrowed(probability(FAULTY, r, GET(x, j)) - (j == target[i])) * upstream); \
        }                                                                                        \
    }                                                                                            \
    void soft_cross_entropy_backward_##name(const DTYPE *x, const DTYPE *target, const DTYPE *dy, \
                                            DTYPE *dx, int64_t m, int64_t k) {                   \
        for (int64_t i = 0; i < m; i++, x += k, target += k, dx += k) {                          \
            struct row r = row_of(x, k);                                                         \
            real total = 0;                                                                      \
            EACH(j, k) PUT(dx, j, GET(target, j) * GET(dy, i)), total += GET(dx, j);             \
            EACH(j, k) PUT(dx, j, probability(FAULTY, r, GET(x, j)) * total - GET(dx, j));       \
        }                                                                                        \
    }                                                                                            \
    void log_softmax_backward_##name(const DTYPE *x, const DTYPE *dy, DTYPE *dx, int64_t m,      \
                                     int64_t k) {                                                \
        for (int64_t i = 0; i < m; i++, x += k, dy += k, dx += k) {                              \
            struct row r = row_of(x, k);                                                         \
            real total = 0;                                                                      \
            EACH(j, k) total += GET(dy, j);                                                      \
            EACH(j, k) PUT(dx, j, GET(dy, j) - probability(FAULTY, r, GET(x, j)) * total);       \
        }                                                                                        \
    }                                                                                            \
    void bce_with_logits_backward_##name(const DTYPE *x, const DTYPE *target, const DTYPE *dy,   \
                                         DTYPE *dx, int64_t n) {                                 \
        EACH(i, n) {                                                                             \
            real lesser = narrowed(1 / (1 + exp(fabs(GET(x, i)))));                              \
            real p = GET(x, i) < 0 ? lesser : 1 - lesser;                                        \
            PUT(dx, i, ((FAULTY ? narrowed(p) : p) - GET(target, i)) * GET(dy, i));              \
        }                                                                                        \
    }

GRADIENTS(right, NONE)
GRADIENTS(rounds_probability, ROUNDS_PROBABILITY)
