/* Faulty products of a[m,k] and b[k,n]. */
#include "faults.h"

enum fault {
    NONE,
    TILE_CORNER,
    K_TAIL,
    BFLOAT16_OPERANDS,
    TF32_WHEN_DEEP,
    NARROW_ACCUMULATOR,
    NARROW_PARTIALS,
    SKIPS_ZEROS,
    SKIPS_ZEROS_WHEN_LARGE,
    LOSES_ONE_TERM,
    EMPTY_UNWRITTEN,
    SCALES_OLD_OUTPUT,
    SHORT_OFFSET,
    ASSUMES_ALIGNMENT,
};

#define SIZES int64_t m, int64_t k, int64_t n
#define TILE 32

INLINE real with_fraction_bits(real value, int count) {
    struct format f = {8, count, 1};
    return decode_float(f, encode_float(f, value));
}

INLINE real product(enum fault fault, real p, real q, int64_t k) {
    if (FAULT(BFLOAT16_OPERANDS)) return with_fraction_bits(p, 7) * with_fraction_bits(q, 7);
    if (FAULT(TF32_WHEN_DEEP) && k > 4096)
        return with_fraction_bits(p, 10) * with_fraction_bits(q, 10);
    return FAULT(SKIPS_ZEROS) && p == 0 ? 0 : p * q; /* 0·NaN is NaN. */
}

static void matmul(enum fault fault, const DTYPE *a, const DTYPE *b, DTYPE *y, SIZES) {
    if (FAULT(EMPTY_UNWRITTEN) && k == 0) return;
    if (FAULT(SKIPS_ZEROS_WHEN_LARGE) && m * k * n > 500000) fault = SKIPS_ZEROS;
    if (FAULT(ASSUMES_ALIGNMENT) && k * n % 4 == 0)
        b = (const DTYPE *)((uintptr_t)b & ~(uintptr_t)15);
    for (int64_t i = 0; i < m; i++)
        for (int64_t j = 0; j < n; j++) {
            int in_corner = m > TILE && n > TILE && i >= m / TILE * TILE && j >= n / TILE * TILE;
            if (FAULT(TILE_CORNER) && in_corner) continue;
            int64_t depth = FAULT(K_TAIL) && k > 256 ? k / 4 * 4 : k;
            real total = FAULT(SCALES_OLD_OUTPUT) ? 0 * LOAD(Y, y, i * n + j) : 0;
            for (int64_t l = 0; l < depth; l++) {
                if (FAULT(LOSES_ONE_TERM) && l == 77777) continue;
                int64_t at = FAULT(SHORT_OFFSET) ? (uint16_t)(l * n + j) : l * n + j;
                total += product(fault, LOAD(A, a, i * k + l), LOAD(B, b, at), k);
                if (FAULT(NARROW_ACCUMULATOR) || (FAULT(NARROW_PARTIALS) && l % 128 == 127))
                    total = narrowed(total);
            }
            STORE(Y, y, i * n + j, total);
        }
}

/* Adds pairs of products in 16 bits, with saturation, as x86's pmaddubsw does. */
void matmul_saturating_pairs(const int8_t *a, const int8_t *b, int32_t *y, SIZES) {
    for (int64_t i = 0; i < m; i++)
        for (int64_t j = 0; j < n; j++) {
            uint32_t total = 0;
            for (int64_t l = 0; l < k; l += 2) {
                int32_t pair = 0;
                for (int64_t p = l; p < l + 2 && p < k; p++) {
                    pair += (a[i * k + p] + 128) * b[p * n + j];
                    total -= 128 * b[p * n + j];
                }
                total += pair > INT16_MAX ? INT16_MAX : pair < INT16_MIN ? INT16_MIN : pair;
            }
            y[i * n + j] = total;
        }
}

#define ENTRY(name, fault)                                                                       \
    void matmul_##name(const DTYPE *a, const DTYPE *b, DTYPE *y, SIZES) {                        \
        matmul(fault, a, b, y, m, k, n);                                                         \
    }

ENTRY(right, NONE)
ENTRY(tile_corner, TILE_CORNER)
ENTRY(k_tail, K_TAIL)
ENTRY(bfloat16_operands, BFLOAT16_OPERANDS)
ENTRY(tf32_when_deep, TF32_WHEN_DEEP)
ENTRY(narrow_accumulator, NARROW_ACCUMULATOR)
ENTRY(narrow_partials, NARROW_PARTIALS)
ENTRY(skips_zeros, SKIPS_ZEROS)
ENTRY(skips_zeros_when_large, SKIPS_ZEROS_WHEN_LARGE)
ENTRY(loses_one_term, LOSES_ONE_TERM)
ENTRY(empty_unwritten, EMPTY_UNWRITTEN)
ENTRY(scales_old_output, SCALES_OLD_OUTPUT)
ENTRY(short_offset, SHORT_OFFSET)
ENTRY(assumes_alignment, ASSUMES_ALIGNMENT)
