/* Samplers that draw one index from each row, by a running sum of the weights that are kept. */
#include <stdlib.h>

#include "element.h"
#include "philox.h"

struct entry {
    double weight;
    int64_t index;
};

/* Fills `row` with `weight_of_j`, draws among its first `kept`, and stores the index. */
#define EACH_ROW(weight_of_j, kept)                                                                \
    struct entry *row = malloc(k * sizeof *row);                                                   \
    for (int64_t i = 0; i < m; i++) {                                                              \
        for (int64_t j = 0; j < k; j++) row[j] = (struct entry){weight_of_j, j};                   \
        struct stream stream = open_stream(seed, offset, i);                                       \
        STORE_INT(Y, y, i, choose(row, kept, next_double(&stream)));                               \
    }                                                                                              \
    free(row)
#define PROB LOAD(PROBS, probs, i * k + j)

INLINE double total_of(const struct entry *row, int64_t count) {
    double total = 0;
    for (int64_t j = 0; j < count; j++) total += row[j].weight;
    return total;
}

/* If rounding leaves the sum short, it is the last index that has a weight. */
INLINE int64_t choose(const struct entry *row, int64_t count, double uniform) {
    double goal = uniform * total_of(row, count), reached = 0;
    int64_t chosen = 0;
    for (int64_t j = 0; j < count && reached <= goal; j++)
        if (row[j].weight > 0) reached += row[j].weight, chosen = row[j].index;
    return chosen;
}

/* NaN counts as no weight, since qsort needs a total order. */
static int heavier_first(const void *a, const void *b) {
    double first = ((const struct entry *)a)->weight, second = ((const struct entry *)b)->weight;
    first = first > 0 ? first : 0, second = second > 0 ? second : 0;
    return (first < second) - (first > second);
}

static int64_t keep_top_k(struct entry *row, int64_t count, int64_t top_k) {
    qsort(row, count, sizeof *row, heavier_first);
    return top_k < count ? top_k : count;
}

static int64_t keep_top_p(const struct entry *sorted, int64_t count, double top_p) {
    double goal = top_p * total_of(sorted, count), reached = sorted[0].weight;
    int64_t kept = 1;
    while (kept < count && reached < goal) reached += sorted[kept++].weight;
    return kept;
}

INLINE double largest_of(const struct entry *row, int64_t count) {
    double largest = -INFINITY;
    for (int64_t j = 0; j < count; j++) largest = row[j].weight > largest ? row[j].weight : largest;
    return largest;
}

static int64_t keep_from(struct entry *row, int64_t count, double threshold) {
    for (int64_t j = 0; j < count; j++)
        if (row[j].weight < threshold) row[j].weight = 0;
    return count;
}

static int64_t exponentiate(struct entry *row, int64_t count, double shift) {
    for (int64_t j = 0; j < count; j++) row[j].weight = exp((real)(row[j].weight - shift));
    return count;
}

#define DRAWN void *y, int64_t m, int64_t k, uint64_t seed, uint64_t offset

void categorical(const void *probs, DRAWN) { EACH_ROW(PROB, k); }

void multinomial(const void *weights, DRAWN) { EACH_ROW(LOAD(WEIGHTS, weights, i * k + j), k); }

void categorical_logits(const void *logits, void *y, int64_t m, int64_t k, double temperature,
                        uint64_t seed, uint64_t offset) {
    double scale = 1 / temperature;
    EACH_ROW(LOAD(LOGITS, logits, i * k + j) * scale, exponentiate(row, k, largest_of(row, k)));
}

void top_k_sample(const void *probs, const int32_t *top_k, DRAWN) {
    EACH_ROW(PROB, keep_top_k(row, k, top_k[i]));
}

void top_p_sample(const void *probs, const float *top_p, DRAWN) {
    EACH_ROW(PROB, keep_top_p(row, keep_top_k(row, k, k), top_p[i]));
}

void top_k_top_p_sample(const void *probs, const int32_t *top_k, const float *top_p, DRAWN) {
    EACH_ROW(PROB, keep_top_p(row, keep_top_k(row, k, top_k[i]), top_p[i]));
}

void min_p_sample(const void *probs, const float *min_p, DRAWN) {
    EACH_ROW(PROB, keep_from(row, k, min_p[i] * largest_of(row, k)));
}
