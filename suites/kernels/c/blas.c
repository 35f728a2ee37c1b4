/* The BLAS routines. y may be c. */
#include "accumulator.h"

/* A factor of 0 means that what it would scale is not read. */
#define SCALED(factor, value) ((factor) == 0 ? 0 : (real)(factor) * (value))

/* Σ term over p < count. */
#define SUM(count, term)                                                                         \
    ({                                                                                           \
        accumulator total = 0;                                                                   \
        for (int64_t p = 0; p < (count); p++) total += term;                                     \
        total;                                                                                   \
    })

#define A_AT(i, p) (trans_a ? (p) * m + (i) : (i) * k + (p))
#define B_AT(p, j) (trans_b ? (j) * k + (p) : (p) * n + (j))

void gemm(const void *a, const void *b, const void *c, void *y, int64_t m, int64_t k, int64_t n,
          double alpha, double beta, int64_t trans_a, int64_t trans_b) {
    EACH(i, m, j, n)
        STORE(Y, y, i * n + j,
              SCALED(alpha, SUM(k, LOAD(A, a, A_AT(i, p)) * LOAD(B, b, B_AT(p, j)))) +
                  SCALED(beta, LOAD(C, c, i * n + j)));
}

void gemm_backward(const void *a, const void *b, const void *c, const void *dy, void *da, void *db,
                   void *dc, int64_t m, int64_t k, int64_t n, double alpha, double beta,
                   int64_t trans_a, int64_t trans_b) {
    EACH(i, m, j, k)
        STORE(DA, da, A_AT(i, j),
              SCALED(alpha, SUM(n, LOAD(DY, dy, i * n + p) * LOAD(B, b, B_AT(j, p)))));
    EACH(i, k, j, n)
        STORE(DB, db, B_AT(i, j),
              SCALED(alpha, SUM(m, LOAD(A, a, A_AT(p, i)) * LOAD(DY, dy, p * n + j))));
    for (int64_t i = 0; i < m * n; i++) STORE(DC, dc, i, (real)beta * LOAD(DY, dy, i));
}

void gemv(const void *a, const void *x, const void *c, void *y, int64_t m, int64_t k, double alpha,
          double beta, int64_t trans_a) {
    for (int64_t i = 0; i < m; i++)
        STORE(Y, y, i,
              SCALED(alpha, SUM(k, LOAD(A, a, A_AT(i, p)) * LOAD(X, x, p))) +
                  SCALED(beta, LOAD(C, c, i)));
}

void gemv_backward(const void *a, const void *x, const void *c, const void *dy, void *da, void *dx,
                   void *dc, int64_t m, int64_t k, double alpha, double beta, int64_t trans_a) {
    EACH(i, m, j, k) STORE(DA, da, A_AT(i, j), SCALED(alpha, LOAD(DY, dy, i) * LOAD(X, x, j)));
    for (int64_t j = 0; j < k; j++)
        STORE(DX, dx, j, SCALED(alpha, SUM(m, LOAD(A, a, A_AT(p, j)) * LOAD(DY, dy, p))));
    for (int64_t i = 0; i < m; i++) STORE(DC, dc, i, (real)beta * LOAD(DY, dy, i));
}

void dot(const void *a, const void *b, void *y, int64_t n) {
    PUT(Y, y, 0, SUM(n, GET(A, a, p) * GET(B, b, p)));
}

void dot_backward(const void *a, const void *b, const void *dy, void *da, void *db, int64_t n) {
    for (int64_t i = 0; i < n; i++) {
        STORE(DA, da, i, LOAD(DY, dy, 0) * LOAD(B, b, i));
        STORE(DB, db, i, LOAD(DY, dy, 0) * LOAD(A, a, i));
    }
}

void axpy(const void *x, const void *c, void *y, int64_t n, double alpha) {
    for (int64_t i = 0; i < n; i++) STORE(Y, y, i, SCALED(alpha, LOAD(X, x, i)) + LOAD(C, c, i));
}

void axpy_backward(const void *x, const void *c, const void *dy, void *dx, void *dc, int64_t n,
                   double alpha) {
    for (int64_t i = 0; i < n; i++) {
        STORE(DX, dx, i, (real)alpha * LOAD(DY, dy, i));
        STORE(DC, dc, i, LOAD(DY, dy, i));
    }
}
