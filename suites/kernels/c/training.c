/* Losses of language models, and an optimiser. */
#include "accumulator.h"

/* In a loss, every tensor of floats has the dtype of y. */
#define READ(tensor, i) LOAD(Y, tensor, i)
#define WRITE(tensor, i, value) STORE(Y, tensor, i, value)
#define FOR(i, count) for (int64_t i = 0; i < (count); i++)

/* Turns a row of logits into log-probabilities. */
static void normalise(real *row, int64_t k) {
    real top = -INFINITY, total = 0;
    FOR(j, k) top = fmax(top, row[j]);
    FOR(j, k) total += exp(row[j] - top);
    FOR(j, k) row[j] = row[j] - top - log(total);
}

/* Runs `statement` for each row i, with its log-probabilities in `row`. */
#define EACH_DISTRIBUTION(logit, statement)                                                      \
    real *row = calloc(k, sizeof *row);                                                          \
    FOR(i, m) {                                                                                  \
        int is_kept = target[i] != ignore_index;                                                 \
        FOR(j, k) row[j] = logit;                                                                \
        normalise(row, k);                                                                       \
        statement;                                                                               \
    }                                                                                            \
    free(row)

static real mean_of(const real *row, int64_t k) {
    real total = 0;
    FOR(j, k) total += row[j] / k;
    return total;
}

void smoothed_cross_entropy(const DTYPE *logits, const int64_t *target, DTYPE *y, int64_t m,
                            int64_t k, double label_smoothing, int64_t ignore_index) {
    real share = label_smoothing, rest = 1 - label_smoothing;
    EACH_DISTRIBUTION(READ(logits, i * k + j),
                      WRITE(y, i, is_kept ? -rest * row[target[i]] - share * mean_of(row, k) : 0));
}

void smoothed_cross_entropy_backward(const DTYPE *logits, const int64_t *target, const DTYPE *dy,
                                     DTYPE *dlogits, int64_t m, int64_t k, double label_smoothing,
                                     int64_t ignore_index) {
    real share = label_smoothing / k, rest = 1 - label_smoothing;
    EACH_DISTRIBUTION(READ(logits, i * k + j), FOR(j, k) {
        real slope = exp(row[j]) - (j == target[i]) * rest - share;
        WRITE(dlogits, i * k + j, is_kept ? slope * READ(dy, i) : 0);
    });
}

static real logit_of(const DTYPE *x, const DTYPE *weight, int64_t h) {
    real total = 0;
    FOR(p, h) total += READ(x, p) * READ(weight, p);
    return total;
}

void linear_cross_entropy(const DTYPE *x, const DTYPE *weight, const int64_t *target, DTYPE *y,
                          int64_t m, int64_t h, int64_t k, int64_t ignore_index) {
    EACH_DISTRIBUTION(logit_of(x + i * h, weight + j * h, h),
                      WRITE(y, i, is_kept ? -row[target[i]] : 0));
}

void linear_cross_entropy_backward(const DTYPE *x, const DTYPE *weight, const int64_t *target,
                                   const DTYPE *dy, DTYPE *dx, DTYPE *dweight, int64_t m, int64_t h,
                                   int64_t k, int64_t ignore_index) {
    accumulator *to_x = new_sums(m * h), *to_weight = new_sums(k * h);
    EACH_DISTRIBUTION(logit_of(x + i * h, weight + j * h, h), FOR(j, k * is_kept) {
        real slope = (exp(row[j]) - (j == target[i])) * READ(dy, i);
        FOR(p, h) to_x[i * h + p] += slope * READ(weight, j * h + p);
        FOR(p, h) to_weight[j * h + p] += slope * READ(x, i * h + p);
    });
    STORE_AND_FREE(DX, dx, to_x, m * h);
    STORE_AND_FREE(DWEIGHT, dweight, to_weight, k * h);
}

/* A formula sees one element of x as `q`, and one of target as `p`. */
#define DIVERGENCE(name, term, slope, attr)                                                      \
    void name(const DTYPE *x, const DTYPE *target, DTYPE *y, int64_t m, int64_t k, attr) {       \
        FOR(i, m) {                                                                              \
            real total = 0;                                                                      \
            FOR(j, k) {                                                                          \
                real q = READ(x, i * k + j), p = READ(target, i * k + j);                        \
                total += term;                                                                   \
            }                                                                                    \
            WRITE(y, i, total);                                                                  \
        }                                                                                        \
    }                                                                                            \
    void name##_backward(const DTYPE *x, const DTYPE *target, const DTYPE *dy, DTYPE *dx,        \
                         int64_t m, int64_t k, attr) {                                           \
        FOR(at, m * k) {                                                                         \
            real q = READ(x, at), p = READ(target, at);                                          \
            WRITE(dx, at, (slope) * READ(dy, at / k));                                           \
        }                                                                                        \
    }

DIVERGENCE(kl_div, log_target ? exp(p) * (p - q) : p > 0 ? p * (log(p) - q) : 0,
           log_target ? -exp(p) : -p, int64_t log_target)

/* share·exp(own)·(own − log_mixture), for a mixture that has this share of `own`. */
INLINE real part_of(real own, real other, real share) {
    real top = fmax(own, other);
    real log_mixture = top + log(share * exp(own - top) + (1 - share) * exp(other - top));
    return share * exp(own) * (own - log_mixture);
}

DIVERGENCE(js_div, part_of(p, q, beta) + part_of(q, p, 1 - beta), part_of(q, p, 1 - beta),
           double beta)

void adamw(const void *param, const void *grad, const void *exp_avg, const void *exp_avg_sq,
           void *new_param, void *new_exp_avg, void *new_exp_avg_sq, int64_t n, double lr,
           double beta1, double beta2, double eps, double weight_decay, int64_t step) {
    real step_size = lr / (1 - pow(beta1, step)), root = sqrt(1 - pow(beta2, step));
    FOR(i, n) {
        real g = LOAD(GRAD, grad, i), decayed = LOAD(PARAM, param, i) * (real)(1 - lr * weight_decay);
        real m = (real)beta1 * LOAD(EXP_AVG, exp_avg, i) + (real)(1 - beta1) * g;
        real v = (real)beta2 * LOAD(EXP_AVG_SQ, exp_avg_sq, i) + (real)(1 - beta2) * g * g;
        STORE(NEW_PARAM, new_param, i, decayed - step_size * m / (sqrt(v) / root + (real)eps));
        STORE(NEW_EXP_AVG, new_exp_avg, i, m);
        STORE(NEW_EXP_AVG_SQ, new_exp_avg_sq, i, v);
    }
}
