/* Reads and writes the built-in quantised formats, one element at a time.
 *
 * It is written from the formats' descriptions and shares nothing with their declarations, so each
 * checks the other. FORMAT_OF(W) is the format of the tensor `w` in this build.
 */
#ifndef FORMATS_H
#define FORMATS_H

#include "element.h"

enum code { INT4, UINT4, INT8, UINT8, E2M1, E2M3, E3M2, FP8, FP8_E5M2, NF4 };
enum family {
    BARE, STATIC, ABSMAX, ASYMMETRIC, GPTQ, AWQ, MX, MX_CEIL, NV,
    Q4_0, Q4_1, Q8_0, Q8_K, Q4_K, Q6_K, GGML_MX,
};

/* `rows` by `columns` elements share a scale, where 0 is all. `swap` puts the high nibble first. */
struct quantised_format {
    enum family family;
    enum code code;
    int rows, columns, swap;
};

#define FORMATS(X, T)                                                                             \
    X(T, INT4, BARE, INT4, 0, 0, 0) X(T, INT4_HIGH_FIRST, BARE, INT4, 0, 0, 1)                    \
    X(T, UINT4, BARE, UINT4, 0, 0, 0) X(T, UINT4_HIGH_FIRST, BARE, UINT4, 0, 0, 1)                \
    X(T, FLOAT4_E2M1, BARE, E2M1, 0, 0, 0) X(T, FLOAT6_E2M3, BARE, E2M3, 0, 0, 0)                 \
    X(T, FLOAT6_E3M2, BARE, E3M2, 0, 0, 0) X(T, NF4, ABSMAX, NF4, 1, 64, 1)                       \
    X(T, INT4_G32, ABSMAX, INT4, 1, 32, 0) X(T, INT4_G128, ABSMAX, INT4, 1, 128, 0)               \
    X(T, UINT4_G64, ASYMMETRIC, UINT4, 1, 64, 0) X(T, UINT8_ROW, ASYMMETRIC, UINT8, 1, 0, 0)      \
    X(T, GPTQ_G128, GPTQ, UINT4, 1, 128, 0) X(T, AWQ_G128, AWQ, UINT4, 1, 128, 0)                 \
    X(T, INT8_STATIC, STATIC, INT8, 0, 0, 0) X(T, INT8_ROW, ABSMAX, INT8, 1, 0, 0)                \
    X(T, INT8_G128, ABSMAX, INT8, 1, 128, 0) X(T, FP8_STATIC, STATIC, FP8, 0, 0, 0)               \
    X(T, FP8_TENSOR, ABSMAX, FP8, 0, 0, 0) X(T, FP8_ROW, ABSMAX, FP8, 1, 0, 0)                    \
    X(T, FP8_G128, ABSMAX, FP8, 1, 128, 0) X(T, FP8_128X128, ABSMAX, FP8, 128, 128, 0)            \
    X(T, MXFP4, MX, E2M1, 1, 32, 0) X(T, MXFP6_E2M3, MX, E2M3, 1, 32, 0)                          \
    X(T, MXFP6_E3M2, MX, E3M2, 1, 32, 0) X(T, MXFP8, MX, FP8, 1, 32, 0)                           \
    X(T, MXFP8_E5M2, MX, FP8_E5M2, 1, 32, 0) X(T, MXFP8_CEIL, MX_CEIL, FP8, 1, 32, 0)             \
    X(T, NVFP4, NV, E2M1, 1, 16, 0) X(T, GGML_MXFP4, GGML_MX, E2M1, 1, 32, 0)                     \
    X(T, Q4_0, Q4_0, UINT4, 1, 32, 0) X(T, Q4_1, Q4_1, UINT4, 1, 32, 0)                           \
    X(T, Q8_0, Q8_0, INT8, 1, 32, 0) X(T, Q8_K, Q8_K, INT8, 1, 256, 0)                            \
    X(T, Q4_K, Q4_K, UINT4, 1, 256, 0) X(T, Q6_K, Q6_K, UINT8, 1, 256, 0)
#define IF_FORMAT(T, name, ...) IS_ONE(T##_FORMAT_##name) ? (struct quantised_format){__VA_ARGS__}:
#define FORMAT_OF(T) (FORMATS(IF_FORMAT, T)(__builtin_trap(), (struct quantised_format){BARE}))

/* `extra` holds the zero points, or the scale of the whole tensor. */
struct quantised {
    struct quantised_format format;
    enum dtype scale_dtype;
    uint8_t *codes;
    void *scales, *extra;
    int64_t rows, columns;
};

#define QUANTISED(T, codes, scales, extra, rows, columns)                                         \
    ((struct quantised){FORMAT_OF(T), DTYPE_OF(T##_SCALE), (uint8_t *)(codes), (void *)(scales),  \
                        (void *)(extra), rows, columns})

struct q4_0 { uint16_t d; uint8_t q[16]; };
struct q4_1 { uint16_t d, m; uint8_t q[16]; };
struct q8_0 { uint16_t d; int8_t q[32]; };
struct q8_k { float d; int8_t q[256]; int16_t sums[16]; };
struct q4_k { uint16_t d, dmin; uint8_t scales[12], q[128]; };
struct q6_k { uint8_t low[128], high[64]; int8_t scales[16]; uint16_t d; };
struct ggml_mx { uint8_t e, q[16]; };

static const float NORMAL_FLOATS[16] = {
    -1.0f, -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f, -0.091050036f, 0.0f,
    0.0795803f, 0.1609302f, 0.2461123f, 0.33791524f, 0.44070983f, 0.562617f, 0.72295684f, 1.0f,
};

INLINE int bits_of(enum code code) {
    if (code == E2M3 || code == E3M2) return 6;
    return code == INT8 || code == UINT8 || code == FP8 || code == FP8_E5M2 ? 8 : 4;
}

INLINE float half_value(uint16_t bits) { return decode_float(format_of(F16), bits); }
INLINE uint16_t half_bits(float value) { return (uint16_t)encode_float(format_of(F16), value); }
INLINE float e8m0_value(uint8_t bits) { return bits == 255 ? NAN : (float)power_of_two(bits - 127); }

/* The floats of 4 and 6 bits have neither infinities nor NaN. */
INLINE float small_float(int exponent_bits, int fraction_bits, int bits) {
    int fraction = bits & ((1 << fraction_bits) - 1), bias = (1 << (exponent_bits - 1)) - 1;
    int exponent = bits >> fraction_bits & ((1 << exponent_bits) - 1);
    int significand = exponent ? (1 << fraction_bits) + fraction : 2 * fraction;
    float size = (float)(significand * power_of_two(exponent - bias - fraction_bits));
    return bits >> (exponent_bits + fraction_bits) ? -size : size;
}

INLINE float code_value(enum code code, int bits) {
    switch (code) {
    case INT4: return (float)((bits ^ 8) - 8);
    case INT8: return (int8_t)bits;
    case E2M1: return small_float(2, 1, bits);
    case E2M3: return small_float(2, 3, bits);
    case E3M2: return small_float(3, 2, bits);
    case FP8: return decode_float(format_of(E4M3), bits);
    case FP8_E5M2: return decode_float(format_of(E5M2), bits);
    case NF4: return NORMAL_FLOATS[bits];
    default: return (float)bits;
    }
}

/* Where a code starts, in bits. GPTQ and AWQ store the transpose, eight codes to a word. */
INLINE int64_t code_place(struct quantised t, int64_t row, int64_t column) {
    if (t.format.family == GPTQ) return (column / 8 * t.rows + row) * 32 + column % 8 * 4;
    if (t.format.family == AWQ) return (column * t.rows + row / 8 * 8) * 4 + row % 8 / 2 * 4 + row % 2 * 16;
    return ((row * t.columns + column) ^ t.format.swap) * bits_of(t.format.code);
}

INLINE int64_t scale_index(struct quantised t, int64_t row, int64_t column) {
    struct quantised_format f = t.format;
    if (f.family == GPTQ || f.family == AWQ) return column / f.columns * t.rows + row;
    int64_t down = f.rows ? row / f.rows : 0;
    return f.columns ? down * (t.columns / f.columns) + column / f.columns : down;
}

INLINE int64_t zero_place(struct quantised t, int64_t row, int64_t column) {
    int64_t index = scale_index(t, row, column);
    if (t.format.family == AWQ) return index / 8 * 32 + row % 8 / 2 * 4 + row % 2 * 16;
    return index * (t.format.family == GPTQ ? 4 : 8);
}

INLINE int get_bits(const uint8_t *bytes, int64_t place, int count) {
    int both = bytes[place / 8] | (place % 8 + count > 8 ? bytes[place / 8 + 1] << 8 : 0);
    return both >> place % 8 & ((1 << count) - 1);
}

INLINE void set_bits(uint8_t *bytes, int64_t place, int count, int value) {
    int mask = ((1 << count) - 1) << place % 8, bits = value << place % 8 & mask;
    bytes[place / 8] = (uint8_t)((bytes[place / 8] & ~mask) | bits);
    if (mask >> 8) bytes[place / 8 + 1] = (uint8_t)((bytes[place / 8 + 1] & ~(mask >> 8)) | bits >> 8);
}

/* ggml keeps code j of 32 in byte j % 16. */
INLINE int halves_place(int j) { return j % 16 * 8 + j / 16 * 4; }
INLINE int q4_k_place(int j) { return (j / 64 * 32 + j % 32) * 8 + j / 32 % 2 * 4; }
INLINE int q6_k_low(int j) { return (j / 128 * 64 + j % 64) * 8 + j / 64 % 2 * 4; }
INLINE int q6_k_high(int j) { return (j / 128 * 32 + j % 32) * 8 + j / 32 % 4 * 2; }

/* The scale (`which` = 0) or the minimum (1) of one of Q4_K's eight groups. */
INLINE int q4_k_six_bits(const uint8_t *bytes, int which, int group) {
    if (group < 4) return bytes[4 * which + group] & 63;
    return (bytes[4 + group] >> 4 * which & 15) | bytes[4 * which + group - 4] >> 6 << 4;
}

INLINE float block_value(struct quantised t, int64_t block, int j) {
    switch (t.format.family) {
    case Q4_0: {
        const struct q4_0 *b = (const struct q4_0 *)t.codes + block;
        return half_value(b->d) * (float)(get_bits(b->q, halves_place(j), 4) - 8);
    }
    case Q4_1: {
        const struct q4_1 *b = (const struct q4_1 *)t.codes + block;
        return half_value(b->d) * (float)get_bits(b->q, halves_place(j), 4) + half_value(b->m);
    }
    case Q8_0: {
        const struct q8_0 *b = (const struct q8_0 *)t.codes + block;
        return half_value(b->d) * b->q[j];
    }
    case Q8_K: {
        const struct q8_k *b = (const struct q8_k *)t.codes + block;
        return b->d * b->q[j];
    }
    case Q4_K: {
        const struct q4_k *b = (const struct q4_k *)t.codes + block;
        float step = half_value(b->d) * (float)q4_k_six_bits(b->scales, 0, j / 32);
        float least = half_value(b->dmin) * (float)q4_k_six_bits(b->scales, 1, j / 32);
        return step * (float)get_bits(b->q, q4_k_place(j), 4) - least;
    }
    case Q6_K: {
        const struct q6_k *b = (const struct q6_k *)t.codes + block;
        int q = get_bits(b->low, q6_k_low(j), 4) | get_bits(b->high, q6_k_high(j), 2) << 4;
        return half_value(b->d) * b->scales[j / 16] * (float)(q - 32);
    }
    default: {
        const struct ggml_mx *b = (const struct ggml_mx *)t.codes + block;
        return e8m0_value(b->e) * code_value(E2M1, get_bits(b->q, halves_place(j), 4));
    }
    }
}

INLINE float value_at(struct quantised t, int64_t row, int64_t column) {
    struct quantised_format f = t.format;
    if (f.family >= Q4_0)
        return block_value(t, (row * t.columns + column) / f.columns, (int)(column % f.columns));
    float code = code_value(f.code, get_bits(t.codes, code_place(t, row, column), bits_of(f.code)));
    if (f.family == BARE) return code;
    int64_t index = scale_index(t, row, column);
    if (f.family == MX || f.family == MX_CEIL) return e8m0_value(((uint8_t *)t.scales)[index]) * code;
    if (f.family == ASYMMETRIC || f.family == GPTQ || f.family == AWQ) {
        int zero = get_bits(t.extra, zero_place(t, row, column), f.family == ASYMMETRIC ? 8 : 4);
        code -= (float)(zero + (f.family == GPTQ));
    }
    float value = (float)load_real(t.scale_dtype, t.scales, index) * code;
    return f.family == NV ? value * *(float *)t.extra : value;
}

#endif
