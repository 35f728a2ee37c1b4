// relu6 by way of the far end of 64 KB of dynamic shared memory, with narrow arguments.

extern __shared__ float dynamic_shared[];

extern "C" __global__ void through_shared_memory(int n, float high, float *y, float *unused,
                                                 const float *x) {
    int i = blockIdx.x * blockDim.x + threadIdx.x, slot = 16383 - threadIdx.x;
    if (i >= n || unused) return;
    dynamic_shared[slot] = x[i] < 0 ? 0 : x[i] > high ? high : x[i];
    y[i] = dynamic_shared[slot];
}
