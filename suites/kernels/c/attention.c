/* Scaled dot-product attention, one query at a time. */
#include "accumulator.h"

struct attention {
    const DTYPE *q, *k, *v;
    const uint8_t *mask; /* Null if there is none. */
    int64_t b, h, g, s, t, d, causal;
};

/* Where the keys and values of a query's head begin. Queries are numbered through b, h and s. */
INLINE int64_t keys_of(struct attention a, int64_t query) {
    return query / a.s / (a.h / a.g) * a.t * a.d;
}

INLINE int sees(struct attention a, int64_t query, int64_t key) {
    int64_t row = query % a.s;
    if (a.mask) return a.mask[(query / (a.h * a.s) * a.s + row) * a.t + key];
    return !a.causal || key <= row;
}

/* All tensors but the mask have the dtype of q. */
static real dot(const DTYPE *p, const DTYPE *q, int64_t count) {
    real total = 0;
    for (int64_t i = 0; i < count; i++) total += LOAD(Q, p, i) * LOAD(Q, q, i);
    return total;
}

static void add_multiple(accumulator *sums, real factor, const DTYPE *row, int64_t count) {
    for (int64_t i = 0; i < count; i++) sums[i] += factor * LOAD(Q, row, i);
}

#define EACH_KEY(j) for (int64_t j = 0; j < a.t; j++) if (sees(a, query, j))

static void probabilities(struct attention a, int64_t query, accumulator *p) {
    const DTYPE *keys = a.k + keys_of(a, query);
    real top = -INFINITY, total = 0;
    EACH_KEY(j) {
        p[j] = dot(a.q + query * a.d, keys + j * a.d, a.d) / sqrt((real)a.d);
        if (p[j] > top) top = p[j];
    }
    EACH_KEY(j) total += p[j] = exp(p[j] - top);
    EACH_KEY(j) p[j] /= total;
}

static void forward(struct attention a, DTYPE *y) {
    int64_t queries = a.b * a.h * a.s;
    accumulator *p = new_sums(a.t), *sums = new_sums(queries * a.d);
    for (int64_t query = 0; query < queries; query++) {
        const DTYPE *values = a.v + keys_of(a, query);
        probabilities(a, query, p);
        EACH_KEY(j) add_multiple(sums + query * a.d, p[j], values + j * a.d, a.d);
    }
    STORE_AND_FREE(Y, y, sums, queries * a.d);
    free(p);
}

static void backward(struct attention a, const DTYPE *dy, DTYPE *dq, DTYPE *dk, DTYPE *dv) {
    int64_t d = a.d, queries = a.b * a.h * a.s, keys = a.b * a.g * a.t;
    accumulator *p = new_sums(a.t), *dp = new_sums(a.t);
    accumulator *to_q = new_sums(queries * d), *to_k = new_sums(keys * d),
                *to_v = new_sums(keys * d);
    for (int64_t query = 0; query < queries; query++) {
        int64_t first = keys_of(a, query);
        real centre = 0;
        probabilities(a, query, p);
        EACH_KEY(j) {
            dp[j] = dot(dy + query * d, a.v + first + j * d, d);
            centre += p[j] * dp[j];
        }
        EACH_KEY(j) {
            real dscore = p[j] * (dp[j] - centre) / sqrt((real)d);
            add_multiple(to_q + query * d, dscore, a.k + first + j * d, d);
            add_multiple(to_k + first + j * d, dscore, a.q + query * d, d);
            add_multiple(to_v + first + j * d, p[j], dy + query * d, d);
        }
    }
    STORE_AND_FREE(DQ, dq, to_q, queries * d);
    STORE_AND_FREE(DK, dk, to_k, keys * d);
    STORE_AND_FREE(DV, dv, to_v, keys * d);
    free(p);
    free(dp);
}

#define INPUTS const DTYPE *q, const DTYPE *k, const DTYPE *v
#define GRADIENTS const DTYPE *dy, DTYPE *dq, DTYPE *dk, DTYPE *dv
#define LENGTHS int64_t s, int64_t t, int64_t d
#define CALL(mask, g, causal) ((struct attention){q, k, v, mask, b, h, g, s, t, d, causal})

void attention(INPUTS, DTYPE *y, int64_t b, int64_t h, LENGTHS, int64_t causal) {
    forward(CALL(NULL, h, causal), y);
}

void attention_backward(INPUTS, GRADIENTS, int64_t b, int64_t h, LENGTHS, int64_t causal) {
    backward(CALL(NULL, h, causal), dy, dq, dk, dv);
}

void masked_attention(INPUTS, const uint8_t *mask, DTYPE *y, int64_t b, int64_t h, LENGTHS) {
    forward(CALL(mask, h, 0), y);
}

void masked_attention_backward(INPUTS, const uint8_t *mask, GRADIENTS, int64_t b, int64_t h,
                               LENGTHS) {
    backward(CALL(mask, h, 0), dy, dq, dk, dv);
}

void grouped_query_attention(INPUTS, DTYPE *y, int64_t b, int64_t h, int64_t g, LENGTHS,
                             int64_t causal) {
    forward(CALL(NULL, g, causal), y);
}

void grouped_query_attention_backward(INPUTS, GRADIENTS, int64_t b, int64_t h, int64_t g, LENGTHS,
                                      int64_t causal) {
    backward(CALL(NULL, g, causal), dy, dq, dk, dv);
}
