/* The conformance test's kernels, as C, OpenCL C and CUDA C++. */

#if defined(__OPENCL_VERSION__)
#define KERNEL __kernel void
#define TENSOR __global float *
#define EACH(i, count) for (long i = get_global_id(0); i < (count); i = (count))
#elif defined(__CUDACC__)
#define KERNEL extern "C" __global__ void
#define TENSOR float *
#define EACH(i, count) \
    for (long i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i = (count))
#else
#include <math.h>
#define KERNEL void
#define TENSOR float *
#define EACH(i, count) for (long i = 0; i < (count); i++)
#endif

KERNEL relu6(TENSOR x, TENSOR y, long n) { EACH(i, n) y[i] = x[i] < 0 ? 0 : x[i] > 6 ? 6 : x[i]; }

KERNEL unclamped(TENSOR x, TENSOR y, long n) { EACH(i, n) y[i] = x[i] < 0 ? 0 : x[i]; }

KERNEL gradient(TENSOR x, TENSOR dy, TENSOR dx, long n) {
    EACH(i, n) dx[i] = x[i] > 0 && x[i] < 6 ? dy[i] : 0;
}

KERNEL ungated(TENSOR x, TENSOR dy, TENSOR dx, long n) { EACH(i, n) dx[i] = dy[i]; }

KERNEL rms_norm(TENSOR x, TENSOR weight, TENSOR y, long m, long k, double eps) {
    EACH(i, m * k) {
        double squares = 0;
        for (long j = i - i % k; j < i - i % k + k; j++) squares += (double)x[j] * x[j];
        y[i] = x[i] / sqrt(squares / k + eps) * weight[i % k];
    }
}

KERNEL dies_at_17(TENSOR x, TENSOR y, long n) {
    EACH(i, n) y[n == 17 ? 1L << 44 : i] = x[i] < 0 ? 0 : x[i] > 6 ? 6 : x[i];
}
