// Softmax by a template: a warp per row, reducing through shuffles.

constexpr int WARP = 32;
constexpr unsigned EVERY_LANE = 0xffffffffu;

template <typename T> __global__ void softmax(const T *x, T *y, int64_t m, int64_t k) {
    int64_t row = (int64_t)blockIdx.x * blockDim.y + threadIdx.y;
    if (row >= m) return;  // The whole warp leaves together.
    x += row * k;
    y += row * k;

    float largest = -INFINITY, sum = 0;
    for (int64_t j = threadIdx.x; j < k; j += WARP) largest = fmaxf(largest, float(x[j]));
    for (int mask = WARP / 2; mask > 0; mask /= 2)
        largest = fmaxf(largest, __shfl_xor_sync(EVERY_LANE, largest, mask));

    for (int64_t j = threadIdx.x; j < k; j += WARP) sum += expf(float(x[j]) - largest);
    for (int mask = WARP / 2; mask > 0; mask /= 2) sum += __shfl_xor_sync(EVERY_LANE, sum, mask);

    for (int64_t j = threadIdx.x; j < k; j += WARP) y[j] = T(expf(float(x[j]) - largest) / sum);
}
