// Right kernels that synchronise in every usual way. None may raise an alarm.
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cub/agent/single_pass_scan_operators.cuh>
#include <cub/block/block_histogram.cuh>
#include <cub/block/block_load.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
#include <cub/warp/warp_merge_sort.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda/pipeline>

namespace cg = cooperative_groups;
#define KERNEL(name) extern "C" __global__ void name(const int *x, int *y, int *scratch)
#define TID threadIdx.x
#define GID (blockIdx.x * blockDim.x + threadIdx.x)
constexpr int T = 128;

// These add all of x to y[0].

template <cub::BlockReduceAlgorithm A> __device__ void cub_sum(const int *x, int *y) {
    using Reduce = cub::BlockReduce<int, T, A>;
    __shared__ typename Reduce::TempStorage storage;
    int sum = Reduce(storage).Sum(x[GID]);
    if (TID == 0) atomicAdd(y, sum);
}
KERNEL(sum_cub_warps) { cub_sum<cub::BLOCK_REDUCE_WARP_REDUCTIONS>(x, y); }
KERNEL(sum_cub_raking) { cub_sum<cub::BLOCK_REDUCE_RAKING>(x, y); }
KERNEL(sum_cub_commutative) { cub_sum<cub::BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY>(x, y); }

KERNEL(sum_cub_partial_tiles) {
    using Reduce = cub::BlockReduce<float, T, cub::BLOCK_REDUCE_RAKING>;
    __shared__ Reduce::TempStorage storage;
    float head = Reduce(storage).Sum(x[GID], 37);
    __syncthreads();
    float tail = Reduce(storage).Sum(x[blockIdx.x * T + (TID + 37) % T], T - 37);
    if (TID == 0) atomicAdd(y, int(head + tail));
}

KERNEL(sum_cub_small_warps) {
    using Reduce = cub::WarpReduce<int, 7>;
    __shared__ Reduce::TempStorage storage[T / 32];
    if (TID % 32 >= 7) return (void)atomicAdd(y, x[GID]);
    int sum = Reduce(storage[TID / 32]).Sum(x[GID]);
    if (TID % 32 == 0) atomicAdd(y, sum);
}

template <int N> __device__ void tile_sum(const int *x, int *y) {
    auto tile = cg::tiled_partition<N>(cg::this_thread_block());
    float sum = cg::reduce(tile, float(x[GID]), cg::plus<float>());
    if (tile.thread_rank() == 0) atomicAdd(y, int(sum));
}
KERNEL(sum_tiles_of_8) { tile_sum<8>(x, y); }
KERNEL(sum_tiles_of_64) { tile_sum<64>(x, y); }

KERNEL(sum_coalesced_groups) {
    auto add = [&](int value) {
        auto group = cg::coalesced_threads();
        float sum = cg::reduce(group, float(value), cg::plus<float>());
        if (group.thread_rank() == 0) atomicAdd(y, int(sum));
    };
    if (x[GID] % 3) add(x[GID]); else add(x[GID] / 3), add(x[GID] / 3 * 2);
}

KERNEL(sum_labelled_groups) {
    auto warp = cg::tiled_partition<32>(cg::this_thread_block());
    auto group = cg::labeled_partition(warp, x[GID] % 5);
    int sum = cg::inclusive_scan(group, x[GID]);
    if (group.thread_rank() == group.size() - 1) atomicAdd(y, sum);
}

KERNEL(sum_syncwarp) {
    __shared__ int s[T];
    s[TID] = x[GID];
    __syncthreads();
    if (TID < 64) s[TID] += s[TID + 64];
    __syncthreads();
    if (TID >= 32) return;
    int v = s[TID];
    for (int by = 32; by; by /= 2) {
        v += s[TID + by];
        __syncwarp();
        s[TID] = v;
        __syncwarp();
    }
    if (TID == 0) atomicAdd(y, v);
}

KERNEL(sum_all_lanes_write) {
    __shared__ int s[32];
    int v = x[GID];
    for (int by = 16; by; by /= 2) v += __shfl_xor_sync(~0u, v, by);
    s[TID / 32] = v;
    __syncthreads();
    v = s[TID % 32];  // Most of these were never written, and are dropped below.
    for (int by = 2; by; by /= 2) v += __shfl_down_sync(~0u, v, by);
    if (TID == 0) atomicAdd(y, v);
}

KERNEL(sum_early_return) {
    __shared__ int s[T];
    s[TID] = x[GID];
    __syncthreads();
    if (TID >= T / 2) {  // The compiler may make one store of this and the last.
        scratch[GID] = 0;
        return;
    }
    s[TID] += s[TID + T / 2];
    __syncthreads();
    int v = s[T / 2 - 1 - TID];
    atomicAdd(y, v);
    scratch[GID] = v;
}

KERNEL(sum_last_block) {
    __shared__ bool is_last;
    scratch[1 + GID] = x[GID];
    __threadfence();
    __syncthreads();
    if (TID == 0) is_last = atomicInc((unsigned *)scratch, gridDim.x) == gridDim.x - 1;
    __syncthreads();
    if (is_last)
        for (int i = TID; i < gridDim.x * T; i += T) atomicAdd(y, scratch[1 + i]);
}

// Volatile data, and a counter that the last ticket's thread reads and resets with no fence.
KERNEL(sum_resets_counter) {
    volatile int *parts = scratch + 1;
    parts[GID] = x[GID];
    __threadfence();
    if (atomicAdd(scratch, 1) != gridDim.x * T - 1) return;
    int sum = 0;
    for (int i = 0; i < *scratch; i++) sum += parts[i];
    *y = sum;
    *scratch = 0;
}

KERNEL(sum_polls_and_resets_counter) {
    atomicAdd(y, x[GID]);
    atomicAdd(scratch, 1);
    if (GID) return;
    while (*(volatile int *)scratch < gridDim.x * T) {}
    *scratch = 0;
}

KERNEL(sum_under_lock) {
    while (atomicCAS(scratch, 0, 1)) {}
    __threadfence();
    *y += x[GID];
    __threadfence();
    atomicExch(scratch, 0);
}

KERNEL(sum_by_tickets) {
    cuda::atomic_ref<int, cuda::thread_scope_device> next(scratch[0]), serving(scratch[1]);
    int ticket = next.fetch_add(1, cuda::memory_order_relaxed);
    while (serving.load(cuda::memory_order_acquire) != ticket) __nanosleep(10);
    *y += x[GID];
    serving.store(ticket + 1, cuda::memory_order_release);
}

KERNEL(sum_compare_and_swap) {
    int old = *y, assumed;
    do old = atomicCAS(y, assumed = old, old + x[GID]);
    while (old != assumed);
}

KERNEL(sum_shared_atomics) {
    __shared__ int total;
    if (TID == 0) total = 0;
    __syncthreads();
    atomicAdd(&total, x[GID]);
    __syncthreads();
    if (TID == T - 1) atomicAdd(y, total);
}

KERNEL(sum_grid_sync) {
    scratch[GID] = x[GID];
    cg::this_grid().sync();
    int other = scratch[gridDim.x * T - 1 - GID];
    cg::this_grid().sync();
    scratch[GID] = 0;
    atomicAdd(y, other);
}

KERNEL(sum_memcpy_async) {
    __shared__ int s[T];
    auto block = cg::this_thread_block();
    cg::memcpy_async(block, s, x + blockIdx.x * T, sizeof s);
    cg::wait(block);
    atomicAdd(y, s[T - 1 - TID]);
}

#pragma nv_diag_suppress static_var_with_dynamic_init
KERNEL(sum_pipeline) {
    __shared__ alignas(16) int s[2][16];
    __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
    auto block = cg::this_thread_block();
    auto pipeline = cuda::make_pipeline(block, &state);
    for (int fetched = 0, used = 0; used < T / 16; used++) {
        for (; fetched < T / 16 && fetched < used + 2; fetched++) {
            pipeline.producer_acquire();
            cuda::memcpy_async(block, s[fetched % 2], x + blockIdx.x * T + 16 * fetched,
                               cuda::aligned_size_t<16>(64), pipeline);
            pipeline.producer_commit();
        }
        pipeline.consumer_wait();
        if (TID >= T - 16) atomicAdd(y, s[used % 2][TID % 16]);
        pipeline.consumer_release();
    }
}

KERNEL(sum_cuda_barrier) {
    __shared__ int s[T];
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    if (TID == 0) init(&barrier, T);
    __syncthreads();
    int v = x[GID];
    for (int round = 0; round < 3; round++) {
        s[TID] = v;
        barrier.arrive_and_wait();
        v = s[(TID + 45) % T];
        barrier.arrive_and_wait();
    }
    atomicAdd(y, v);
}

KERNEL(sum_cub_histogram) {
    using Histogram = cub::BlockHistogram<unsigned char, T, 1, 256>;
    __shared__ Histogram::TempStorage storage;
    __shared__ unsigned counts[256];
    unsigned char items[] = {(unsigned char)x[GID]};
    Histogram(storage).Histogram(items, counts);
    __syncthreads();
    atomicAdd(y, TID * counts[TID] + (TID + T) * counts[TID + T]);
}

// These write the running sums of x.

KERNEL(prepare_look_back) {
    cub::ScanTileState<int> state;
    state.d_tile_descriptors = (cub::ScanTileState<int>::TxnWord *)scratch;
    state.InitializeStatus(gridDim.x);
}

KERNEL(scan_cub_look_back) {
    using State = cub::ScanTileState<int>;
    using Scan = cub::BlockScan<int, T, cub::BLOCK_SCAN_WARP_SCANS>;
    using Prefix = cub::TilePrefixCallbackOp<int, cuda::std::plus<>, State>;
    __shared__ Scan::TempStorage scan;
    __shared__ Prefix::TempStorage prefix;
    State state;
    state.d_tile_descriptors = (State::TxnWord *)scratch;
    int total;
    if (blockIdx.x == 0) {
        Scan(scan).InclusiveSum(x[GID], y[GID], total);
        if (TID == 0) state.SetInclusive(0, total);
    } else {
        Prefix callback(state, prefix, {}, blockIdx.x);
        Scan(scan).InclusiveSum(x[GID], y[GID], callback);
    }
}

KERNEL(scan_chained) {
    using Scan = cub::BlockScan<int, T, cub::BLOCK_SCAN_RAKING>;
    __shared__ Scan::TempStorage storage;
    __shared__ int before;
    volatile int *flags = scratch;
    int sum, total;
    Scan(storage).InclusiveSum(x[GID], sum, total);
    if (TID == 0) {
        while (blockIdx.x && !flags[blockIdx.x - 1]) {}
        __threadfence();
        before = blockIdx.x ? scratch[gridDim.x + blockIdx.x - 1] : 0;
        scratch[gridDim.x + blockIdx.x] = before + total;
        __threadfence();
        flags[blockIdx.x] = 1;
    }
    __syncthreads();
    y[GID] = before + sum;
}

// These sort each run of T elements.

KERNEL(sort_cub_radix) {
    if (blockIdx.x % 4) return;
    using Load = cub::BlockLoad<int, T, 4, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
    using Sort = cub::BlockRadixSort<int, T, 4>;
    using Store = cub::BlockStore<int, T, 4, cub::BLOCK_STORE_TRANSPOSE>;
    __shared__ union {
        Load::TempStorage load;
        Sort::TempStorage sort;
        Store::TempStorage store;
    } storage;
    int keys[4];
    Load(storage.load).Load(x + blockIdx.x * T, keys);
    for (int &key : keys) key += TID / 32 << 8;
    __syncthreads();
    Sort(storage.sort).Sort(keys);
    for (int &key : keys) key &= 255;
    __syncthreads();
    Store(storage.store).Store(y + blockIdx.x * T, keys);
}

KERNEL(sort_cub_merge) {
    using Sort = cub::WarpMergeSort<int, 4>;
    __shared__ Sort::TempStorage storage;
    if (TID >= 32) return;
    int keys[4];
    for (int i = 0; i < 4; i++) keys[i] = x[blockIdx.x * T + 4 * TID + i];
    Sort(storage).Sort(keys, [](int a, int b) { return a < b; });
    for (int i = 0; i < 4; i++) y[blockIdx.x * T + 4 * TID + i] = keys[i];
}
