/* The layers of a mixture of experts after its router. */
#include "accumulator.h"

/* A counting sort of the tokens' copies. */
static void place(const int32_t *experts, int64_t copies, int64_t e, int32_t *offsets,
                  int32_t *places) {
    memset(offsets, 0, (e + 1) * sizeof *offsets);
    for (int64_t i = 0; i < copies; i++) places[i] = offsets[experts[i] + 1]++;
    for (int64_t q = 0; q < e; q++) offsets[q + 1] += offsets[q];
    for (int64_t i = 0; i < copies; i++) places[i] += offsets[experts[i]];
}

void permute_tokens(const DTYPE *x, const int32_t *experts, DTYPE *y, int32_t *offsets,
                    int32_t *places, int64_t m, int64_t k, int64_t top, int64_t e) {
    place(experts, m * top, e, offsets, places);
    EACH(copy, m * top, j, k) y[places[copy] * k + j] = x[copy / top * k + j];
}

void permute_tokens_backward(const DTYPE *x, const int32_t *experts, const DTYPE *dy, DTYPE *dx,
                             int64_t m, int64_t k, int64_t top, int64_t e) {
    int32_t *offsets = malloc((e + 1 + m * top) * sizeof *offsets), *places = offsets + e + 1;
    accumulator *sums = new_sums(m * k);
    place(experts, m * top, e, offsets, places);
    EACH(copy, m * top, j, k) sums[copy / top * k + j] += LOAD(DY, dy, places[copy] * k + j);
    STORE_AND_FREE(DX, dx, sums, m * k);
    free(offsets);
}

void combine_tokens(const DTYPE *x, const int32_t *places, const float *weights, DTYPE *y,
                    int64_t m, int64_t k, int64_t top) {
    accumulator *sums = new_sums(m * k);
    EACH(copy, m * top, j, k) if (places[copy] >= 0)
        sums[copy / top * k + j] += weights[copy] * LOAD(X, x, places[copy] * k + j);
    STORE_AND_FREE(Y, y, sums, m * k);
}

void combine_tokens_backward(const DTYPE *x, const int32_t *places, const float *weights,
                             const DTYPE *dy, DTYPE *dx, float *dweights, int64_t m, int64_t k,
                             int64_t top) {
    accumulator *to_x = new_sums(m * top * k), *to_weights = new_sums(m * top);
    EACH(copy, m * top, j, k) if (places[copy] >= 0) {
        real upstream = LOAD(DY, dy, copy / top * k + j);
        to_x[places[copy] * k + j] += weights[copy] * upstream;
        to_weights[copy] += upstream * LOAD(X, x, places[copy] * k + j);
    }
    STORE_AND_FREE(DX, dx, to_x, m * top * k);
    STORE_AND_FREE(DWEIGHTS, dweights, to_weights, m * top);
}

#define OPERANDS const DTYPE *x, const DTYPE *weight
#define GRADIENTS const DTYPE *dy, DTYPE *dx, DTYPE *dweight
#define SIZES int64_t m, int64_t k, int64_t n, int64_t e

void expert_matmul(OPERANDS, const int32_t *experts, DTYPE *y, SIZES, int64_t top) {
    EACH(copy, m * top, j, n) {
        real sum = 0;
        for (int64_t i = 0, row = (experts[copy] * n + j) * k; i < k; i++)
            sum += LOAD(X, x, copy / top * k + i) * LOAD(WEIGHT, weight, row + i);
        STORE(Y, y, copy * n + j, sum);
    }
}

void expert_matmul_backward(OPERANDS, const int32_t *experts, GRADIENTS, SIZES, int64_t top) {
    accumulator *to_x = new_sums(m * k), *to_weight = new_sums(e * n * k);
    EACH(copy, m * top, j, n) {
        real upstream = LOAD(DY, dy, copy * n + j);
        for (int64_t i = 0, row = (experts[copy] * n + j) * k; i < k; i++) {
            to_x[copy / top * k + i] += upstream * LOAD(WEIGHT, weight, row + i);
            to_weight[row + i] += upstream * LOAD(X, x, copy / top * k + i);
        }
    }
    STORE_AND_FREE(DX, dx, to_x, m * k);
    STORE_AND_FREE(DWEIGHT, dweight, to_weight, e * n * k);
}

static int32_t *expert_of_row(const int32_t *offsets, int64_t e) {
    int32_t *experts = malloc((offsets[e] + (size_t)1) * sizeof *experts);
    EACH(q, e, i, offsets[q + 1] - offsets[q]) experts[offsets[q] + i] = q;
    return experts;
}

void grouped_matmul(OPERANDS, const int32_t *offsets, DTYPE *y, SIZES) {
    int32_t *experts = expert_of_row(offsets, e);
    expert_matmul(x, weight, experts, y, m, k, n, e, 1);
    free(experts);
}

void grouped_matmul_backward(OPERANDS, const int32_t *offsets, GRADIENTS, SIZES) {
    int32_t *experts = expert_of_row(offsets, e);
    expert_matmul_backward(x, weight, experts, dy, dx, dweight, m, k, n, e, 1);
    free(experts);
}
