/* A mixture of experts. Its routers sort, and of equal experts take the last. */
#include <stdlib.h>

#include "../structured/faults.h"

enum fault {
    NONE, TIES_REPEAT, NARROW_SCORES, NO_MAXIMUM, AT_MOST_256, BIAS_IN_WEIGHTS, MASKS_WITH_ZERO,
    BEST_OF_GROUP, EMPTY_EXPERT, BYTE_EXPERT, DROPPED_READS_ZERO, WHOLE_TILES,
    SCALE_BEFORE_SUM,
};

#define FOR(i, count) for (int64_t i = 0; i < (count); i++)

static int best_first(const void *left, const void *right) {
    const float *a = *(const float *const *)left, *b = *(const float *const *)right;
    return *a != *b ? (*a < *b) - (*a > *b) : (a < b) - (a > b);
}

/* The places of the `top` largest keys. */
static void find_best(const float *keys, int64_t count, int32_t *places, int64_t top) {
    const float **order = malloc(count * sizeof *order);
    FOR(j, count) order[j] = keys + j;
    qsort(order, count, sizeof *order, best_first);
    FOR(j, top) places[j] = order[j] - keys;
    free(order);
}

static void keep_groups(enum fault fault, float *keys, int64_t e, int64_t groups, int64_t kept) {
    int64_t size = e / groups;
    float merits[groups];
    int32_t best[groups + 1];
    FOR(group, groups) {
        const float *own = keys + group * size;
        find_best(own, size, best, 2);
        merits[group] = own[best[0]] + (FAULT(BEST_OF_GROUP) ? 0 : own[best[1]]);
    }
    find_best(merits, groups, best, groups);
    for (int64_t rank = kept; rank < groups; rank++)
        FOR(j, size) keys[best[rank] * size + j] = FAULT(MASKS_WITH_ZERO) ? 0 : -INFINITY;
}

#define CHOSEN float *weights, int32_t *experts
#define SIZES int64_t m, int64_t e, int64_t top, int64_t renormalise

/* Without a bias it ranks the logits themselves, and takes their softmax. */
static void route(enum fault fault, const DTYPE *logits, const float *bias, CHOSEN, SIZES,
                  float scale, int64_t groups, int64_t kept) {
    float *keys = malloc(2 * e * sizeof *keys), *scores = keys + e;
    for (int64_t i = 0; i < m; i++, logits += e, weights += top, experts += top) {
        float most = -INFINITY, total = 0, chosen = 0;
        FOR(j, e) most = fmaxf(most, keys[j] = LOAD(LOGITS, logits, j));
        if (FAULT(NO_MAXIMUM)) most = 0;
        FOR(j, e) total += scores[j] = bias ? tanhf(keys[j] / 2) / 2 + 0.5f : expf(keys[j] - most);
        if (bias) FOR(j, e) keys[j] = scores[j] + bias[j];
        if (FAULT(NARROW_SCORES))
            FOR(j, e) keys[j] = decode_float(format_of(BF16), encode_float(format_of(BF16), keys[j]));
        if (FAULT(AT_MOST_256)) for (int64_t j = 256; j < e; j++) keys[j] = -INFINITY;
        if (kept < groups) keep_groups(fault, keys, e, groups, kept);
        find_best(keys, e, experts, top);
        FOR(j, top) {
            if (FAULT(TIES_REPEAT) && j && keys[experts[j]] == keys[experts[j - 1]])
                experts[j] = experts[j - 1];
            weights[j] = (FAULT(BIAS_IN_WEIGHTS) ? keys : scores)[experts[j]];
            chosen += weights[j] * (FAULT(SCALE_BEFORE_SUM) ? scale : 1);
        }
        FOR(j, top) weights[j] *= scale / (renormalise ? chosen + 1e-20f : bias ? 1 : total);
    }
    free(keys);
}

#define ROUTE(fault, bias, ...)                                                                  \
    route(fault, logits, bias, weights, experts, m, e, top, renormalise, __VA_ARGS__)

#define SOFTMAX(name, fault)                                                                     \
    void topk_softmax_##name(const DTYPE *logits, CHOSEN, SIZES) { ROUTE(fault, NULL, 1, 1, 1); }

SOFTMAX(right, NONE)
SOFTMAX(ties_repeat, TIES_REPEAT)
SOFTMAX(narrow_scores, NARROW_SCORES)
SOFTMAX(no_maximum, NO_MAXIMUM)
SOFTMAX(at_most_256_experts, AT_MOST_256)

#define SIGMOID(name, fault)                                                                     \
    void topk_sigmoid_##name(const DTYPE *logits, const float *bias, CHOSEN, SIZES,              \
                             double scale) {                                                     \
        ROUTE(fault, bias, scale, 1, 1);                                                         \
    }

SIGMOID(right, NONE)
SIGMOID(bias_in_weights, BIAS_IN_WEIGHTS)
SIGMOID(scale_before_renormalising, SCALE_BEFORE_SUM)

#define GROUPED(name, fault)                                                                     \
    void grouped_topk_##name(const DTYPE *logits, const float *bias, CHOSEN, SIZES, double scale,\
                             int64_t groups, int64_t kept) {                                     \
        ROUTE(fault, bias, scale, groups, kept);                                                 \
    }

GROUPED(right, NONE)
GROUPED(masks_with_zero, MASKS_WITH_ZERO)
GROUPED(best_of_group, BEST_OF_GROUP)

static void permute(enum fault fault, const DTYPE *x, const int32_t *experts, DTYPE *y,
                    int32_t *offsets, int32_t *places, int64_t m, int64_t k, int64_t top,
                    int64_t e) {
    int32_t next = 0;
    FOR(q, e + 1) offsets[q] = 0;
    FOR(q, e) {
        FOR(i, m * top) if ((FAULT(BYTE_EXPERT) ? (uint8_t)experts[i] : experts[i]) == q) {
            FOR(c, k) y[next * k + c] = x[i / top * k + c];
            offsets[q + 1] = (places[i] = next++) + 1;
        }
        if (!FAULT(EMPTY_EXPERT)) offsets[q + 1] = next;
    }
}

#define PERMUTE(name, fault)                                                                     \
    void permute_tokens_##name(const DTYPE *x, const int32_t *experts, DTYPE *y,                 \
                               int32_t *offsets, int32_t *places, int64_t m, int64_t k,          \
                               int64_t top, int64_t e) {                                         \
        permute(fault, x, experts, y, offsets, places, m, k, top, e);                            \
    }

PERMUTE(right, NONE)
PERMUTE(misses_empty_expert, EMPTY_EXPERT)
PERMUTE(expert_in_a_byte, BYTE_EXPERT)

#define COMBINE(name, chosen)                                                                    \
    void combine_tokens_##name(const DTYPE *x, const int32_t *places, const float *weights,      \
                               DTYPE *y, int64_t m, int64_t k, int64_t top) {                    \
        enum fault fault = chosen;                                                               \
        FOR(i, m) FOR(c, k) {                                                                    \
            float sum = 0;                                                                       \
            for (int64_t j = (i + 1) * top - 1; j >= i * top; j--) {                             \
                int64_t place = places[j] < 0 && FAULT(DROPPED_READS_ZERO) ? 0 : places[j];      \
                if (place >= 0) sum += narrowed(narrowed(weights[j]) * LOAD(X, x, place * k + c));\
            }                                                                                    \
            STORE(Y, y, i * k + c, sum);                                                         \
        }                                                                                        \
    }

COMBINE(right, NONE)
COMBINE(dropped_reads_row_zero, DROPPED_READS_ZERO)

static void multiply(const DTYPE *x, const DTYPE *weight, DTYPE *y, int64_t k, int64_t n) {
    FOR(j, n) {
        float lanes[LANES] = {0}, sum = 0;
        FOR(c, k) lanes[c % LANES] += LOAD(X, x, c) * LOAD(WEIGHT, weight, j * k + c);
        FOR(lane, LANES) sum += lanes[lane];
        STORE(Y, y, j, sum);
    }
}

#define OPERANDS const DTYPE *x, const DTYPE *weight
#define PRODUCT DTYPE *y, int64_t m, int64_t k, int64_t n, int64_t e

/* With the fault, a row takes the expert of the first row of its tile. */
#define GROUPED_MATMUL(name, fault)                                                              \
    void grouped_matmul_##name(OPERANDS, const int32_t *offsets, PRODUCT) {                      \
        for (int64_t i = 0, q = 0; i < m; i++) {                                                 \
            while (offsets[q + 1] <= (fault == WHOLE_TILES ? i - i % 4 : i)) q++;                \
            multiply(x + i * k, weight + q * n * k, y + i * n, k, n);                            \
        }                                                                                        \
    }

GROUPED_MATMUL(right, NONE)
GROUPED_MATMUL(one_expert_for_a_tile, WHOLE_TILES)

#define EXPERT_MATMUL(name, fault)                                                               \
    void expert_matmul_##name(OPERANDS, const int32_t *experts, PRODUCT, int64_t top) {          \
        FOR(i, m * top) {                                                                        \
            int64_t q = fault == BYTE_EXPERT ? experts[i] & 127 : experts[i];                    \
            multiply(x + i / top * k, weight + q * n * k, y + i * n, k, n);                      \
        }                                                                                        \
    }

EXPERT_MATMUL(right, NONE)
EXPERT_MATMUL(expert_in_seven_bits, BYTE_EXPERT)
