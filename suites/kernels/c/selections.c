/* Extremes along an axis of x[m,k,n], and sorts of the rows of x[m,k]. */
#include <stdlib.h>

#include "lines.h"

/* Whether x[a] comes strictly before x[b], going up or down. */
INLINE int precedes(const DTYPE *x, int64_t a, int64_t b, int descending, int nan_first) {
    if (IS_INTEGER(X)) return descending ? x[a] > x[b] : x[a] < x[b];
    real p = LOAD(X, x, a), q = LOAD(X, x, b);
    if (isnan(p) || isnan(q)) return nan_first ? !isnan(q) : !isnan(p);
    return descending ? p > q : p < q;
}

static int64_t extreme(const DTYPE *x, struct line l, int largest) {
    int64_t best = l.start;
    ALONG(l, at) if (precedes(x, at, best, largest, 1)) best = at;
    return best;
}

#define EXTREME(name, largest)                                                                   \
    void a##name(const DTYPE *x, DTYPE *y, int64_t m, int64_t k, int64_t n) {                    \
        EACH_LINE(l, m, k, n) y[l.index] = x[extreme(x, l, largest)];                            \
    }                                                                                            \
    void arg##name(const DTYPE *x, int64_t *y, int64_t m, int64_t k, int64_t n) {                \
        EACH_LINE(l, m, k, n) y[l.index] = (extreme(x, l, largest) - l.start) / n;               \
    }                                                                                            \
    void a##name##_backward(const DTYPE *x, const DTYPE *dy, DTYPE *dx, int64_t m, int64_t k,    \
                            int64_t n) {                                                         \
        EACH_LINE(l, m, k, n) {                                                                  \
            ALONG(l, at) dx[at] = 0;                                                             \
            dx[extreme(x, l, largest)] = dy[l.index];                                            \
        }                                                                                        \
    }

EXTREME(max, 1)
EXTREME(min, 0)

/* A merge sort, which is stable. Returns the order of a row, somewhere in `scratch[2 * k]`. */
static int64_t *order_of(const DTYPE *row, int64_t k, int descending, int64_t *scratch) {
    int64_t *from = scratch, *to = scratch + k;
    for (int64_t j = 0; j < k; j++) from[j] = j;
    for (int64_t width = 1; width < k; width *= 2) {
        for (int64_t start = 0; start < k; start += 2 * width) {
            int64_t middle = start + width < k ? start + width : k;
            int64_t end = middle + width < k ? middle + width : k, a = start, b = middle;
            for (int64_t j = start; j < end; j++) {
                int right = a == middle ||
                            (b < end && precedes(row, from[b], from[a], descending, descending));
                to[j] = from[right ? b++ : a++];
            }
        }
        int64_t *merged = to;
        to = from;
        from = merged;
    }
    return from;
}

/* The first `top` of each sorted row. Any of the outputs may be null. */
static void leading(const DTYPE *x, DTYPE *y, int64_t *indices, const DTYPE *dy, DTYPE *dx,
                    int64_t m, int64_t k, int64_t top, int descending) {
    int64_t *scratch = malloc((2 * k + 1) * sizeof *scratch);
    for (int64_t i = 0; i < m; i++) {
        int64_t *order = order_of(x + i * k, k, descending, scratch);
        for (int64_t j = 0; j < top; j++) {
            if (y) y[i * top + j] = x[i * k + order[j]];
            if (indices) indices[i * top + j] = order[j];
        }
        for (int64_t j = 0; dx && j < k; j++) dx[i * k + order[j]] = j < top ? dy[i * top + j] : 0;
    }
    free(scratch);
}

void sort(const DTYPE *x, DTYPE *y, int64_t *indices, int64_t m, int64_t k, int64_t descending) {
    leading(x, y, indices, NULL, NULL, m, k, k, descending);
}

void sort_backward(const DTYPE *x, const DTYPE *dy, DTYPE *dx, int64_t m, int64_t k,
                   int64_t descending) {
    leading(x, NULL, NULL, dy, dx, m, k, k, descending);
}

void argsort(const DTYPE *x, int64_t *y, int64_t m, int64_t k, int64_t descending) {
    leading(x, NULL, y, NULL, NULL, m, k, k, descending);
}

void topk(const DTYPE *x, DTYPE *y, int64_t *indices, int64_t m, int64_t k, int64_t top) {
    leading(x, y, indices, NULL, NULL, m, k, top, 1);
}

void topk_backward(const DTYPE *x, const DTYPE *dy, DTYPE *dx, int64_t m, int64_t k, int64_t top) {
    leading(x, NULL, NULL, dy, dx, m, k, top, 1);
}
