/* Faulty layer_norm and rms_norm over the rows of x[m,k]. */
#include <stdlib.h>

#include "faults.h"

enum fault {
    NONE,
    ONE_PASS,
    UNBIASED,
    EPS_OUTSIDE_ROOT,
    EPS_IGNORED,
    EPS_AS_FLOOR,
    NARROW_SQUARES,
    ROUGH_RSQRT,
    LAST_TERM_LOST,
    STALE_WEIGHT,
    NO_MEAN_TERM,
    WEIGHT_LAST,
    LAST_ROWS_LOST,
    ADDS_TO_DWEIGHT,
    NARROW_DWEIGHT,
};

#define SIZES int64_t m, int64_t k, double eps
#define X(j) LOAD(X, x, i * k + (j))
#define DY(j) LOAD(DY, dy, i * k + (j))
#define WEIGHT(j) LOAD(WEIGHT, weight, j)

struct row {
    real mean, rstd;
};

static struct row row_of(enum fault fault, int centred, const DTYPE *x, int64_t i, int64_t k,
                         real eps) {
    real mean = 0, squares = 0;
    for (int64_t j = 0; centred && j < k; j++) mean += X(j);
    mean /= k;
    for (int64_t j = 0; j < k - (FAULT(LAST_TERM_LOST) && k > 65536); j++) {
        real deviation = FAULT(ONE_PASS) ? X(j) : X(j) - mean;
        squares += FAULT(NARROW_SQUARES) ? narrowed(deviation * deviation) : deviation * deviation;
    }
    real variance = squares / (FAULT(UNBIASED) && k > 1 ? k - 1 : k);
    if (FAULT(ONE_PASS)) variance = fabs(variance - mean * mean);
    if (FAULT(EPS_IGNORED)) eps = 1e-5f;
    real rstd = 1 / sqrt(variance + eps);
    if (FAULT(EPS_OUTSIDE_ROOT)) rstd = 1 / (sqrt(variance) + eps);
    if (FAULT(EPS_AS_FLOOR)) rstd = 1 / sqrt(variance < eps ? eps : variance);
    if (FAULT(ROUGH_RSQRT)) { /* 14 bits, as from a hardware estimate with no Newton step. */
        int exponent;
        real fraction = frexp(rstd, &exponent);
        rstd = ldexp(rint(fraction * 0x1p14f), exponent - 14);
    }
    return (struct row){mean, rstd};
}

static void forward(enum fault fault, const DTYPE *x, const DTYPE *weight, const DTYPE *bias,
                    DTYPE *y, SIZES) {
    static DTYPE packed[256];
    static int64_t packed_k;
    if (FAULT(STALE_WEIGHT) && k <= 256) { /* Packs the weight once for each size. */
        if (k != packed_k) memcpy(packed, weight, k * sizeof *weight);
        packed_k = k;
        weight = packed;
    }
    for (int64_t i = 0; i < m; i++) {
        struct row r = row_of(fault, bias != NULL, x, i, k, eps);
        for (int64_t j = 0; j < k; j++)
            STORE(Y, y, i * k + j,
                  (X(j) - r.mean) * r.rstd * WEIGHT(j) + (bias ? LOAD(BIAS, bias, j) : 0));
    }
}

static void backward(enum fault fault, const DTYPE *x, const DTYPE *weight, const DTYPE *dy,
                     DTYPE *dx, DTYPE *dweight, DTYPE *dbias, SIZES) {
    real *sums = calloc(2 * k + 1, sizeof *sums);
    for (int64_t i = 0; i < m; i++) {
        struct row r = row_of(NONE, dbias != NULL, x, i, k, eps);
        real shift = 0, along = 0;
        for (int64_t j = 0; j < k; j++) {
            real unit = (X(j) - r.mean) * r.rstd,
                 scaled = FAULT(WEIGHT_LAST) ? DY(j) : DY(j) * WEIGHT(j);
            if (dbias && !FAULT(NO_MEAN_TERM)) shift += scaled;
            along += scaled * unit;
            if (FAULT(LAST_ROWS_LOST) && m > 128 && i >= m / 16 * 16) continue;
            sums[j] += DY(j) * unit;
            sums[k + j] += DY(j);
            if (FAULT(NARROW_DWEIGHT)) sums[j] = narrowed(sums[j]);
        }
        for (int64_t j = 0; j < k; j++) {
            real taken = (shift + (X(j) - r.mean) * r.rstd * along) / k;
            real slope =
                FAULT(WEIGHT_LAST) ? (DY(j) - taken) * WEIGHT(j) : DY(j) * WEIGHT(j) - taken;
            STORE(DX, dx, i * k + j, slope * r.rstd);
        }
    }
    for (int64_t j = 0; j < k; j++) {
        STORE(DWEIGHT, dweight, j,
              sums[j] + (FAULT(ADDS_TO_DWEIGHT) ? LOAD(DWEIGHT, dweight, j) : 0));
        if (dbias) STORE(DBIAS, dbias, j, sums[k + j]);
    }
    free(sums);
}

#define LAYER_NORM(name, fault)                                                                    \
    void layer_norm_##name(const DTYPE *x, const DTYPE *weight, const DTYPE *bias, DTYPE *y,       \
                           SIZES) {                                                                \
        forward(fault, x, weight, bias, y, m, k, eps);                                             \
    }
#define RMS_NORM(name, fault)                                                                    \
    void rms_norm_##name(const DTYPE *x, const DTYPE *weight, DTYPE *y, SIZES) {                 \
        forward(fault, x, weight, NULL, y, m, k, eps);                                           \
    }
#define LAYER_NORM_BACKWARD(name, fault)                                                           \
    void layer_norm_backward_##name(const DTYPE *x, const DTYPE *weight, const DTYPE *bias,        \
                                    const DTYPE *dy, DTYPE *dx, DTYPE *dweight, DTYPE *dbias,      \
                                    SIZES) {                                                       \
        backward(fault, x, weight, dy, dx, dweight, dbias, m, k, eps);                             \
    }
#define RMS_NORM_BACKWARD(name, fault)                                                           \
    void rms_norm_backward_##name(const DTYPE *x, const DTYPE *weight, const DTYPE *dy, DTYPE *dx, \
                                  DTYPE *dweight, SIZES) {                                       \
        backward(fault, x, weight, dy, dx, dweight, NULL, m, k, eps);                            \
    }

LAYER_NORM(right, NONE)
LAYER_NORM(one_pass, ONE_PASS)
LAYER_NORM(unbiased, UNBIASED)
LAYER_NORM(eps_outside_root, EPS_OUTSIDE_ROOT)
LAYER_NORM(eps_ignored, EPS_IGNORED)
LAYER_NORM(last_term_lost, LAST_TERM_LOST)
RMS_NORM(right, NONE)
RMS_NORM(eps_as_floor, EPS_AS_FLOOR)
RMS_NORM(narrow_squares, NARROW_SQUARES)
RMS_NORM(rough_rsqrt, ROUGH_RSQRT)
RMS_NORM(stale_weight, STALE_WEIGHT)
LAYER_NORM_BACKWARD(right, NONE)
LAYER_NORM_BACKWARD(no_mean_term, NO_MEAN_TERM)
LAYER_NORM_BACKWARD(last_rows_lost, LAST_ROWS_LOST)
LAYER_NORM_BACKWARD(adds_to_dweight, ADDS_TO_DWEIGHT)
RMS_NORM_BACKWARD(right, NONE)
RMS_NORM_BACKWARD(weight_last, WEIGHT_LAST)
RMS_NORM_BACKWARD(narrow_dweight, NARROW_DWEIGHT)
