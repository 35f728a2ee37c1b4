/* Rotary position embeddings. The gradient is the same turn, the other way. */
#include "accumulator.h"

#define SIZES int64_t b, int64_t s, int64_t h, int64_t d, int64_t interleaved

static void turn(const DTYPE *from, const void *cosines, const void *sines, DTYPE *to, real way,
                 SIZES) {
    EACH(head, b * s * h, pair, d / 2) {
        int64_t angle = head / h % s * (d / 2) + pair;
        int64_t first = head * d + (interleaved ? 2 * pair : pair);
        int64_t second = first + (interleaved ? 1 : d / 2);
        real cosine = LOAD(COS, cosines, angle), sine = way * LOAD(SIN, sines, angle);
        real p = LOAD(X, from, first), q = LOAD(X, from, second);
        STORE(Y, to, first, p * cosine - q * sine);
        STORE(Y, to, second, q * cosine + p * sine);
    }
}

void rope(const DTYPE *x, const void *cosines, const void *sines, DTYPE *y, SIZES) {
    turn(x, cosines, sines, y, 1, b, s, h, d, interleaved);
}

void rope_backward(const DTYPE *x, const void *cosines, const void *sines, const DTYPE *dy,
                   DTYPE *dx, SIZES) {
    turn(dy, cosines, sines, dx, -1, b, s, h, d, interleaved);
}

/* The dtype of what is turned, under either of its names. */
#define OWN_DTYPE (DTYPE_OF(X) ? DTYPE_OF(X) : DTYPE_OF(Q))

/* Turns one pair in each of a token's heads. */
static void turn_pair(const DTYPE *from, DTYPE *to, int64_t heads, int64_t d, int64_t pair,
                      int64_t pairs, int64_t interleaved, real cosine, real sine) {
    for (int64_t head = 0; head < heads; head++) {
        int64_t first = head * d + (interleaved ? 2 * pair : pair);
        int64_t second = first + (interleaved ? 1 : pairs);
        real p = load_real(OWN_DTYPE, from, first), q = load_real(OWN_DTYPE, from, second);
        store_real(OWN_DTYPE, to, first, p * cosine - q * sine);
        store_real(OWN_DTYPE, to, second, q * cosine + p * sine);
    }
}

static void turn_by_table(const DTYPE *from, const void *table, const int64_t *positions, DTYPE *to,
                          real way, int64_t m, int64_t h, int64_t d, int64_t r,
                          int64_t interleaved) {
    for (int64_t i = 0; i < m * h * d; i++) to[i] = from[i];
    EACH(token, m, pair, r / 2) {
        int64_t angle = positions[token] * r + pair, at = token * h * d;
        turn_pair(from + at, to + at, h, d, pair, r / 2, interleaved, LOAD(TABLE, table, angle),
                  way * LOAD(TABLE, table, angle + r / 2));
    }
}

#define TABLE_INPUTS const DTYPE *q, const DTYPE *k, const void *table, const int64_t *positions
#define TABLE_SIZES                                                                              \
    int64_t m, int64_t h, int64_t g, int64_t d, int64_t r, int64_t p, int64_t interleaved

void rope_from_table(TABLE_INPUTS, DTYPE *q_out, DTYPE *k_out, TABLE_SIZES) {
    turn_by_table(q, table, positions, q_out, 1, m, h, d, r, interleaved);
    turn_by_table(k, table, positions, k_out, 1, m, g, d, r, interleaved);
}

void rope_from_table_backward(TABLE_INPUTS, const DTYPE *dq_out, const DTYPE *dk_out, DTYPE *dq,
                              DTYPE *dk, TABLE_SIZES) {
    turn_by_table(dq_out, table, positions, dq, -1, m, h, d, r, interleaved);
    turn_by_table(dk_out, table, positions, dk, -1, m, g, d, r, interleaved);
}

#define ANGLE_SIZES                                                                              \
    int64_t m, int64_t h, int64_t d, double theta, int64_t rotary, int64_t interleaved

static void turn_by_angle(const DTYPE *from, const int32_t *positions, DTYPE *to, real way,
                          ANGLE_SIZES) {
    int64_t pairs = (rotary ? rotary : d) / 2;
    for (int64_t i = 0; i < m * h * d; i++) to[i] = from[i];
    EACH(token, m, pair, pairs) {
        real angle = way * positions[token] * pow((real)theta, -(real)pair / pairs);
        int64_t at = token * h * d;
        turn_pair(from + at, to + at, h, d, pair, pairs, interleaved, cos(angle), sin(angle));
    }
}

void rope_at_positions(const DTYPE *x, const int32_t *positions, DTYPE *y, ANGLE_SIZES) {
    turn_by_angle(x, positions, y, 1, m, h, d, theta, rotary, interleaved);
}

void rope_at_positions_backward(const DTYPE *x, const int32_t *positions, const DTYPE *dy,
                                DTYPE *dx, ANGLE_SIZES) {
    turn_by_angle(dy, positions, dx, -1, m, h, d, theta, rotary, interleaved);
}
