/* Faulty samplers of an index. Most are a bundled sampler with one thing changed. */
#include "../../kernels/c/token_samplers.c"

/* A float32 sum can end short of the total, and the last index is then taken whatever it holds. */
void multinomial_short_sum(const float *weights, int64_t *y, int64_t m, int64_t k, uint64_t seed,
                           uint64_t offset) {
    for (int64_t i = 0; i < m; i++, weights += k) {
        struct stream stream = open_stream(seed, offset, i);
        double total = 0;
        for (int64_t j = 0; j < k; j++) total += weights[j];
        double goal = next_double(&stream) * total;
        float reached = 0;
        int64_t j = 0;
        while (j < k - 1 && (reached += weights[j]) <= goal) j++;
        y[i] = j;
    }
}

void categorical_one_stream(const void *probs, void *y, int64_t m, int64_t k, uint64_t seed,
                            uint64_t offset) {
    for (int64_t i = 0; i < m; i++)
        categorical((const float *)probs + i * k, (int64_t *)y + i, 1, k, seed, offset);
}

void logits_times_temperature(const float *logits, void *y, int64_t m, int64_t k,
                              double temperature, uint64_t seed, uint64_t offset) {
    categorical_logits(logits, y, m, k, 1 / temperature, seed, offset);
}

void logits_unshifted(const float *logits, void *y, int64_t m, int64_t k, double temperature,
                      uint64_t seed, uint64_t offset) {
    EACH_ROW(logits[i * k + j] / temperature, exponentiate(row, k, 0));
}

void top_k_one_more(const void *probs, const int32_t *top_k, DRAWN) {
    EACH_ROW(PROB, keep_top_k(row, k, top_k[i] + 1));
}

void top_k_of_first_row(const void *probs, const int32_t *top_k, DRAWN) {
    EACH_ROW(PROB, keep_top_k(row, k, top_k[0]));
}

void top_p_drops_the_crossing(const void *probs, const float *top_p, DRAWN) {
    EACH_ROW(PROB, fmax(keep_top_p(row, keep_top_k(row, k, k), top_p[i]) - (top_p[i] < 1), 1));
}

/* Only the 64 likeliest are sorted, so a flat row loses the rest of its nucleus. */
void top_p_among_64(const void *probs, const float *top_p, DRAWN) {
    EACH_ROW(PROB, fmin(keep_top_p(row, keep_top_k(row, k, k), top_p[i]), 64));
}

/* Both cut-offs are taken on the whole row. */
void top_k_top_p_jointly(const void *probs, const int32_t *top_k, const float *top_p, DRAWN) {
    EACH_ROW(PROB, fmin(keep_top_p(row, keep_top_k(row, k, k), top_p[i]), top_k[i]));
}

void min_p_absolute(const void *probs, const float *min_p, DRAWN) {
    EACH_ROW(PROB, keep_from(row, k, fmin(min_p[i], largest_of(row, k))));
}
