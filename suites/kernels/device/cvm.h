/* The show and click columns of a click-through model: a thread per element of x[m,k]. */
#include "device.h"

#define OFFSETS GLOBAL const int64_t *

KERNEL cvm(INPUT x, INPUT counts, OFFSETS offsets, OUTPUT y, int64_t m, int64_t k, int64_t s,
           int64_t use_cvm) {
    if (THREAD >= m * k) return;
    int64_t row = THREAD / k, column = THREAD % k;
    real value = load(x, THREAD);
    if (use_cvm && column < 2)
        store(y, THREAD, column == 0 ? log1p(value) : log1p(value) - log1p(load(x, THREAD - 1)));
    else if (column >= 2)
        store(y, use_cvm ? THREAD : row * (k - 2) + column - 2, value);
}

/* The last sequence that starts at or before the row, which passes over empty ones. */
FUNCTION int64_t sequence_of(int64_t row, OFFSETS offsets, int64_t s) {
    int64_t low = 0, high = s;
    while (high - low > 1) {
        int64_t middle = (low + high) / 2;
        if (offsets[middle] <= row) low = middle;
        else high = middle;
    }
    return low;
}

KERNEL cvm_backward(INPUT x, INPUT counts, OFFSETS offsets, INPUT dy, OUTPUT dx, int64_t m,
                    int64_t k, int64_t s, int64_t use_cvm) {
    if (THREAD >= m * k) return;
    int64_t row = THREAD / k, column = THREAD % k;
    if (column < 2) store(dx, THREAD, load(counts, 2 * sequence_of(row, offsets, s) + column));
    else store(dx, THREAD, load(dy, use_cvm ? THREAD : row * (k - 2) + column - 2));
}
