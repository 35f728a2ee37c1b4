/* Faulty reductions and scans of x[m,k,n] along k. */
#include "faults.h"

enum fault {
    NONE,
    DROPS_TAIL,
    LOSES_ONE_TERM,
    SHORT_COUNT,
    WRONG_INNER_STRIDE,
    EMPTY_UNWRITTEN,
    ADDS_TO_OUTPUT,
    NARROW_ACCUMULATOR,
    SKIPS_NAN,
    READS_WHOLE_VECTOR,
    DIVIDES_BY_PADDED,
    EMPTY_IS_ZERO,
    ONE_PASS,
    UNBIASED,
    CLAMPS_NAN,
    STARTS_AT_ZERO,
    FINITE_START,
    NAN_LOST_IN_TAIL,
    LAST_TIE,
    TIE_BY_LANE,
    IGNORES_NAN,
    SHORT_INDEX,
    NO_SHIFT,
    MASKED_IS_NAN,
    CARRY_LOST,
    CARRY_KEPT,
};

#define SIZES int64_t m, int64_t k, int64_t n
#define EACH_LINE                                                                                \
    for (int64_t out = 0, start = 0; out < m * n; out++, start = out / n * k * n + out % n)
#define X(j) LOAD(X, x, start + (j) * n)

static real total_of(enum fault fault, const DTYPE *x, int64_t start, int64_t k, int64_t n) {
    real total = 0;
    int64_t end = k;
    if (FAULT(DROPS_TAIL) && k > 64) end = k / LANES * LANES;
    if (FAULT(SHORT_COUNT)) end = (uint16_t)k;
    if (FAULT(READS_WHOLE_VECTOR) && n == 1) end = (k + 3) / 4 * 4;
    if (FAULT(WRONG_INNER_STRIDE) && n > 1) start = start / (k * n + !k) * k + start % n;
    for (int64_t j = 0; j < end; j++) {
        volatile real value = X(j);
        if (j >= k || (FAULT(LOSES_ONE_TERM) && j == 50000)) continue;
        if (FAULT(SKIPS_NAN) && isnan(value)) continue;
        total = FAULT(NARROW_ACCUMULATOR) ? narrowed(total + value) : total + value;
    }
    return total;
}

static void sum(enum fault fault, const DTYPE *x, DTYPE *y, SIZES) {
    if (FAULT(EMPTY_UNWRITTEN) && k == 0) return;
    EACH_LINE {
        real before = FAULT(ADDS_TO_OUTPUT) ? LOAD(Y, y, out) : 0;
        STORE(Y, y, out, before + total_of(fault, x, start, k, n));
    }
}

void sum_through_double(const int64_t *x, int64_t *y, SIZES) {
    EACH_LINE {
        uint64_t total = 0;
        for (int64_t j = 0; j < k; j++) total += (int64_t)(double)x[start + j * n];
        y[out] = total;
    }
}

static void mean(enum fault fault, const DTYPE *x, DTYPE *y, SIZES) {
    int64_t count = FAULT(DIVIDES_BY_PADDED) && k > 1024 ? (k + 31) / 32 * 32 : k;
    if (FAULT(EMPTY_IS_ZERO) && k == 0) count = 1;
    EACH_LINE STORE(Y, y, out, total_of(fault, x, start, k, n) / count);
}

static void var(enum fault fault, const DTYPE *x, DTYPE *y, SIZES) {
    EACH_LINE {
        real mean = total_of(NONE, x, start, k, n) / k, centre = FAULT(ONE_PASS) ? 0 : mean;
        real squares = 0;
        for (int64_t j = 0; j < k; j++) squares += (X(j) - centre) * (X(j) - centre);
        real variance = squares / (FAULT(UNBIASED) && k > 1 ? k - 1 : k);
        if (FAULT(ONE_PASS)) variance = fabs(variance - mean * mean);
        STORE(Y, y, out, FAULT(CLAMPS_NAN) && k ? fmax(variance, 0) : variance);
    }
}

static void amax(enum fault fault, const DTYPE *x, DTYPE *y, SIZES) {
    EACH_LINE {
        real best = FAULT(STARTS_AT_ZERO) ? 0 : FAULT(FINITE_START) ? -0x1.fffffep127 : -INFINITY;
        for (int64_t j = 0; j < k; j++) {
            int in_tail = k > LANES && j >= k / LANES * LANES;
            if (X(j) > best || (isnan(X(j)) && !(FAULT(NAN_LOST_IN_TAIL) && in_tail))) best = X(j);
        }
        STORE(Y, y, out, best);
    }
}

static void argmax(enum fault fault, const DTYPE *x, int64_t *y, SIZES) {
    EACH_LINE {
        int64_t best = 0;
        for (int64_t j = 1; j < k && !isnan(X(best)); j++) {
            int wins_tie = FAULT(LAST_TIE) || (FAULT(TIE_BY_LANE) && j % LANES < best % LANES);
            int is_nan = isnan(X(j)) && !FAULT(IGNORES_NAN);
            if (X(j) > X(best) || is_nan || (X(j) == X(best) && wins_tie)) best = j;
        }
        y[out] = FAULT(SHORT_INDEX) ? (uint16_t)best : best;
    }
}

static void logsumexp(enum fault fault, const DTYPE *x, DTYPE *y, SIZES) {
    EACH_LINE {
        real top = -INFINITY, total = 0;
        for (int64_t j = 0; j < k; j++) top = fmax(top, X(j));
        if (FAULT(NO_SHIFT) || top == INFINITY || (isinf(top) && !FAULT(MASKED_IS_NAN))) top = 0;
        for (int64_t j = 0; j < k; j++) total += exp(X(j) - top);
        STORE(Y, y, out, top + log(total));
    }
}

static void cumsum(enum fault fault, const DTYPE *x, DTYPE *y, SIZES) {
    static real carry;
    EACH_LINE {
        real total = FAULT(CARRY_KEPT) && out == 0 ? carry : 0;
        for (int64_t j = 0; j < k; j++) {
            if (FAULT(CARRY_LOST) && j % 32768 == 0) total = 0;
            total = FAULT(NARROW_ACCUMULATOR) ? narrowed(total + X(j)) : total + X(j);
            STORE(Y, y, start + j * n, total);
        }
        carry = total;
    }
}

#define GRADIENT const DTYPE *x, const DTYPE *dy, DTYPE *dx, SIZES

void amax_backward_all_ties_get_all(GRADIENT) {
    EACH_LINE {
        real best = -INFINITY;
        for (int64_t j = 0; j < k; j++) best = fmax(best, X(j));
        for (int64_t j = 0; j < k; j++) dx[start + j * n] = X(j) == best ? dy[out] : 0;
    }
}

void cumsum_backward_runs_forwards(GRADIENT) { cumsum(NONE, dy, dx, m, k, n); }

#define ENTRY(op, name, fault)                                                                   \
    void op##_##name(const DTYPE *x, void *y, SIZES) { op(fault, x, y, m, k, n); }

ENTRY(sum, right, NONE)
ENTRY(sum, drops_tail, DROPS_TAIL)
ENTRY(sum, loses_one_term, LOSES_ONE_TERM)
ENTRY(sum, short_count, SHORT_COUNT)
ENTRY(sum, wrong_inner_stride, WRONG_INNER_STRIDE)
ENTRY(sum, empty_unwritten, EMPTY_UNWRITTEN)
ENTRY(sum, adds_to_output, ADDS_TO_OUTPUT)
ENTRY(sum, narrow_accumulator, NARROW_ACCUMULATOR)
ENTRY(sum, skips_nan, SKIPS_NAN)
ENTRY(sum, reads_whole_vector, READS_WHOLE_VECTOR)
ENTRY(mean, right, NONE)
ENTRY(mean, divides_by_padded, DIVIDES_BY_PADDED)
ENTRY(mean, empty_is_zero, EMPTY_IS_ZERO)
ENTRY(mean, loses_one_term, LOSES_ONE_TERM)
ENTRY(var, right, NONE)
ENTRY(var, one_pass, ONE_PASS)
ENTRY(var, unbiased, UNBIASED)
ENTRY(var, clamps_nan, CLAMPS_NAN)
ENTRY(amax, right, NONE)
ENTRY(amax, starts_at_zero, STARTS_AT_ZERO)
ENTRY(amax, finite_start, FINITE_START)
ENTRY(amax, nan_lost_in_tail, NAN_LOST_IN_TAIL)
ENTRY(argmax, right, NONE)
ENTRY(argmax, last_tie, LAST_TIE)
ENTRY(argmax, tie_by_lane, TIE_BY_LANE)
ENTRY(argmax, ignores_nan, IGNORES_NAN)
ENTRY(argmax, short_index, SHORT_INDEX)
ENTRY(logsumexp, right, NONE)
ENTRY(logsumexp, no_shift, NO_SHIFT)
ENTRY(logsumexp, masked_is_nan, MASKED_IS_NAN)
ENTRY(cumsum, right, NONE)
ENTRY(cumsum, carry_lost, CARRY_LOST)
ENTRY(cumsum, carry_kept, CARRY_KEPT)
ENTRY(cumsum, narrow_accumulator, NARROW_ACCUMULATOR)
