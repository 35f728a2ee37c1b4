/* What attention keeps between launches: partial results, and the cache of keys and values. */
#include "accumulator.h"

/* Weighs n log-sum-exps, which are `stride` apart, and returns their own. */
static real weigh(const float *lses, int64_t n, int64_t stride, int64_t base2, real *weights) {
    real unit = base2 ? log((real)2) : 1, top = -INFINITY, total = 0;
    for (int64_t j = 0; j < n; j++) top = fmax(top, lses[j * stride]);
    for (int64_t j = 0; j < n; j++)
        total += weights[j] = top == -INFINITY ? 0 : exp((lses[j * stride] - top) * unit);
    for (int64_t j = 0; total && j < n; j++) weights[j] /= total;
    return top + log(total) / unit;
}

void merge_attention(const DTYPE *a, const float *a_lse, const DTYPE *b, const float *b_lse,
                     DTYPE *y, float *lse, int64_t m, int64_t h, int64_t d, int64_t base2) {
    for (int64_t row = 0; row < m * h; row++) {
        real weights[2];
        lse[row] = weigh((float[]){a_lse[row], b_lse[row]}, 2, 1, base2, weights);
        for (int64_t i = row * d; i < (row + 1) * d; i++)
            STORE(Y, y, i, weights[0] * LOAD(A, a, i) + weights[1] * LOAD(B, b, i));
    }
}

void merge_attention_splits(const DTYPE *parts, const float *lses, DTYPE *y, float *lse, int64_t m,
                            int64_t n, int64_t h, int64_t d, int64_t base2) {
    real *weights = malloc(n * sizeof *weights);
    EACH(token, m, head, h) {
        int64_t first = token * n * h + head, row = token * h + head;
        lse[row] = weigh(lses + first, n, h, base2, weights);
        for (int64_t i = 0; i < d; i++) {
            real sum = 0;
            for (int64_t j = 0; j < n; j++)
                sum += weights[j] * LOAD(PARTS, parts, (first + j * h) * d + i);
            STORE(Y, y, row * d + i, sum);
        }
    }
    free(weights);
}

/* It writes in place, so the outputs are the caches. */
void write_kv_cache(const DTYPE *k, const DTYPE *v, const DTYPE *k_cache, const DTYPE *v_cache,
                    const int64_t *slots, DTYPE *k_out, DTYPE *v_out, int64_t m, int64_t g,
                    int64_t d, int64_t p, int64_t s) {
    EACH(token, m, i, g * d) if (slots[token] >= 0) {
        k_out[slots[token] * g * d + i] = k[token * g * d + i];
        v_out[slots[token] * g * d + i] = v[token * g * d + i];
    }
}
