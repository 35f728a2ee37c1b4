/* Attention as a GPU has it: online softmax over tiles in base 2, probabilities rounded to the
 * tensors' type, and long sequences in splits whose results are stored and then merged. */
#include <stdlib.h>

#include "../structured/faults.h"

enum fault {
    NONE, WINDOW_ONE_MORE, CAP_AFTER_MASK, CAP_WITHOUT_SLOPE, TOP_LEFT, HIDDEN_TILE, LSE_BASE_TWO,
    SLOPE_OF_KEY_HEAD, DISTANCE_IN_SPLIT, SINK_SCALED, SINK_IN_EVERY_SPLIT, FINITE_MAXIMUM,
    KEYLESS_NAN, SKIPS_EMPTY, STALE_TIMES_ZERO, SHORT_PAGE_NUMBER, FULL_LAST_PAGE,
    PAGE_PER_PAIR, DEFAULT_SCALE, NARROW_SUMS, BOTH_EMPTY, NO_MAXIMUM, PADDING_TO_SLOT_ZERO,
};

#define TILE 16
#define SPLIT 512
#define LOG2E 1.44269504088896340736f
#define AT(tensor, i) LOAD(Y, tensor, i)
#define FOR(i, count) for (int64_t i = 0; i < (count); i++)

struct problem {
    const DTYPE *q, *k, *v;
    DTYPE *y;
    float *lse;
    int64_t h, g, d, rotary, causal, window, base2;
    float scale, softcap;
    const float *slopes, *sinks;
    const DTYPE *dy; /* If set, y and lse are known, and the gradients are added up. */
    float *dq, *dk, *dv;
};

/* Rows of d elements: where a sequence's first one is, and the steps to the next token and head. */
struct rows {
    int64_t count, first, token, head;
};

struct sequence {
    struct rows q, y, k;
    const int32_t *pages;
    int64_t page_size;
};

INLINE int64_t row_of(struct rows rows, int64_t token, int64_t head) {
    return rows.first + token * rows.token + head * rows.head;
}

static int64_t key_at(enum fault fault, const struct problem *a, const struct sequence *s, int64_t j,
                      int64_t head) {
    if (s->pages) {
        int64_t start = FAULT(PAGE_PER_PAIR) && s->page_size == 1 ? j - j % 2 : j;
        int64_t page = s->pages[start / s->page_size];
        j = (FAULT(SHORT_PAGE_NUMBER) ? (uint16_t)page : page) * s->page_size + j % s->page_size;
    }
    return row_of(s->k, j, head / (a->h / a->g)) * a->d;
}

/* A score in base 2, and its slope by the product of the query and the key. */
static float score_of(enum fault fault, const struct problem *a, const struct sequence *s,
                      int64_t i, int64_t j, int64_t head, float *slope) {
    int64_t position = FAULT(TOP_LEFT) ? i : s->k.count - s->q.count + i;
    int is_hidden = (a->causal && j > position) ||
                    (a->window && llabs(position - j) >= a->window + FAULT(WINDOW_ONE_MORE));
    *slope = 0;
    if (is_hidden && !(FAULT(CAP_AFTER_MASK) && a->softcap)) return -INFINITY;
    float scale = a->scale && !FAULT(DEFAULT_SCALE) ? a->scale : 1 / sqrtf(a->d), lanes[4] = {0};
    const DTYPE *q = a->q + row_of(s->q, i, head) * a->d, *k = a->k + key_at(fault, a, s, j, head);
    FOR(c, a->d) lanes[c % 4] += narrowed(AT(q, c) * scale) * AT(k, c);
    float score = is_hidden ? -INFINITY : (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
    *slope = scale;
    if (a->softcap) {
        float bent = 1 - 2 / (expf(2 * score / a->softcap) + 1);
        score = a->softcap * bent;
        if (!FAULT(CAP_WITHOUT_SLOPE)) *slope *= 1 - bent * bent;
    }
    if (a->slopes) {
        float rate = a->slopes[FAULT(SLOPE_OF_KEY_HEAD) ? head / (a->h / a->g) : head];
        int64_t key = FAULT(DISTANCE_IN_SPLIT) ? j % SPLIT : j;
        score += rate * (a->causal ? key : -llabs(position - key));
    }
    return score * LOG2E;
}

/* Attends to the keys from `start` on, and returns the log-sum-exp in base 2. */
static float one_split(enum fault fault, const struct problem *a, const struct sequence *s,
                       int64_t i, int64_t head, int64_t start, float *sums) {
    int64_t size = a->d - a->rotary, count = s->k.count;
    if (FAULT(FULL_LAST_PAGE) && count > s->page_size && count % s->page_size == 0)
        count -= s->page_size;
    float top = FAULT(FINITE_MAXIMUM) ? -10000 * LOG2E : -INFINITY, total = 0, p[TILE], unused;
    if (a->sinks && (!start || FAULT(SINK_IN_EVERY_SPLIT)))
        top = a->sinks[head] * LOG2E / (FAULT(SINK_SCALED) ? sqrtf(a->d) : 1), total = 1;
    FOR(c, size) sums[c] = 0;
    for (int64_t tile = start; tile < count && tile < start + SPLIT; tile += TILE) {
        int64_t filled = count - tile < TILE ? count - tile : TILE;
        float before = top;
        FOR(j, filled) {
            p[j] = score_of(fault, a, s, i, tile + j, head, &unused);
            if (!(p[j] <= top)) top = p[j];
        }
        if (top == -INFINITY && !FAULT(HIDDEN_TILE)) continue;
        float shrink = exp2f(before - top);
        total *= shrink;
        FOR(c, size) sums[c] *= shrink;
        FOR(j, filled) {
            const DTYPE *v = a->v + key_at(fault, a, s, tile + j, head);
            total += p[j] = exp2f(p[j] - top);
            float weight = narrowed(p[j]);
            FOR(c, size) sums[c] += weight * AT(v, c);
            if (FAULT(NARROW_SUMS)) FOR(c, size) sums[c] = narrowed(sums[c]);
        }
    }
    if (FAULT(STALE_TIMES_ZERO) && count % s->page_size)
        FOR(c, size) sums[c] += 0 * AT(a->v, key_at(fault, a, s, count, head) + c);
    if (total != 0 || FAULT(KEYLESS_NAN)) FOR(c, size) sums[c] = narrowed(sums[c] / total);
    return top + log2f(total);
}

/* Merges a part into sums, and returns the log-sum-exp of both. All are in base 2. */
static float merge(enum fault fault, float *sums, float lse, const float *part, float part_lse,
                   int64_t size) {
    float top = FAULT(NO_MAXIMUM) ? 0 : lse > part_lse ? lse : part_lse;
    if (top == -INFINITY && !FAULT(BOTH_EMPTY) && !FAULT(KEYLESS_NAN)) return top;
    float own = exp2f(lse - top), other = exp2f(part_lse - top);
    if (own + other == 0) return -INFINITY;
    FOR(c, size) sums[c] = (own * sums[c] + other * part[c]) / (own + other);
    return top + log2f(own + other);
}

static void forward_row(enum fault fault, const struct problem *a, const struct sequence *s,
                        int64_t i, int64_t head) {
    int64_t size = a->d - a->rotary, row = row_of(s->y, i, head);
    float *sums = calloc(2 * size, sizeof *sums), *part = sums + size, lse = -INFINITY;
    for (int64_t start = 0; !start || start < s->k.count; start += SPLIT)
        lse = merge(fault, sums, lse, part, one_split(fault, a, s, i, head, start, part), size);
    FOR(c, size) STORE(Y, a->y, row * size + c, sums[c]);
    if (a->lse) a->lse[row] = a->base2 || FAULT(LSE_BASE_TWO) ? lse : lse / LOG2E;
    free(sums);
}

/* FlashAttention's: the probabilities come from the saved lse, and their centre from y. */
static void backward_row(enum fault fault, const struct problem *a, const struct sequence *s,
                         int64_t i, int64_t head) {
    int64_t d = a->d, row = row_of(s->y, i, head), at = row * d;
    float centre = 0, slope;
    FOR(c, d) centre += AT(a->dy, at + c) * AT(a->y, at + c);
    FOR(j, s->k.count) {
        float score = score_of(fault, a, s, i, j, head, &slope), dp = 0;
        if (score == -INFINITY) continue;
        int64_t key = key_at(fault, a, s, j, head);
        float p = exp2f(score - a->lse[row] * LOG2E);
        FOR(c, d) dp += AT(a->dy, at + c) * AT(a->v, key + c);
        float dscore = narrowed(p * (dp - centre) * slope), weight = narrowed(p);
        FOR(c, d) {
            a->dq[at + c] += dscore * AT(a->k, key + c);
            a->dk[key + c] += dscore * AT(a->q, at + c);
            a->dv[key + c] += weight * AT(a->dy, at + c);
        }
    }
}

static void attend(enum fault fault, const struct problem *a, struct sequence s) {
    FOR(head, a->h) FOR(i, s.q.count) (a->dy ? backward_row : forward_row)(fault, a, &s, i, head);
}

static void dense(enum fault fault, struct problem a, int64_t b, int64_t s, int64_t t) {
    FOR(i, b) {
        struct rows queries = {s, i * a.h * s, 1, s};
        attend(fault, &a, (struct sequence){queries, queries, {t, i * a.g * t, 1, t}});
    }
}

static void ragged(enum fault fault, struct problem a, const int32_t *qs, const int32_t *ks,
                   int64_t b) {
    for (int64_t i = 0, key = 0; i < b; i++) {
        struct rows queries = {qs[i + 1] - qs[i], qs[i] * a.h, a.h, 1};
        if (FAULT(SKIPS_EMPTY) && !queries.count) continue;
        struct rows keys = {ks[i + 1] - ks[i], key * a.g, a.g, 1};
        attend(fault, &a, (struct sequence){queries, queries, keys});
        key += keys.count;
    }
}

#define QKV const DTYPE *q, const DTYPE *k, const DTYPE *v
#define LIMITS int64_t window, double softcap, int64_t base2
#define LIMITED .lse = lse, .window = window, .softcap = softcap, .base2 = base2
#define PROBLEM(...) ((struct problem){q, k, v, y, .h = h, .d = d, .scale = scale, __VA_ARGS__})
#define DENSE                                                                                    \
    int64_t b, int64_t h, int64_t g, int64_t s, int64_t t, int64_t d, double scale, int64_t causal

static void dense_backward(enum fault fault, QKV, const DTYPE *dy, DTYPE *dq, DTYPE *dk, DTYPE *dv,
                           DENSE, int64_t window, double softcap) {
    int64_t queries = b * h * s * d, keys = b * g * t * d, base2 = 0;
    DTYPE *y = malloc((queries + 1) * sizeof *y);
    float *sums = calloc(2 * (queries + keys) + 1, sizeof *sums), *lse = sums + queries + 2 * keys;
    struct problem a = PROBLEM(.g = g, .causal = causal, LIMITED);
    dense(fault, a, b, s, t);
    a.dy = dy, a.dq = sums, a.dk = sums + queries, a.dv = a.dk + keys;
    dense(fault, a, b, s, t);
    FOR(i, queries) STORE(Y, dq, i, a.dq[i]);
    FOR(i, keys) STORE(Y, dk, i, a.dk[i]), STORE(Y, dv, i, a.dv[i]);
    free(y);
    free(sums);
}

#define WINDOWED(name, fault)                                                                    \
    void windowed_attention_##name(QKV, DTYPE *y, float *lse, DENSE, LIMITS) {                   \
        dense(fault, PROBLEM(.g = g, .causal = causal, LIMITED), b, s, t);                       \
    }                                                                                            \
    void windowed_attention_##name##_backward(QKV, const DTYPE *dy, DTYPE *dq, DTYPE *dk,        \
                                              DTYPE *dv, DENSE, LIMITS) {                        \
        dense_backward(fault, q, k, v, dy, dq, dk, dv, b, h, g, s, t, d, scale, causal, window,  \
                       softcap);                                                                 \
    }

WINDOWED(right, NONE)
WINDOWED(one_key_more, WINDOW_ONE_MORE)
WINDOWED(cap_after_mask, CAP_AFTER_MASK)
WINDOWED(cap_without_slope, CAP_WITHOUT_SLOPE)
WINDOWED(nan_in_hidden_tile, HIDDEN_TILE)
WINDOWED(lse_in_base_two, LSE_BASE_TWO)

#define ALIBI(name, fault)                                                                       \
    void alibi_attention_##name(QKV, const float *slopes, DTYPE *y, DENSE) {                     \
        dense(fault, PROBLEM(.g = g, .causal = causal, .slopes = slopes), b, s, t);              \
    }

ALIBI(right, NONE)
ALIBI(slope_of_key_head, SLOPE_OF_KEY_HEAD)

#define SINK(name, fault)                                                                        \
    void sink_attention_##name(QKV, const float *sinks, DTYPE *y, DENSE, int64_t window) {       \
        dense(fault, PROBLEM(.g = g, .causal = causal, .window = window, .sinks = sinks), b, s, t);\
    }

SINK(right, NONE)
SINK(sink_scaled, SINK_SCALED)

#define PACKED(name, fault)                                                                      \
    void packed_attention_##name(const DTYPE *qkv, DTYPE *y, int64_t b, int64_t s, int64_t h,    \
                                 int64_t d) {                                                    \
        struct problem a = {qkv, qkv + h * d, qkv + 2 * h * d, y, NULL, h, h, d, .causal = 1};   \
        FOR(i, b) {                                                                              \
            struct rows given = {s, i * s * 3 * h, 3 * h, 1};                                    \
            attend(fault, &a, (struct sequence){given, {s, i * s * h, h, 1}, given});            \
        }                                                                                        \
    }

PACKED(right, NONE)
PACKED(finite_maximum, FINITE_MAXIMUM)

#define VARLEN(name, fault)                                                                      \
    void varlen_attention_##name(QKV, const int32_t *qs, const int32_t *ks, DTYPE *y,            \
                                 float *lse, int64_t b, int64_t m, int64_t n, int64_t h,         \
                                 int64_t g, int64_t d, double scale, int64_t causal, LIMITS) {   \
        ragged(fault, PROBLEM(.g = g, .causal = causal, LIMITED), qs, ks, b);                    \
    }

VARLEN(right, NONE)
VARLEN(keyless_nan, KEYLESS_NAN)
VARLEN(skips_empty_sequence, SKIPS_EMPTY)

#define PAGES const int32_t *page_table, const int32_t *lengths
#define CACHE int64_t d, int64_t p, int64_t s, int64_t w, double scale
#define DECODE int64_t b, int64_t h, int64_t g, CACHE
#define OVER_PAGES(fault, first, count, ...)                                                     \
    struct problem a = PROBLEM(.causal = 1, __VA_ARGS__);                                        \
    FOR(i, b) {                                                                                  \
        struct rows queries = {count, first * h, h, 1}, keys = {lengths[i], 0, a.g, 1};          \
        attend(fault, &a, (struct sequence){queries, queries, keys, page_table + i * w, s});     \
    }

#define PAGED(name, fault)                                                                       \
    void paged_attention_##name(QKV, PAGES, DTYPE *y, float *lse, DECODE, LIMITS) {              \
        OVER_PAGES(fault, i, 1, .g = g, LIMITED)                                                 \
    }

PAGED(right, NONE)
PAGED(stale_times_zero, STALE_TIMES_ZERO)
PAGED(short_page_number, SHORT_PAGE_NUMBER)
PAGED(drops_full_last_page, FULL_LAST_PAGE)
PAGED(one_page_for_a_pair, PAGE_PER_PAIR)
PAGED(narrow_sums, NARROW_SUMS)

#define PAGED_ALIBI(name, fault)                                                                 \
    void paged_alibi_attention_##name(QKV, PAGES, const float *slopes, DTYPE *y, DECODE) {       \
        OVER_PAGES(fault, i, 1, .g = g, .slopes = slopes)                                        \
    }

PAGED_ALIBI(right, NONE)
PAGED_ALIBI(distance_in_split, DISTANCE_IN_SPLIT)

#define PAGED_SINK(name, fault)                                                                  \
    void paged_sink_attention_##name(QKV, PAGES, const float *sinks, DTYPE *y, DECODE,           \
                                     int64_t window) {                                           \
        OVER_PAGES(fault, i, 1, .g = g, .sinks = sinks, .window = window)                        \
    }

PAGED_SINK(right, NONE)
PAGED_SINK(sink_in_every_split, SINK_IN_EVERY_SPLIT)

#define PREFILL(name, fault)                                                                     \
    void paged_prefill_attention_##name(QKV, PAGES, const int32_t *qs, DTYPE *y, float *lse,     \
                                        int64_t b, int64_t m, int64_t h, int64_t g, CACHE,       \
                                        LIMITS) {                                                \
        OVER_PAGES(fault, qs[i], qs[i + 1] - qs[i], .g = g, LIMITED)                             \
    }

PREFILL(right, NONE)
PREFILL(mask_from_top_left, TOP_LEFT)

#define LATENT(name, fault)                                                                      \
    void latent_attention_##name(const DTYPE *q, const DTYPE *k, PAGES, DTYPE *y, float *lse,    \
                                 int64_t b, int64_t h, CACHE, int64_t rotary, int64_t base2) {   \
        const DTYPE *v = k;                                                                      \
        OVER_PAGES(fault, i, 1, .g = 1, .lse = lse, .rotary = rotary, .base2 = base2)            \
    }

LATENT(right, NONE)
LATENT(scale_from_head_size, DEFAULT_SCALE)

/* Merges one row of each of n states. */
static void merge_states(enum fault fault, int64_t n, const DTYPE *parts[], const float *lses[],
                         DTYPE *y, float *lse, int64_t d, int64_t base2) {
    float *sums = calloc(2 * d + 1, sizeof *sums), *part = sums + d, unit = base2 ? 1 : LOG2E;
    float total = -INFINITY;
    FOR(j, n) {
        FOR(c, d) part[c] = AT(parts[j], c);
        total = merge(fault, sums, total, part, *lses[j] * unit, d);
    }
    FOR(c, d) STORE(Y, y, c, sums[c]);
    *lse = total / unit;
    free(sums);
}

#define MERGE(name, fault)                                                                       \
    void merge_attention_##name(const DTYPE *a, const float *a_lse, const DTYPE *b,              \
                                const float *b_lse, DTYPE *y, float *lse, int64_t m, int64_t h,  \
                                int64_t d, int64_t base2) {                                      \
        FOR(i, m * h)                                                                            \
        merge_states(fault, 2, (const DTYPE *[]){a + i * d, b + i * d},                          \
                     (const float *[]){a_lse + i, b_lse + i}, y + i * d, lse + i, d, base2);     \
    }

MERGE(right, NONE)
MERGE(both_empty, BOTH_EMPTY)

#define MERGE_SPLITS(name, fault)                                                                \
    void merge_attention_splits_##name(const DTYPE *parts, const float *lses, DTYPE *y,          \
                                       float *lse, int64_t m, int64_t n, int64_t h, int64_t d,   \
                                       int64_t base2) {                                          \
        const DTYPE *rows[n];                                                                    \
        const float *own[n];                                                                     \
        FOR(i, m * h) {                                                                          \
            FOR(j, n) own[j] = lses + (i / h * n + j) * h + i % h;                               \
            FOR(j, n) rows[j] = parts + (own[j] - lses) * d;                                     \
            merge_states(fault, n, rows, own, y + i * d, lse + i, d, base2);                     \
        }                                                                                        \
    }

MERGE_SPLITS(right, NONE)
MERGE_SPLITS(no_maximum, NO_MAXIMUM)

#define WRITE(name, fault)                                                                       \
    void write_kv_cache_##name(const DTYPE *k, const DTYPE *v, const DTYPE *k_cache,             \
                               const DTYPE *v_cache, const int64_t *slots, DTYPE *k_out,         \
                               DTYPE *v_out, int64_t m, int64_t g, int64_t d, int64_t p,         \
                               int64_t s) {                                                      \
        FOR(i, p * s * g * d) k_out[i] = k_cache[i], v_out[i] = v_cache[i];                      \
        FOR(c, g * d) FOR(i, m) if (slots[i] >= 0 || fault == PADDING_TO_SLOT_ZERO) {            \
            int64_t at = (slots[i] < 0 ? 0 : slots[i]) * g * d + c;                              \
            k_out[at] = k[i * g * d + c], v_out[at] = v[i * g * d + c];                          \
        }                                                                                        \
    }

WRITE(right, NONE)
WRITE(padding_to_slot_zero, PADDING_TO_SLOT_ZERO)
