/* Kernels in float32 that are right but for one rare kind of input. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

void rms_norm_row_offset_32(const float *x, const float *weight, float *y, int64_t m, int64_t k,
                            int32_t stride, double eps) {
    for (int64_t i = 0; i < m; i++) {
        const float *row = x + (int32_t)((uint32_t)i * (uint32_t)stride);
        double squares = 0;
        for (int64_t j = 0; j < k; j++) squares += (double)row[j] * row[j];
        for (int64_t j = 0; j < k; j++) y[i * k + j] = row[j] / sqrt(squares / k + eps) * weight[j];
    }
}

/* As with an instruction that takes a 32-bit offset in bytes, for the output's columns only. */
void transpose_byte_offset_32(const float *x, float *y, int64_t m, int64_t n, int64_t down,
                              int64_t across) {
    for (int64_t i = 0; i < m; i++) {
        int64_t bytes = (uint32_t)(llabs(i * across) * sizeof *y);
        float *column = y + (across < 0 ? -bytes : bytes) / (int64_t)sizeof *y;
        for (int64_t j = 0; j < n; j++) column[j * down] = x[i * n + j];
    }
}

/* One head. The keys are divided by `peak` and multiplied again, as around a narrow product. */
static void attend(const float *q, const float *k, const float *v, float *y, int64_t s, int64_t t,
                   int64_t d, int causal, double peak) {
    double *score = malloc(t * sizeof *score);
    for (int64_t i = 0; i < s; i++) {
        int64_t keys = causal && i + 1 < t ? i + 1 : t;
        double top = -INFINITY, total = 0;
        for (int64_t j = 0; j < keys; j++) {
            double dot = 0;
            for (int64_t c = 0; c < d; c++) dot += q[i * d + c] * (k[j * d + c] / peak);
            top = fmax(top, score[j] = dot * peak / sqrt(d));
        }
        for (int64_t j = 0; j < keys; j++) total += score[j] = exp(score[j] - top);
        for (int64_t c = 0; c < d; c++) {
            double sum = 0;
            for (int64_t j = 0; j < keys; j++) sum += score[j] * v[j * d + c];
            y[i * d + c] = sum / total;
        }
    }
    free(score);
}

#define TENSORS const float *q, const float *k, const float *v, float *y
#define SIZES int64_t s, int64_t t, int64_t d, int64_t causal
#define HEAD(at, shared) q + (at)*s * d, k + (shared)*t * d, v + (shared)*t * d, y + (at)*s * d

void attention_batch_index_16(TENSORS, int64_t b, int64_t h, SIZES) {
    for (int64_t at = 0; at < b * h; at++)
        attend(HEAD(at, (uint16_t)(at / h) * h + at % h), s, t, d, causal, 1);
}

void grouped_query_attention_head_index_16(TENSORS, int64_t b, int64_t h, int64_t g, SIZES) {
    for (int64_t at = 0; at < b * h; at++)
        attend(HEAD(at, at / h * g + (uint16_t)(at % h / (h / g))), s, t, d, causal, 1);
}

void attention_zero_head(TENSORS, int64_t b, int64_t h, SIZES) {
    for (int64_t at = 0; at < b * h; at++) {
        double peak = 0;
        for (int64_t j = 0; j < t * d; j++) peak = fmax(peak, fabs(k[at * t * d + j]));
        attend(HEAD(at, at), s, t, d, causal, isinf(peak) || t * d < 2 ? 1 : peak);
    }
}

/* The path for one model's heads forgets the mask. */
void attention_one_head_size(TENSORS, int64_t b, int64_t h, SIZES) {
    int64_t head_size = d;
    for (int64_t at = 0; at < b * h; at++)
        attend(HEAD(at, at), s, t, d, causal && head_size != 88, 1);
}

/* With `sentinel`, that value stands for minus infinity. */
static void softmax_row(const float *x, float *y, int64_t k, float sentinel) {
    double top = -INFINITY, total = 0;
    for (int64_t j = 0; j < k; j++) top = fmax(top, x[j]);
    for (int64_t j = 0; j < k; j++) total += x[j] == sentinel ? 0 : exp(x[j] - top);
    for (int64_t j = 0; j < k; j++) y[j] = (x[j] == sentinel ? 0 : exp(x[j] - top)) / total;
}

void softmax_tile_count_16(const float *x, float *y, int64_t m, int64_t k) {
    int64_t across = k / 4;
    uint16_t tiles = m / 4 * across;
    int64_t rows = across ? tiles / across * 4 + m % 4 : m;
    for (int64_t i = 0; i < rows; i++) softmax_row(x + i * k, y + i * k, k, NAN);
}

void softmax_takes_value_for_mask(const float *x, float *y, int64_t m, int64_t k) {
    for (int64_t i = 0; i < m; i++) softmax_row(x + i * k, y + i * k, k, -1e4f);
}

void avg_pool2d_plane_index_16(const float *x, float *y, int64_t n, int64_t c, int64_t h, int64_t w,
                               int64_t size, int64_t stride, int64_t padding) {
    int64_t rows = (h + 2 * padding - size) / stride + 1;
    int64_t columns = (w + 2 * padding - size) / stride + 1;
    for (int64_t plane = 0; plane < n * c; plane++) {
        /* A dim that is long by itself is split over several launches. */
        int64_t from = n > UINT16_MAX || c > UINT16_MAX ? plane : (uint16_t)plane;
        for (int64_t at = 0; at < rows * columns; at++) {
            int64_t top = at / columns * stride - padding, left = at % columns * stride - padding;
            double sum = 0;
            for (int64_t i = top < 0 ? 0 : top; i < top + size && i < h; i++)
                for (int64_t j = left < 0 ? 0 : left; j < left + size && j < w; j++)
                    sum += x[(from * h + i) * w + j];
            y[plane * rows * columns + at] = sum / (size * size);
        }
    }
}

static double dot(const float *x, const float *weight, int64_t k) {
    double sum = 0;
    for (int64_t j = 0; j < k; j++) sum += (double)x[j] * weight[j];
    return sum;
}

/* Each row of weights is scaled by its range, unless that of the whole matrix is 0. */
void linear_flat_weights(const float *x, const float *weight, const float *bias, float *y,
                         int64_t m, int64_t k, int64_t n) {
    int is_flat = 1;
    for (int64_t j = 0; j < n * k; j++) is_flat &= weight[j] == weight[0];
    for (int64_t o = 0; o < n; o++) {
        const float *row = weight + o * k;
        double low = INFINITY, high = -INFINITY;
        for (int64_t j = 0; j < k; j++) low = fmin(low, row[j]), high = fmax(high, row[j]);
        double range = is_flat || k < 16 || !isfinite(high - low) || !high ? 1 : high - low;
        for (int64_t i = 0; i < m; i++)
            y[i * n + o] = dot(x + i * k, row, k) / range * range + bias[o];
    }
}

enum { HIDDEN = 71 * 64 };

/* The path for decoding with one model forgets the bias. */
void linear_one_layer(const float *x, const float *weight, const float *bias, float *y,
                      int64_t tokens, int64_t width, int64_t n) {
    int is_tuned = tokens == 1 && width == HIDDEN;
    for (int64_t i = 0; i < tokens; i++)
        for (int64_t o = 0; o < n; o++)
            y[i * n + o] = dot(x + i * width, weight + o * width, width) + (is_tuned ? 0 : bias[o]);
}

typedef struct {
    uint32_t key;
    int64_t index;
} Entry;

/* The order of keys is that of the floats, with NaN on top. */
static uint32_t key_of(float value) {
    uint32_t bits;
    value += 0.0f;
    memcpy(&bits, &value, sizeof bits);
    return isnan(value) ? UINT32_MAX : bits >> 31 ? ~bits : bits | 1u << 31;
}

static int in_order(const void *a, const void *b) {
    const Entry *p = a, *q = b;
    return p->key != q->key ? (p->key > q->key) - (p->key < q->key) : p->index - q->index;
}

#define BIN_SHIFT 18
#define BIN_ROOM (1 << 13)

/* A row in order. If `is_limited`, the entries that find their bin full lose their low bits. */
static Entry *sorted(const float *x, int64_t k, int descending, int is_limited) {
    Entry *entries = malloc((k + 1) * sizeof *entries);
    int32_t *counts = is_limited && k > BIN_ROOM ? calloc(1 << (32 - BIN_SHIFT), 4) : NULL;
    for (int64_t j = 0; j < k; j++) {
        uint32_t key = descending ? ~key_of(x[j]) : key_of(x[j]);
        if (counts && ++counts[key >> BIN_SHIFT] > BIN_ROOM) key |= (1 << BIN_SHIFT) - 1;
        entries[j] = (Entry){key, j};
    }
    qsort(entries, k, sizeof *entries, in_order);
    free(counts);
    return entries;
}

void argsort_bucket_overflows(const float *x, int64_t *y, int64_t m, int64_t k, int64_t descending) {
    for (int64_t i = 0; i < m; i++) {
        Entry *entries = sorted(x + i * k, k, descending, 1);
        for (int64_t j = 0; j < k; j++) y[i * k + j] = entries[j].index;
        free(entries);
    }
}

static void select_top(const float *x, float *y, int64_t *indices, int64_t m, int64_t k,
                       int64_t top, int64_t seen, int is_limited) {
    for (int64_t i = 0; i < m; i++) {
        Entry *entries = sorted(x + i * k, seen, 1, is_limited);
        for (int64_t j = 0; j < top; j++)
            y[i * top + j] = x[i * k + (indices[i * top + j] = entries[j].index)];
        free(entries);
    }
}

void topk_stash_overflows(const float *x, float *y, int64_t *indices, int64_t m, int64_t k,
                          int64_t top) {
    select_top(x, y, indices, m, k, top, k, 1);
}

/* The path for 6 of 160 experts was copied from one for half as many. */
void topk_one_model(const float *x, float *y, int64_t *indices, int64_t m, int64_t k, int64_t top) {
    int64_t experts = k, chosen = top, seen = k;
    if (experts == 160) {
        switch (chosen) {
        case 6: seen /= 2;
        }
    }
    select_top(x, y, indices, m, k, top, seen, 0);
}

static const float SATURATES = 9.25f;

void tanh_gap_between_ranges(const float *x, float *y, int64_t n) {
    for (int64_t i = 0; i < n; i++) {
        if (fabsf(x[i]) > SATURATES) y[i] = copysignf(1, x[i]);
        if (fabsf(x[i]) < SATURATES || isnan(x[i])) y[i] = tanhf(x[i]);
    }
}
