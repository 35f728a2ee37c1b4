/* y[m,n] = a[m,k] b[k,n] through shared memory: a block of TILE by TILE threads per tile of y. */
#include "device.h"

KERNEL matmul(INPUT a, INPUT b, OUTPUT y, int64_t m, int64_t k, int64_t n) {
    SHARED real a_tile[TILE][TILE];
    SHARED real b_tile[TILE][TILE];
    int64_t row = BLOCK_Y * TILE + LANE_Y, column = BLOCK_X * TILE + LANE_X;
    real sum = 0;
    for (int64_t start = 0; start < k; start += TILE) {
        int64_t a_column = start + LANE_X, b_row = start + LANE_Y;
        a_tile[LANE_Y][LANE_X] = row < m && a_column < k ? load(a, row * k + a_column) : 0;
        b_tile[LANE_Y][LANE_X] = b_row < k && column < n ? load(b, b_row * n + column) : 0;
        SYNC();
        for (int j = 0; j < TILE; j++) sum += a_tile[LANE_Y][j] * b_tile[j][LANE_X];
        SYNC();
    }
    if (row < m && column < n) store(y, row * n + column, sum);
}
