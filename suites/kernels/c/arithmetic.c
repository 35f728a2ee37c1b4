/* Arithmetic on floats and on integers, which wrap, and its gradients. */
#include "pointwise.h"

/* The smallest integer divided by -1 would trap, so that divisor is taken apart. */
INLINE int64_t truncated_remainder(int64_t a, int64_t b) { return b == -1 ? 0 : a % b; }

INLINE int64_t floored_quotient(int64_t a, int64_t b) {
    return b == -1 ? (int64_t)-WRAPPING(a) : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

#define WITH_SIGN_OF(b, rest) ((rest) != 0 && ((rest) < 0) != ((b) < 0) ? (rest) + (b) : (rest))

INLINE real logaddexp(real a, real b) {
    if (a == b) return a + log((real)2); /* The difference of equal infinities is NaN. */
    return (a > b ? a : b) + log1p(exp(-fabs(a - b)));
}

UNARY_NUMBER(abs, x < 0 ? -WRAPPING(x) : WRAPPING(x), fabs(x))
UNARY_BACKWARD(abs, x < 0 ? -dy : dy)
UNARY_NUMBER(neg, -WRAPPING(x), -x)
UNARY_BACKWARD(neg, -dy)
UNARY_NUMBER(sign, (x > 0) - (x < 0), (x > 0) - (x < 0))
UNARY_BACKWARD(sign, 0)
UNARY_NUMBER(square, WRAPPING(x) * x, x * x)
UNARY_BACKWARD(square, 2 * dy * x)
UNARY(floor, floor(x), 0)
UNARY(ceil, ceil(x), 0)
UNARY(trunc, trunc(x), 0)
UNARY(round, nearbyint(x), 0)

BINARY_NUMBER(add, WRAPPING(a) + b, a + b)
BINARY_BACKWARD(add, dy, dy)
BINARY_NUMBER(sub, WRAPPING(a) - b, a - b)
BINARY_BACKWARD(sub, dy, -dy)
BINARY_NUMBER(mul, WRAPPING(a) * b, a * b)
BINARY_BACKWARD(mul, dy * b, dy * a)
BINARY_NUMBER(floor_divide, floored_quotient(a, b), floor(a / b))
BINARY_BACKWARD(floor_divide, 0, 0)
BINARY_NUMBER(remainder, WITH_SIGN_OF(b, truncated_remainder(a, b)), WITH_SIGN_OF(b, fmod(a, b)))
BINARY_BACKWARD(remainder, dy, -dy * floor(a / b))
BINARY_NUMBER(fmod, truncated_remainder(a, b), fmod(a, b))
BINARY_BACKWARD(fmod, dy, -dy * trunc(a / b))

BINARY(div, a / b, dy / b, -dy * (a / b) / b)
BINARY(pow, pow(a, b), dy * (b * pow(a, b - 1)), dy * (pow(a, b) * log(a)))
BINARY(atan2, atan2(a, b), dy * (b / (a * a + b * b)), -dy * (a / (a * a + b * b)))
BINARY(hypot, hypot(a, b), dy * (a / hypot(a, b)), dy * (b / hypot(a, b)))
BINARY(logaddexp, logaddexp(a, b), dy * sigmoid(a - b), dy * sigmoid(b - a))

/* With strides, a kernel is also tried on views and on inputs that broadcast. */
void add_strided(const void *as, const void *bs, void *ys, int64_t rows, int64_t columns,
                 int64_t a_row, int64_t a_column, int64_t b_row, int64_t b_column) {
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t column = 0; column < columns; column++) {
            real a = LOAD(A, as, row * a_row + column * a_column);
            real b = LOAD(B, bs, row * b_row + column * b_column);
            STORE(Y, ys, row * columns + column, a + b);
        }
    }
}
