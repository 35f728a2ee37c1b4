/* Normalisations. Each is a way to cut x into sets that share a mean and a variance. */
#include <stdlib.h>

#include "element.h"

/* A set is `runs` runs, `stride` apart, of `channels` channels of `length` elements each.
 * Consecutive sets follow each other in x, and take the `weights` weights in turn. */
struct sets {
    int64_t count, runs, stride, channels, length, weights;
    int centred;
    real eps;
};

/* `at` is the position of each element of a set, and `channel` that of its weight. */
#define EACH_OF(set, s)                                                                            \
    for (int64_t run = 0, first = s.channels ? set * s.channels % s.weights : 0; run < s.runs;     \
         run++)                                                                                    \
        for (int64_t channel = first, at = run * s.stride + set * s.channels * s.length;           \
             channel < first + s.channels; channel++)                                              \
            for (int64_t end = at + s.length; at < end; at++)

struct moments {
    real count, mean, rstd;
};

static struct moments moments_of(const DTYPE *x, struct sets s, int64_t set) {
    real count = s.runs * s.channels * s.length, mean = 0, squares = 0;
    if (s.centred) {
        EACH_OF(set, s) mean += LOAD(X, x, at);
        mean /= count;
    }
    EACH_OF(set, s) {
        real deviation = LOAD(X, x, at) - mean;
        squares += deviation * deviation;
    }
    return (struct moments){count, mean, 1 / sqrt(squares / count + s.eps)};
}

static void forward(const DTYPE *x, const void *weight, const void *bias, DTYPE *y, struct sets s) {
    for (int64_t set = 0; set < s.count; set++) {
        struct moments m = moments_of(x, s, set);
        EACH_OF(set, s) {
            real scaled = (LOAD(X, x, at) - m.mean) * m.rstd * LOAD(WEIGHT, weight, channel);
            STORE(Y, y, at, s.centred ? scaled + LOAD(BIAS, bias, channel) : scaled);
        }
    }
}

static void backward(const DTYPE *x, const void *weight, const DTYPE *dy, DTYPE *dx, void *dweight,
                     void *dbias, struct sets s) {
    struct {
        real weight, bias;
    } *sums = calloc(s.weights + 1, sizeof *sums);
    for (int64_t set = 0; set < s.count; set++) {
        struct moments m = moments_of(x, s, set);
        real shift = 0, along = 0;
        EACH_OF(set, s) {
            real unit = (LOAD(X, x, at) - m.mean) * m.rstd, upstream = LOAD(DY, dy, at);
            real scaled = upstream * LOAD(WEIGHT, weight, channel);
            shift += scaled;
            along += scaled * unit;
            sums[channel].weight += upstream * unit;
            sums[channel].bias += upstream;
        }
        shift = s.centred ? shift / m.count : 0;
        along /= m.count;
        EACH_OF(set, s) {
            real unit = (LOAD(X, x, at) - m.mean) * m.rstd;
            real scaled = LOAD(DY, dy, at) * LOAD(WEIGHT, weight, channel);
            STORE(DX, dx, at, (scaled - shift - unit * along) * m.rstd);
        }
    }
    for (int64_t channel = 0; channel < s.weights; channel++) {
        STORE(DWEIGHT, dweight, channel, sums[channel].weight);
        if (s.centred) STORE(DBIAS, dbias, channel, sums[channel].bias);
    }
    free(sums);
}

/* The sets, then the kernel's dims and attrs. */
#define CENTRED_NORM(name, cut, ...)                                                             \
    void name(const DTYPE *x, const void *weight, const void *bias, DTYPE *y, __VA_ARGS__) {     \
        forward(x, weight, bias, y, cut);                                                        \
    }                                                                                            \
    void name##_backward(const DTYPE *x, const void *weight, const void *bias, const DTYPE *dy,  \
                         DTYPE *dx, void *dweight, void *dbias, __VA_ARGS__) {                   \
        backward(x, weight, dy, dx, dweight, dbias, cut);                                        \
    }

#define ROWS(centred) ((struct sets){m, 1, 0, k, 1, k, centred, eps})
#define CHANNELS ((struct sets){c, n, c * l, 1, l, c, 1, eps})
#define GROUPS ((struct sets){n * groups, 1, 0, c / groups, l, c, 1, eps})

CENTRED_NORM(layer_norm, ROWS(1), int64_t m, int64_t k, double eps)
CENTRED_NORM(batch_norm, CHANNELS, int64_t n, int64_t c, int64_t l, double eps)
CENTRED_NORM(group_norm, GROUPS, int64_t n, int64_t c, int64_t l, double eps, int64_t groups)

void rms_norm(const DTYPE *x, const void *weight, DTYPE *y, int64_t m, int64_t k, double eps) {
    forward(x, weight, NULL, y, ROWS(0));
}

void rms_norm_backward(const DTYPE *x, const void *weight, const DTYPE *dy, DTYPE *dx,
                       void *dweight, int64_t m, int64_t k, double eps) {
    backward(x, weight, dy, dx, dweight, NULL, ROWS(0));
}
