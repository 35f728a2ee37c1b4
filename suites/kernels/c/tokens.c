/* The two ends of a language model: from tokens to rows, and from probabilities to a loss. */
#include "accumulator.h"

#define TABLES const DTYPE *weight, const DTYPE *positional, const int32_t *index
#define SIZES int64_t b, int64_t s, int64_t d, int64_t v, int64_t p

void token_position_embedding(TABLES, DTYPE *y, SIZES) {
    EACH(token, b * s, i, d) {
        real word = LOAD(WEIGHT, weight, index[token] * d + i);
        STORE(Y, y, token * d + i, word + LOAD(POSITIONAL, positional, token % s * d + i));
    }
}

void token_position_embedding_backward(TABLES, const DTYPE *dy, DTYPE *dweight, DTYPE *dpositional,
                                       SIZES) {
    accumulator *words = new_sums(v * d), *places = new_sums(p * d);
    EACH(token, b * s, i, d) {
        words[index[token] * d + i] += LOAD(DY, dy, token * d + i);
        places[token % s * d + i] += LOAD(DY, dy, token * d + i);
    }
    STORE_AND_FREE(DWEIGHT, dweight, words, v * d);
    STORE_AND_FREE(DPOSITIONAL, dpositional, places, p * d);
}

void log_loss(const DTYPE *probs, const int32_t *target, DTYPE *y, int64_t m, int64_t k) {
    for (int64_t i = 0; i < m; i++) STORE(Y, y, i, -log(LOAD(PROBS, probs, i * k + target[i])));
}

void log_loss_backward(const DTYPE *probs, const int32_t *target, const DTYPE *dy, DTYPE *dprobs,
                       int64_t m, int64_t k) {
    EACH(i, m, j, k) {
        real slope = j == target[i] ? -LOAD(DY, dy, i) / LOAD(PROBS, probs, i * k + j) : 0;
        STORE(DPROBS, dprobs, i * k + j, slope);
    }
}
