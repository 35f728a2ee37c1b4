/* Each kernel has one planted fault. A CPU runs a group's work-items in order, which hides most. */
#define BLOCK 16
#define ELEMENTWISE __global const float *x, __global float *y, long n
#define ALONG_AXIS __global const float *x, __global float *y, long m, long k, long n

float share_of_row(__global const float *x, long k, long n) {
    __global const float *row = x + get_group_id(0) / n * k * n + get_group_id(0) % n;
    float sum = 0;
    for (long j = get_local_id(0); j < k; j += BLOCK) sum += row[j * n];
    return sum;
}

/* The last work-item adds the shares up, with no barrier to wait for them. */
__kernel void sum_drops_barrier(ALONG_AXIS) {
    __local float partial[BLOCK];
    float sum = partial[get_local_id(0)] = share_of_row(x, k, n);
    if (get_local_id(0) != BLOCK - 1) return;
    for (int j = 0; j < BLOCK - 1; j++) sum += partial[j];
    y[get_group_id(0)] = sum;
}

/* The barrier orders global memory, and the shares are in local memory. */
__kernel void sum_wrong_fence(ALONG_AXIS) {
    __local float partial[BLOCK];
    float sum = partial[get_local_id(0)] = share_of_row(x, k, n);
    barrier(CLK_GLOBAL_MEM_FENCE);
    if (get_local_id(0) != 0) return;
    for (int j = 1; j < BLOCK; j++) sum += partial[j];
    y[get_group_id(0)] = sum;
}

/* Every work-item adds to one total, without an atomic. */
__kernel void sum_plain_update(ALONG_AXIS) {
    __local float total;
    if (get_local_id(0) == 0) total = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    total += share_of_row(x, k, n);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0) == 0) y[get_group_id(0)] = total;
}

/* Work-items past the end of a short row leave their slot unwritten. It often holds zero. */
__kernel void sum_trusts_local(ALONG_AXIS) {
    __local float partial[BLOCK];
    float sum = share_of_row(x, k, n);
    if (get_local_id(0) < k) partial[get_local_id(0)] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0) != 0) return;
    for (int j = 1; j < BLOCK; j++) sum += partial[j];
    y[get_group_id(0)] = sum;
}

/* The tile is filled from its second slot on, so the last work-item is one past its end. */
__kernel void neg_overruns_local(ELEMENTWISE) {
    __local float tile[BLOCK];
    long i = get_global_id(0), slot = get_local_id(0) + 1;
    if (i < n) tile[slot] = x[i];
    if (i < n) y[i] = -tile[slot];
}

/* Work-items past the end leave before the barrier. */
__kernel void neg_divergent_barrier(ELEMENTWISE) {
    __local float tile[BLOCK];
    long i = get_global_id(0);
    if (i >= n) return;
    tile[get_local_id(0)] = x[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    y[i] = -tile[get_local_id(0)];
}

/* It loads before it checks the index, and then drops the value. */
__kernel void neg_loads_first(ELEMENTWISE) {
    long i = get_global_id(0);
    float value = x[i];
    if (i < n) y[i] = -value;
}
