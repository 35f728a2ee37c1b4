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
