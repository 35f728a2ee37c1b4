/* The layers of state-space and linear-attention models, one step after another. A tensor is
 * `float` where the op fixes that, and otherwise has the dtype of y. */
#include "accumulator.h"

#define READ(tensor, i) LOAD(Y, tensor, i)
#define WRITE(tensor, i, value) STORE(Y, tensor, i, value)
#define FOR(i, count) for (int64_t i = 0; i < (count); i++)

INLINE real logistic(real x) { return 1 / (1 + exp(-x)); }
INLINE real silu_of(real x) { return x * logistic(x); }
INLINE real silu_slope(real x) { return logistic(x) * (1 + x * logistic(-x)); }

#define CONVOLUTION int64_t b, int64_t d, int64_t l, int64_t width, int64_t silu

/* Step t of a row of x. Negative steps are in `state`, or are 0 without one. */
INLINE real history(const DTYPE *x, const DTYPE *state, int64_t row, int64_t t, CONVOLUTION) {
    return t >= 0 ? READ(x, row * l + t) : state ? READ(state, (row + 1) * (width - 1) + t) : 0;
}
#define HISTORY(t) history(x, state, row, t, b, d, l, width, silu)

static real convolved(const DTYPE *x, const DTYPE *state, const DTYPE *weight, const DTYPE *bias,
                      int64_t row, int64_t t, CONVOLUTION) {
    real total = READ(bias, row % d);
    FOR(j, width) total += READ(weight, row % d * width + j) * HISTORY(t - width + 1 + j);
    return total;
}
#define CONVOLVED convolved(x, state, weight, bias, row, t, b, d, l, width, silu)

void causal_conv1d_update(const DTYPE *x, const DTYPE *state, const DTYPE *weight,
                          const DTYPE *bias, DTYPE *y, DTYPE *new_state, CONVOLUTION) {
    EACH(row, b * d, t, l) WRITE(y, row * l + t, silu ? silu_of(CONVOLVED) : CONVOLVED);
    if (new_state)
        EACH(row, b * d, j, width - 1)
            WRITE(new_state, row * (width - 1) + j, HISTORY(l - width + 1 + j));
}

void causal_conv1d(const DTYPE *x, const DTYPE *weight, const DTYPE *bias, DTYPE *y, CONVOLUTION) {
    causal_conv1d_update(x, NULL, weight, bias, y, NULL, b, d, l, width, silu);
}

void causal_conv1d_backward(const DTYPE *x, const DTYPE *weight, const DTYPE *bias, const DTYPE *dy,
                            DTYPE *dx, DTYPE *dweight, DTYPE *dbias, CONVOLUTION) {
    const DTYPE *state = NULL;
    real *to_x = new_sums(b * d * l), *to_weight = new_sums(d * width), *to_bias = new_sums(d);
    EACH(row, b * d, t, l) {
        real upstream = READ(dy, row * l + t) * (silu ? silu_slope(CONVOLVED) : 1);
        to_bias[row % d] += upstream;
        FOR(j, width) {
            int64_t at = t - width + 1 + j, tap = row % d * width + j;
            to_weight[tap] += upstream * HISTORY(at);
            if (at >= 0) to_x[row * l + at] += upstream * READ(weight, tap);
        }
    }
    STORE_AND_FREE(Y, dx, to_x, b * d * l);
    STORE_AND_FREE(Y, dweight, to_weight, d * width);
    STORE_AND_FREE(Y, dbias, to_bias, d);
}

#define SCAN_INPUTS                                                                              \
    const DTYPE *u, const DTYPE *delta, const float *A, const DTYPE *B, const DTYPE *C,          \
        const float *D, const DTYPE *z, const float *delta_bias
#define SCAN_SIZES int64_t b, int64_t d, int64_t l, int64_t n, int64_t softplus, int64_t gate
#define AT (row * l + t)
#define OF_STATE ((row / d * n + j) * l + t)
#define RAW_STEP (READ(delta, AT) + delta_bias[row % d])
#define STEP (softplus ? fmax(RAW_STEP, (real)0) + log1p(exp(-fabs(RAW_STEP))) : RAW_STEP)

/* Takes the n states of a row from `before` step t to `after` it, and returns y before its gate. */
static real advance(SCAN_INPUTS, const real *before, real *after, int64_t row, int64_t t,
                    SCAN_SIZES) {
    real step = STEP, total = D[row % d] * READ(u, AT);
    FOR(j, n) {
        after[j] = exp(step * A[row % d * n + j]) * before[j] + step * READ(u, AT) * READ(B, OF_STATE);
        total += READ(C, OF_STATE) * after[j];
    }
    return total;
}
#define ADVANCE(before, after)                                                                   \
    advance(u, delta, A, B, C, D, z, delta_bias, before, after, row, t, b, d, l, n, softplus, gate)

void selective_scan_update(SCAN_INPUTS, const float *state, DTYPE *y, float *new_state, SCAN_SIZES) {
    real *h = new_sums(n);
    FOR(row, b * d) {
        FOR(j, n) h[j] = state ? state[row * n + j] : 0;
        FOR(t, l) WRITE(y, AT, ADVANCE(h, h) * (gate ? silu_of(READ(z, AT)) : 1));
        if (new_state) FOR(j, n) new_state[row * n + j] = h[j];
    }
    free(h);
}

void selective_scan(SCAN_INPUTS, DTYPE *y, SCAN_SIZES) {
    selective_scan_update(u, delta, A, B, C, D, z, delta_bias, NULL, y, NULL, b, d, l, n, softplus,
                          gate);
}

void selective_scan_backward(SCAN_INPUTS, const DTYPE *dy, DTYPE *du, DTYPE *ddelta, float *dA,
                             DTYPE *dB, DTYPE *dC, float *dD, DTYPE *dz, float *ddelta_bias,
                             SCAN_SIZES) {
    real *h = new_sums((l + 1) * n), *dh = new_sums(n);
    real *to_b = new_sums(b * n * l), *to_c = new_sums(b * n * l);
    real *to_a = new_sums(d * (n + 2)), *to_d = to_a + d * n, *to_bias = to_d + d;
    FOR(row, b * d) {
        FOR(t, l) {
            real ungated = ADVANCE(h + t * n, h + (t + 1) * n);
            WRITE(dz, AT, gate ? READ(dy, AT) * ungated * silu_slope(READ(z, AT)) : 0);
        }
        FOR(j, n) dh[j] = 0;
        for (int64_t t = l - 1; t >= 0; t--) {
            real upstream = READ(dy, AT) * (gate ? silu_of(READ(z, AT)) : 1), step = STEP;
            real input = READ(u, AT), to_input = upstream * D[row % d], to_step = 0;
            to_d[row % d] += upstream * input;
            FOR(j, n) {
                real rate = A[row % d * n + j], decay = exp(step * rate);
                dh[j] += upstream * READ(C, OF_STATE);
                to_c[OF_STATE] += upstream * h[(t + 1) * n + j];
                to_b[OF_STATE] += dh[j] * step * input;
                to_input += dh[j] * step * READ(B, OF_STATE);
                to_step += dh[j] * (input * READ(B, OF_STATE) + rate * decay * h[t * n + j]);
                to_a[row % d * n + j] += dh[j] * step * decay * h[t * n + j];
                dh[j] *= decay;
            }
            to_step *= softplus ? logistic(RAW_STEP) : 1;
            to_bias[row % d] += to_step;
            WRITE(du, AT, to_input);
            WRITE(ddelta, AT, to_step);
        }
    }
    STORE_AND_FREE(Y, dB, to_b, b * n * l);
    STORE_AND_FREE(Y, dC, to_c, b * n * l);
    FOR(i, d * n) dA[i] = to_a[i];
    FOR(i, d) dD[i] = to_d[i], ddelta_bias[i] = to_bias[i];
    free(h), free(dh), free(to_a);
}

#define RULE_INPUTS                                                                              \
    const DTYPE *q, const DTYPE *k, const DTYPE *v, const float *g, const DTYPE *beta,           \
        const float *state
#define RULE_SIZES int64_t b, int64_t t, int64_t h, int64_t d, int64_t e, int64_t normalize
#define TOKEN ((head / h * t + step) * h + head % h)

/* Loads a query or a key into `unit`, and returns the factor that normalised it. */
static real load_vector(const DTYPE *x, real *unit, int64_t d, int64_t normalize) {
    real squares = 1e-6;
    FOR(i, d) squares += READ(x, i) * READ(x, i);
    real factor = normalize ? 1 / sqrt(squares) : 1;
    FOR(i, d) unit[i] = READ(x, i) * factor;
    return factor;
}

static void store_gradient(DTYPE *dx, const real *to_unit, const real *unit, real factor, int64_t d,
                           int64_t normalize) {
    real along = 0;
    FOR(i, d * normalize) along += to_unit[i] * unit[i];
    FOR(i, d) WRITE(dx, i, (to_unit[i] - along * unit[i]) * factor);
}

/* Σ vector[i]·s[i, j] */
INLINE real column_of(const real *vector, const real *s, int64_t j, int64_t d, int64_t e) {
    real total = 0;
    FOR(i, d) total += vector[i] * s[i * e + j];
    return total;
}

static void update(const real *before, real *after, const real *key, const DTYPE *value, real decay,
                   real rate, int64_t d, int64_t e) {
    FOR(j, e) {
        real change = rate * (READ(value, j) - decay * column_of(key, before, j, d, e));
        FOR(i, d) after[i * e + j] = decay * before[i * e + j] + key[i] * change;
    }
}

void gated_delta_rule(RULE_INPUTS, DTYPE *y, float *new_state, RULE_SIZES) {
    real *s = new_sums(d * e), *query = new_sums(d), *key = new_sums(d);
    FOR(head, b * h) {
        FOR(i, d * e) s[i] = state[head * d * e + i];
        FOR(step, t) {
            load_vector(q + TOKEN * d, query, d, normalize);
            load_vector(k + TOKEN * d, key, d, normalize);
            update(s, s, key, v + TOKEN * e, exp((real)g[TOKEN]), READ(beta, TOKEN), d, e);
            FOR(j, e) WRITE(y, TOKEN * e + j, column_of(query, s, j, d, e) / sqrt((real)d));
        }
        FOR(i, d * e) new_state[head * d * e + i] = s[i];
    }
    free(s), free(query), free(key);
}

void gated_delta_rule_backward(RULE_INPUTS, const DTYPE *dy, const float *dnew_state, DTYPE *dq,
                               DTYPE *dk, DTYPE *dv, float *dg, DTYPE *dbeta, float *dstate,
                               RULE_SIZES) {
    real *states = new_sums((t + 1) * d * e), *ds = new_sums(d * e), *query = new_sums(4 * d);
    real *key = query + d, *to_query = key + d, *to_key = to_query + d;
    FOR(head, b * h) {
        FOR(i, d * e) states[i] = state[head * d * e + i], ds[i] = dnew_state[head * d * e + i];
        FOR(step, t) {
            load_vector(k + TOKEN * d, key, d, normalize);
            update(states + step * d * e, states + (step + 1) * d * e, key, v + TOKEN * e,
                   exp((real)g[TOKEN]), READ(beta, TOKEN), d, e);
        }
        for (int64_t step = t - 1; step >= 0; step--) {
            const real *before = states + step * d * e, *after = before + d * e;
            real of_query = load_vector(q + TOKEN * d, query, d, normalize);
            real of_key = load_vector(k + TOKEN * d, key, d, normalize);
            real decay = exp((real)g[TOKEN]), rate = READ(beta, TOKEN), to_rate = 0, to_g = 0;
            FOR(i, d) to_query[i] = to_key[i] = 0;
            FOR(j, e) {
                real upstream = READ(dy, TOKEN * e + j) / sqrt((real)d);
                FOR(i, d) to_query[i] += upstream * after[i * e + j];
                FOR(i, d) ds[i * e + j] += upstream * query[i];
                real miss = READ(v, TOKEN * e + j) - decay * column_of(key, before, j, d, e);
                real to_change = column_of(key, ds, j, d, e), to_miss = to_change * rate;
                to_rate += to_change * miss;
                WRITE(dv, TOKEN * e + j, to_miss);
                FOR(i, d) {
                    to_key[i] += ds[i * e + j] * rate * miss - to_miss * decay * before[i * e + j];
                    ds[i * e + j] = (ds[i * e + j] - to_miss * key[i]) * decay;
                    to_g += ds[i * e + j] * before[i * e + j];
                }
            }
            store_gradient(dq + TOKEN * d, to_query, query, of_query, d, normalize);
            store_gradient(dk + TOKEN * d, to_key, key, of_key, d, normalize);
            WRITE(dbeta, TOKEN, to_rate);
            dg[TOKEN] = to_g;
        }
        FOR(i, d * e) dstate[head * d * e + i] = ds[i];
    }
    free(states), free(ds), free(query);
}
