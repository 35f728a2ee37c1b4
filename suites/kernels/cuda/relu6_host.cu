// relu6 behind a host function, which nvcc builds and which chooses its own launch.

#include <algorithm>

static __global__ void clamp(const DTYPE *x, DTYPE *y, int64_t n) {
    int64_t threads = (int64_t)gridDim.x * blockDim.x;
    for (int64_t i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x; i < n; i += threads) {
        float value = float(x[i]);
        y[i] = DTYPE(value < 0 ? 0 : value > 6 ? 6 : value);
    }
}

extern "C" void relu6(const DTYPE *x, DTYPE *y, int64_t n) {
    if (n > 0) clamp<<<std::min<int64_t>((n + 255) / 256, 4096), 256>>>(x, y, n);
}
