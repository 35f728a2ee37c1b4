/* relu6 on four floats at a time, for ceil(n / 4) work-items. */

#define RELU6(x) select(clamp(x, 0.0f, 6.0f), x, isnan(x))

__kernel void relu6(__global const float *x, __global float *y, long n) {
    long i = get_global_id(0);
    if (4 * i + 4 <= n)
        vstore4(RELU6(vload4(i, x)), i, y);
    else
        for (long j = 4 * i; j < n; j++) y[j] = RELU6(x[j]);
}
