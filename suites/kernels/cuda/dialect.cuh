// The words of ../device/device.h, in CUDA C++.

#define KERNEL extern "C" __global__ void
#define FUNCTION __device__ inline
#define GLOBAL
#define SHARED __shared__
#define SHARED_POINTER

#define THREAD ((int64_t)blockIdx.x * blockDim.x + threadIdx.x)
#define BLOCK_X ((int64_t)blockIdx.x)
#define BLOCK_Y ((int64_t)blockIdx.y)
#define LANE_X ((int)threadIdx.x)
#define LANE_Y ((int)threadIdx.y)
#define SYNC() __syncthreads()

FUNCTION real load(const DTYPE *tensor, int64_t i) { return real(tensor[i]); }
FUNCTION void store(DTYPE *tensor, int64_t i, real value) { tensor[i] = DTYPE(value); }
