/* Gates, norms, rope and embeddings, with every step rounded where an eager framework rounds it. */
#include "../structured/faults.h"

enum fault {
    NONE, OTHER_GELU, RELU_DROPS_NAN, GATE_CLAMPED_BELOW, HALVES_SWAPPED, EXP_OVERFLOWS, DROPS_TAIL,
    ROUNDED_CONSTANT, UP_NOT_CLAMPED, TOTAL_IS_X, NARROW_SQUARES, MEAN_OF_SQUARES, NO_ONE,
    NO_ONE_OFF_VECTOR, EPS_OUTSIDE, UNBIASED, STORES_VARIANCE, PARTNER_OF_HEAD,
    NARROW_POSITION, SHORT_POSITION, EXPONENT_OF_HEAD, WRAPS_AT_TABLE, CLAMPS_PROBABILITY,
};

#define FOR(i, count) for (int64_t i = 0; i < (count); i++)

/* Every tensor here has the dtype of the first. */
#define OWN (IS_ONE(DTYPE_FLOAT16) ? F16 : IS_ONE(DTYPE_BFLOAT16) ? BF16 : F32)
#define AT(tensor, i) load_real(OWN, tensor, i)
#define PUT(tensor, i, value) store_real(OWN, tensor, i, value)

INLINE float rounded(float value) {
    DTYPE stored;
    PUT(&stored, 0, value);
    return AT(&stored, 0);
}

static float logistic(enum fault fault, float x) {
    return FAULT(EXP_OVERFLOWS) ? expf(x) / (1 + expf(x)) : 1 / (1 + expf(-x));
}

static float gelu(enum fault fault, float x, int by_tanh) {
    float cubic = FAULT(ROUNDED_CONSTANT) ? 0.0447f : 0.044715f;
    if (by_tanh == FAULT(OTHER_GELU)) return rounded(x / 2 * erfcf(-x * 0.70710678f));
    return rounded(x * logistic(fault, 1.59576912f * x * (1 + cubic * x * x)));
}

static float clamped(enum fault fault, float a, float b, float alpha, float limit) {
    if (a > limit) a = limit;
    if (FAULT(GATE_CLAMPED_BELOW) && a < -limit) a = -limit;
    if (fabsf(b) > limit && !(FAULT(UP_NOT_CLAMPED) && b < 0)) b = copysignf(limit, b);
    return rounded(a * rounded(logistic(fault, rounded(alpha * a)))) * rounded(b + 1);
}

#define OF_TWO(name, chosen, value, ...)                                                         \
    void name(const DTYPE *as, const DTYPE *bs, DTYPE *y, int64_t n, ##__VA_ARGS__) {            \
        enum fault fault = chosen;                                                               \
        FOR(i, n) {                                                                              \
            float a = AT(as, i), b = AT(bs, i);                                                  \
            PUT(y, i, value);                                                                    \
        }                                                                                        \
    }

#define CLAMP double alpha, double limit
#define RELU (FAULT(RELU_DROPS_NAN) ? fmaxf(a, 0) : a < 0 ? 0 : a)

OF_TWO(geglu_right, NONE, gelu(fault, a, 0) * b)
OF_TWO(geglu_by_tanh, OTHER_GELU, gelu(fault, a, 0) * b)
OF_TWO(geglu_tanh_right, NONE, gelu(fault, a, 1) * b)
OF_TWO(geglu_tanh_by_erf, OTHER_GELU, gelu(fault, a, 1) * b)
OF_TWO(reglu_right, NONE, RELU * b)
OF_TWO(reglu_drops_nan, RELU_DROPS_NAN, RELU * b)
OF_TWO(clamped_swiglu_right, NONE, clamped(fault, a, b, alpha, limit), CLAMP)
OF_TWO(clamped_swiglu_gate_clamped_below, GATE_CLAMPED_BELOW, clamped(fault, a, b, alpha, limit),
       CLAMP)

#define OF_ONE(name, chosen, interleaved, value, ...)                                            \
    void name(const DTYPE *x, DTYPE *y, int64_t m, int64_t k, ##__VA_ARGS__) {                   \
        enum fault fault = chosen;                                                               \
        int64_t step = interleaved ? 2 : 1, gap = interleaved ? 1 : k;                           \
        FOR(row, m) FOR(j, k) {                                                                  \
            int64_t at = row * 2 * k + j * step;                                                 \
            float a = AT(x, at + gap * FAULT(HALVES_SWAPPED));                                   \
            float b = AT(x, at + gap * !FAULT(HALVES_SWAPPED));                                  \
            if (!FAULT(DROPS_TAIL) || k < 1024 || j < k - k % LANES) PUT(y, row * k + j, value); \
        }                                                                                        \
    }

OF_ONE(glu_right, NONE, 0, a * rounded(logistic(fault, b)))
OF_ONE(glu_halves_swapped, HALVES_SWAPPED, 0, a * rounded(logistic(fault, b)))
OF_ONE(silu_and_mul_right, NONE, 0, rounded(a * logistic(fault, a)) * b)
OF_ONE(silu_and_mul_exp_overflows, EXP_OVERFLOWS, 0, rounded(a * logistic(fault, a)) * b)
OF_ONE(gelu_and_mul_right, NONE, 0, gelu(fault, a, 0) * b)
OF_ONE(gelu_and_mul_drops_tail, DROPS_TAIL, 0, gelu(fault, a, 0) * b)
OF_ONE(gelu_tanh_and_mul_right, NONE, 0, gelu(fault, a, 1) * b)
OF_ONE(gelu_tanh_and_mul_rounded_constant, ROUNDED_CONSTANT, 0, gelu(fault, a, 1) * b)
OF_ONE(clamped_silu_and_mul_right, NONE, pairs, clamped(fault, a, b, alpha, limit), CLAMP,
       int64_t pairs)
OF_ONE(clamped_silu_and_mul_up_not_clamped_below, UP_NOT_CLAMPED, pairs,
       clamped(fault, a, b, alpha, limit), CLAMP, int64_t pairs)

/* Any tensor but x and y may be null. */
struct norm {
    const DTYPE *x, *residual, *weight, *bias;
    DTYPE *y, *total;
    float *mean, *rstd;
    int centred, plus_one;
};

#define SIZES int64_t m, int64_t k, double eps

/* The total is rounded before it is normalised, and the variance is Welford's. */
static void normalise(enum fault fault, struct norm n, SIZES) {
    FOR(row, m) {
        const DTYPE *x = (n.total ? n.total : n.x) + row * k;
        if (n.total)
            for (int64_t at = row * k; at < (row + 1) * k; at++)
                PUT(n.total, at, AT(n.x, at) + AT(n.residual, at));
        float mean = 0, spread = 0, squares = 0;
        FOR(j, k) {
            float value = AT(x, j), step = value - mean;
            if (n.centred) mean += step / (j + 1);
            spread += step * (value - mean);
            squares += value * value;
            if (FAULT(NARROW_SQUARES)) spread = rounded(spread);
        }
        float variance = FAULT(MEAN_OF_SQUARES) ? fmaxf(squares / k - mean * mean, 0)
                                                : spread / (k - (FAULT(UNBIASED) && k > 1));
        float rstd = 1 / (FAULT(EPS_OUTSIDE) ? sqrtf(variance) + eps : sqrtf(variance + eps));
        if (n.mean) n.mean[row] = mean, n.rstd[row] = FAULT(STORES_VARIANCE) ? variance : rstd;
        FOR(j, k) {
            float value = rounded((AT(x, j) - mean) * rstd);
            int one = n.plus_one && !FAULT(NO_ONE) && !(FAULT(NO_ONE_OFF_VECTOR) && k % LANES);
            if (n.weight) value = rounded(value * rounded(one + AT(n.weight, j)));
            PUT(n.y, row * k + j, n.bias ? value + AT(n.bias, j) : value);
        }
        if (FAULT(TOTAL_IS_X)) FOR(j, k) n.total[row * k + j] = n.x[row * k + j];
    }
}

#define IN const DTYPE *
#define NORMALISE(fault, ...) normalise(fault, (struct norm){x, .y = y, __VA_ARGS__}, m, k, eps)
#define ADDED .residual = residual, .total = total, .weight = weight

#define ADD_RMS(name, fault, one)                                                                \
    void name(IN x, IN residual, IN weight, DTYPE *y, DTYPE *total, SIZES) {                     \
        NORMALISE(fault, ADDED, .plus_one = one);                                                \
    }

ADD_RMS(add_rms_norm_right, NONE, 0)
ADD_RMS(add_rms_norm_total_is_x, TOTAL_IS_X, 0)
ADD_RMS(add_rms_norm_narrow_squares, NARROW_SQUARES, 0)
ADD_RMS(add_gemma_rms_norm_right, NONE, 1)
ADD_RMS(add_gemma_rms_norm_no_one_off_vector, NO_ONE_OFF_VECTOR, 1)

#define ADD_LAYER(name, fault)                                                                   \
    void name(IN x, IN residual, IN weight, IN bias, DTYPE *y, DTYPE *total, SIZES) {            \
        NORMALISE(fault, ADDED, .bias = bias, .centred = 1);                                     \
    }

ADD_LAYER(add_layer_norm_right, NONE)
ADD_LAYER(add_layer_norm_mean_of_squares, MEAN_OF_SQUARES)

#define GEMMA(name, fault)                                                                       \
    void name(IN x, IN weight, DTYPE *y, SIZES) {                                                \
        NORMALISE(fault, .weight = weight, .plus_one = 1);                                       \
    }

GEMMA(gemma_rms_norm_right, NONE)
GEMMA(gemma_rms_norm_no_one, NO_ONE)

#define UNWEIGHTED(name, fault, centres)                                                         \
    void name(IN x, DTYPE *y, SIZES) { NORMALISE(fault, .centred = centres); }

UNWEIGHTED(unweighted_rms_norm_right, NONE, 0)
UNWEIGHTED(unweighted_rms_norm_eps_outside, EPS_OUTSIDE, 0)
UNWEIGHTED(unweighted_layer_norm_right, NONE, 1)
UNWEIGHTED(unweighted_layer_norm_unbiased, UNBIASED, 1)

#define WITH_STATISTICS(name, fault)                                                             \
    void name(IN x, IN weight, IN bias, DTYPE *y, float *mean, float *rstd, SIZES) {             \
        NORMALISE(fault, .weight = weight, .bias = bias, .centred = 1, .mean = mean,             \
                  .rstd = rstd);                                                                 \
    }

WITH_STATISTICS(layer_norm_with_statistics_right, NONE)
WITH_STATISTICS(layer_norm_with_statistics_stores_variance, STORES_VARIANCE)

/* Turns pair j of a head, whose other elements have been copied. */
static void turn(IN from, DTYPE *to, int64_t j, int64_t gap, int64_t interleaved, float cosine,
                 float sine) {
    int64_t first = interleaved ? 2 * j : j, second = first + (interleaved ? 1 : gap);
    float a = AT(from, first), b = AT(from, second);
    PUT(to, first, rounded(a * cosine) - rounded(b * sine));
    PUT(to, second, rounded(b * cosine) + rounded(a * sine));
}

static void by_table(enum fault fault, IN from, DTYPE *to, IN table, const int64_t *positions,
                     int64_t m, int64_t h, int64_t d, int64_t r, int64_t interleaved) {
    FOR(i, m * h * d) to[i] = from[i];
    FOR(head, m * h) FOR(j, r / 2) {
        int64_t position = positions[head / h];
        IN row = table + (FAULT(SHORT_POSITION) ? (uint16_t)position : position) * r;
        turn(from + head * d, to + head * d, j, (FAULT(PARTNER_OF_HEAD) ? d : r) / 2, interleaved,
             AT(row, j), AT(row, r / 2 + j));
    }
}

#define FROM_TABLE(name, fault)                                                                  \
    void rope_from_table_##name(IN q, IN k, IN table, const int64_t *positions, DTYPE *q_out,    \
                                DTYPE *k_out, int64_t m, int64_t h, int64_t g, int64_t d,        \
                                int64_t r, int64_t p, int64_t interleaved) {                     \
        by_table(fault, q, q_out, table, positions, m, h, d, r, interleaved);                    \
        by_table(fault, k, k_out, table, positions, m, g, d, r, interleaved);                    \
    }

FROM_TABLE(right, NONE)
FROM_TABLE(partner_of_whole_head, PARTNER_OF_HEAD)
FROM_TABLE(short_position, SHORT_POSITION)

/* Each angle comes from the one before, or if `by_exp` from a logarithm. */
static void by_angle(enum fault fault, int by_exp, IN x, const int32_t *positions, DTYPE *y,
                     int64_t m, int64_t h, int64_t d, float theta, int64_t r, int64_t interleaved) {
    float exponent = -2.0f / (FAULT(EXPONENT_OF_HEAD) ? d : r), ratio = powf(theta, exponent);
    FOR(i, m * h * d) y[i] = x[i];
    FOR(head, m * h) {
        float position = FAULT(NARROW_POSITION) ? rounded(positions[head / h]) : positions[head / h];
        float angle = position;
        for (int64_t j = 0; j < r / 2; j++, angle *= ratio) {
            if (by_exp) angle = position * expf(j * exponent * logf(theta));
            turn(x + head * d, y + head * d, j, r / 2, interleaved, rounded(cosf(angle)),
                 rounded(sinf(angle)));
        }
    }
}

#define AT_POSITIONS(name, fault, by_exp)                                                        \
    void rope_at_positions_##name(IN x, const int32_t *positions, DTYPE *y, int64_t m, int64_t h,\
                                  int64_t d, double theta, int64_t rotary, int64_t interleaved) {\
        by_angle(fault, by_exp, x, positions, y, m, h, d, theta, rotary ? rotary : d,            \
                 interleaved);                                                                   \
    }

AT_POSITIONS(right, NONE, 0)
AT_POSITIONS(right_by_exp, NONE, 1)
AT_POSITIONS(narrow_position, NARROW_POSITION, 0)
AT_POSITIONS(exponent_of_whole_head, EXPONENT_OF_HEAD, 0)

#define EMBEDDING(name, fault)                                                                   \
    void token_position_embedding_##name(IN weight, IN positional, const int32_t *index,         \
                                         DTYPE *y, int64_t b, int64_t s, int64_t d, int64_t v,   \
                                         int64_t p) {                                            \
        FOR(c, d) FOR(i, b * s) {                                                                \
            int64_t position = i % (fault == WRAPS_AT_TABLE ? p : s);                         \
            PUT(y, i * d + c, AT(positional, position * d + c) + AT(weight, index[i] * d + c));  \
        }                                                                                        \
    }

EMBEDDING(right, NONE)
EMBEDDING(wraps_at_table_end, WRAPS_AT_TABLE)

#define LOG_LOSS(name, fault)                                                                    \
    void log_loss_##name(IN probs, const int32_t *target, DTYPE *y, int64_t m, int64_t k) {      \
        FOR(i, m) {                                                                              \
            float p = AT(probs, i * k + target[i]);                                              \
            PUT(y, i, log2f(fault == CLAMPS_PROBABILITY ? fmaxf(p, 1e-7f) : p) * -0.69314718f);  \
        }                                                                                        \
    }

LOG_LOSS(right, NONE)
LOG_LOSS(clamps_probability, CLAMPS_PROBABILITY)
