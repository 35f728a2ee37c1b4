/* y[m,n] = a[m,k] b[k,n], one tile of y at a time. The tile's sums can stay in vector registers. */
#include <stdint.h>

static inline __attribute__((always_inline)) void tile(
    const DTYPE *a, const DTYPE *b, DTYPE *y, int64_t k, int64_t n, int rows, int columns
) {
    DTYPE sums[TILE_M][TILE_N] = {{0}};
    for (int64_t p = 0; p < k; p++)
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < columns; j++) sums[i][j] += a[i * k + p] * b[p * n + j];
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns; j++) y[i * n + j] = sums[i][j];
}

void matmul(const DTYPE *a, const DTYPE *b, DTYPE *y, int64_t m, int64_t k, int64_t n) {
    for (int64_t j = 0; j < n; j += TILE_N) {
        for (int64_t i = 0; i < m; i += TILE_M) {
            int rows = m - i < TILE_M ? m - i : TILE_M, columns = n - j < TILE_N ? n - j : TILE_N;
            /* A whole tile gets constant bounds, so that the compiler can unroll it. */
            if (rows == TILE_M && columns == TILE_N)
                tile(a + i * k, b + j, y + i * n + j, k, n, TILE_M, TILE_N);
            else
                tile(a + i * k, b + j, y + i * n + j, k, n, rows, columns);
        }
    }
}
