/* Kernels that compare, choose or work on bits. */
#include "pointwise.h"

#define UNARY_ALIKE(name, value) UNARY_NUMBER(name, value, value)
#define BINARY_ALIKE(name, value) BINARY_NUMBER(name, value, value)
#define BITWISE(name, value) BINARY_NUMBER(name, value, 0)

/* fmax and fmin would drop a NaN. At a tie, a gets the whole gradient. */
BINARY_ALIKE(maximum, a >= b || a != a ? a : b)
BINARY_BACKWARD(maximum, a >= b ? dy : 0, a >= b ? 0 : dy)
BINARY_ALIKE(minimum, a <= b || a != a ? a : b)
BINARY_BACKWARD(minimum, a <= b ? dy : 0, a <= b ? 0 : dy)

BINARY_ALIKE(eq, a == b)
BINARY_ALIKE(ne, a != b)
BINARY_ALIKE(lt, a < b)
BINARY_ALIKE(le, a <= b)
BINARY_ALIKE(gt, a > b)
BINARY_ALIKE(ge, a >= b)
UNARY_NUMBER(isnan, 0, isnan(x) != 0)
UNARY_NUMBER(isinf, 0, isinf(x) != 0)
UNARY_NUMBER(isfinite, 1, isfinite(x) != 0)

BINARY_ALIKE(logical_and, a && b)
BINARY_ALIKE(logical_or, a || b)
BINARY_ALIKE(logical_xor, !a != !b)
UNARY_ALIKE(logical_not, !x)

BITWISE(bitwise_and, a & b)
BITWISE(bitwise_or, a | b)
BITWISE(bitwise_xor, a ^ b)
BITWISE(bitwise_left_shift, WRAPPING(a) << b)
BITWISE(bitwise_right_shift, a >> b)
UNARY_NUMBER(bitwise_not, ~x, 0)

void where_forward(const uint8_t *condition, const Y_DTYPE *a, const Y_DTYPE *b, Y_DTYPE *y,
                   int64_t n) {
    EACH y[i] = condition[i] ? a[i] : b[i];
}

void where_backward(const uint8_t *condition, const void *a, const void *b, const Y_DTYPE *dy,
                    Y_DTYPE *da, Y_DTYPE *db, int64_t n) {
    EACH {
        da[i] = condition[i] ? dy[i] : 0;
        db[i] = condition[i] ? 0 : dy[i];
    }
}
