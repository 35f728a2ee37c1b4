// What nvcc gives the host code of a .cu file, for the C++ compiler that gets it instead.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <math.h>

#undef __global__
#define __global__ static_assert(false, "a kernel that was not split from its host code");
#undef __launch_bounds__
#define __launch_bounds__(...)

extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block = 1, size_t shared = 0,
                                                cudaStream_t stream = 0);
extern "C" int orchestrate_alias(const void *variable, const void *registered);

#define ORCHESTRATE_PAIR(Result, A, B)                                        \
    inline Result min(A a, B b) { return std::min<Result>(a, b); }            \
    inline Result max(A a, B b) { return std::max<Result>(a, b); }
#define ORCHESTRATE_INTEGERS(T)                                               \
    ORCHESTRATE_PAIR(T, T, T) ORCHESTRATE_PAIR(unsigned T, unsigned T, unsigned T) \
    ORCHESTRATE_PAIR(unsigned T, T, unsigned T) ORCHESTRATE_PAIR(unsigned T, unsigned T, T)
#define ORCHESTRATE_REALS(Result, A, B)                                       \
    inline Result min(A a, B b) { return fmin(a, b); }                        \
    inline Result max(A a, B b) { return fmax(a, b); }
ORCHESTRATE_INTEGERS(int)
ORCHESTRATE_INTEGERS(long)
ORCHESTRATE_INTEGERS(long long)
ORCHESTRATE_REALS(float, float, float)
ORCHESTRATE_REALS(double, double, double)
ORCHESTRATE_REALS(double, float, double)
ORCHESTRATE_REALS(double, double, float)

inline float rsqrtf(float x) { return 1 / sqrtf(x); }

// The wrappers that cuda_runtime.h has only for nvcc.
template <class T> cudaError_t cudaFuncSetAttribute(T *kernel, cudaFuncAttribute which, int value) {
    return cudaFuncSetAttribute((const void *)kernel, which, value);
}
template <class T> cudaError_t cudaFuncSetCacheConfig(T *kernel, cudaFuncCache which) {
    return cudaFuncSetCacheConfig((const void *)kernel, which);
}
template <class T>
cudaError_t cudaMemcpyToSymbolAsync(const T &to, const void *from, size_t size, size_t at = 0,
                                    cudaMemcpyKind kind = cudaMemcpyHostToDevice,
                                    cudaStream_t stream = 0) {
    return cudaMemcpyToSymbolAsync((const void *)&to, from, size, at, kind, stream);
}
template <class T>
cudaError_t cudaMemcpyToSymbol(const T &to, const void *from, size_t size, size_t at = 0,
                               cudaMemcpyKind kind = cudaMemcpyHostToDevice) {
    return cudaMemcpyToSymbol((const void *)&to, from, size, at, kind);
}

// Torch declares this only for nvcc.
namespace torch::headeronly {
template <class T> struct RestrictPtrTraits {
    typedef T *__restrict__ PtrType;
};
}  // namespace torch::headeronly
namespace at {
using torch::headeronly::RestrictPtrTraits;
}
