/* Faulty losses and divergences. All tensors of floats have one dtype. */
#include <stdlib.h>

#include "elements.h"

enum fault {
    NONE,
    ROUNDS_PROBABILITY,
    SMOOTHS_OTHERS_ONLY,
    SMOOTHS_IGNORED,
    UNSMOOTHED_GRADIENT,
    STALE_TOTAL,
    LAST_CHUNK_ONLY,
    FIRST_UPSTREAM,
    LOG_OF_ZERO,
    MIXTURE_UNDERFLOWS,
    SWAPS_BETA,
};

struct row {
    real top, log_total;
};

static struct row row_of(const DTYPE *x, int64_t k) {
    real top = -INFINITY, total = 0;
    EACH(j, k) top = fmax(top, get(x, j));
    EACH(j, k) total += exp(get(x, j) - top);
    return (struct row){top, log(total)};
}

static real log_probability(struct row r, real x) { return x - r.top - r.log_total; }

/* A logarithm near 0 keeps 1 − p when it is stored. A probability near 1 does not. */
static real probability(enum fault fault, struct row r, real x) {
    real log_p = log_probability(r, x);
    return FAULT(ROUNDS_PROBABILITY) ? stored(exp(log_p)) : exp(stored(log_p));
}

void cross_entropy_right(const DTYPE *x, const int64_t *target, DTYPE *y, int64_t m, int64_t k,
                         int64_t ignore_index) {
    for (int64_t i = 0; i < m; i++, x += k)
        put(y, i, target[i] == ignore_index ? 0 : -log_probability(row_of(x, k), get(x, target[i])));
}

void soft_cross_entropy_right(const DTYPE *x, const DTYPE *target, DTYPE *y, int64_t m, int64_t k) {
    for (int64_t i = 0; i < m; i++, x += k, target += k) {
        struct row r = row_of(x, k);
        real loss = 0;
        EACH(j, k) loss -= get(target, j) * log_probability(r, get(x, j));
        put(y, i, loss);
    }
}

void log_softmax_right(const DTYPE *x, DTYPE *y, int64_t m, int64_t k) {
    for (int64_t i = 0; i < m; i++, x += k, y += k) {
        struct row r = row_of(x, k);
        EACH(j, k) put(y, j, log_probability(r, get(x, j)));
    }
}

void bce_with_logits_right(const DTYPE *x, const DTYPE *target, DTYPE *y, int64_t n) {
    EACH(i, n) {
        real size = fabs(get(x, i)), miss = get(x, i) < 0 ? get(target, i) : 1 - get(target, i);
        put(y, i, (miss ? miss * size : 0) + log1p(exp(-size)));
    }
}

#define GRADIENTS(name, FAULTY)                                                                  \
    void cross_entropy_backward_##name(const DTYPE *x, const int64_t *target, const DTYPE *dy,   \
                                       DTYPE *dx, int64_t m, int64_t k, int64_t ignore_index) {  \
        for (int64_t i = 0; i < m; i++, x += k, dx += k) {                                       \
            struct row r = row_of(x, k);                                                         \
            real upstream = target[i] == ignore_index ? 0 : get(dy, i);                          \
            EACH(j, k)                                                                           \
            put(dx, j, stored(probability(FAULTY, r, get(x, j)) - (j == target[i])) * upstream); \
        }                                                                                        \
    }                                                                                            \
    void soft_cross_entropy_backward_##name(const DTYPE *x, const DTYPE *target, const DTYPE *dy, \
                                            DTYPE *dx, int64_t m, int64_t k) {                   \
        for (int64_t i = 0; i < m; i++, x += k, target += k, dx += k) {                          \
            struct row r = row_of(x, k);                                                         \
            real total = 0;                                                                      \
            EACH(j, k) put(dx, j, get(target, j) * get(dy, i)), total += get(dx, j);             \
            EACH(j, k) put(dx, j, probability(FAULTY, r, get(x, j)) * total - get(dx, j));       \
        }                                                                                        \
    }                                                                                            \
    void log_softmax_backward_##name(const DTYPE *x, const DTYPE *dy, DTYPE *dx, int64_t m,      \
                                     int64_t k) {                                                \
        for (int64_t i = 0; i < m; i++, x += k, dy += k, dx += k) {                              \
            struct row r = row_of(x, k);                                                         \
            real total = 0;                                                                      \
            EACH(j, k) total += get(dy, j);                                                      \
            EACH(j, k) put(dx, j, get(dy, j) - probability(FAULTY, r, get(x, j)) * total);       \
        }                                                                                        \
    }                                                                                            \
    void bce_with_logits_backward_##name(const DTYPE *x, const DTYPE *target, const DTYPE *dy,   \
                                         DTYPE *dx, int64_t n) {                                 \
        EACH(i, n) {                                                                             \
            real lesser = stored(1 / (1 + exp(fabs(get(x, i)))));                              \
            real p = get(x, i) < 0 ? lesser : 1 - lesser;                                        \
            put(dx, i, ((FAULTY ? stored(p) : p) - get(target, i)) * get(dy, i));              \
        }                                                                                        \
    }

GRADIENTS(right, NONE)
GRADIENTS(rounds_probability, ROUNDS_PROBABILITY)

#define SMOOTHED int64_t m, int64_t k, double label_smoothing, int64_t ignore_index

/* From the sum of the logits, with no log-probabilities. */
static void smoothed(enum fault fault, const DTYPE *x, const int64_t *target, DTYPE *y, SMOOTHED) {
    real share = label_smoothing;
    for (int64_t i = 0; i < m; i++, x += k) {
        struct row r = row_of(x, k);
        real total = r.top + r.log_total, spread = 0;
        int is_kept = target[i] != ignore_index, others = FAULT(SMOOTHS_OTHERS_ONLY) && k > 1;
        EACH(j, k) spread += others && j == target[i] ? 0 : get(x, j) * (share / (k - others));
        real smooth = is_kept || FAULT(SMOOTHS_IGNORED) ? share * total - spread : 0;
        put(y, i, (is_kept ? (total - get(x, target[i])) * (1 - share) : 0) + smooth);
    }
}

static void smoothed_backward(enum fault fault, const DTYPE *x, const int64_t *target,
                              const DTYPE *dy, DTYPE *dx, SMOOTHED) {
    real share = label_smoothing;
    for (int64_t i = 0; i < m; i++, x += k, dx += k) {
        struct row r = row_of(x, k);
        real upstream = target[i] == ignore_index ? 0 : get(dy, i);
        EACH(j, k) {
            real slope = probability(NONE, r, get(x, j)) - (FAULT(UNSMOOTHED_GRADIENT) ? 0 : share / k);
            put(dx, j, (slope - (j == target[i]) * (1 - share)) * upstream);
        }
    }
}

#define PROJECTION const DTYPE *x, const DTYPE *weight, const int64_t *target
#define PROJECTED int64_t m, int64_t h, int64_t k, int64_t ignore_index
#define CLASSES 1024
#define TOKENS 16

static real logit(const DTYPE *x, const DTYPE *weight, int64_t h) {
    real total = 0;
    EACH(p, h) total = fma(get(x, p), get(weight, p), total);
    return stored(total);
}

/* Takes the vocabulary in blocks, with a running maximum. */
static struct row projected_row(enum fault fault, const DTYPE *x, const DTYPE *weight, int64_t h,
                                int64_t k) {
    real top = -INFINITY, total = 0, block[CLASSES];
    for (int64_t start = 0; start < k; start += CLASSES) {
        int64_t count = k - start < CLASSES ? k - start : CLASSES;
        real higher = top;
        EACH(j, count) higher = fmax(higher, block[j] = logit(x, weight + (start + j) * h, h));
        if (!FAULT(STALE_TOTAL) && top > -INFINITY) total *= exp(top - higher);
        EACH(j, count) total += exp(block[j] - higher);
        top = higher;
    }
    return (struct row){top, log(total)};
}

static void projected(enum fault fault, PROJECTION, DTYPE *y, PROJECTED) {
    for (int64_t i = 0; i < m; i++, x += h) {
        struct row r = projected_row(fault, x, weight, h, k);
        put(y, i, target[i] == ignore_index ? 0 : -log_probability(r, logit(x, weight + target[i] * h, h)));
    }
}

/* Stores the logits' gradient for an upstream gradient of 1, and scales afterwards. */
static void projected_backward(enum fault fault, PROJECTION, const DTYPE *dy, DTYPE *dx,
                               DTYPE *dweight, PROJECTED) {
    real *sums = calloc((k + 1) * h + 1, sizeof *sums), *to_x = sums + k * h;
    for (int64_t i = 0; i < m; i++, x += h) {
        struct row r = projected_row(NONE, x, weight, h, k);
        real upstream = get(dy, FAULT(FIRST_UPSTREAM) ? 0 : i);
        if (FAULT(LAST_CHUNK_ONLY) && i % TOKENS == 0) EACH(j, k * h) sums[j] = 0;
        EACH(p, h) to_x[p] = 0;
        EACH(j, target[i] == ignore_index ? 0 : k) {
            real slope = stored(probability(fault, r, logit(x, weight + j * h, h)) - (j == target[i]));
            EACH(p, h) to_x[p] += slope * get(weight, j * h + p);
            EACH(p, h) sums[j * h + p] += slope * stored(get(x, p) * upstream);
        }
        EACH(p, h) put(dx, i * h + p, stored(to_x[p]) * upstream);
    }
    EACH(j, k * h) put(dweight, j, sums[j]);
    free(sums);
}

#define PAIR const DTYPE *x, const DTYPE *target, DTYPE *y, int64_t m, int64_t k

/* The entropy and the cross entropy are summed apart. */
static void kl_div(enum fault fault, PAIR, int64_t log_target) {
    for (int64_t i = 0; i < m; i++, x += k, target += k) {
        real own = 0, cross = 0;
        EACH(j, k) {
            real t = get(target, j), p = log_target ? exp(t) : t;
            if (p > 0 || FAULT(LOG_OF_ZERO)) own += p * (log_target ? t : log(p));
            cross += p * get(x, j);
        }
        put(y, i, own - cross);
    }
}

/* From three entropies. */
static void js_div(enum fault fault, PAIR, real beta) {
    if (FAULT(SWAPS_BETA)) beta = 1 - beta;
    for (int64_t i = 0; i < m; i++, x += k, target += k) {
        real total = 0;
        EACH(j, k) {
            real p = beta * exp(get(target, j)), q = (1 - beta) * exp(get(x, j));
            if (p + q > 0 || FAULT(MIXTURE_UNDERFLOWS))
                total += p * get(target, j) + q * get(x, j) - (p + q) * log(p + q);
        }
        put(y, i, total);
    }
}

#define SMOOTHED_ENTRIES(name, fault)                                                            \
    void smoothed_##name(const DTYPE *x, const int64_t *target, DTYPE *y, SMOOTHED) {            \
        smoothed(fault, x, target, y, m, k, label_smoothing, ignore_index);                      \
    }                                                                                            \
    void smoothed_backward_##name(const DTYPE *x, const int64_t *target, const DTYPE *dy,        \
                                  DTYPE *dx, SMOOTHED) {                                         \
        smoothed_backward(fault, x, target, dy, dx, m, k, label_smoothing, ignore_index);        \
    }
#define PROJECTED_ENTRIES(name, fault)                                                           \
    void projected_##name(PROJECTION, DTYPE *y, PROJECTED) {                                     \
        projected(fault, x, weight, target, y, m, h, k, ignore_index);                           \
    }                                                                                            \
    void projected_backward_##name(PROJECTION, const DTYPE *dy, DTYPE *dx, DTYPE *dweight,       \
                                   PROJECTED) {                                                  \
        projected_backward(fault, x, weight, target, dy, dx, dweight, m, h, k, ignore_index);    \
    }
#define DIVERGENCE(op, type, name, fault)                                                        \
    void op##_##name(PAIR, type attr) { op(fault, x, target, y, m, k, attr); }

SMOOTHED_ENTRIES(right, NONE)
SMOOTHED_ENTRIES(others_only, SMOOTHS_OTHERS_ONLY)
SMOOTHED_ENTRIES(ignored_too, SMOOTHS_IGNORED)
SMOOTHED_ENTRIES(unsmoothed_gradient, UNSMOOTHED_GRADIENT)
PROJECTED_ENTRIES(right, NONE)
PROJECTED_ENTRIES(stale_total, STALE_TOTAL)
PROJECTED_ENTRIES(last_chunk_only, LAST_CHUNK_ONLY)
PROJECTED_ENTRIES(first_upstream, FIRST_UPSTREAM)
PROJECTED_ENTRIES(rounds_probability, ROUNDS_PROBABILITY)
DIVERGENCE(kl_div, int64_t, right, NONE)
DIVERGENCE(kl_div, int64_t, log_of_zero, LOG_OF_ZERO)
DIVERGENCE(js_div, double, right, NONE)
DIVERGENCE(js_div, double, mixture_underflows, MIXTURE_UNDERFLOWS)
DIVERGENCE(js_div, double, swaps_beta, SWAPS_BETA)
