// Built once for each dtype in suite.toml, with DTYPE defined as the element type.
// To see a failure, change `> 6` to `> 7`.
#include <stdint.h>

void relu6(const DTYPE *x, DTYPE *y, int64_t n) {
    for (int64_t i = 0; i < n; i++)
        y[i] = x[i] < 0 ? 0 : x[i] > 6 ? 6 : x[i];
}

void relu6_grad(const DTYPE *x, const DTYPE *dy, DTYPE *dx, int64_t n) {
    for (int64_t i = 0; i < n; i++)
        dx[i] = x[i] > 0 && x[i] < 6 ? dy[i] : 0;
}
