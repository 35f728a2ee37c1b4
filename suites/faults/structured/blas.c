/* Faulty BLAS routines, blocked along k as the libraries' are. */
#include "faults.h"

enum fault {
    NONE,
    READS_C,
    BETA_FOR_EACH_BLOCK,
    EMPTY_SUM_SKIPS_BETA,
    BOTH_TRANSPOSED,
    FLOAT_ALPHA,
    UNIT_ALPHA_SKIPS_BETA,
};

#define DEPTH 256

static void gemm(enum fault fault, const DTYPE *a, const DTYPE *b, const DTYPE *c, DTYPE *y,
                 int64_t m, int64_t k, int64_t n, real alpha, real beta, int trans_a, int trans_b) {
    if (FAULT(BOTH_TRANSPOSED) && trans_a) trans_b = 0;
    if (FAULT(FLOAT_ALPHA)) alpha = (float)alpha;
    if (FAULT(EMPTY_SUM_SKIPS_BETA) && k == 0) beta = beta != 0;
    if (FAULT(UNIT_ALPHA_SKIPS_BETA) && alpha == 1) beta = beta != 0;
    for (int64_t i = 0; i < m; i++)
        for (int64_t j = 0; j < n; j++) {
            real total = beta != 0 || FAULT(READS_C) ? beta * c[i * n + j] : 0;
            for (int64_t start = 0; start < k; start += DEPTH) {
                real block = 0;
                for (int64_t p = start; p < k && p < start + DEPTH; p++)
                    block = fma(alpha * a[trans_a ? p * m + i : i * k + p],
                                b[trans_b ? j * k + p : p * n + j], block);
                total = (FAULT(BETA_FOR_EACH_BLOCK) && start ? beta * total : total) + block;
            }
            y[i * n + j] = total;
        }
}

#define ENTRIES(name, fault)                                                                     \
    void gemm_##name(const DTYPE *a, const DTYPE *b, const DTYPE *c, DTYPE *y, int64_t m,        \
                     int64_t k, int64_t n, double alpha, double beta, int64_t trans_a,           \
                     int64_t trans_b) {                                                          \
        gemm(fault, a, b, c, y, m, k, n, alpha, beta, trans_a, trans_b);                         \
    }                                                                                            \
    void gemv_##name(const DTYPE *a, const DTYPE *x, const DTYPE *c, DTYPE *y, int64_t m,        \
                     int64_t k, double alpha, double beta, int64_t trans_a) {                    \
        gemm(fault, a, x, c, y, m, k, 1, alpha, beta, trans_a, 0);                               \
    }

ENTRIES(right, NONE)
ENTRIES(reads_c, READS_C)
ENTRIES(beta_for_each_block, BETA_FOR_EACH_BLOCK)
ENTRIES(empty_sum_skips_beta, EMPTY_SUM_SKIPS_BETA)
ENTRIES(both_transposed, BOTH_TRANSPOSED)
ENTRIES(float_alpha, FLOAT_ALPHA)
ENTRIES(unit_alpha_skips_beta, UNIT_ALPHA_SKIPS_BETA)

/* Unrolled by 32, then by 8, and the second loop starts again from the first one's last step. */
void dot_counts_twice(const DTYPE *a, const DTYPE *b, DTYPE *y, int64_t n) {
    int64_t body = n / 32 * 32;
    *y = 0;
    for (int64_t i = 0; i < body; i++) *y += a[i] * b[i];
    for (int64_t i = body && n - body >= LANES ? body - LANES : body; i < n; i++) *y += a[i] * b[i];
}

/* The scalar tail was copied from an `add`. */
void axpy_tail_unscaled(const DTYPE *x, const DTYPE *c, DTYPE *y, int64_t n, double alpha) {
    for (int64_t i = 0; i < n; i++) y[i] = (i < n / LANES * LANES ? alpha : 1) * x[i] + c[i];
}
