// Each kernel has one fault. Its name is the cause, and the report must name the lines marked with it.
#include <cub/block/block_reduce.cuh>
#include <cuda_pipeline.h>

#define KERNEL(name) extern "C" __global__ void name(const int *x, int *y, int *scratch)
#define TID threadIdx.x
#define GID (blockIdx.x * blockDim.x + threadIdx.x)
constexpr int T = 128;

KERNEL(shared_race__storage_used_again) {
    using Reduce = cub::BlockReduce<float, T>;
    __shared__ Reduce::TempStorage storage;
    float sum = Reduce(storage).Sum(x[GID] + 1);        // here
    float squares = Reduce(storage).Sum(x[GID] * x[GID]);  // here
    if (TID == 0) y[blockIdx.x] = sum + squares;
}

KERNEL(shared_race__lockstep) {
    __shared__ volatile int s[T];
    s[TID] = x[GID] + 1;
    __syncthreads();
    if (TID < 32)
        for (int by = 16; by; by /= 2) s[TID] += s[TID + by];  // here
    if (TID == 0) y[blockIdx.x] = s[0];
}

KERNEL(shared_race__tile_overwritten) {
    __shared__ int s[T];
    int sum = 0;
    for (int i = 0; i < gridDim.x; i++) {
        s[TID] = x[i * T + TID];  // here
        __syncthreads();
        for (int k = 0; k < T; k++) sum += s[k];  // here
    }
    y[GID] = sum;
}

KERNEL(shared_race__histogram_read_early) {
    __shared__ int counts[T];
    counts[TID] = 0;
    __syncthreads();
    atomicAdd(&counts[x[GID] % T], 1);  // here
    y[GID] = counts[TID];               // here
}

KERNEL(global_race__plain_sum) {
    if (TID == 0) *y += x[GID] + 1;  // here
}

KERNEL(global_race__zeroed_by_one_block) {
    if (GID == 0) *y = 0;  // here
    __syncthreads();
    atomicAdd(y, x[GID]);  // here
}

KERNEL(global_race__no_fence) {
    if (TID) return;
    scratch[1 + blockIdx.x] = x[GID];  // here
    if (atomicInc((unsigned *)scratch, gridDim.x) == gridDim.x - 1)
        for (int i = 0; i < gridDim.x; i++) *y += scratch[1 + i];  // here
}

KERNEL(global_race__volatile_for_a_fence) {
    volatile int *parts = scratch + 1;
    if (TID) return;
    parts[blockIdx.x] = x[GID] + 1;  // here
    if (atomicAdd(scratch, 1) != gridDim.x - 1) return;
    int sum = 0;
    for (int i = 0; i < gridDim.x; i++) sum += parts[i];  // here
    *y = sum;
}

KERNEL(global_race__volatile_for_an_atomic) {
    if (TID == 0) *(volatile int *)y += x[GID] + 1;  // here
}

KERNEL(global_race__counter_reset_too_early) {
    if (TID) return;
    int ticket = atomicAdd(scratch, 1);  // here
    if (ticket == gridDim.x - 2) *scratch = 0;  // here
}

KERNEL(global_race__atomic_sum_read_with_no_fence) {
    if (TID) return;
    atomicAdd(scratch + 1, x[GID]);  // here
    if (atomicAdd(scratch, 1) == gridDim.x - 1) *y = scratch[1];  // here
}

KERNEL(stale_read__last_block) {
    if (TID) return;
    scratch[1 + blockIdx.x] = x[GID] + 1;  // here
    __threadfence();
    if (atomicInc((unsigned *)scratch, gridDim.x) == gridDim.x - 1)
        for (int i = 0; i < gridDim.x; i++) *y += __ldg(scratch + 1 + i);  // here
}

KERNEL(shared_race__helper_called_twice) {
    auto share = [](int value) {
        __shared__ int s;
        if (TID == 0) s = value;  // here
        __syncthreads();
        return s;  // here
    };
    y[GID] = share(x[GID]);  // here
    y[GID] += share(x[GID] + 1);  // here
}

KERNEL(global_race__shift_in_place) {
    int next = y[GID + 1];  // here
    __syncthreads();
    y[GID] = next + 1;  // here
}

KERNEL(narrow_scope__block_atomic) { atomicAdd_block(y, 1); }  // here

KERNEL(copy_in_flight__no_wait) {
    __shared__ int s[T];
    __pipeline_memcpy_async(s + TID, x + GID, 4);
    __pipeline_commit();
    __syncthreads();
    y[GID] = s[T - 1 - TID];  // here
}

KERNEL(divergent_barrier__uneven_loop) {
    __shared__ int s[T];
    for (int i = TID; i < 200; i += T) {
        s[TID] = x[i];
        __syncthreads();  // here
    }
    y[GID] = s[TID];
    __syncthreads();  // here
}

KERNEL(skipped_barrier__by_some_lanes) {
    if (TID < 16) __syncthreads();  // here
    y[GID] = x[GID];                // here
}

KERNEL(skipped_barrier__by_a_warp_in_a_loop) {
    __shared__ int s[T];
    for (int i = TID; i < 2 * T - 32; i += T) {
        s[TID] = x[i];
        __syncthreads();  // here
    }
    if (GID < 1000) y[GID] = s[TID];  // here
}

KERNEL(lane_never_arrives__full_mask) {
    int v = x[GID];
    if (TID < 16) v += __shfl_xor_sync(~0u, v, 1);  // here
    __syncthreads();                                // here
    y[GID] = v;
}

KERNEL(lane_not_in_mask__half_mask) { y[GID] = __shfl_sync(0xffff, x[GID], 0); }  // here

KERNEL(absent_lane__early_return) {
    if (TID >= 100) return;
    int v = x[GID];
    for (int by = 16; by; by /= 2) v += __shfl_down_sync(~0u, v, by);  // here
    if (TID % 32 == 0) atomicAdd(y, v);
}

KERNEL(uninitialised_shared__maximum) {
    __shared__ float s[32];
    if (TID % 32 == 0) s[TID / 32] = x[GID] + 1;
    __syncthreads();
    float v = s[TID % 32];  // here
    for (int by = 16; by; by /= 2) v = fmaxf(v, __shfl_xor_sync(~0u, v, by));
    y[GID] = v;
}

KERNEL(out_of_bounds__next_array) {
    __shared__ int first[T], second[T];
    first[TID] = second[TID] = x[GID];
    __syncthreads();
    y[GID] = first[TID + 1] + second[T - 1 - TID];  // here
}

KERNEL(misaligned__vector) {
    int4 v = ((const int4 *)(x + 1))[TID];  // here
    y[GID] = v.x + v.y + v.z + v.w;
}

KERNEL(assert__index) { assert(GID != 200); }  // here

KERNEL(endless_wait__flag_never_set) {
    while (!*(volatile int *)scratch) {}  // here
}
