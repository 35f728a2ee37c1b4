/* The log-probability of the outcome x, 0 or 1, and its gradient by probs. */
#include "element.h"

/* Only the term of the outcome is computed: x * log(p) would be NaN for x = 0 and p = 0. */
void bernoulli_log_prob(const DTYPE *x, const DTYPE *probs, DTYPE *y, int64_t n) {
    for (int64_t i = 0; i < n; i++) {
        real p = LOAD(PROBS, probs, i);
        STORE(Y, y, i, LOAD(X, x, i) != 0 ? log(p) : log1p(-p));
    }
}

void bernoulli_log_prob_backward(const DTYPE *x, const DTYPE *probs, const DTYPE *dy,
                                 DTYPE *dprobs, int64_t n) {
    for (int64_t i = 0; i < n; i++) {
        real p = LOAD(PROBS, probs, i);
        STORE(DPROBS, dprobs, i, LOAD(DY, dy, i) / (LOAD(X, x, i) != 0 ? p : p - 1));
    }
}
