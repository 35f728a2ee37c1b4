// Enough of CUDA C++ for the host's compiler to build a kernel, and to run its threads in turn.
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

#define __CUDACC__
#define __global__
#define __device__
#define __shared__ thread_local

using std::exp, std::fabs, std::isfinite, std::isinf, std::isnan, std::log;

struct Index {
    unsigned x, y, z;
    unsigned count() const { return x * y * z; }
    Index at(unsigned flat) const { return {flat % x, flat / x % y, flat / x / y}; }
};
static Index gridDim, blockDim, blockIdx, threadIdx;

namespace threads {
constexpr unsigned MOST = 1024, STACK_BYTES = 1 << 15;
static ucontext_t scheduler, contexts[MOST];
static char stacks[MOST][STACK_BYTES];
static bool ended[MOST];
static unsigned current;
static std::function<void()> body;

// A thread runs until its next barrier. Without barriers none needs a stack of its own.
static void run_block(bool has_barriers) {
    for (current = 0; current < blockDim.count(); current++) {
        threadIdx = blockDim.at(current);
        ended[current] = !has_barriers;
        if (!has_barriers) {
            body();
            continue;
        }
        getcontext(&contexts[current]);
        contexts[current].uc_stack = {stacks[current], 0, STACK_BYTES};
        contexts[current].uc_link = &scheduler;
        makecontext(&contexts[current], [] { body(), ended[current] = true; }, 0);
    }
    for (bool waiting = has_barriers; waiting;) {
        waiting = false;
        for (current = 0; current < blockDim.count(); current++) {
            if (ended[current]) continue;
            threadIdx = blockDim.at(current);
            swapcontext(&scheduler, &contexts[current]);
            waiting = true;
        }
    }
}
}  // namespace threads

static void __syncthreads() {
    swapcontext(&threads::contexts[threads::current], &threads::scheduler);
}

static float __shfl_xor_sync(unsigned, float value, int mask) {
    static float offered[threads::MOST];
    offered[threads::current] = value;
    __syncthreads();
    value = offered[threads::current ^ mask];
    __syncthreads();
    return value;
}
