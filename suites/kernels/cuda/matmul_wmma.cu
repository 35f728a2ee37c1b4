// y[m,n] = a[m,k] @ b[k,n] on tensor cores: a warp for each tile of y.
// Tiles pass through shared memory, padded with zeros, so that any size and alignment will do.
#include <mma.h>

using namespace nvcuda;

constexpr int TILE = 16;

__device__ void stage(DTYPE *tile, const DTYPE *from, int64_t rows, int64_t columns, int64_t top,
                      int64_t left) {
    for (int at = threadIdx.x; at < TILE * TILE; at += warpSize) {
        int64_t i = top + at / TILE, j = left + at % TILE;
        tile[at] = i < rows && j < columns ? from[i * columns + j] : DTYPE(0.0f);
    }
}

__global__ void matmul(const DTYPE *a, const DTYPE *b, DTYPE *y, int64_t m, int64_t k, int64_t n) {
    __shared__ __align__(32) DTYPE a_tile[TILE * TILE], b_tile[TILE * TILE];
    __shared__ __align__(32) float y_tile[TILE * TILE];
    int64_t across = (n + TILE - 1) / TILE;
    int64_t top = blockIdx.x / across * TILE, left = blockIdx.x % across * TILE;
    wmma::fragment<wmma::matrix_a, TILE, TILE, TILE, DTYPE, wmma::row_major> a_part;
    wmma::fragment<wmma::matrix_b, TILE, TILE, TILE, DTYPE, wmma::row_major> b_part;
    wmma::fragment<wmma::accumulator, TILE, TILE, TILE, float> sum;
    wmma::fill_fragment(sum, 0.0f);
    for (int64_t step = 0; step < k; step += TILE) {
        stage(a_tile, a, m, k, top, step);
        stage(b_tile, b, k, n, step, left);
        __syncwarp();
        wmma::load_matrix_sync(a_part, a_tile, TILE);
        wmma::load_matrix_sync(b_part, b_tile, TILE);
        wmma::mma_sync(sum, a_part, b_part, sum);
        __syncwarp();
    }
    wmma::store_matrix_sync(y_tile, sum, TILE, wmma::mem_row_major);
    __syncwarp();
    for (int at = threadIdx.x; at < TILE * TILE; at += warpSize) {
        int64_t i = top + at / TILE, j = left + at % TILE;
        if (i < m && j < n) y[i * n + j] = DTYPE(y_tile[at]);
    }
}
