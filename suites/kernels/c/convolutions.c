/* Convolution along one axis, and transposed convolutions. */
#include "accumulator.h"

/* A window of `taps` at each of `places`, over an axis of `size`. */
struct axis {
    int64_t places, size, taps, stride, padding, dilation;
};

static const struct axis NO_AXIS = {1, 1, 1, 1, 0, 1};

/* A tensor of `filters` planes with one element for each window, and one of `channels` planes over
 * which the windows slide. A convolution reads the second, and its transpose writes it. */
struct layer {
    int64_t n, filters, channels, groups;
    struct axis down, across;
};

INLINE int64_t windows_of(struct layer v) { return v.n * v.filters * v.down.places * v.across.places; }
INLINE int64_t pixels_of(struct layer v) { return v.n * v.channels * v.down.size * v.across.size; }
INLINE int64_t weights_of(struct layer v) {
    return v.filters * (v.channels / v.groups) * v.down.taps * v.across.taps;
}

#define EACH_TAP(axis, place, tap, at)                                                           \
    EACH(place, axis.places, tap, axis.taps)                                                     \
    for (int64_t at = place * axis.stride - axis.padding + tap * axis.dilation;                  \
         at >= 0 && at < axis.size; at = -1)

/* Runs `statement` for each product, with its three positions: `window`, `pixel` and `tap`. */
#define EACH_PRODUCT(v, statement)                                                               \
    EACH(plane, v.n * v.filters, depth, v.channels / v.groups) {                                 \
        int64_t filter = plane % v.filters, share = v.channels / v.groups;                       \
        int64_t image = plane / v.filters * v.channels + filter / (v.filters / v.groups) * share + depth; \
        EACH_TAP(v.down, row, i, y_at) EACH_TAP(v.across, column, j, x_at) {                     \
            int64_t window = (plane * v.down.places + row) * v.across.places + column;           \
            int64_t pixel = (image * v.down.size + y_at) * v.across.size + x_at;                 \
            int64_t tap = ((filter * share + depth) * v.down.taps + i) * v.across.taps + j;      \
            statement;                                                                           \
        }                                                                                        \
    }

/* `in` is the position that x is read at, and `out` the one of y. */
#define CONVOLUTION(name, SIZES, LAYER, in, out)                                                 \
    void name(const void *x, const void *weight, void *y, SIZES) {                               \
        struct layer v = LAYER;                                                                  \
        accumulator *sums = new_sums(out##s_of(v));                                              \
        EACH_PRODUCT(v, sums[out] += GET(X, x, in) * GET(WEIGHT, weight, tap))                   \
        STORE_AND_FREE(Y, y, sums, out##s_of(v));                                                \
    }                                                                                            \
    void name##_backward(const void *x, const void *weight, const void *dy, void *dx,            \
                         void *dweight, SIZES) {                                                 \
        struct layer v = LAYER;                                                                  \
        accumulator *to_x = new_sums(in##s_of(v)), *to_weight = new_sums(weights_of(v));         \
        EACH_PRODUCT(v, to_x[in] += GET(DY, dy, out) * GET(WEIGHT, weight, tap);                 \
                     to_weight[tap] += GET(DY, dy, out) * GET(X, x, in))                         \
        STORE_AND_FREE(DX, dx, to_x, in##s_of(v));                                               \
        STORE_AND_FREE(DWEIGHT, dweight, to_weight, weights_of(v));                              \
    }

#define SLIDING(size, taps)                                                                      \
    {(size + 2 * padding - dilation * (taps - 1) - 1) / stride + 1, size, taps, stride, padding, dilation}
#define SPREADING(places, taps)                                                                  \
    {places, (places - 1) * stride + dilation * (taps - 1) + output_padding + 1 - 2 * padding,   \
     taps, stride, padding, dilation}

#define LINE int64_t n, int64_t c, int64_t l, int64_t o, int64_t r
#define IMAGE int64_t n, int64_t c, int64_t h, int64_t w, int64_t o, int64_t r, int64_t s
#define TRANSPOSED int64_t stride, int64_t padding, int64_t output_padding, int64_t dilation, int64_t groups
#define CONV1D LINE, int64_t stride, int64_t padding, int64_t dilation, int64_t groups
#define TRANSPOSE1D LINE, TRANSPOSED
#define TRANSPOSE2D IMAGE, TRANSPOSED

CONVOLUTION(conv1d, CONV1D, ((struct layer){n, o, c, groups, NO_AXIS, SLIDING(l, r)}), pixel, window)
CONVOLUTION(conv_transpose1d, TRANSPOSE1D,
            ((struct layer){n, c, o, groups, NO_AXIS, SPREADING(l, r)}), window, pixel)
CONVOLUTION(conv_transpose2d, TRANSPOSE2D,
            ((struct layer){n, c, o, groups, SPREADING(h, r), SPREADING(w, s)}), window, pixel)
