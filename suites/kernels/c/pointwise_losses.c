/* Losses of single elements. Each has a gradient for its first input, and none for the target. */
#include "pointwise.h"

#define LOSS(name, X, value, slope, ...)                                                           \
    void name##_forward(const void *xs, const void *targets, void *ys, int64_t n, ##__VA_ARGS__) { \
        EACH {                                                                                     \
            real x = LOAD(X, xs, i), target = LOAD(TARGET, targets, i);                            \
            STORE(Y, ys, i, (real)(value));                                                        \
        }                                                                                          \
    }                                                                                              \
    void name##_backward(const void *xs, const void *targets, const void *dys, void *dxs,          \
                         int64_t n, ##__VA_ARGS__) {                                               \
        EACH {                                                                                     \
            real x = LOAD(X, xs, i), target = LOAD(TARGET, targets, i);                            \
            STORE(D##X, dxs, i, LOAD(DY, dys, i) * (real)(slope));                                 \
        }                                                                                          \
    }

INLINE real binary_cross_entropy(real logit, real target) {
    real miss = logit < 0 ? target : 1 - target;
    /* An infinite logit on the right side costs nothing, where 0 * inf would be NaN. */
    return (miss == 0 ? 0 : miss * fabs(logit)) + log1p(exp(-fabs(logit)));
}

INLINE real huber(real gap, real delta) {
    return fabs(gap) < delta ? gap * gap / 2 : delta * (fabs(gap) - delta / 2);
}

LOSS(bce_with_logits, LOGITS, binary_cross_entropy(x, target), sigmoid(x) - target)
LOSS(mse_loss, X, (x - target) * (x - target), 2 * (x - target))
LOSS(l1_loss, X, fabs(x - target), (x > target) - (x < target))
LOSS(huber_loss, X, huber(x - target, delta), fmin(fmax(x - target, -delta), delta), double delta)
