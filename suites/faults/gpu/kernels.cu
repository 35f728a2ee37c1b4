// Each kernel has one planted fault. Most give the right answer on a card nearly every time.
#define BLOCK 64

// A block per row. The barrier inside the loop is missing.
__global__ void sum_drops_barrier(const float *x, float *y, int64_t m, int64_t k, int64_t n) {
    __shared__ float partial[BLOCK];
    const float *row = x + blockIdx.x / n * k * n + blockIdx.x % n;
    float sum = 0;
    for (int64_t j = threadIdx.x; j < k; j += BLOCK) sum += row[j * n];
    partial[threadIdx.x] = sum;
    __syncthreads();
    for (int step = BLOCK / 2; step > 0; step /= 2)
        if (threadIdx.x < step) partial[threadIdx.x] += partial[threadIdx.x + step];
    if (threadIdx.x == 0) y[blockIdx.x] = partial[0];
}

// Threads past the end of a short row leave their slot unwritten. A card often has zeros there.
__global__ void sum_trusts_shared(const float *x, float *y, int64_t m, int64_t k, int64_t n) {
    __shared__ float partial[BLOCK];
    const float *row = x + blockIdx.x / n * k * n + blockIdx.x % n;
    float sum = 0;
    for (int64_t j = threadIdx.x; j < k; j += BLOCK) sum += row[j * n];
    if (threadIdx.x < k) partial[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (int j = 1; j < BLOCK; j++) sum += partial[j];
    y[blockIdx.x] = sum;
}

// A warp per row. The mask names half of the lanes that shuffle.
__global__ void sum_wrong_mask(const float *x, float *y, int64_t m, int64_t k, int64_t n) {
    const float *row = x + blockIdx.x / n * k * n + blockIdx.x % n;
    float sum = 0;
    for (int64_t j = threadIdx.x; j < k; j += 32) sum += row[j * n];
    for (int step = 16; step > 0; step /= 2) sum += __shfl_down_sync(0xffff, sum, step);
    if (threadIdx.x == 0) y[blockIdx.x] = sum;
}

// Two warps add to the output without an atomic.
__global__ void sum_plain_update(const float *x, float *y, int64_t m, int64_t k, int64_t n) {
    const float *row = x + blockIdx.x / n * k * n + blockIdx.x % n;
    float sum = 0;
    for (int64_t j = threadIdx.x; j < k; j += BLOCK) sum += row[j * n];
    for (int step = 16; step > 0; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
    if (threadIdx.x == 0) y[blockIdx.x] = 0;
    __syncthreads();
    if (threadIdx.x % 32 == 0) y[blockIdx.x] += sum;
}

// The threads on each side of the last block's edge wait at different barriers.
__global__ void neg_divergent_barrier(const float *x, float *y, int64_t n) {
    __shared__ float tile[BLOCK];
    int64_t i = blockIdx.x * (int64_t)BLOCK + threadIdx.x;
    if (i < n) {
        tile[threadIdx.x] = x[i];
        __syncthreads();
        y[i] = -tile[threadIdx.x];
    } else {
        asm volatile("bar.sync 0;");
    }
}

// It loads before its guard, and throws the value away.
__global__ void neg_loads_first(const volatile float *x, float *y, int64_t n) {
    int64_t i = blockIdx.x * (int64_t)BLOCK + threadIdx.x;
    float value = x[i];
    if (i < n) y[i] = -value;
}
