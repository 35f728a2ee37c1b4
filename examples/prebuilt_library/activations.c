#include <math.h>
#include <stddef.h>

void sigmoid_f32(size_t n, const float *x, float *y) {
    for (size_t i = 0; i < n; i++) y[i] = 1 / (1 + expf(-x[i]));
}

void sigmoid_f64(size_t n, const double *x, double *y) {
    for (size_t i = 0; i < n; i++) y[i] = 1 / (1 + exp(-x[i]));
}
