#include <stdint.h>
#include <tgmath.h>

void add_rms_norm(const DTYPE *x, const DTYPE *residual, const DTYPE *weight, DTYPE *y, DTYPE *total,
                  int64_t m, int64_t k, double eps) {
    for (int64_t row = 0; row < m * k; row += k) {
        DTYPE squares = 0;
        for (int64_t j = row; j < row + k; j++) {
            total[j] = x[j] + residual[j];
            squares += total[j] * total[j];
        }
        DTYPE scale = 1 / sqrt(squares / k + (DTYPE)eps);
        for (int64_t j = 0; j < k; j++) y[row + j] = total[row + j] * scale * weight[j];
    }
}
