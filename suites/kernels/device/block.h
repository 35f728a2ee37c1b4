/* Reductions in shared memory over a block of BLOCK threads, which is a power of two.
 *
 * Every thread of the block must call them, and each gets the result.
 */
#ifndef BLOCK_H
#define BLOCK_H

#include "device.h"

#define SCRATCH SHARED_POINTER real *

/* The indices below `count` that fall to this thread. */
#define FOR_MY(index, count) for (int64_t index = LANE_X; index < (count); index += BLOCK)

#define BLOCK_REDUCTION(name, combined)                        \
    FUNCTION real name(real value, SCRATCH scratch) {          \
        scratch[LANE_X] = value;                               \
        SYNC();                                                \
        for (int step = BLOCK / 2; step > 0; step /= 2) {      \
            if (LANE_X < step) {                               \
                real a = scratch[LANE_X];                      \
                real b = scratch[LANE_X + step];               \
                scratch[LANE_X] = combined;                    \
            }                                                  \
            SYNC();                                            \
        }                                                      \
        value = scratch[0];                                    \
        SYNC(); /* Before the next reduction overwrites it. */ \
        return value;                                          \
    }

BLOCK_REDUCTION(block_sum, a + b)
BLOCK_REDUCTION(block_max, larger(a, b))

/* Of the `count` elements that lie `stride` apart from `x` on. */
FUNCTION real sum_of(INPUT x, int64_t count, int64_t stride, SCRATCH scratch) {
    real sum = 0;
    FOR_MY(j, count) sum += load(x, j * stride);
    return block_sum(sum, scratch);
}

FUNCTION real max_of(INPUT x, int64_t count, int64_t stride, SCRATCH scratch) {
    real max = -INFINITY;
    FOR_MY(j, count) max = larger(load(x, j * stride), max);
    return block_max(max, scratch);
}

FUNCTION real squares_of(INPUT x, int64_t count, int64_t stride, real centre, SCRATCH scratch) {
    real sum = 0;
    FOR_MY(j, count) {
        real deviation = load(x, j * stride) - centre;
        sum += deviation * deviation;
    }
    return block_sum(sum, scratch);
}

FUNCTION real exps_of(INPUT x, int64_t count, int64_t stride, real shift, SCRATCH scratch) {
    real sum = 0;
    FOR_MY(j, count) sum += exp(load(x, j * stride) - shift);
    return block_sum(sum, scratch);
}

#endif
