/* Conversion from the dtype of x to that of y. */
#include "pointwise.h"

void cast_forward(const void *x, void *y, int64_t n) {
    EACH {
        if (IS_INTEGER(X) && IS_INTEGER(Y)) STORE_INT(Y, y, i, LOAD_INT(X, x, i));
        else STORE(Y, y, i, LOAD(X, x, i));
    }
}

/* To int8, as quantisation does it. */
void cast_saturating(const void *x, int8_t *y, int64_t n) {
    EACH y[i] = (int8_t)fmin(fmax(LOAD(X, x, i), INT8_MIN), INT8_MAX);
}

UNARY_BACKWARD(cast, dy)
