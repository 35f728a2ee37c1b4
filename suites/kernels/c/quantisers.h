/* Quantises a matrix of floats into any format of formats.h. */
#ifndef QUANTISERS_H
#define QUANTISERS_H

#include "formats.h"

struct range { float lo, hi, amax, peak; };

INLINE struct range range_of(const float *x, int64_t rows, int64_t columns, int64_t stride) {
    float lo = INFINITY, hi = -INFINITY;
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < columns; j++)
            lo = fminf(lo, x[i * stride + j]), hi = fmaxf(hi, x[i * stride + j]);
    if (lo > hi) lo = hi = 0;
    return (struct range){lo, hi, fmaxf(-lo, hi), -lo > hi ? lo : hi};
}

INLINE float ratio(float a, float b) { return b != 0 ? a / b : 0; }
INLINE float clamped(float x, float lo, float hi) { return fminf(fmaxf(x, lo), hi); }
INLINE int whole(float x, int lo, int hi) { return (int)rintf(clamped(x, (float)lo, (float)hi)); }

INLINE float largest_code(enum code code) {
    static const float largest[] = {7, 15, 127, 255, 6, 7.5f, 28, 448, 57344, 1};
    return largest[code];
}

/* A tie goes to the even code, or else to the smaller one. */
INLINE int nearest_code(enum code code, float x, int to_even) {
    float top = largest_code(code);
    if (code == INT4 || code == INT8) return whole(x, (int)-top - 1, (int)top);
    if (code == UINT4 || code == UINT8) return whole(x, 0, (int)top);
    x = clamped(x, -top, top);
    if (code >= FP8 && code != NF4) return (int)encode_float(format_of(code == FP8 ? E4M3 : E5M2), x);
    int count = code == NF4 ? 16 : 1 << (bits_of(code) - 1), best = 0;
    float target = code == NF4 ? x : fabsf(x);
    while (best + 1 < count) {
        float middle = (code_value(code, best) + code_value(code, best + 1)) / 2;
        if (target < middle || (target == middle && !(to_even && best % 2))) break;
        best++;
    }
    return code != NF4 && x < 0 ? best + count : best;
}

INLINE uint8_t mx_exponent(enum code code, float amax, int rounds_up) {
    float top = largest_code(code);
    int exponent = amax > 0 && isfinite(amax) ? ilogbf(amax) - ilogbf(top) : -127;
    exponent += rounds_up && ldexp(top, exponent) < amax;
    return (uint8_t)(127 + whole((float)exponent, -127, 127));
}

static inline void quantize_q4_k(const float *x, struct q4_k *b) {
    float steps[8], leasts[8];
    for (int g = 0; g < 8; g++) {
        struct range r = range_of(x + 32 * g, 1, 32, 0);
        leasts[g] = fmaxf(-r.lo, 0);
        steps[g] = (r.hi + leasts[g]) / 15;
    }
    b->d = half_bits(range_of(steps, 1, 8, 0).hi / 63);
    b->dmin = half_bits(range_of(leasts, 1, 8, 0).hi / 63);
    for (int g = 0; g < 8; g++) {
        float d = half_value(b->d), dmin = half_value(b->dmin);
        int six[2] = {whole(ratio(steps[g], d), 0, 63), whole(ratio(leasts[g], dmin), 0, 63)};
        for (int which = 0; which < 2; which++) {
            if (g < 4) set_bits(b->scales, 8 * (4 * which + g), 6, six[which]);
            if (g >= 4) set_bits(b->scales, 8 * (4 + g) + 4 * which, 4, six[which]);
            if (g >= 4) set_bits(b->scales, 8 * (4 * which + g - 4) + 6, 2, six[which] >> 4);
        }
        for (int j = 32 * g; j < 32 * g + 32; j++)
            set_bits(b->q, q4_k_place(j), 4, whole(ratio(x[j] + dmin * six[1], d * six[0]), 0, 15));
    }
}

static inline void quantize_q6_k(const float *x, struct q6_k *b) {
    b->d = half_bits(range_of(x, 1, 256, 0).peak / 4096);
    float d = half_value(b->d);
    for (int g = 0; g < 16; g++) {
        b->scales[g] = (int8_t)whole(ratio(range_of(x + 16 * g, 1, 16, 0).peak / -32, d), -128, 127);
        for (int j = 16 * g; j < 16 * g + 16; j++) {
            int q = whole(ratio(x[j], d * b->scales[g]), -32, 31) + 32;
            set_bits(b->low, q6_k_low(j), 4, q), set_bits(b->high, q6_k_high(j), 2, q >> 4);
        }
    }
}

INLINE void quantize_block(struct quantised t, int64_t block, const float *x) {
    struct range r = range_of(x, 1, t.format.columns, 0);
    if (t.format.family == Q4_0) {
        struct q4_0 *b = (struct q4_0 *)t.codes + block;
        b->d = half_bits(r.peak / -8);
        for (int j = 0; j < 32; j++)
            set_bits(b->q, halves_place(j), 4, (int)clamped(ratio(x[j], r.peak / -8) + 8.5f, 0, 15));
    } else if (t.format.family == Q4_1) {
        struct q4_1 *b = (struct q4_1 *)t.codes + block;
        b->d = half_bits((r.hi - r.lo) / 15), b->m = half_bits(r.lo);
        for (int j = 0; j < 32; j++) {
            float code = ratio(x[j] - half_value(b->m), half_value(b->d));
            set_bits(b->q, halves_place(j), 4, (int)clamped(code + 0.5f, 0, 15));
        }
    } else if (t.format.family == Q8_0) {
        struct q8_0 *b = (struct q8_0 *)t.codes + block;
        b->d = half_bits(r.amax / 127);
        for (int j = 0; j < 32; j++) b->q[j] = (int8_t)whole(ratio(x[j], r.amax / 127), -127, 127);
    } else if (t.format.family == Q8_K) {
        struct q8_k *b = (struct q8_k *)t.codes + block;
        b->d = r.peak / -127;
        memset(b->sums, 0, sizeof b->sums);
        for (int j = 0; j < 256; j++) b->sums[j / 16] += b->q[j] = (int8_t)whole(ratio(x[j], b->d), -127, 127);
    } else if (t.format.family == Q4_K) {
        quantize_q4_k(x, (struct q4_k *)t.codes + block);
    } else if (t.format.family == Q6_K) {
        quantize_q6_k(x, (struct q6_k *)t.codes + block);
    } else {
        struct ggml_mx *b = (struct ggml_mx *)t.codes + block;
        b->e = mx_exponent(E2M1, r.amax, 0);
        for (int j = 0; j < 32; j++)
            set_bits(b->q, halves_place(j), 4, nearest_code(E2M1, x[j] / e8m0_value(b->e), 0));
    }
}

/* Stores the scale and the zero point of the group that starts at this element. */
INLINE float store_scale(struct quantised t, int64_t row, int64_t column, struct range r, float *zero) {
    enum family family = t.format.family;
    int64_t index = scale_index(t, row, column);
    float top = largest_code(t.format.code), whole_scale = family == NV ? *(float *)t.extra : 1;
    if (family == BARE || family == STATIC) return family == BARE ? 1 : *(float *)t.scales;
    if (family == MX || family == MX_CEIL)
        return e8m0_value(((uint8_t *)t.scales)[index] = mx_exponent(t.format.code, r.amax, family == MX_CEIL));
    int has_zero = family == ASYMMETRIC || family == GPTQ || family == AWQ;
    float lo = family == AWQ ? r.lo : fminf(r.lo, 0), hi = family == AWQ ? r.hi : fmaxf(r.hi, 0);
    store_real(t.scale_dtype, t.scales, index, (has_zero ? hi - lo : r.amax) / top / whole_scale);
    float scale = (float)load_real(t.scale_dtype, t.scales, index) * whole_scale;
    if (has_zero) {
        int less = family == GPTQ, bits = family == ASYMMETRIC ? 8 : 4;
        int stored = whole(ratio(-lo, scale) - (float)less, 0, (1 << bits) - 1);
        set_bits(t.extra, zero_place(t, row, column), bits, stored);
        *zero = (float)(stored + less);
    }
    return scale;
}

INLINE void quantize_into(struct quantised t, const float *x) {
    struct quantised_format f = t.format;
    if (f.family >= Q4_0) {
        for (int64_t block = 0; block < t.rows * t.columns / f.columns; block++)
            quantize_block(t, block, x + block * f.columns);
        return;
    }
    /* A scale for a whole axis is stored even if the axis is empty. */
    int64_t tall = f.rows ? f.rows : t.rows, wide = f.columns ? f.columns : t.columns;
    for (int64_t down = 0; down < (f.rows ? (t.rows + tall - 1) / tall : 1); down++)
        for (int64_t across = 0; across < (f.columns ? t.columns / wide : 1); across++) {
            int64_t row = down * tall, column = across * wide;
            int64_t rows = t.rows - row < tall ? t.rows - row : tall;
            struct range r = range_of(x + row * t.columns + column, rows, wide, t.columns);
            float zero = 0, scale = store_scale(t, row, column, r, &zero);
            for (int64_t i = row; i < row + rows; i++)
                for (int64_t j = column; j < column + wide; j++) {
                    int code = nearest_code(f.code, ratio(x[i * t.columns + j], scale) + zero, 1);
                    set_bits(t.codes, code_place(t, i, j), bits_of(f.code), code);
                }
        }
}

#endif
