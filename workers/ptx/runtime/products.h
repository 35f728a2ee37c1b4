/* The products of `mma`. Lane 4g + t holds elements of row g of A, C and D, and of column g of B. */
#pragma once
#include "numbers.h"

/* Adds A B to `sum`, which has `halves` times 8 rows of 8 columns. `a` and `b` are the elements as
   the lanes hold them: `a[part][half][lane]` goes with `b[part][lane]`. */
#define DEFINE_PRODUCT(name, type, term) \
    INLINE void name(int parts, int halves, const type *a, const type *b, type *sum) { \
        typedef type Row __attribute__((vector_size(8 * sizeof(type)))); \
        Row columns[parts * 4]; \
        for (int part = 0; part < parts; part++) \
            for (int n = 0; n < 8; n++) \
                for (int t = 0; t < 4; t++) \
                    ((type *)columns)[(4 * part + t) * 8 + n] = b[32 * part + 4 * n + t]; \
        for (int half = 0; half < halves; half++) { \
            Row rows[8]; \
            __builtin_memcpy(rows, sum + 64 * half, sizeof rows); \
            for (int k = 0; k < 4 * parts; k++) { \
                const type *lanes = a + (k / 4 * halves + half) * 32 + k % 4; \
                Row y = columns[k]; \
                _Pragma("GCC unroll 8") for (int g = 0; g < 8; g++) { \
                    type x = lanes[4 * g]; \
                    term; \
                } \
            } \
            __builtin_memcpy(sum + 64 * half, rows, sizeof rows); \
        } \
    }

#define BY_COLUMN(value) for (int n = 0; n < 8; n++) rows[g][n] = value
DEFINE_PRODUCT(product_float, float, rows[g] += x * y)
DEFINE_PRODUCT(product_s32, s32, rows[g] += x * y)
DEFINE_PRODUCT(product_double, double, BY_COLUMN(__builtin_fma(x, y[n], rows[g][n])))
DEFINE_PRODUCT(product_and, s32, BY_COLUMN(rows[g][n] + __builtin_popcount(x & y[n])))
DEFINE_PRODUCT(product_xor, s32, BY_COLUMN(rows[g][n] + __builtin_popcount(x ^ y[n])))

INLINE void quad_products(float a[4][8][4], float b[4][8][4], float sum[4][8][8]) {
    for (int q = 0; q < 4; q++)
        for (int m = 0; m < 8; m++)
            for (int n = 0; n < 8; n++)
                for (int k = 0; k < 4; k++) sum[q][m][n] += a[q][m][k] * b[q][n][k];
}
