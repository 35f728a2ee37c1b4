/* Right softmaxes and norms, each written otherwise than the bundled one. */
#include "orders.h"

#define SIZES int64_t m, int64_t k
#define EACH_ROW for (int64_t i = 0; i < m; i++)
#define EACH_COLUMN for (int64_t j = 0; j < k; j++)
#define AT (i * k + j)
#define INPUT LOAD(X, x, AT)
#define UPSTREAM LOAD(DY, dy, AT)
#define GAIN LOAD(WEIGHT, weight, j)

INLINE real fast_exp(real gap) { return exp2(gap * (real)1.4426950408889634); }

INLINE real top_of(const DTYPE *x, int64_t i, int64_t k) {
    real top = -INFINITY;
    EACH_COLUMN top = fmax(top, INPUT);
    return top;
}

void softmax_online(const DTYPE *x, DTYPE *y, SIZES) {
    EACH_ROW {
        real top = -INFINITY, total = 0;
        EACH_COLUMN {
            if (INPUT == -INFINITY) continue;
            real higher = fmax(top, INPUT);
            total = total * fast_exp(top - higher) + fast_exp(INPUT - higher);
            top = higher;
        }
        EACH_COLUMN STORE(Y, y, AT, fast_exp(INPUT - top) * (1 / total));
    }
}

/* Keeps the exponentials in y until it has their sum. */
void softmax_in_place(const DTYPE *x, DTYPE *y, SIZES) {
    EACH_ROW {
        real top = top_of(x, i, k);
        EACH_COLUMN STORE(Y, y, AT, exp(INPUT - top));
        real total = SUM(k, LOAD(Y, y, AT));
        EACH_COLUMN STORE(Y, y, AT, LOAD(Y, y, AT) / total);
    }
}

void softmax_backward_from_y(const DTYPE *y, const DTYPE *dy, DTYPE *dx, SIZES) {
    EACH_ROW {
        real centre = SUM(k, LOAD(Y, y, AT) * UPSTREAM);
        EACH_COLUMN STORE(DX, dx, AT, LOAD(Y, y, AT) * UPSTREAM - LOAD(Y, y, AT) * centre);
    }
}

void log_softmax_from_total(const DTYPE *x, DTYPE *y, SIZES) {
    EACH_ROW {
        real top = top_of(x, i, k), log_total = top + log(SUM(k, fast_exp(INPUT - top)));
        EACH_COLUMN STORE(Y, y, AT, INPUT - log_total);
    }
}

void log_softmax_backward_from_y(const DTYPE *y, const DTYPE *dy, DTYPE *dx, SIZES) {
    EACH_ROW {
        real total = SUM(k, UPSTREAM);
        EACH_COLUMN STORE(DX, dx, AT, UPSTREAM - exp(LOAD(Y, y, AT)) * total);
    }
}

/* Folds the mean into a scale and a shift, and saves both statistics. */
void layer_norm_welford(const DTYPE *x, const DTYPE *weight, const DTYPE *bias, DTYPE *y,
                        float *mean, float *rstd, SIZES, double eps) {
    EACH_ROW {
        struct moments row = welford(x + i * k, 1, k, 8);
        mean[i] = row.mean;
        rstd[i] = 1 / sqrt(row.squares / k + (real)eps);
        EACH_COLUMN
            STORE(Y, y, AT, fma(INPUT, rstd[i], -mean[i] * rstd[i]) * GAIN + LOAD(BIAS, bias, j));
    }
}

/* Sums over x itself instead of x − mean, and corrects afterwards. */
void layer_norm_backward_saved(const DTYPE *x, const DTYPE *weight, const float *mean,
                               const float *rstd, const DTYPE *dy, DTYPE *dx, DTYPE *dweight,
                               DTYPE *dbias, SIZES) {
    EACH_ROW {
        real r = rstd[i], plain = SUM(k, UPSTREAM * GAIN),
             with_x = SUM(k, UPSTREAM * GAIN * (INPUT * r));
        real slope = (plain * (mean[i] * r) - with_x) / k,
             shift = -slope * (mean[i] * r) - plain / k;
        EACH_COLUMN STORE(DX, dx, AT, r * (UPSTREAM * GAIN + slope * (INPUT * r) + shift));
    }
    EACH_COLUMN {
        real to_weight = 0, to_bias = 0;
        EACH_ROW to_weight += UPSTREAM * (INPUT * rstd[i] - mean[i] * rstd[i]), to_bias += UPSTREAM;
        STORE(DWEIGHT, dweight, j, to_weight);
        STORE(DBIAS, dbias, j, to_bias);
    }
}

void layer_norm_rounding(const DTYPE *x, const DTYPE *weight, const DTYPE *bias, DTYPE *y, SIZES,
                         double eps) {
    EACH_ROW {
        real mean = SUM(k, INPUT) * ((real)1 / k);
        real deviation = sqrt(SUM(k, (INPUT - mean) * (INPUT - mean)) * ((real)1 / k) + (real)eps);
        EACH_COLUMN
            STORE(Y, y, AT, narrowed((INPUT - mean) / deviation) * GAIN + LOAD(BIAS, bias, j));
    }
}

INLINE real rstd_of(const DTYPE *x, int64_t i, int64_t k, real eps) {
    return 1 / sqrt(SUM(k, INPUT * INPUT) / k + eps);
}

void rms_norm_rounding(const DTYPE *x, const DTYPE *weight, DTYPE *y, SIZES, double eps) {
    EACH_ROW {
        real rstd = rstd_of(x, i, k, eps);
        EACH_COLUMN STORE(Y, y, AT, narrowed(INPUT * rstd) * GAIN);
    }
}

void rms_norm_weight_first(const DTYPE *x, const DTYPE *weight, DTYPE *y, SIZES, double eps) {
    EACH_ROW {
        real rstd = rstd_of(x, i, k, eps);
        EACH_COLUMN STORE(Y, y, AT, INPUT * GAIN * rstd);
    }
}

/* The textbook form, with rstd³. */
void rms_norm_backward_cubed(const DTYPE *x, const DTYPE *weight, const DTYPE *dy, DTYPE *dx,
                             DTYPE *dweight, SIZES, double eps) {
    real *sums = calloc(k + 1, sizeof *sums);
    EACH_ROW {
        real r = rstd_of(x, i, k, eps), along = SUM(k, UPSTREAM * GAIN * INPUT) / k;
        EACH_COLUMN STORE(DX, dx, AT, r * UPSTREAM * GAIN - INPUT * (r * r * r) * along);
        EACH_COLUMN sums[j] += UPSTREAM * INPUT * r;
    }
    EACH_COLUMN STORE(DWEIGHT, dweight, j, sums[j]);
    free(sums);
}
