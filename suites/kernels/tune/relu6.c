/* relu6, LANES elements at a time and then the rest one by one. */
#include <stdint.h>

static inline DTYPE clamp(DTYPE value) {
    value = value < 0 ? 0 : value;
    return value > 6 ? 6 : value;
}

void relu6(const DTYPE *restrict x, DTYPE *restrict y, int64_t n) {
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES)
        for (int lane = 0; lane < LANES; lane++) y[i + lane] = clamp(x[i + lane]);
    for (; i < n; i++) y[i] = clamp(x[i]);
}
