/* The words of ../device/device.h, in OpenCL C. */

#define KERNEL __kernel void
#define FUNCTION static inline
#define GLOBAL __global
#define SHARED __local
#define SHARED_POINTER __local

#define THREAD ((int64_t)get_global_id(0))
#define BLOCK_X ((int64_t)get_group_id(0))
#define BLOCK_Y ((int64_t)get_group_id(1))
#define LANE_X ((int)get_local_id(0))
#define LANE_Y ((int)get_local_id(1))
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE)

#if DTYPE_FLOAT16 /* Storage only: these need no cl_khr_fp16. */
FUNCTION real load(__global const half *x, long i) { return vload_half(i, x); }
FUNCTION void store(__global half *y, long i, real value) { vstore_half_rte(value, i, y); }
#elif DTYPE_BFLOAT16
FUNCTION real load(__global const ushort *x, long i) { return as_float((uint)x[i] << 16); }
FUNCTION void store(__global ushort *y, long i, real value) {
    uint bits = as_uint(value);
    y[i] = isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
FUNCTION real load(__global const DTYPE *x, long i) { return x[i]; }
FUNCTION void store(__global DTYPE *y, long i, real value) { y[i] = value; }
#endif
