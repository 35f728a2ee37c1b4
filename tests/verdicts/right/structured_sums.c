/* Right reductions, scans and products, each written otherwise than the bundled one. */
#include "orders.h"

#define ALONG_AXIS(name) void name(const DTYPE *x, DTYPE *y, int64_t m, int64_t k, int64_t n)
#define EACH_LINE                                                                                \
    for (int64_t out = 0, start = 0; out < m * n; out++, start = out / n * k * n + out % n)
#define X(j) LOAD(X, x, start + (j) * n)

ALONG_AXIS(sum) { EACH_LINE STORE(Y, y, out, SUM(k, X(j))); }

ALONG_AXIS(mean_by_reciprocal) { EACH_LINE STORE(Y, y, out, SUM(k, X(j)) * ((real)1 / k)); }

ALONG_AXIS(mean_of_shares) { EACH_LINE STORE(Y, y, out, k ? SUM(k, X(j) * ((real)1 / k)) : NAN); }

ALONG_AXIS(var_welford) { EACH_LINE STORE(Y, y, out, welford(x + start, n, k, 1).squares / k); }

ALONG_AXIS(var_welford_lanes) {
    EACH_LINE
        STORE(Y, y, out, welford(x + start, n, k, 8).squares / k);
}

ALONG_AXIS(var_corrected) {
    EACH_LINE {
        real mean = SUM(k, X(j)) / k, drift = SUM(k, X(j) - mean) / k;
        STORE(Y, y, out, SUM(k, (X(j) - mean) * (X(j) - mean)) / k - drift * drift);
    }
}

/* E[x²] − E[x]² is sound in a type that is twice as wide. */
ALONG_AXIS(var_one_pass_in_double) {
    EACH_LINE {
        double total = 0, squares = 0;
        for (int64_t j = 0; j < k; j++) total += X(j), squares += (double)X(j) * X(j);
        STORE(Y, y, out, squares / k - total / k * (total / k));
    }
}

ALONG_AXIS(logsumexp_online) {
    EACH_LINE {
        real top = -INFINITY, total = 0;
        for (int64_t j = 0; j < k; j++) {
            if (X(j) > top) total = total * exp(top - X(j)) + 1, top = X(j);
            else total += X(j) == top ? 1 : exp(X(j) - top);
        }
        STORE(Y, y, out, top + log(total));
    }
}

void logsumexp_backward_from_y(const DTYPE *x, const DTYPE *y, const DTYPE *dy, DTYPE *dx,
                               int64_t m, int64_t k, int64_t n) {
    EACH_LINE for (int64_t j = 0; j < k; j++)
        STORE(DX, dx, start + j * n, LOAD(DY, dy, out) * exp(X(j) - LOAD(Y, y, out)));
}

/* Doubles its reach at each step, as a scan within a warp does. */
ALONG_AXIS(cumsum_in_steps) {
    real *sums = malloc((k + 1) * sizeof *sums);
    EACH_LINE {
        for (int64_t j = 0; j < k; j++) sums[j] = X(j);
        for (int64_t reach = 1; reach < k; reach *= 2)
            for (int64_t j = k - 1; j >= reach; j--) sums[j] += sums[j - reach];
        for (int64_t j = 0; j < k; j++) STORE(Y, y, start + j * n, sums[j]);
    }
    free(sums);
}

ALONG_AXIS(amax) {
    EACH_LINE {
        real best = X(k - 1);
        for (int64_t j = k - 1; j >= 0; j--) best = X(j) > best || isnan(X(j)) ? X(j) : best;
        STORE(Y, y, out, best);
    }
}

void amax_backward_shared(const DTYPE *x, const DTYPE *y, const DTYPE *dy, DTYPE *dx, int64_t m,
                          int64_t k, int64_t n) {
    EACH_LINE {
        real best = LOAD(Y, y, out), share = LOAD(DY, dy, out) * (1 / SUM(k, X(j) == best));
        for (int64_t j = 0; j < k; j++) STORE(DX, dx, start + j * n, X(j) == best ? share : 0);
    }
}

void matmul(const DTYPE *a, const DTYPE *b, DTYPE *y, int64_t m, int64_t k, int64_t n) {
    for (int64_t at = 0; at < m * n; at++)
        STORE(Y, y, at, SUM(k, LOAD(A, a, at / n * k + j) * LOAD(B, b, j * n + at % n)));
}

void matmul_fma(const DTYPE *a, const DTYPE *b, DTYPE *y, int64_t m, int64_t k, int64_t n) {
    for (int64_t at = 0; at < m * n; at++) {
        real total = 0;
        for (int64_t j = 0; j < k; j++)
            total = fma(LOAD(A, a, at / n * k + j), LOAD(B, b, j * n + at % n), total);
        STORE(Y, y, at, total);
    }
}
