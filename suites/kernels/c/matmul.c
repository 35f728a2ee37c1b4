/* Matrix products. Tensors are `void *` here because each may have a dtype of its own. */
#include "accumulator.h"

/* The dot product of `count` elements of p and of q, each from a start and with a step. */
#define DOT(P, p, p_start, p_step, Q, q, q_start, q_step, count)                                 \
    dot(DTYPE_OF(P), p, p_start, p_step, DTYPE_OF(Q), q, q_start, q_step, count)

INLINE accumulator dot(enum dtype p_dtype, const void *p, int64_t p_at, int64_t p_step,
                       enum dtype q_dtype, const void *q, int64_t q_at, int64_t q_step,
                       int64_t count) {
    accumulator total = 0;
    for (int64_t j = 0; j < count; j++, p_at += p_step, q_at += q_step) {
        if (IS_INTEGER(Y))
            total += (accumulator)load_integer(p_dtype, p, p_at) * load_integer(q_dtype, q, q_at);
        else
            total += load_real(p_dtype, p, p_at) * load_real(q_dtype, q, q_at);
    }
    return total;
}

void batched_matmul(const void *a, const void *b, void *y, int64_t batch, int64_t m, int64_t k,
                    int64_t n) {
    EACH(i, batch * m, j, n)
        PUT(Y, y, i * n + j, DOT(A, a, i * k, 1, B, b, i / m * k * n + j, n, k));
}

void batched_matmul_backward(const void *a, const void *b, const void *dy, void *da, void *db,
                             int64_t batch, int64_t m, int64_t k, int64_t n) {
    EACH(i, batch * m, j, k)
        PUT(DA, da, i * k + j, DOT(DY, dy, i * n, 1, B, b, (i / m * k + j) * n, 1, n));
    EACH(i, batch * k, j, n)
        PUT(DB, db, i * n + j,
            DOT(A, a, i / k * m * k + i % k, k, DY, dy, i / k * m * n + j, n, m));
}

void matmul(const void *a, const void *b, void *y, int64_t m, int64_t k, int64_t n) {
    batched_matmul(a, b, y, 1, m, k, n);
}

void matmul_backward(const void *a, const void *b, const void *dy, void *da, void *db, int64_t m,
                     int64_t k, int64_t n) {
    batched_matmul_backward(a, b, dy, da, db, 1, m, k, n);
}

void scaled_matmul(const void *a, const void *b, const float *a_scale, const float *b_scale,
                   void *y, int64_t m, int64_t k, int64_t n) {
    EACH(i, m, j, n)
        STORE(Y, y, i * n + j, DOT(A, a, i * k, 1, B, b, j, n, k) * a_scale[i] * b_scale[j]);
}

void linear(const void *x, const void *weight, const void *bias, void *y, int64_t m, int64_t k,
            int64_t n) {
    EACH(i, m, j, n)
        STORE(Y, y, i * n + j,
              DOT(X, x, i * k, 1, WEIGHT, weight, j * k, 1, k) + LOAD(BIAS, bias, j));
}

void linear_backward(const void *x, const void *weight, const void *bias, const void *dy, void *dx,
                     void *dweight, void *dbias, int64_t m, int64_t k, int64_t n) {
    EACH(i, m, j, k) STORE(DX, dx, i * k + j, DOT(DY, dy, i * n, 1, WEIGHT, weight, j, k, n));
    EACH(i, n, j, k) STORE(DWEIGHT, dweight, i * k + j, DOT(DY, dy, i, n, X, x, j, k, m));
    for (int64_t j = 0; j < n; j++) {
        real total = 0;
        for (int64_t i = 0; i < m; i++) total += LOAD(DY, dy, i * n + j);
        STORE(DBIAS, dbias, j, total);
    }
}
