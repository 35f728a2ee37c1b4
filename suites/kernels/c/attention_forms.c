/* Attention with windows, caps, biases and sinks, on dense, ragged and paged keys.
 *
 * Each op says where a query and its keys lie, and `attend` does the rest, forward or backward.
 * All tensors but the slopes, the sinks and lse have the dtype of the first.
 */
#include "accumulator.h"

#define AT(tensor, i) LOAD(Y, tensor, i)

struct pass {
    const DTYPE *q, *k, *v, *dy; /* dy is null in a forward pass. */
    const float *slopes, *sinks; /* Each may be null, as may lse. */
    DTYPE *y;
    float *lse;
    accumulator *dq, *dk, *dv, *dsinks;
    int64_t d, value_size, causal, window, base2;
    real scale, softcap;
};

/* Key j begins at first + slot * stride, and its slot is j unless there are pages. */
struct keys {
    int64_t count, first, stride, page_size;
    const int32_t *pages;
};

/* `row` numbers the rows of y and lse, and `at` is where the query begins in q. */
struct query {
    int64_t row, at, head, position;
};

INLINE int64_t place_of(struct keys keys, int64_t j) {
    int64_t size = keys.page_size, slot = keys.pages ? keys.pages[j / size] * size + j % size : j;
    return keys.first + slot * keys.stride;
}

static real dot(const DTYPE *a, const DTYPE *b, int64_t count) {
    real total = 0;
    for (int64_t i = 0; i < count; i++) total += AT(a, i) * AT(b, i);
    return total;
}

static void add_multiple(accumulator *sums, real factor, const DTYPE *row, int64_t count) {
    for (int64_t i = 0; i < count; i++) sums[i] += factor * AT(row, i);
}

#define EACH_KEY for (int64_t j = from, at; j < to && (at = place_of(keys, j), 1); j++)

static void attend(const struct pass *a, struct query query, struct keys keys) {
    int64_t d = a->d, size = a->value_size ? a->value_size : d, position = query.position;
    int64_t from = a->window && position >= a->window ? position - a->window + 1 : 0;
    int64_t to = a->causal ? position + 1 : a->window ? position + a->window : keys.count;
    if (to > keys.count) to = keys.count;
    accumulator *p = new_sums(2 * keys.count + size), *slope = p + keys.count;
    real scale = a->scale ? a->scale : 1 / sqrt((real)d);
    real sink = a->sinks ? a->sinks[query.head] : -INFINITY, top = sink, total = 0;
    EACH_KEY {
        p[j] = dot(a->q + query.at, a->k + at, d) * scale;
        real bent = a->softcap ? tanh(p[j] / a->softcap) : 0;
        slope[j] = scale * (1 - bent * bent);
        if (a->softcap) p[j] = bent * a->softcap;
        if (a->slopes) p[j] -= a->slopes[query.head] * (real)llabs(position - j);
        if (p[j] > top) top = p[j];
    }
    if (a->sinks) total = exp(sink - top);
    EACH_KEY total += p[j] = exp(p[j] - top);
    EACH_KEY p[j] /= total;
    if (!a->dy) {
        accumulator *sums = slope + keys.count;
        EACH_KEY add_multiple(sums, p[j], a->v + at, size);
        for (int64_t i = 0; i < size; i++) STORE(Y, a->y, query.row * size + i, sums[i]);
        if (a->lse) a->lse[query.row] = (top + log(total)) / (a->base2 ? log((real)2) : 1);
    } else {
        const DTYPE *dy = a->dy + query.row * d;
        real centre = 0;
        EACH_KEY centre += p[j] * dot(dy, a->v + at, d);
        if (a->sinks) a->dsinks[query.head] -= exp(sink - top) / total * centre;
        EACH_KEY {
            real dscore = p[j] * (dot(dy, a->v + at, d) - centre) * slope[j];
            add_multiple(a->dq + query.at, dscore, a->k + at, d);
            add_multiple(a->dk + at, dscore, a->q + query.at, d);
            add_multiple(a->dv + at, p[j], dy, d);
        }
    }
    free(p);
}

#define QKV const DTYPE *q, const DTYPE *k, const DTYPE *v
#define GRADIENTS const DTYPE *dy, DTYPE *dq, DTYPE *dk, DTYPE *dv
#define PASS(...) ((struct pass){.q = q, .k = k, .v = v, .d = d, .scale = scale, __VA_ARGS__})
#define LIMITS int64_t window, double softcap, int64_t base2
#define LIMITED .window = window, .softcap = softcap, .base2 = base2

/* Runs `call` on a pass `a` that has sums for so many elements of q and of k, and stores them. */
#define BACKWARD(start, queries, keys, call)                                                     \
    struct pass a = start;                                                                       \
    a.dy = dy, a.dq = new_sums(queries), a.dk = new_sums(keys), a.dv = new_sums(keys);           \
    call;                                                                                        \
    STORE_AND_FREE(Y, dq, a.dq, queries);                                                        \
    STORE_AND_FREE(Y, dk, a.dk, keys);                                                           \
    STORE_AND_FREE(Y, dv, a.dv, keys)

static void dense(struct pass a, int64_t b, int64_t h, int64_t g, int64_t s, int64_t t) {
    EACH(head, b * h, i, s) {
        struct query query = {head * s + i, (head * s + i) * a.d, head % h, t - s + i};
        attend(&a, query, (struct keys){t, head / (h / g) * t * a.d, a.d});
    }
}

#define DENSE                                                                                    \
    int64_t b, int64_t h, int64_t g, int64_t s, int64_t t, int64_t d, double scale, int64_t causal
#define DENSE_BACKWARD(...)                                                                      \
    BACKWARD(PASS(.causal = causal, __VA_ARGS__), b * h * s * d, b * g * t * d,                  \
             dense(a, b, h, g, s, t))

void windowed_attention(QKV, DTYPE *y, float *lse, DENSE, LIMITS) {
    dense(PASS(.y = y, .lse = lse, .causal = causal, LIMITED), b, h, g, s, t);
}

void windowed_attention_backward(QKV, GRADIENTS, DENSE, LIMITS) { DENSE_BACKWARD(LIMITED); }

void alibi_attention(QKV, const float *slopes, DTYPE *y, DENSE) {
    dense(PASS(.y = y, .causal = causal, .slopes = slopes), b, h, g, s, t);
}

void alibi_attention_backward(QKV, const float *slopes, GRADIENTS, DENSE) {
    DENSE_BACKWARD(.slopes = slopes);
}

void sink_attention(QKV, const float *sinks, DTYPE *y, DENSE, int64_t window) {
    dense(PASS(.y = y, .causal = causal, .window = window, .sinks = sinks), b, h, g, s, t);
}

void sink_attention_backward(QKV, const float *sinks, GRADIENTS, float *dsinks, DENSE,
                             int64_t window) {
    accumulator *sums = new_sums(h);
    DENSE_BACKWARD(.window = window, .sinks = sinks, .dsinks = sums);
    STORE_AND_FREE(DSINKS, dsinks, sums, h);
}

#define PACKED int64_t b, int64_t s, int64_t h, int64_t d

static void packed(struct pass a, const DTYPE *qkv, PACKED) {
    a.q = qkv, a.k = qkv + h * d, a.v = qkv + 2 * h * d, a.d = d, a.causal = 1;
    EACH(token, b * s, head, h) {
        struct query query = {token * h + head, (3 * token * h + head) * d, head, token % s};
        attend(&a, query, (struct keys){s, (3 * (token - token % s) * h + head) * d, 3 * h * d});
    }
}

void packed_attention(const DTYPE *qkv, DTYPE *y, PACKED) {
    packed((struct pass){.y = y}, qkv, b, s, h, d);
}

void packed_attention_backward(const DTYPE *qkv, const DTYPE *dy, DTYPE *dqkv, PACKED) {
    accumulator *sums = new_sums(3 * b * s * h * d);
    struct pass a = {.dy = dy, .dq = sums, .dk = sums + h * d, .dv = sums + 2 * h * d};
    packed(a, qkv, b, s, h, d);
    STORE_AND_FREE(Y, dqkv, sums, 3 * b * s * h * d);
}

/* Attends from the heads of the tokens `from` to `to`, the last of a sequence. */
static void sequence(const struct pass *a, int64_t from, int64_t to, int64_t h, int64_t g,
                     struct keys keys) {
    EACH(i, to - from, head, h) {
        int64_t row = (from + i) * h + head;
        struct keys own = keys;
        own.first += head / (h / g) * a->d;
        attend(a, (struct query){row, row * a->d, head, keys.count - (to - from) + i}, own);
    }
}

#define OFFSETS const int32_t *q_offsets, const int32_t *k_offsets
#define RAGGED                                                                                   \
    int64_t b, int64_t m, int64_t n, int64_t h, int64_t g, int64_t d, double scale, int64_t causal

static void ragged(struct pass a, OFFSETS, int64_t b, int64_t h, int64_t g) {
    for (int64_t i = 0; i < b; i++) {
        struct keys keys = {k_offsets[i + 1] - k_offsets[i], k_offsets[i] * g * a.d, g * a.d};
        sequence(&a, q_offsets[i], q_offsets[i + 1], h, g, keys);
    }
}

void varlen_attention(QKV, OFFSETS, DTYPE *y, float *lse, RAGGED, LIMITS) {
    ragged(PASS(.y = y, .lse = lse, .causal = causal, LIMITED), q_offsets, k_offsets, b, h, g);
}

void varlen_attention_backward(QKV, OFFSETS, GRADIENTS, RAGGED, LIMITS) {
    BACKWARD(PASS(.causal = causal, LIMITED), m * h * d, n * g * d,
             ragged(a, q_offsets, k_offsets, b, h, g));
}

#define PAGES const int32_t *page_table, const int32_t *lengths
#define PAGED int64_t d, int64_t p, int64_t s, int64_t w, double scale

/* Without offsets, each sequence has one query. */
static void paged(struct pass a, PAGES, const int32_t *offsets, int64_t b, int64_t h, int64_t g,
                  int64_t s, int64_t w) {
    a.causal = 1;
    for (int64_t i = 0; i < b; i++) {
        struct keys keys = {lengths[i], 0, g * a.d, s, page_table + i * w};
        sequence(&a, offsets ? offsets[i] : i, offsets ? offsets[i + 1] : i + 1, h, g, keys);
    }
}

#define OVER_PAGES(offsets, ...)                                                                 \
    paged(PASS(.y = y, __VA_ARGS__), page_table, lengths, offsets, b, h, g, s, w)

void paged_attention(QKV, PAGES, DTYPE *y, float *lse, int64_t b, int64_t h, int64_t g, PAGED,
                     LIMITS) {
    OVER_PAGES(NULL, .lse = lse, LIMITED);
}

void paged_alibi_attention(QKV, PAGES, const float *slopes, DTYPE *y, int64_t b, int64_t h,
                           int64_t g, PAGED) {
    OVER_PAGES(NULL, .slopes = slopes);
}

void paged_sink_attention(QKV, PAGES, const float *sinks, DTYPE *y, int64_t b, int64_t h, int64_t g,
                          PAGED, int64_t window) {
    OVER_PAGES(NULL, .sinks = sinks, .window = window);
}

void paged_prefill_attention(QKV, PAGES, const int32_t *q_offsets, DTYPE *y, float *lse, int64_t b,
                             int64_t m, int64_t h, int64_t g, PAGED, LIMITS) {
    OVER_PAGES(q_offsets, .lse = lse, LIMITED);
}

void latent_attention(const DTYPE *q, const DTYPE *k, PAGES, DTYPE *y, float *lse, int64_t b,
                      int64_t h, PAGED, int64_t rotary, int64_t base2) {
    const DTYPE *v = k;
    int64_t g = 1;
    OVER_PAGES(NULL, .lse = lse, .value_size = d - rotary, .base2 = base2);
}
