/* layer_norm and rms_norm after a residual, without a weight, with 1 + weight, or with statistics. */
#include "accumulator.h"

/* Any tensor but x may be null. */
struct norm {
    const void *x, *residual, *weight, *bias;
    int64_t m, k;
    real eps;
    int centred, plus_one;
};

INLINE real input(struct norm n, int64_t at) {
    return LOAD(X, n.x, at) + (n.residual ? LOAD(RESIDUAL, n.residual, at) : 0);
}

INLINE real gain(struct norm n, int64_t j) {
    return n.weight ? n.plus_one + LOAD(WEIGHT, n.weight, j) : 1;
}

#define EACH_COLUMN for (int64_t j = 0, at = row * n.k; j < n.k; j++, at++)

static real rstd_of(struct norm n, int64_t row, real *mean) {
    real sum = 0, squares = 0;
    if (n.centred) EACH_COLUMN sum += input(n, at);
    *mean = sum / n.k;
    EACH_COLUMN squares += (input(n, at) - *mean) * (input(n, at) - *mean);
    return 1 / sqrt(squares / n.k + n.eps);
}

static void forward(struct norm n, void *y, void *total, float *means, float *rstds) {
    for (int64_t row = 0; row < n.m; row++) {
        real mean, rstd = rstd_of(n, row, &mean);
        if (means) means[row] = mean, rstds[row] = rstd;
        EACH_COLUMN {
            real scaled = (input(n, at) - mean) * rstd * gain(n, j);
            STORE(Y, y, at, n.bias ? scaled + LOAD(BIAS, n.bias, j) : scaled);
            if (total) STORE(TOTAL, total, at, input(n, at));
        }
    }
}

static void backward(struct norm n, const void *dy, const void *dtotal, void *dx, void *dresidual,
                     void *dweight, void *dbias) {
    accumulator *to_weight = new_sums(n.k), *to_bias = new_sums(n.k);
    for (int64_t row = 0; row < n.m; row++) {
        real mean, rstd = rstd_of(n, row, &mean), shift = 0, along = 0;
        EACH_COLUMN {
            real unit = (input(n, at) - mean) * rstd, upstream = LOAD(DY, dy, at);
            shift += n.centred ? upstream * gain(n, j) : 0;
            along += upstream * gain(n, j) * unit;
            to_weight[j] += upstream * unit;
            to_bias[j] += upstream;
        }
        EACH_COLUMN {
            real unit = (input(n, at) - mean) * rstd;
            real slope = (LOAD(DY, dy, at) * gain(n, j) - (shift + unit * along) / n.k) * rstd;
            if (dtotal) slope += LOAD(DTOTAL, dtotal, at);
            STORE(DX, dx, at, slope);
            if (dresidual) STORE(DRESIDUAL, dresidual, at, slope);
        }
    }
    STORE_AND_FREE(DWEIGHT, dweight, to_weight, dweight ? n.k : 0);
    STORE_AND_FREE(DBIAS, dbias, to_bias, dbias ? n.k : 0);
}

#define IN const DTYPE *
#define SIZES int64_t m, int64_t k, double eps
#define NORM(...) ((struct norm){.x = x, .m = m, .k = k, .eps = eps, __VA_ARGS__})

#define AFTER_ADDING(name, one)                                                                  \
    void name(IN x, IN residual, const void *weight, DTYPE *y, DTYPE *total, SIZES) {            \
        forward(NORM(.residual = residual, .weight = weight, .plus_one = one), y, total, 0, 0);  \
    }                                                                                            \
    void name##_backward(IN x, IN residual, const void *weight, IN dy, IN dtotal, DTYPE *dx,     \
                         DTYPE *dresidual, void *dweight, SIZES) {                               \
        backward(NORM(.residual = residual, .weight = weight, .plus_one = one), dy, dtotal, dx,  \
                 dresidual, dweight, 0);                                                         \
    }

AFTER_ADDING(add_rms_norm, 0)
AFTER_ADDING(add_gemma_rms_norm, 1)

#define UNWEIGHTED(name, centres)                                                                \
    void name(IN x, DTYPE *y, SIZES) { forward(NORM(.centred = centres), y, 0, 0, 0); }          \
    void name##_backward(IN x, IN dy, DTYPE *dx, SIZES) {                                        \
        backward(NORM(.centred = centres), dy, 0, dx, 0, 0, 0);                                  \
    }

UNWEIGHTED(unweighted_rms_norm, 0)
UNWEIGHTED(unweighted_layer_norm, 1)

void gemma_rms_norm(IN x, const void *weight, DTYPE *y, SIZES) {
    forward(NORM(.weight = weight, .plus_one = 1), y, 0, 0, 0);
}

void gemma_rms_norm_backward(IN x, const void *weight, IN dy, DTYPE *dx, void *dweight, SIZES) {
    backward(NORM(.weight = weight, .plus_one = 1), dy, 0, dx, 0, dweight, 0);
}

#define AFFINE const void *weight, const void *bias
#define LAYER .weight = weight, .bias = bias, .centred = 1

void add_layer_norm(IN x, IN residual, AFFINE, DTYPE *y, DTYPE *total, SIZES) {
    forward(NORM(.residual = residual, LAYER), y, total, 0, 0);
}

void add_layer_norm_backward(IN x, IN residual, AFFINE, IN dy, IN dtotal, DTYPE *dx,
                             DTYPE *dresidual, void *dweight, void *dbias, SIZES) {
    backward(NORM(.residual = residual, LAYER), dy, dtotal, dx, dresidual, dweight, dbias);
}

void layer_norm_with_statistics(IN x, AFFINE, DTYPE *y, float *mean, float *rstd, SIZES) {
    forward(NORM(LAYER), y, 0, mean, rstd);
}

void layer_norm_with_statistics_backward(IN x, AFFINE, IN dy, DTYPE *dx, void *dweight, void *dbias,
                                         SIZES) {
    backward(NORM(LAYER), dy, 0, dx, 0, dweight, dbias);
}
