/* Loads and stores for every dtype, shared by the C kernels of the catalogue.
 *
 *     void twice(const X_DTYPE *x, Y_DTYPE *y, int64_t n) {
 *         for (int64_t i = 0; i < n; i++) STORE(Y, y, i, 2 * LOAD(X, x, i));
 *     }
 *
 * The first argument is the tensor's name in capitals. It picks that tensor's dtype, which the C
 * type alone cannot: both float8 types and uint8 are `uint8_t`. LOAD and STORE deal in `real`, and
 * round to nearest even. LOAD_INT and STORE_INT deal in `int64_t`, and wrap. With <tgmath.h>,
 * `exp(value)` is `expf` where `real` is float.
 */
#ifndef ELEMENT_H
#define ELEMENT_H

#include <stdint.h>
#include <string.h>
#include <tgmath.h>

#if DTYPE_FLOAT64 || Y_DTYPE_FLOAT64
typedef double real;
#else
typedef float real;
#endif

#define INLINE static inline __attribute__((always_inline))

enum dtype { F16 = 1, BF16, F32, F64, E4M3, E5M2, I8, I16, I32, I64, U8, BOOL };

/* IS_ONE(NAME) is 1 if NAME is defined as 1, and 0 if it is undefined. */
#define IS_ONE(name) IS_ONE_EXPANDED(name)
#define IS_ONE_EXPANDED(value) SECOND_OF(COMMA_IF_##value 1, 0, 0)
#define COMMA_IF_1 0,
#define SECOND_OF(...) SECOND(__VA_ARGS__)
#define SECOND(first, second, ...) second

#define DTYPE_OF(T)                                                                              \
    ((enum dtype)(F16 * IS_ONE(T##_DTYPE_FLOAT16) + BF16 * IS_ONE(T##_DTYPE_BFLOAT16) +          \
                  F32 * IS_ONE(T##_DTYPE_FLOAT32) + F64 * IS_ONE(T##_DTYPE_FLOAT64) +            \
                  E4M3 * IS_ONE(T##_DTYPE_FLOAT8_E4M3FN) + E5M2 * IS_ONE(T##_DTYPE_FLOAT8_E5M2) + \
                  I8 * IS_ONE(T##_DTYPE_INT8) + I16 * IS_ONE(T##_DTYPE_INT16) +                  \
                  I32 * IS_ONE(T##_DTYPE_INT32) + I64 * IS_ONE(T##_DTYPE_INT64) +                \
                  U8 * IS_ONE(T##_DTYPE_UINT8) + BOOL * IS_ONE(T##_DTYPE_BOOL)))
#define IS_INTEGER(T) (DTYPE_OF(T) >= I8)

#define LOAD(T, tensor, i) load_real(DTYPE_OF(T), tensor, i)
#define STORE(T, tensor, i, value) store_real(DTYPE_OF(T), tensor, i, value)
#define LOAD_INT(T, tensor, i) load_integer(DTYPE_OF(T), tensor, i)
#define STORE_INT(T, tensor, i, value) store_integer(DTYPE_OF(T), tensor, i, value)

/* A float of at most 16 bits. One with no infinity has a single NaN, where all bits are set. */
struct format {
    int exponent_bits, fraction_bits, has_infinity;
};

INLINE struct format format_of(enum dtype dtype) {
    if (dtype == F16) return (struct format){5, 10, 1};
    if (dtype == BF16) return (struct format){8, 7, 1};
    return dtype == E5M2 ? (struct format){5, 2, 1} : (struct format){4, 3, 0};
}

INLINE double power_of_two(int exponent) {
    uint64_t bits = (uint64_t)(exponent + 1023) << 52;
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float decode_float(struct format f, uint32_t bits) {
    int width = f.exponent_bits + f.fraction_bits, bias = (1 << (f.exponent_bits - 1)) - 1;
    uint32_t all = (1u << width) - 1, one = 1u << f.fraction_bits, magnitude = bits & all;
    uint32_t exponent = magnitude >> f.fraction_bits, fraction = magnitude & (one - 1);
    uint32_t significand = exponent ? one + fraction : 2 * fraction;
    double value = significand * power_of_two((int)exponent - bias - f.fraction_bits);
    if (f.has_infinity ? magnitude > all - one : magnitude == all) value = fraction ? NAN : INFINITY;
    return (float)(value * (1 - 2 * (int)(bits >> width)));
}

INLINE uint32_t encode_float(struct format f, double value) {
    int width = f.exponent_bits + f.fraction_bits, bias = (1 << (f.exponent_bits - 1)) - 1;
    uint32_t all = (1u << width) - 1;
    uint32_t overflow = f.has_infinity ? all + 1 - (1u << f.fraction_bits) : all;
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint32_t sign = (uint32_t)(bits >> 63) << width;
    int exponent = (int)(bits >> 52 & 0x7ff) - 1023;
    if (isnan(value)) return sign | all;
    if (exponent > bias + 1) return sign | overflow;
    if (exponent < 1 - bias) exponent = 1 - bias;
    /* Adding 2^52 makes the processor round to a whole number, which is left in the low bits. */
    double steps = fabs(value) * power_of_two(f.fraction_bits - exponent) + 0x1p52;
    memcpy(&bits, &steps, sizeof bits);
    uint32_t magnitude = ((uint32_t)(exponent + bias - 1) << f.fraction_bits) + (uint32_t)bits;
    return sign | (magnitude < overflow ? magnitude : overflow);
}

INLINE int64_t load_integer(enum dtype dtype, const void *tensor, int64_t i) {
    switch (dtype) {
    case I8: return ((const int8_t *)tensor)[i];
    case I16: return ((const int16_t *)tensor)[i];
    case I32: return ((const int32_t *)tensor)[i];
    case I64: return ((const int64_t *)tensor)[i];
    default: return ((const uint8_t *)tensor)[i];
    }
}

INLINE void store_integer(enum dtype dtype, void *tensor, int64_t i, int64_t value) {
    switch (dtype) {
    case I16: ((int16_t *)tensor)[i] = (int16_t)value; break;
    case I32: ((int32_t *)tensor)[i] = (int32_t)value; break;
    case I64: ((int64_t *)tensor)[i] = value; break;
    case BOOL: ((uint8_t *)tensor)[i] = value != 0; break;
    default: ((uint8_t *)tensor)[i] = (uint8_t)value;
    }
}

INLINE real load_real(enum dtype dtype, const void *tensor, int64_t i) {
    switch (dtype) {
    case F32: return ((const float *)tensor)[i];
    case F64: return (real)((const double *)tensor)[i];
    case F16:
    case BF16: return decode_float(format_of(dtype), ((const uint16_t *)tensor)[i]);
    case E4M3:
    case E5M2: return decode_float(format_of(dtype), ((const uint8_t *)tensor)[i]);
    default: return (real)load_integer(dtype, tensor, i);
    }
}

INLINE void store_real(enum dtype dtype, void *tensor, int64_t i, double value) {
    switch (dtype) {
    case F32: ((float *)tensor)[i] = (float)value; break;
    case F64: ((double *)tensor)[i] = value; break;
    case F16:
    case BF16: ((uint16_t *)tensor)[i] = (uint16_t)encode_float(format_of(dtype), value); break;
    case E4M3:
    case E5M2: ((uint8_t *)tensor)[i] = (uint8_t)encode_float(format_of(dtype), value); break;
    case BOOL: store_integer(dtype, tensor, i, value != 0); break;
    default: store_integer(dtype, tensor, i, (int64_t)value);
    }
}

#endif
