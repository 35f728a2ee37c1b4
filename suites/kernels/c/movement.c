/* Ops that move elements, by position or by index, and add up those that meet. */
#include "accumulator.h"

void transpose(const DTYPE *x, DTYPE *y, int64_t m, int64_t n) {
    EACH(i, m, j, n) y[j * m + i] = x[i * n + j];
}

void transpose_backward(const DTYPE *x, const DTYPE *dy, DTYPE *dx, int64_t m, int64_t n) {
    transpose(dy, dx, n, m);
}

void concat(const DTYPE *a, const DTYPE *b, DTYPE *y, int64_t m, int64_t p, int64_t q) {
    EACH(i, m, j, p + q) y[i * (p + q) + j] = j < p ? a[i * p + j] : b[i * q + j - p];
}

void concat_backward(const DTYPE *a, const DTYPE *b, const DTYPE *dy, DTYPE *da, DTYPE *db,
                     int64_t m, int64_t p, int64_t q) {
    EACH(i, m, j, p) da[i * p + j] = dy[i * (p + q) + j];
    EACH(i, m, j, q) db[i * q + j] = dy[i * (p + q) + p + j];
}

void tril(const DTYPE *x, DTYPE *y, int64_t m, int64_t n, int64_t diagonal) {
    EACH(i, m, j, n) y[i * n + j] = j <= i + diagonal ? x[i * n + j] : 0;
}

void tril_backward(const DTYPE *x, const DTYPE *dy, DTYPE *dx, int64_t m, int64_t n,
                   int64_t diagonal) {
    tril(dy, dx, m, n, diagonal);
}

void gather(const DTYPE *x, const int64_t *index, DTYPE *y, int64_t m, int64_t k, int64_t n) {
    EACH(i, m, j, n) y[i * n + j] = x[i * k + index[i * n + j]];
}

void gather_backward(const DTYPE *x, const int64_t *index, const DTYPE *dy, DTYPE *dx, int64_t m,
                     int64_t k, int64_t n) {
    accumulator *sums = new_sums(m * k);
    EACH(i, m, j, n) sums[i * k + index[i * n + j]] += GET(DY, dy, i * n + j);
    STORE_AND_FREE(DX, dx, sums, m * k);
}

void scatter_add(const DTYPE *x, const int64_t *index, const DTYPE *src, DTYPE *y, int64_t m,
                 int64_t k, int64_t n) {
    accumulator *sums = new_sums(m * k);
    EACH(i, m, j, k) sums[i * k + j] = GET(X, x, i * k + j);
    EACH(i, m, j, n) sums[i * k + index[i * n + j]] += GET(SRC, src, i * n + j);
    STORE_AND_FREE(Y, y, sums, m * k);
}

void scatter_add_backward(const DTYPE *x, const int64_t *index, const DTYPE *src, const DTYPE *dy,
                          DTYPE *dx, DTYPE *dsrc, int64_t m, int64_t k, int64_t n) {
    EACH(i, m, j, k) dx[i * k + j] = dy[i * k + j];
    gather(dy, index, dsrc, m, k, n);
}

void embedding(const DTYPE *weight, const int64_t *index, DTYPE *y, int64_t v, int64_t d,
               int64_t m) {
    EACH(i, m, j, d) y[i * d + j] = weight[index[i] * d + j];
}

void embedding_backward(const DTYPE *weight, const int64_t *index, const DTYPE *dy, DTYPE *dweight,
                        int64_t v, int64_t d, int64_t m) {
    accumulator *sums = new_sums(v * d);
    EACH(i, m, j, d) sums[index[i] * d + j] += GET(DY, dy, i * d + j);
    STORE_AND_FREE(DWEIGHT, dweight, sums, v * d);
}

void segment_sum(const DTYPE *x, const int64_t *offsets, DTYPE *y, int64_t m, int64_t k,
                 int64_t s) {
    EACH(q, s, j, k) {
        accumulator total = 0;
        for (int64_t i = offsets[q]; i < offsets[q + 1]; i++) total += GET(X, x, i * k + j);
        PUT(Y, y, q * k + j, total);
    }
}

void segment_sum_backward(const DTYPE *x, const int64_t *offsets, const DTYPE *dy, DTYPE *dx,
                          int64_t m, int64_t k, int64_t s) {
    EACH(q, s, j, k) {
        for (int64_t i = offsets[q]; i < offsets[q + 1]; i++) dx[i * k + j] = dy[q * k + j];
    }
}
