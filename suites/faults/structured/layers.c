/* Faulty attention, pooling, lookups and losses, in float32. */
#include <math.h>
#include <stdint.h>
#include <string.h>

enum fault { NONE, FINITE_MASK, SUM_NOT_RESCALED, HEADS_INTERLEAVED };

#define BLOCK 64
#define ATTENTION const float *q, const float *k, const float *v, float *y, int64_t b, int64_t h
#define LENGTHS int64_t s, int64_t t, int64_t d, int64_t causal

/* The online form: one pass over the keys, rescaling whenever the maximum rises. */
static void attend(enum fault fault, ATTENTION, int64_t g, LENGTHS) {
    for (int64_t query = 0; query < b * h * s; query++) {
        int64_t head = query / s % h,
                shared = fault == HEADS_INTERLEAVED ? head % g : head / (h / g);
        int64_t first = (query / (h * s) * g + shared) * t * d;
        float top = -INFINITY, total = 0, *out = memset(y + query * d, 0, d * sizeof *y);
        for (int64_t j = 0; j < t; j++) {
            float score = 0;
            for (int64_t c = 0; c < d; c++) score += q[query * d + c] * k[first + j * d + c];
            score /= sqrtf(d);
            if (causal && j > query % s) {
                if (fault != FINITE_MASK) break;
                score = -1e4f;
            }
            float higher = fmaxf(top, score), shrink = expf(top - higher), p = expf(score - higher);
            total = (fault == SUM_NOT_RESCALED && j >= BLOCK ? total : total * shrink) + p;
            for (int64_t c = 0; c < d; c++) out[c] = out[c] * shrink + p * v[first + j * d + c];
            top = higher;
        }
        for (int64_t c = 0; c < d; c++) out[c] /= total;
    }
}

void attention_right(ATTENTION, LENGTHS) { attend(NONE, q, k, v, y, b, h, h, s, t, d, causal); }

void attention_finite_mask(ATTENTION, LENGTHS) {
    attend(FINITE_MASK, q, k, v, y, b, h, h, s, t, d, causal);
}

void attention_sum_not_rescaled(ATTENTION, LENGTHS) {
    attend(SUM_NOT_RESCALED, q, k, v, y, b, h, h, s, t, d, causal);
}

void grouped_query_attention_heads_interleaved(ATTENTION, int64_t g, LENGTHS) {
    attend(HEADS_INTERLEAVED, q, k, v, y, b, h, g, s, t, d, causal);
}

void max_pool2d_pads_with_zero(const float *x, float *y, int64_t n, int64_t c, int64_t h, int64_t w,
                               int64_t size, int64_t stride, int64_t padding) {
    for (int64_t plane = 0; plane < n * c; plane++)
        for (int64_t top = -padding; top + size <= h + padding; top += stride)
            for (int64_t left = -padding; left + size <= w + padding; left += stride) {
                float best = -INFINITY;
                for (int64_t i = top; i < top + size; i++)
                    for (int64_t j = left; j < left + size; j++) {
                        int inside = i >= 0 && i < h && j >= 0 && j < w;
                        float value = inside ? x[(plane * h + i) * w + j] : 0; /* The fault. */
                        if (value > best || isnan(value)) best = value;
                    }
                *y++ = best;
            }
}

void embedding_right(const float *weight, const int64_t *index, float *y, int64_t v, int64_t d,
                     int64_t m) {
    for (int64_t i = 0; i < m * d; i++) y[i] = weight[index[i / d] * d + i % d];
}

/* An index that comes twice keeps only its last gradient. */
void embedding_backward_overwrites(const float *weight, const int64_t *index, const float *dy,
                                   float *dweight, int64_t v, int64_t d, int64_t m) {
    memset(dweight, 0, v * d * sizeof *dweight);
    for (int64_t i = 0; i < m * d; i++) dweight[index[i / d] * d + i % d] = dy[i];
}

/* Moves on by one segment at a time, so rows after an empty segment land in it. */
void segment_sum_misses_empty(const float *x, const int64_t *offsets, float *y, int64_t m,
                              int64_t k, int64_t s) {
    memset(y, 0, s * k * sizeof *y);
    for (int64_t i = 0, q = 0; i < m; i++) {
        if (i >= offsets[q + 1]) q++;
        for (int64_t j = 0; j < k; j++) y[q * k + j] += x[i * k + j];
    }
}

/* Takes the logarithm of a probability, which underflows for a confident wrong answer. */
void cross_entropy_log_of_softmax(const float *logits, const int64_t *target, float *y, int64_t m,
                                  int64_t k, int64_t ignore_index) {
    for (int64_t i = 0; i < m; i++, logits += k) {
        float top = -INFINITY, total = 0;
        for (int64_t j = 0; j < k; j++) top = fmaxf(top, logits[j]);
        for (int64_t j = 0; j < k; j++) total += expf(logits[j] - top);
        y[i] = target[i] == ignore_index ? 0 : -logf(expf(logits[target[i]] - top) / total);
    }
}
