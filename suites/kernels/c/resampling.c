/* Interpolation and padding of images in NCHW order. */
#include "accumulator.h"

#define IMAGE int64_t n, int64_t c, int64_t h, int64_t w
#define WIDTHS int64_t left, int64_t right, int64_t top, int64_t bottom

/* `out` is the position in y of pixel (i, j) of each plane. */
#define EACH_PIXEL(rows, columns)                                                                \
    for (int64_t plane = 0, out = 0; plane < n * c; plane++)                                     \
        for (int64_t i = 0; i < (rows); i++)                                                     \
            for (int64_t j = 0; j < (columns); j++, out++)
#define AT(row, column) ((plane * h + (row)) * w + (column))

/* Pixel (i, j) is a copy of (row, column), or `fill` if either is negative. */
#define COPY(name, rows, columns, row, column, fill, ...)                                        \
    void name(const DTYPE *x, DTYPE *y, IMAGE, __VA_ARGS__) {                                    \
        EACH_PIXEL(rows, columns) {                                                              \
            if ((row) < 0 || (column) < 0) STORE(Y, y, out, fill);                               \
            else y[out] = x[AT(row, column)];                                                    \
        }                                                                                        \
    }                                                                                            \
    void name##_backward(const DTYPE *x, const DTYPE *dy, DTYPE *dx, IMAGE, __VA_ARGS__) {       \
        accumulator *sums = new_sums(n * c * h * w);                                             \
        EACH_PIXEL(rows, columns)                                                                \
            if ((row) >= 0 && (column) >= 0) sums[AT(row, column)] += GET(DY, dy, out);          \
        STORE_AND_FREE(DX, dx, sums, n * c * h * w);                                             \
    }

INLINE int64_t constant(int64_t i, int64_t size) { return i < size ? i : -1; }
INLINE int64_t reflect(int64_t i, int64_t size) { return i < 0 ? -i : i < size ? i : 2 * size - 2 - i; }
INLINE int64_t replicate(int64_t i, int64_t size) { return i < 0 ? 0 : i < size ? i : size - 1; }
INLINE int64_t circular(int64_t i, int64_t size) { return (i + size) % size; }

#define PAD(mode, fill, ...)                                                                     \
    COPY(pad_##mode, top + h + bottom, left + w + right, mode(i - top, h), mode(j - left, w),    \
         fill, __VA_ARGS__)

PAD(constant, value, WIDTHS, double value)
PAD(reflect, 0, WIDTHS)
PAD(replicate, 0, WIDTHS)
PAD(circular, 0, WIDTHS)

COPY(interpolate_nearest, out_h, out_w, (2 * i + half_pixel) * h / (2 * out_h),
     (2 * j + half_pixel) * w / (2 * out_w), 0, int64_t out_h, int64_t out_w, int64_t half_pixel)

struct neighbours {
    int64_t at[2];
    real weight[2];
};

INLINE struct neighbours neighbours_of(int64_t i, int64_t size, int64_t count, int align_corners) {
    real place = align_corners ? (count > 1 ? (real)(size - 1) / (count - 1) * i : 0)
                               : fmax((real)size / count * (i + (real)0.5) - (real)0.5, (real)0);
    int64_t first = replicate(place, size);
    real share = fmin(place - first, (real)1);
    return (struct neighbours){{first, replicate(first + 1, size)}, {1 - share, share}};
}

#define RESIZE IMAGE, int64_t out_h, int64_t out_w, int64_t align_corners
#define EACH_CORNER                                                                              \
    struct neighbours down = neighbours_of(i, h, out_h, align_corners);                          \
    struct neighbours across = neighbours_of(j, w, out_w, align_corners);                        \
    EACH(a, 2, b, 2)
#define CORNER AT(down.at[a], across.at[b])
#define WEIGHT (down.weight[a] * across.weight[b])

void interpolate_bilinear(const DTYPE *x, DTYPE *y, RESIZE) {
    EACH_PIXEL(out_h, out_w) {
        real total = 0;
        EACH_CORNER total += WEIGHT * LOAD(X, x, CORNER);
        STORE(Y, y, out, total);
    }
}

void interpolate_bilinear_backward(const DTYPE *x, const DTYPE *dy, DTYPE *dx, RESIZE) {
    accumulator *sums = new_sums(n * c * h * w);
    EACH_PIXEL(out_h, out_w) { EACH_CORNER sums[CORNER] += WEIGHT * LOAD(DY, dy, out); }
    STORE_AND_FREE(DX, dx, sums, n * c * h * w);
}
