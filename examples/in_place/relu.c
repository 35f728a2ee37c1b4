#include <stdint.h>

void relu_in_place(DTYPE *data, int64_t n) {
    for (int64_t i = 0; i < n; i++)
        if (data[i] < 0) data[i] = 0;
}

void relu_grad_in_place(DTYPE *gradient, const DTYPE *y, int64_t n) {
    for (int64_t i = 0; i < n; i++)
        if (y[i] == 0) gradient[i] = 0;
}
