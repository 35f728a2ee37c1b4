/* relu6 with planted faults, as C, OpenCL C and CUDA C++. Each body is one thread's work. */

#if defined(__OPENCL_VERSION__)
#define KERNEL(name, body)                                                \
    __kernel void name(__global float *x, __global float *y, long n) {    \
        long i = get_global_id(0);                                        \
        body                                                              \
    }
#define VOLATILE volatile __global
#elif defined(__CUDACC__)
#define KERNEL(name, body)                                                \
    extern "C" __global__ void name(float *x, float *y, long n) {         \
        long i = (long)blockIdx.x * blockDim.x + threadIdx.x;             \
        body                                                              \
    }
#define VOLATILE volatile
#else
#define KERNEL(name, body)                                                \
    void name(float *x, float *y, long n) {                               \
        for (long i = 0; i < (n + 31) / 32 * 32; i++) { body }            \
    }
#define VOLATILE volatile
#endif

#define RELU6(v) ((v) < 0 ? 0 : (v) > 6 ? 6 : (v))
#define RIGHT if (i < n) y[i] = RELU6(x[i]);

KERNEL(right, RIGHT)
KERNEL(drops_the_tail, if (i < n / 4 * 4) y[i] = RELU6(x[i]);)
KERNEL(no_clamp_in_the_tail, if (i < n) y[i] = i < n / 4 * 4 || x[i] < 0 ? RELU6(x[i]) : x[i];)
KERNEL(has_no_guard, y[i] = RELU6(x[i]);)
KERNEL(writes_past_the_end, RIGHT if (i == n - 1) y[n] = 0;)
KERNEL(writes_before_the_start, RIGHT if (i == 0) y[-1] = 0;)
KERNEL(reads_past_the_end, if (i < n) y[i] = RELU6(x[i]) + (i == n - 1 ? 0 * x[n] : 0);)
KERNEL(reads_before_the_start, if (i < n) y[i] = RELU6(x[i]) + (i == 0 ? 0 * x[-1] : 0);)
/* PoCL drops a read that is only cast to void, even a volatile one. */
KERNEL(reads_and_discards, RIGHT if (i == 0) { volatile float unused = x[n]; (void)unused; })
KERNEL(reads_before_and_discards, RIGHT if (i == 0) { volatile float unused = x[-1]; (void)unused; })
KERNEL(changes_its_input, if (i < n) x[i] = y[i] = RELU6(x[i]);)
KERNEL(adds_to_its_output, if (i < n) y[i] += RELU6(x[i]);)
KERNEL(strays_at_17, RIGHT if (n == 17) y[1L << 44] = 0;)
KERNEL(hangs_at_17, RIGHT while (n == 17 && i == 0) *(VOLATILE float *)y = 0;)
