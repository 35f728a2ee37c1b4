// What CUDA C++ offers beyond arithmetic: calls, variables, printf, libm and wmma.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

#define KERNEL extern "C" __global__ void

struct Pair {
    double sum;
    short depth[3];
};

__device__ __noinline__ Pair fibonacci(Pair p, int n) {
    if (n < 2) return Pair{double(n), {p.depth[0], 0, 0}};
    p.depth[0]++;
    Pair a = fibonacci(p, n - 1), b = fibonacci(p, n - 2);
    a.sum += b.sum;
    return a;
}

__device__ int twice(int x) { return 2 * x; }
__device__ int square(int x) { return x * x; }
__device__ int (*functions[])(int) = {twice, square};
__constant__ int offsets[2] = {100, 200};

struct Shape {
    __device__ virtual int corners() const = 0;
};
struct Triangle : Shape {
    __device__ int corners() const override { return 3; }
};
struct Square : Shape {
    __device__ int corners() const override { return 4; }
};
__device__ __noinline__ int corners(const Shape &shape) { return shape.corners(); }

KERNEL calls(const __grid_constant__ Pair start, int *y) {
    int t = threadIdx.x;
    Pair p = fibonacci(start, t % 10);
    Triangle triangle;
    Square box;
    y[4 * t] = p.sum;
    y[4 * t + 1] = p.depth[0] + start.depth[t % 3];
    y[4 * t + 2] = functions[t % 2](t) + offsets[t / 16];
    y[4 * t + 3] = t % 3 ? corners(triangle) : corners(box);
}

KERNEL prints() {
    printf("%d %5.2f %s %llu %c %#x %*d %hd%%\n", -1, 2.5f, "text", 1ull << 40, 'q', 255, 3, 7, (short)-2);
}

KERNEL heap(int *y) {
    int t = threadIdx.x, *own = (int *)malloc((t + 1) * sizeof(int));
    for (int i = 0; i <= t; i++) own[i] = i;
    for (int i = 0; i <= t; i++) y[t] += ((volatile int *)own)[i];
    free(own);
}

#define EACH_FUNCTION(F) F(exp) F(log) F(sin) F(tan) F(erf) F(tanh) F(lgamma) F(cbrt) F(asinh) F(expm1)
KERNEL maths(const double *x, double *doubles, float *floats) {
    int at = threadIdx.x;
#define BOTH(f) doubles[at] = f(x[threadIdx.x]), floats[at] = f(float(x[threadIdx.x])), at += blockDim.x;
    EACH_FUNCTION(BOTH)
}

using namespace nvcuda::wmma;
template <int M, int N, int K, class In, class Sum, class LayoutA, class LayoutB, class Stored>
__device__ void multiply(const Stored *a, const Stored *b, Sum *c, layout_t layout) {
    fragment<matrix_a, M, N, K, In, LayoutA> fa;
    fragment<matrix_b, M, N, K, In, LayoutB> fb;
    fragment<accumulator, M, N, K, Sum> fc;
    load_matrix_sync(fa, a, 48);
    load_matrix_sync(fb, b, 48);
    load_matrix_sync(fc, c, 48, layout);
    mma_sync(fc, fa, fb, fc);
    store_matrix_sync(c, fc, 48, layout);
}
#define PRODUCT(name, M, N, K, In, Stored, Sum) \
    KERNEL wmma_##name##_##M##_##N##_##K##_row(const Stored *a, const Stored *b, Sum *c) { \
        multiply<M, N, K, In, Sum, row_major, row_major>(a, b, c, mem_row_major); \
    } \
    KERNEL wmma_##name##_##M##_##N##_##K##_col(const Stored *a, const Stored *b, Sum *c) { \
        multiply<M, N, K, In, Sum, col_major, col_major>(a, b, c, mem_col_major); \
    }
#define SHAPES(name, In, Sum) \
    PRODUCT(name, 16, 16, 16, In, In, Sum) \
    PRODUCT(name, 32, 8, 16, In, In, Sum) \
    PRODUCT(name, 8, 32, 16, In, In, Sum)
SHAPES(float16_float16, half, half)
SHAPES(float16_float32, half, float)
SHAPES(bfloat16_float32, __nv_bfloat16, float)
SHAPES(int8_int32, signed char, int)
PRODUCT(float32_float32, 16, 16, 8, precision::tf32, float, float)
PRODUCT(float64_float64, 8, 8, 4, double, double, double)
