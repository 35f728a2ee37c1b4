/* A work-group of any size per output, with its scratch as a __local argument. */

__kernel void sum(__global const float *x, __global float *y, long m, long k, long n,
                  __local float *scratch) {
    long output = get_group_id(0);
    int lane = get_local_id(0), size = get_local_size(0);
    x += output / n * k * n + output % n;
    scratch[lane] = 0;
    for (long j = lane; j < k; j += size) scratch[lane] += x[j * n];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lane > 0) return;
    float total = 0;
    for (int other = 0; other < size; other++) total += scratch[other];
    y[output] = total;
}
