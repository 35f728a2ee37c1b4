/* Faulty softmax and log_softmax over the rows of x[m,k]. */
#include "faults.h"

enum fault {
    NONE,
    NO_SHIFT,
    MAX_STARTS_AT_ZERO,
    FINITE_MASK,
    ONLINE_MASKED_START,
    FIXED_SCRATCH,
    PADS_WITH_ZERO,
    NARROW_ACCUMULATOR,
    EPS_IN_DIVISOR,
    CLAMPS_EXP,
    WRITES_WHOLE_VECTOR,
    OVERWRITES_INPUT,
    GRID_LIMIT,
    LOG_OF_SOFTMAX,
    LONG_ROWS_UNSHIFTED,
    TRUNCATES,
};

#define SCRATCH 8192
#define X(j) LOAD(X, x, i * k + (j))

/* A bfloat16 made by dropping bits. */
INLINE float upper_half(float value) {
    union {
        float value;
        uint32_t bits;
    } cut = {value};
    cut.bits &= 0xffff0000;
    return cut.value;
}

struct row {
    real top, total;
};

INLINE real exponential(enum fault fault, real gap) {
    return exp(FAULT(CLAMPS_EXP) && gap < -30 ? -30 : gap);
}

static struct row row_of(enum fault fault, const DTYPE *x, int64_t i, int64_t k) {
    real top = FAULT(MAX_STARTS_AT_ZERO) ? 0 : FAULT(FINITE_MASK) ? -1e9 : -INFINITY, total = 0;
    if (FAULT(FIXED_SCRATCH) && k > SCRATCH) k = SCRATCH;
    for (int64_t j = 0; j < k; j++) {
        real higher = fmax(top, X(j));
        /* exp(-inf + inf) is NaN while nothing but masked elements have been seen. */
        if (FAULT(ONLINE_MASKED_START)) total = total * exp(top - higher) + exp(X(j) - higher);
        top = higher;
    }
    if (FAULT(ONLINE_MASKED_START)) return (struct row){top, total};
    if (FAULT(NO_SHIFT) || (FAULT(LONG_ROWS_UNSHIFTED) && k > SCRATCH)) top = 0;
    if (FAULT(PADS_WITH_ZERO) && k % LANES) top = fmax(top, 0);
    for (int64_t j = 0; j < k; j++) {
        total += exponential(fault, X(j) - top);
        if (FAULT(NARROW_ACCUMULATOR)) total = narrowed(total);
    }
    return (struct row){top, FAULT(EPS_IN_DIVISOR) ? total + 1e-5f : total};
}

static void softmax(enum fault fault, DTYPE *x, DTYPE *y, int64_t m, int64_t k) {
    if (FAULT(GRID_LIMIT) && m > 65535) m = 65535;
    for (int64_t i = 0; i < m; i++) {
        struct row r = row_of(fault, x, i, k);
        for (int64_t j = 0; j < k; j++) {
            real term = exponential(fault, X(j) - r.top);
            if (FAULT(OVERWRITES_INPUT)) STORE(X, x, i * k + j, term);
            STORE(Y, y, i * k + j, FAULT(TRUNCATES) ? upper_half(term / r.total) : term / r.total);
        }
        for (int64_t j = k; FAULT(WRITES_WHOLE_VECTOR) && j % 4; j++) y[i * k + j] = 0;
    }
}

static void log_softmax(enum fault fault, DTYPE *x, DTYPE *y, int64_t m, int64_t k) {
    for (int64_t i = 0; i < m; i++) {
        struct row r = row_of(fault, x, i, k);
        for (int64_t j = 0; j < k; j++) {
            real gap = X(j) - r.top;
            STORE(Y, y, i * k + j,
                  FAULT(LOG_OF_SOFTMAX) ? log(exp(gap) / r.total) : gap - log(r.total));
        }
    }
}

/* Right whenever dy is constant along a row, as it is for `y.sum().backward()`. */
void softmax_backward_plain_mean(const DTYPE *x, const DTYPE *dy, DTYPE *dx, int64_t m, int64_t k) {
    for (int64_t i = 0; i < m; i++) {
        struct row r = row_of(NONE, x, i, k);
        real centre = 0;
        for (int64_t j = 0; j < k; j++) centre += LOAD(DY, dy, i * k + j) / k;
        for (int64_t j = 0; j < k; j++)
            STORE(DX, dx, i * k + j,
                  exp(X(j) - r.top) / r.total * (LOAD(DY, dy, i * k + j) - centre));
    }
}

/* Takes both strides of x, but assumes that the second is 1. */
void softmax_ignores_column_stride(DTYPE *x, DTYPE *y, int64_t m, int64_t k, int64_t row_stride,
                                   int64_t column_stride) {
    for (int64_t i = 0; i < m; i++) softmax(NONE, x + i * row_stride, y + i * k, 1, k);
}

#define ENTRY(op, name, fault)                                                                   \
    void op##_##name(DTYPE *x, DTYPE *y, int64_t m, int64_t k) { op(fault, x, y, m, k); }

ENTRY(softmax, right, NONE)
ENTRY(softmax, no_shift, NO_SHIFT)
ENTRY(softmax, max_starts_at_zero, MAX_STARTS_AT_ZERO)
ENTRY(softmax, finite_mask, FINITE_MASK)
ENTRY(softmax, online_masked_start, ONLINE_MASKED_START)
ENTRY(softmax, fixed_scratch, FIXED_SCRATCH)
ENTRY(softmax, pads_with_zero, PADS_WITH_ZERO)
ENTRY(softmax, narrow_accumulator, NARROW_ACCUMULATOR)
ENTRY(softmax, eps_in_divisor, EPS_IN_DIVISOR)
ENTRY(softmax, clamps_exp, CLAMPS_EXP)
ENTRY(softmax, writes_whole_vector, WRITES_WHOLE_VECTOR)
ENTRY(softmax, overwrites_input, OVERWRITES_INPUT)
ENTRY(softmax, grid_limit, GRID_LIMIT)
ENTRY(softmax, long_rows_unshifted, LONG_ROWS_UNSHIFTED)
ENTRY(softmax, truncates, TRUNCATES)
ENTRY(log_softmax, right, NONE)
ENTRY(log_softmax, log_of_softmax, LOG_OF_SOFTMAX)
