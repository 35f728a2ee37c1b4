/* Faulty causal convolutions and scans, all of which work in chunks of time. */
#include <stdlib.h>

#include "elements.h"

enum fault {
    NONE,
    CARRY_UNDECAYED,
    PLAIN_SOFTPLUS,
    NARROW_DECAY,
    PADDING_DECAYS,
    MASKS_AFTER_EXP,
    UNDECAYED_READ,
    FIRST_ORDER_INVERSE,
    EPS_OUTSIDE_ROOT,
    TF32,
};

#define CHUNK 64

static real gated(real x) { return x / (1 + exp(-x)); }

#define CONVOLUTION int64_t b, int64_t d, int64_t l, int64_t width, int64_t silu

/* Each chunk starts from zeros, not from the last steps of the one before it. */
void conv_chunk_forgets(const DTYPE *x, const DTYPE *weight, const DTYPE *bias, DTYPE *y,
                        CONVOLUTION) {
    EACH(row, b * d) EACH(t, l) {
        real total = get(bias, row % d);
        EACH(back, width)
            if (back <= t % 1024) total += get(x, row * l + t - back) * get(weight, (row % d + 1) * width - 1 - back);
        put(y, row * l + t, silu ? gated(total) : total);
    }
}

/* An input that is shorter than the state does not shift what stays. */
void conv_update_short_input(const DTYPE *x, const DTYPE *state, const DTYPE *weight,
                             const DTYPE *bias, DTYPE *y, DTYPE *new_state, CONVOLUTION) {
    for (int64_t row = 0, kept = width - 1; row < b * d; row++, x += l, state += kept) {
        EACH(t, l) {
            real total = get(bias, row % d);
            EACH(j, width)
                total += get(weight, row % d * width + j) * (t + j < kept ? get(state, t + j) : get(x, t + j - kept));
            put(y, row * l + t, silu ? gated(total) : total);
        }
        EACH(j, kept) new_state[row * kept + j] = l + j < kept ? state[j] : x[l + j - kept];
    }
}

#define SCAN_INPUTS                                                                              \
    const DTYPE *u, const DTYPE *delta, const float *A, const DTYPE *B, const DTYPE *C,          \
        const float *D, const DTYPE *z, const float *delta_bias
#define SCAN_SIZES int64_t b, int64_t d, int64_t l, int64_t n, int64_t softplus, int64_t gate

/* Doubles the span of (decay, sum) pairs within a chunk, as a warp does. */
static void scan(enum fault fault, SCAN_INPUTS, const float *state, DTYPE *y, float *new_state,
                 SCAN_SIZES) {
    real *carry = calloc(n + 1, sizeof *carry), steps[CHUNK], out[CHUNK], decay[CHUNK], sum[CHUNK];
    for (int64_t row = 0; row < b * d; row++, u += l, delta += l, z += l, y += l) {
        EACH(j, n) carry[j] = state ? state[row * n + j] : 0;
        for (int64_t start = 0; start < l; start += CHUNK) {
            int64_t count = l - start < CHUNK ? l - start : CHUNK;
            EACH(t, CHUNK) {
                real step = (t < count ? get(delta, start + t) : 0) + delta_bias[row % d];
                if (softplus && (step <= 20 || FAULT(PLAIN_SOFTPLUS))) step = log1p(exp(step));
                steps[t] = t < count || FAULT(PADDING_DECAYS) ? step : 0;
                out[t] = t < count ? D[row % d] * get(u, start + t) : 0;
            }
            EACH(j, n) {
                int64_t at = (row / d * n + j) * l + start;
                EACH(t, CHUNK) {
                    decay[t] = exp2(steps[t] * (A[row % d * n + j] * (real)1.4426950408889634));
                    sum[t] = t < count ? steps[t] * get(u, start + t) * get(B, at + t) : 0;
                    if (FAULT(NARROW_DECAY)) decay[t] = stored(decay[t]);
                }
                for (int span = 1; span < CHUNK; span *= 2)
                    for (int t = CHUNK - 1; t >= span; t--)
                        sum[t] += decay[t] * sum[t - span], decay[t] *= decay[t - span];
                EACH(t, count) out[t] += (sum[t] + decay[t] * carry[j]) * get(C, at + t);
                carry[j] = sum[CHUNK - 1] + (FAULT(CARRY_UNDECAYED) ? 1 : decay[CHUNK - 1]) * carry[j];
            }
            EACH(t, count) put(y, start + t, gate ? stored(out[t]) * gated(get(z, start + t)) : out[t]);
        }
        if (new_state) EACH(j, n) new_state[row * n + j] = carry[j];
    }
    free(carry);
}

#define SCAN(name, fault)                                                                        \
    void scan_update_##name(SCAN_INPUTS, const float *state, DTYPE *y, float *new_state,         \
                            SCAN_SIZES) {                                                        \
        scan(fault, u, delta, A, B, C, D, z, delta_bias, state, y, new_state, b, d, l, n,        \
             softplus, gate);                                                                    \
    }                                                                                            \
    void scan_##name(SCAN_INPUTS, DTYPE *y, SCAN_SIZES) {                                        \
        scan(fault, u, delta, A, B, C, D, z, delta_bias, NULL, y, NULL, b, d, l, n, softplus, gate); \
    }

SCAN(right, NONE)
SCAN(carry_undecayed, CARRY_UNDECAYED)
SCAN(plain_softplus, PLAIN_SOFTPLUS)
SCAN(narrow_decay, NARROW_DECAY)
SCAN(padding_decays, PADDING_DECAYS)

#define RULE                                                                                     \
    const DTYPE *q, const DTYPE *k, const DTYPE *v, const float *g, const DTYPE *beta,           \
        const float *state, DTYPE *y, float *s, int64_t b, int64_t t, int64_t h, int64_t d,      \
        int64_t e, int64_t normalize

/* A factor as a matrix unit takes it. */
static real operand(enum fault fault, float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits &= FAULT(TF32) ? 0xffffe000 : 0xffffffff;
    memcpy(&value, &bits, sizeof bits);
    return stored(value);
}

/* Σ left·right over p < count. */
#define PRODUCT(count, left, right)                                                              \
    ({                                                                                           \
        real total = 0;                                                                          \
        EACH(p, count) total += operand(fault, left) * operand(fault, right);                    \
        total;                                                                                   \
    })

static void load_vector(enum fault fault, const DTYPE *x, real *to, int64_t d, int64_t normalize) {
    real squares = 0;
    EACH(i, d) squares += get(x, i) * get(x, i);
    real length = FAULT(EPS_OUTSIDE_ROOT) ? sqrt(squares) + 1e-6f : sqrt(squares + 1e-6f);
    EACH(i, d) to[i] = normalize ? stored(get(x, i) / length) : get(x, i);
}

/* Inverts each chunk's triangular system, and then needs only matrix products. */
static void rule(enum fault fault, RULE) {
    real *query = calloc(CHUNK * (3 * d + e), sizeof *query), *key = query + CHUNK * d;
    real *read = key + CHUNK * d, *fresh = read + CHUNK * d;
    real totals[CHUNK], rate[CHUNK], row[CHUNK], inverse[CHUNK][CHUNK];
    EACH(i, b * h * d * e) s[i] = state[i];
    for (int64_t head = 0; head < b * h; head++, s += d * e)
        for (int64_t start = 0; start < t; start += CHUNK) {
#define TOKEN(i) ((head / h * t + start + (i)) * h + head % h)
#define DECAY(i, j) ((j) <= (i) || FAULT(MASKS_AFTER_EXP) ? ((j) <= (i)) * exp(totals[i] - totals[j]) : 0)
            int64_t count = t - start < CHUNK ? t - start : CHUNK;
            EACH(i, count) {
                load_vector(fault, q + TOKEN(i) * d, query + i * d, d, normalize);
                load_vector(fault, k + TOKEN(i) * d, key + i * d, d, normalize);
                totals[i] = (i ? totals[i - 1] : 0) + g[TOKEN(i)], rate[i] = get(beta, TOKEN(i));
                EACH(j, i) row[j] = PRODUCT(d, key[i * d + p] * rate[i], key[j * d + p]) * DECAY(i, j);
                EACH(j, count) inverse[i][j] = i == j;
                EACH(j, i) EACH(p, j + 1)
                    inverse[i][p] -= row[j] * (FAULT(FIRST_ORDER_INVERSE) ? p == j : inverse[j][p]);
                EACH(j, d)
                    read[i * d + j] = PRODUCT(i + 1, inverse[i][p], key[p * d + j] * rate[p] *
                                              (FAULT(UNDECAYED_READ) ? 1 : exp(totals[p])));
                EACH(j, e)
                    fresh[i * e + j] = stored(PRODUCT(i + 1, inverse[i][p], get(v, TOKEN(p) * e + j) * rate[p])) -
                                       PRODUCT(d, read[i * d + p], s[p * e + j]);
            }
            EACH(i, count) {
                EACH(j, count) row[j] = PRODUCT(d, query[i * d + p], key[j * d + p]) * DECAY(i, j);
                EACH(j, e)
                    put(y, TOKEN(i) * e + j,
                        (PRODUCT(d, query[i * d + p], s[p * e + j]) * exp(totals[i]) +
                         PRODUCT(count, row[p], fresh[p * e + j])) / sqrt((real)d));
            }
            EACH(i, d) EACH(j, e)
                s[i * e + j] = s[i * e + j] * exp(totals[count - 1]) +
                               PRODUCT(count, key[p * d + i], fresh[p * e + j] * DECAY(count - 1, p));
        }
    free(query);
}

#define ENTRY(name, fault)                                                                       \
    void rule_##name(RULE) { rule(fault, q, k, v, g, beta, state, y, s, b, t, h, d, e, normalize); }

ENTRY(right, NONE)
ENTRY(masks_after_exp, MASKS_AFTER_EXP)
ENTRY(undecayed_read, UNDECAYED_READ)
ENTRY(first_order_inverse, FIRST_ORDER_INVERSE)
ENTRY(eps_outside_root, EPS_OUTSIDE_ROOT)
ENTRY(tf32, TF32)
