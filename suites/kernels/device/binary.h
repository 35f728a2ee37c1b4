/* Functions of two tensors of one shape: a thread per element. */
#include "device.h"

/* Expressions see the inputs as `a` and `b`, and gradients the upstream one as `g`. */
#define FORWARD(name, value)                                                                   \
    KERNEL name##_forward(INPUT as, INPUT bs, OUTPUT y, int64_t n) {                           \
        if (THREAD >= n) return;                                                               \
        real a = load(as, THREAD), b = load(bs, THREAD);                                       \
        store(y, THREAD, value);                                                               \
    }
#define BACKWARD_OF_ONE(name, gradient)                                                        \
    KERNEL name##_backward(INPUT as, INPUT bs, INPUT dy, OUTPUT d, int64_t n) {                \
        if (THREAD >= n) return;                                                               \
        real a = load(as, THREAD), b = load(bs, THREAD), g = load(dy, THREAD);                 \
        store(d, THREAD, gradient);                                                            \
    }
#define BACKWARD_OF_BOTH(name, of_a, of_b)                                                     \
    KERNEL name##_backward(INPUT as, INPUT bs, INPUT dy, OUTPUT da, OUTPUT db, int64_t n) {    \
        if (THREAD >= n) return;                                                               \
        real a = load(as, THREAD), b = load(bs, THREAD), g = load(dy, THREAD);                 \
        store(da, THREAD, of_a);                                                               \
        store(db, THREAD, of_b);                                                               \
    }

FORWARD(add, a + b)

FORWARD(mul, a * b)
BACKWARD_OF_BOTH(mul, g * b, g * a)

FORWARD(maximum, larger(a, b))
BACKWARD_OF_BOTH(maximum, a >= b ? g : 0, a >= b ? 0 : g)

FORWARD(bernoulli_log_prob, a == 1 ? log(b) : log1p(-b))
BACKWARD_OF_ONE(bernoulli_log_prob, a == 1 ? g / b : -g / (1 - b))

/* An infinite logit that the target agrees with loses nothing. */
FUNCTION real weighted(real weight, real value) { return weight == 0 ? 0 : weight * value; }

FORWARD(bce_with_logits, (a < 0 ? weighted(b, -a) : weighted(1 - b, a)) + log1p(exp(-fabs(a))))
BACKWARD_OF_ONE(bce_with_logits, g * (logistic(a) - b))
