/* Arithmetic for ops that take floats and integers alike. Unsigned, so that integers wrap. */
#ifndef ACCUMULATOR_H
#define ACCUMULATOR_H

#include <stdlib.h>

#include "element.h"

#if Y_DTYPE_INT8 || Y_DTYPE_INT16 || Y_DTYPE_INT32 || Y_DTYPE_INT64 || Y_DTYPE_UINT8
typedef uint64_t accumulator;
#define GET(T, tensor, i) ((accumulator)LOAD_INT(T, tensor, i))
#define PUT(T, tensor, i, value) STORE_INT(T, tensor, i, (int64_t)(value))
#else
typedef real accumulator;
#define GET LOAD
#define PUT STORE
#endif

#define EACH(i, rows, j, columns)                                                                \
    for (int64_t i = 0; i < (rows); i++)                                                         \
        for (int64_t j = 0; j < (columns); j++)

/* For outputs that are added to from many places: a 16-bit tensor is no place to keep a sum. */
INLINE accumulator *new_sums(int64_t count) { return calloc(count + 1, sizeof(accumulator)); }

#define STORE_AND_FREE(T, tensor, sums, count)                                                   \
    do {                                                                                         \
        for (int64_t at = 0; at < (count); at++) PUT(T, tensor, at, (sums)[at]);                 \
        free(sums);                                                                              \
    } while (0)

#endif
