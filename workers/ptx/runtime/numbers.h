/* The arithmetic of one lane. What is common has no branch and no call, so that it is vectorised. */
#pragma once
#include "step.h"

enum { NEAREST, TO_ZERO, DOWN, UP, NEAREST_AWAY };

/* Floats and their bits. A NaN that arithmetic makes has the card's bits. */

INLINE float from_f32(u32 bits) { return (union { u32 b; float f; }){bits}.f; }
INLINE double from_f64(u64 bits) { return (union { u64 b; double f; }){bits}.f; }
INLINE u32 bits_of(float x) { return (union { float f; u32 b; }){x}.b; }
INLINE u64 to_f64(double x) { return (union { double f; u64 b; }){x}.b; }
INLINE u32 to_f32(float x) { return x != x ? 0x7fffffff : bits_of(x); }
INLINE float from_bf16(u32 bits) { return from_f32(bits << 16); }
INLINE float from_tf32(u32 bits) { return from_f32(bits & 0xffffe000); }

INLINE float from_f16(u32 bits) {
    u32 moved = (bits & 0x7fff) << 13, exponent = moved & 0x0f800000;
    u32 subnormal = bits_of(from_f32(moved + 0x38800000) - 0x1p-14f);
    u32 normal = moved + (exponent == 0x0f800000 ? 0x70000000 : 0x38000000);
    return from_f32((exponent ? normal : subnormal) | (bits & 0x8000) << 16);
}

INLINE u32 to_f16(float x) {
    u32 size = bits_of(x) & 0x7fffffff;
    u32 subnormal = bits_of(from_f32(size) + 0.5f) - 0x3f000000;
    u32 normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    u32 half = size >= 0x47800000 ? 0x7c00 : size < 0x38800000 ? subnormal : normal;
    return size > 0x7f800000 ? 0x7fff : half | (bits_of(x) >> 16 & 0x8000);
}

INLINE u32 to_bf16(float x) {
    return x != x ? 0x7fff : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
}

INLINE float from_e5m2(u32 bits) { return from_f16(bits << 8); }

INLINE float from_e4m3(u32 bits) {
    float scaled = from_f16((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
    return (bits & 0x7f) == 0x7f ? __builtin_nanf("") : scaled;
}

/* Rounds to any narrow format. `largest` is the bits of its largest finite value. */
static inline u32 narrow(double x, int exponent_bits, int fraction_bits, u32 largest, int mode,
                         int stays_finite) {
    u32 sign_bit = 1u << (exponent_bits + fraction_bits), sign = to_f64(x) >> 63 ? sign_bit : 0;
    if (x != x) return sign_bit - 1;
    if (__builtin_isinf(x)) return sign | (largest + !stays_finite);
    int lowest = 2 - (1 << (exponent_bits - 1)), exponent = (int)(to_f64(x) >> 52 & 0x7ff) - 1023;
    if (exponent < lowest) exponent = lowest;
    double units = __builtin_fabs(x) * from_f64((u64)(1023 + fraction_bits - exponent) << 52);
    int inwards = mode == TO_ZERO || mode == (sign ? UP : DOWN);
    units = mode == NEAREST        ? __builtin_rint(units)
            : mode == NEAREST_AWAY ? __builtin_round(units)
            : inwards              ? __builtin_floor(units)
                                   : __builtin_ceil(units);
    u64 size = ((u64)(exponent - lowest) << fraction_bits) + (u64)units;
    return sign | (size > largest ? largest + !(stays_finite || inwards) : (u32)size);
}

/* Rounding to odd keeps all that a later rounding to fewer bits needs. */

INLINE double odd_double(u64 size, int negative) {
    double x = size >> 53 ? (double)((size & ~0x7ffull) | (size & 0x7ff ? 0x800 : 0)) : size;
    return negative ? -x : x;
}

INLINE float odd_fma(float a, float b, float c) {
    double product = (double)a * b, sum = product + c, part = sum - product;
    double lost = (product - (sum - part)) + (c - part);
    float near = sum;
    double error = (sum - near) + lost;
    u32 bits = bits_of(near), side = (s32)__builtin_copysign(__builtin_fabs(error) > 0, error);
    u32 inexact = side & 1, too_large = inexact & (side ^ bits) >> 31;
    return from_f32((bits - too_large) | inexact);
}

/* Directed rounding of float and double is the processor's own. */
#ifdef __x86_64__
INLINE void set_rounding(int mode) {
    u32 control = 0x1f80 | (mode == TO_ZERO ? 3 : mode == DOWN ? 1 : mode == UP ? 2 : 0) << 13;
    __asm__ volatile("ldmxcsr %0" : : "m"(control) : "memory");
}
#else
#include <fenv.h>
INLINE void set_rounding(int mode) {
    static const int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    fesetround(modes[mode]);
}
#endif

INLINE u32 flush_f32(u32 bits) { return bits & 0x7f800000 ? bits : bits & 0x80000000; }
INLINE u32 flush_f16(u32 bits) { return bits & 0x7c00 ? bits : bits & 0x8000; }
INLINE u32 flush_bf16(u32 bits) { return bits & 0x7f80 ? bits : bits & 0x8000; }
INLINE u64 flush_f64(u64 bits) { return bits >> 52 & 0x7ff ? bits : bits & 1ull << 63; }

#define SATURATE(x) ({ __auto_type x_ = (x); x_ > 0 ? (x_ < 1 ? x_ : 1) : 0; })
#define RECTIFY(x) ({ __auto_type x_ = (x); x_ <= 0 ? 0 : x_; })

/* A NaN loses to a number, and -0 is less than +0. */
#define EXTREME(name, type, bits, from, beats, join) \
    INLINE type name(type a, type b) { \
        type tie = from(bits(a) join bits(b)), winner = ((a beats b) | (b != b)) ? a : b; \
        return a == b ? tie : winner; \
    }
EXTREME(min_float, float, bits_of, from_f32, <, |)
EXTREME(max_float, float, bits_of, from_f32, >, &)
EXTREME(min_double, double, to_f64, from_f64, <, |)
EXTREME(max_double, double, to_f64, from_f64, >, &)

/* `div.approx` multiplies by a reciprocal, which is zero for the largest divisors. */
INLINE float approximate_quotient(float a, float b) {
    return __builtin_fabsf(b) > 0x1p126f ? a * (0 / b) : a / b;
}

/* Within one unit in the last place. The polynomial is Taylor's, on [-1/2, 1/2]. */
INLINE float power_of_two(float x) {
    float bounded = x > -160 ? (x < 130 ? x : 130) : -160;
    float whole = (bounded + 0x1.8p23f) - 0x1.8p23f, f = bounded - whole;
    float p = 1.52527338e-5f;
    p = __builtin_fmaf(p, f, 1.54035304e-4f);
    p = __builtin_fmaf(p, f, 1.33335581e-3f);
    p = __builtin_fmaf(p, f, 9.61812911e-3f);
    p = __builtin_fmaf(p, f, 5.55041087e-2f);
    p = __builtin_fmaf(p, f, 2.40226507e-1f);
    p = __builtin_fmaf(p, f, 6.93147181e-1f);
    p = __builtin_fmaf(p, f, 1);
    s32 n = whole, half = n >> 1;
    p = p * from_f32((u32)(half + 127) << 23) * from_f32((u32)(n - half + 127) << 23);
    return x != x ? x : p;
}

/* Integers. */

INLINE s64 clamp(s64 x, s64 low, s64 high) { return x < low ? low : x > high ? high : x; }
INLINE u64 low_bits(u32 count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

INLINE u64 reverse_bits(u64 x) {
    x = (x & 0x5555555555555555) << 1 | (x >> 1 & 0x5555555555555555);
    x = (x & 0x3333333333333333) << 2 | (x >> 2 & 0x3333333333333333);
    return __builtin_bswap64((x & 0x0f0f0f0f0f0f0f0f) << 4 | (x >> 4 & 0x0f0f0f0f0f0f0f0f));
}

/* `x` is extended to 64 bits as its type says. */
INLINE u64 extract_bits(u64 x, u32 start, u32 length, int is_signed) {
    u64 moved = is_signed ? (u64)((s64)x >> (start < 63 ? start : 63)) : start < 64 ? x >> start : 0;
    u64 sign = is_signed && length ? moved >> (length < 64 ? length - 1 : 63) & 1 : 0;
    return (moved & low_bits(length)) | (-sign & ~low_bits(length));
}

/* The same for a word, which Triton's addresses use. */
INLINE u32 extract_from_word(u32 x, u32 start, u32 length, int is_signed) {
    u32 from = start < 31 ? start : 31, end = start + length < 32 ? start + length : 32;
    u32 top = x << (32 - end) % 32, down = (32 - end + from) % 32;
    u32 is_some = length > 0 && (is_signed || start < 32);
    return (is_signed ? (u32)((s32)top >> down) : top >> down) & -is_some;
}

INLINE u64 insert_bits(u64 field, u64 x, u32 start, u32 length) {
    u64 place = start < 64 ? low_bits(length) << start : 0;
    return (x & ~place) | (field << (start & 63) & place);
}

INLINE u32 pick_byte(u32 a, u32 b, u32 selector) {
    u32 byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 0xff;
    return selector & 8 ? (byte >> 7) * 0xff : byte;
}

INLINE u32 permute(u32 a, u32 b, u32 c) {
    return pick_byte(a, b, c) | pick_byte(a, b, c >> 4) << 8 | pick_byte(a, b, c >> 8) << 16 |
           pick_byte(a, b, c >> 12) << 24;
}

INLINE u32 look_up(u32 a, u32 b, u32 c, u32 table) {
#define ROW(n) (-(table >> n & 1) & (n & 4 ? a : ~a) & (n & 2 ? b : ~b) & (n & 1 ? c : ~c))
    return ROW(0) | ROW(1) | ROW(2) | ROW(3) | ROW(4) | ROW(5) | ROW(6) | ROW(7);
#undef ROW
}

static inline u32 nth_set_bit(u32 bits, u32 base, s32 offset) {
    if (!offset) return base < 32 && bits >> base & 1 ? base : ~0u;
    s32 direction = offset > 0 ? 1 : -1;
    for (u32 at = base; at < 32; at += direction)
        if (bits >> at & 1 && !(offset -= direction)) return at;
    return ~0u;
}
