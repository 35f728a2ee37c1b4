/* The kernels in this folder are both OpenCL C and CUDA C++, through a few words that each
 * language's dialect header defines.
 *
 * `load` and `store` convert between DTYPE and `real`, the type to compute in. THREAD is the index
 * in a one-dimensional grid, BLOCK_X that of the block, and LANE_X that within the block.
 */
#ifndef DEVICE_H
#define DEVICE_H

#if DTYPE_FLOAT64
typedef double real;
#else
typedef float real;
#endif

#ifdef __OPENCL_VERSION__
#include "../opencl/dialect.h"
#else
#include "../cuda/dialect.cuh"
#endif

#define INPUT GLOBAL const DTYPE *
#define OUTPUT GLOBAL DTYPE *

/* Unlike fmax, it keeps a NaN. */
FUNCTION real larger(real a, real b) { return a > b || isnan(a) ? a : b; }

FUNCTION real logistic(real x) {
    real small = exp(-fabs(x));
    return (x < 0 ? small : 1) / (1 + small);
}

#endif
