/* Conversion from the dtype of x to that of y. */
#include "pointwise.h"

void cast_forward(const void *x, void *y, int64_t n) {
    EACH {
        if (IS_INTEGER(X) && IS_INTEGER(Y)) STORE_INT(Y, y, i, LOAD_INT(X, x, i));
        else STORE(Y, y, i, LOAD(X, x, i));
    }
}

UNARY_BACKWARD(cast, dy)
