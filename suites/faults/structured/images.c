/* Faulty convolutions, interpolation and padding, in float32. Each gathers what an output needs. */
#include "faults.h"

enum fault {
    NONE,
    FLIPS_FILTER,
    DILATION_IGNORED,
    OUTPUT_PADDING_ZERO,
    ROUNDS_COORDINATE,
    NEGATIVE_COORDINATE,
    CORNERS_OF_ONE_PIXEL,
    HALF_COORDINATE,
};

#define EACH(i, count) for (int64_t i = 0; i < (count); i++)
#define TENSORS const float *x, const float *weight, float *y
#define IMAGE int64_t n, int64_t c, int64_t h, int64_t w

/* Checks the position against the whole tensor, not against the row. */
void conv1d_pads_with_next_row(TENSORS, int64_t n, int64_t c, int64_t l, int64_t o, int64_t r,
                               int64_t stride, int64_t padding, int64_t dilation, int64_t groups) {
    int64_t steps = (l + 2 * padding - dilation * (r - 1) - 1) / stride + 1, depth = c / groups;
    EACH(b, n) EACH(f, o) EACH(t, steps) {
        float total = 0;
        EACH(d, depth) EACH(j, r) {
            int64_t row = b * c + f / (o / groups) * depth + d, at = t * stride - padding + j * dilation;
            if (at >= 0 && row * l + at < n * c * l)
                total += x[row * l + at] * weight[(f * depth + d) * r + j];
        }
        *y++ = total;
    }
}

void depthwise_multiplier_interleaved(TENSORS, IMAGE, int64_t r, int64_t s, int64_t stride,
                                      int64_t padding, int64_t dilation, int64_t multiplier) {
    int64_t rows = (h + 2 * padding - dilation * (r - 1) - 1) / stride + 1;
    int64_t columns = (w + 2 * padding - dilation * (s - 1) - 1) / stride + 1;
    EACH(b, n) EACH(f, c * multiplier) EACH(row, rows) EACH(column, columns) {
        float total = 0;
        EACH(i, r) EACH(j, s) {
            int64_t down = row * stride - padding + i * dilation;
            int64_t across = column * stride - padding + j * dilation;
            if (down >= 0 && down < h && across >= 0 && across < w)
                total += x[((b * c + f % c) * h + down) * w + across] * weight[(f * r + i) * s + j];
        }
        *y++ = total;
    }
}

/* Each step stores its taps, which is right only while the filter is no longer than the stride. */
void conv_transpose1d_overlap_overwrites(TENSORS, int64_t n, int64_t c, int64_t l, int64_t o,
                                         int64_t r, int64_t stride, int64_t padding,
                                         int64_t output_padding, int64_t dilation, int64_t groups) {
    int64_t size = (l - 1) * stride + dilation * (r - 1) + output_padding + 1 - 2 * padding;
    EACH(i, n * o * size) y[i] = 0;
    EACH(b, n) EACH(f, o) EACH(t, l) EACH(j, r) {
        int64_t at = t * stride - padding + j * dilation, first = f / (o / groups) * (c / groups);
        float total = 0;
        for (int64_t d = first; d < first + c / groups; d++)
            total += x[(b * c + d) * l + t] * weight[(d * (o / groups) + f % (o / groups)) * r + j];
        if (at >= 0 && at < size) y[(b * o + f) * size + at] = total;
    }
}

/* The input that reaches `at` through a tap, or -1. */
INLINE int64_t source_of(int64_t at, int64_t size, int64_t stride) {
    return at >= 0 && at % stride == 0 && at / stride < size ? at / stride : -1;
}

#define TRANSPOSED(name, fault_of_entry)                                                         \
    void conv_transpose2d_##name(TENSORS, IMAGE, int64_t o, int64_t r, int64_t s, int64_t stride, \
                                 int64_t padding, int64_t output_padding, int64_t dilation,      \
                                 int64_t groups) {                                               \
        enum fault fault = fault_of_entry;                                                       \
        int64_t rows = (h - 1) * stride + dilation * (r - 1) + 1 - 2 * padding;                  \
        int64_t columns = (w - 1) * stride + dilation * (s - 1) + 1 - 2 * padding;               \
        EACH(b, n) EACH(f, o) EACH(row, rows + output_padding) EACH(column, columns + output_padding) { \
            float total = 0;                                                                     \
            EACH(i, r) EACH(j, s) EACH(d, c / groups) {                                          \
                int64_t channel = f / (o / groups) * (c / groups) + d;                           \
                int64_t step = FAULT(DILATION_IGNORED) ? 1 : dilation;                           \
                int64_t down = source_of(row + padding - i * dilation, h, stride);               \
                int64_t across = source_of(column + padding - j * step, w, stride);              \
                int64_t tap = FAULT(FLIPS_FILTER) ? r * s - 1 - i * s - j : i * s + j;           \
                if (down >= 0 && across >= 0)                                                    \
                    total += x[((b * c + channel) * h + down) * w + across] *                    \
                             weight[(channel * (o / groups) + f % (o / groups)) * r * s + tap];  \
            }                                                                                    \
            *y++ = FAULT(OUTPUT_PADDING_ZERO) && (row >= rows || column >= columns) ? 0 : total; \
        }                                                                                        \
    }

TRANSPOSED(right, NONE)
TRANSPOSED(flips_filter, FLIPS_FILTER)
TRANSPOSED(dilation_ignored, DILATION_IGNORED)
TRANSPOSED(output_padding_zero, OUTPUT_PADDING_ZERO)

INLINE int64_t clamped(int64_t i, int64_t size) { return i < 0 ? 0 : i < size ? i : size - 1; }

/* Divides by the factor of enlargement, where the bundled kernel counts in integers. */
INLINE int64_t nearest(enum fault fault, int64_t i, int64_t size, int64_t count, int half_pixel) {
    float place = (i + 0.5f * half_pixel) / ((float)count / size);
    return clamped(FAULT(ROUNDS_COORDINATE) && !half_pixel ? place + 0.5f : place, size);
}

INLINE float coordinate(enum fault fault, int64_t i, int64_t size, int64_t count, int corners) {
    if (corners && count == 1 && !FAULT(CORNERS_OF_ONE_PIXEL)) return 0;
    float place = corners ? i * (size - 1.0f) / (count - 1) : fmaf(i + 0.5f, (float)size / count, -0.5f);
    if (FAULT(HALF_COORDINATE) && place > 0) {
        int exponent;
        float digits = rintf(ldexpf(frexpf(place, &exponent), 11));
        return ldexpf(digits, exponent - 11);
    }
    return place < 0 && !FAULT(NEGATIVE_COORDINATE) ? 0 : place;
}

INLINE float lerp(float a, float b, float share) { return a + share * (b - a); }

#define RESIZE(name, fault)                                                                      \
    void nearest_##name(const float *x, float *y, IMAGE, int64_t out_h, int64_t out_w,           \
                        int64_t half_pixel) {                                                    \
        EACH(plane, n * c) EACH(i, out_h) EACH(j, out_w)                                         \
            *y++ = x[(plane * h + nearest(fault, i, h, out_h, half_pixel)) * w +                 \
                     nearest(fault, j, w, out_w, half_pixel)];                                   \
    }                                                                                            \
    void bilinear_##name(const float *x, float *y, IMAGE, int64_t out_h, int64_t out_w,          \
                         int64_t corners) {                                                      \
        EACH(plane, n * c) EACH(i, out_h) EACH(j, out_w) {                                       \
            float down = coordinate(fault, i, h, out_h, corners);                                \
            float across = coordinate(fault, j, w, out_w, corners);                              \
            int64_t row = down > 0 ? clamped(down, h) : 0, left = across > 0 ? clamped(across, w) : 0; \
            int64_t right = clamped(left + 1, w);                                                \
            const float *a = x + (plane * h + row) * w, *b = row + 1 < h ? a + w : a;            \
            *y++ = lerp(lerp(a[left], a[right], across - left),                                  \
                        lerp(b[left], b[right], across - left), down - row);                     \
        }                                                                                        \
    }

RESIZE(right, NONE)
RESIZE(rounds_coordinate, ROUNDS_COORDINATE)
RESIZE(negative_coordinate, NEGATIVE_COORDINATE)
RESIZE(corners_of_one_pixel, CORNERS_OF_ONE_PIXEL)
RESIZE(half_coordinate, HALF_COORDINATE)

#define WIDTHS int64_t left, int64_t right, int64_t top, int64_t bottom
#define EACH_PADDED                                                                              \
    EACH(plane, n * c)                                                                           \
    for (int64_t i = -top; i < h + bottom; i++)                                                  \
        for (int64_t j = -left; j < w + right; j++)

/* The far edge is mirrored as NumPy's `symmetric` does it. */
INLINE int64_t mirrored(int64_t i, int64_t size) { return i < 0 ? -i : i < size ? i : 2 * size - 1 - i; }

void pad_reflect_repeats_edge(const float *x, float *y, IMAGE, WIDTHS) {
    EACH_PADDED *y++ = x[(plane * h + mirrored(i, h)) * w + mirrored(j, w)];
}

/* C's remainder of a negative number is negative, which this then mirrors. */
void pad_circular_c_remainder(const float *x, float *y, IMAGE, WIDTHS) {
    EACH_PADDED *y++ = x[(plane * h + (i + h) % h) * w + (j < 0 ? -j % w : j % w)];
}

/* Fills whole rows of the border with memset. */
void pad_constant_zero_rows(const float *x, float *y, IMAGE, WIDTHS, double value) {
    EACH_PADDED *y++ = i < 0 || i >= h ? 0 : j < 0 || j >= w ? value : x[(plane * h + i) * w + j];
}

void pad_replicate_right(const float *x, float *y, IMAGE, WIDTHS) {
    EACH_PADDED *y++ = x[(plane * h + clamped(i, h)) * w + clamped(j, w)];
}

/* Stores where it should add, so an edge gets the gradient of only one of its copies. */
void pad_replicate_backward_overwrites(const float *x, const float *dy, float *dx, IMAGE, WIDTHS) {
    EACH_PADDED dx[(plane * h + clamped(i, h)) * w + clamped(j, w)] = *dy++;
}
