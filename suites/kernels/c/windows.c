/* Convolution and pooling over images in NCHW order. */
#include "accumulator.h"

struct window {
    int64_t h, w, r, s, stride, padding, dilation, rows, columns;
};

static struct window window_of(int64_t h, int64_t w, int64_t r, int64_t s, int64_t stride,
                               int64_t padding, int64_t dilation) {
    int64_t rows = (h + 2 * padding - dilation * (r - 1) - 1) / stride + 1;
    int64_t columns = (w + 2 * padding - dilation * (s - 1) - 1) / stride + 1;
    return (struct window){h, w, r, s, stride, padding, dilation, rows, columns};
}

/* Where a tap of the window at (row, column) falls in its image, or -1 in the padding. */
INLINE int64_t pixel_of(struct window v, int64_t row, int64_t column, int64_t i, int64_t j) {
    int64_t down = row * v.stride - v.padding + i * v.dilation;
    int64_t across = column * v.stride - v.padding + j * v.dilation;
    return down < 0 || down >= v.h || across < 0 || across >= v.w ? -1 : down * v.w + across;
}

/* `out` is the position in y of each window of each of `planes` output images. */
#define EACH_WINDOW(v, planes)                                                                   \
    for (int64_t plane = 0, out = 0; plane < (planes); plane++)                                  \
        for (int64_t row = 0; row < v.rows; row++)                                               \
            for (int64_t column = 0; column < v.columns; column++, out++)

/* `at` is the position in x of each tap (i, j) that falls inside the input image `image`. */
#define EACH_TAP(v, image)                                                                       \
    EACH(i, v.r, j, v.s)                                                                         \
    for (int64_t pixel = pixel_of(v, row, column, i, j), at = (image) * v.h * v.w + pixel;       \
         pixel >= 0; pixel = -1)

#define CONV_SIZES                                                                               \
    int64_t n, int64_t c, int64_t h, int64_t w, int64_t o, int64_t r, int64_t s, int64_t stride, \
        int64_t padding, int64_t dilation, int64_t groups

/* Each input channel that the filter of `plane` reads: its `image`, and its `taps` in weight. */
#define EACH_CHANNEL                                                                             \
    for (int64_t depth = c / groups, filter = plane % o, taps = filter * depth * r * s,          \
                 image = plane / o * c + filter / (o / groups) * depth, end = image + depth;     \
         image < end; image++, taps += r * s)

void conv2d(const void *x, const void *weight, void *y, CONV_SIZES) {
    struct window v = window_of(h, w, r, s, stride, padding, dilation);
    EACH_WINDOW(v, n * o) {
        accumulator total = 0;
        EACH_CHANNEL
            EACH_TAP(v, image) total += GET(X, x, at) * GET(WEIGHT, weight, taps + i * s + j);
        PUT(Y, y, out, total);
    }
}

void conv2d_backward(const void *x, const void *weight, const void *dy, void *dx, void *dweight,
                     CONV_SIZES) {
    struct window v = window_of(h, w, r, s, stride, padding, dilation);
    int64_t pixels = n * c * h * w, weights = o * (c / groups) * r * s;
    accumulator *to_x = new_sums(pixels), *to_weight = new_sums(weights);
    EACH_WINDOW(v, n * o) {
        accumulator upstream = GET(DY, dy, out);
        EACH_CHANNEL EACH_TAP(v, image) {
            to_x[at] += upstream * GET(WEIGHT, weight, taps + i * s + j);
            to_weight[taps + i * s + j] += upstream * GET(X, x, at);
        }
    }
    STORE_AND_FREE(DX, dx, to_x, pixels);
    STORE_AND_FREE(DWEIGHT, dweight, to_weight, weights);
}

#define DEPTHWISE_SIZES                                                                          \
    int64_t n, int64_t c, int64_t h, int64_t w, int64_t r, int64_t s, int64_t stride,            \
        int64_t padding, int64_t dilation, int64_t multiplier
#define AS_GROUPS n, c, h, w, c * multiplier, r, s, stride, padding, dilation, c

void depthwise_conv2d(const void *x, const void *weight, void *y, DEPTHWISE_SIZES) {
    conv2d(x, weight, y, AS_GROUPS);
}

void depthwise_conv2d_backward(const void *x, const void *weight, const void *dy, void *dx,
                               void *dweight, DEPTHWISE_SIZES) {
    conv2d_backward(x, weight, dy, dx, dweight, AS_GROUPS);
}

#define POOL_SIZES                                                                               \
    int64_t n, int64_t c, int64_t h, int64_t w, int64_t size, int64_t stride, int64_t padding
#define POOL_WINDOW window_of(h, w, size, size, stride, padding, 1)

/* The position in x of a window's first maximum, or of a NaN. */
static int64_t winner(const DTYPE *x, struct window v, int64_t plane, int64_t row, int64_t column) {
    int64_t best = -1;
    EACH_TAP(v, plane) {
        real value = LOAD(X, x, at);
        if (best < 0 || isnan(value) || value > LOAD(X, x, best)) best = at;
    }
    return best;
}

void max_pool2d(const DTYPE *x, DTYPE *y, POOL_SIZES) {
    struct window v = POOL_WINDOW;
    EACH_WINDOW(v, n * c) y[out] = x[winner(x, v, plane, row, column)];
}

void max_pool2d_backward(const DTYPE *x, const DTYPE *dy, DTYPE *dx, POOL_SIZES) {
    struct window v = POOL_WINDOW;
    accumulator *sums = new_sums(n * c * h * w);
    EACH_WINDOW(v, n * c) sums[winner(x, v, plane, row, column)] += GET(DY, dy, out);
    STORE_AND_FREE(DX, dx, sums, n * c * h * w);
}

void avg_pool2d(const DTYPE *x, DTYPE *y, POOL_SIZES) {
    struct window v = POOL_WINDOW;
    EACH_WINDOW(v, n * c) {
        real total = 0;
        EACH_TAP(v, plane) total += LOAD(X, x, at);
        STORE(Y, y, out, total / (size * size));
    }
}

void avg_pool2d_backward(const DTYPE *x, const DTYPE *dy, DTYPE *dx, POOL_SIZES) {
    struct window v = POOL_WINDOW;
    accumulator *sums = new_sums(n * c * h * w);
    EACH_WINDOW(v, n * c) EACH_TAP(v, plane) sums[at] += LOAD(DY, dy, out) / (size * size);
    STORE_AND_FREE(DX, dx, sums, n * c * h * w);
}
