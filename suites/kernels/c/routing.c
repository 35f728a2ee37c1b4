/* Routers of a mixture of experts. A backward kernel routes again. */
#include <stdlib.h>

#include "pointwise.h"

struct router {
    const DTYPE *logits;
    const float *bias; /* Null for a softmax router. */
    int64_t m, e, top, renormalise;
    real scale;
    int64_t groups, top_groups;
};

#define FOR(i, count) for (int64_t i = 0; i < (count); i++)

/* Finds the largest key that is not taken, and takes it. NaN marks what is taken. */
static int64_t take_best(real *keys, int64_t count, real *value) {
    int64_t best = 0;
    FOR(j, count) if (keys[j] > keys[best] || (isnan(keys[best]) && !isnan(keys[j]))) best = j;
    *value = keys[best];
    keys[best] = NAN;
    return best;
}

static void keep_best_groups(struct router r, real *keys) {
    int64_t size = r.e / r.groups;
    real *merits = malloc(r.groups * sizeof *merits), first, second;
    FOR(group, r.groups) {
        real *own = keys + group * size;
        int64_t a = take_best(own, size, &first), b = take_best(own, size, &second);
        own[a] = first, own[b] = second, merits[group] = first + second;
    }
    FOR(kept, r.top_groups) take_best(merits, r.groups, &first);
    FOR(j, r.e) if (!isnan(merits[j / size])) keys[j] = NAN;
    free(merits);
}

/* Fills a token's scores and experts, and returns what its weights are divided by. */
static real route(struct router r, int64_t token, real *scores, int32_t *experts) {
    real *keys = scores + r.e, top = -INFINITY, total = 0, chosen = 0, key;
    FOR(j, r.e) top = fmax(top, scores[j] = LOAD(LOGITS, r.logits, token * r.e + j));
    FOR(j, r.e) total += scores[j] = r.bias ? sigmoid(scores[j]) : exp(scores[j] - top);
    FOR(j, r.e) keys[j] = r.bias ? scores[j] + r.bias[j] : (scores[j] /= total);
    if (r.top_groups < r.groups) keep_best_groups(r, keys);
    FOR(j, r.top) chosen += scores[experts[j] = take_best(keys, r.e, &key)];
    return r.renormalise ? chosen : 1;
}

static void forward(struct router r, float *weights, int32_t *experts) {
    real *scores = malloc(2 * r.e * sizeof *scores);
    for (int64_t token = 0; token < r.m; token++, weights += r.top, experts += r.top) {
        real total = route(r, token, scores, experts);
        FOR(j, r.top) weights[j] = scores[experts[j]] / total * r.scale;
    }
    free(scores);
}

static void backward(struct router r, const float *dweights, DTYPE *dlogits) {
    real *scores = malloc(2 * r.e * sizeof *scores), *dscores = scores + r.e;
    int32_t *experts = malloc(r.top * sizeof *experts);
    for (int64_t token = 0; token < r.m; token++, dweights += r.top) {
        real total = route(r, token, scores, experts), shared = 0, centre = 0;
        if (r.renormalise) FOR(j, r.top) shared += dweights[j] * scores[experts[j]] / total;
        FOR(j, r.e) dscores[j] = 0;
        FOR(j, r.top) dscores[experts[j]] = (dweights[j] - shared) / total * r.scale;
        FOR(j, r.e) centre += dscores[j] * scores[j];
        FOR(j, r.e) {
            real factor = r.bias ? dscores[j] * (1 - scores[j]) : dscores[j] - centre;
            STORE(DLOGITS, dlogits, token * r.e + j, scores[j] * factor);
        }
    }
    free(scores);
    free(experts);
}

#define CHOSEN float *weights, int32_t *experts
#define GRADIENTS const float *dweights, DTYPE *dlogits
#define SIZES int64_t m, int64_t e, int64_t top, int64_t renormalise
#define ROUTER(bias, ...) ((struct router){logits, bias, m, e, top, renormalise, __VA_ARGS__})

void topk_softmax(const DTYPE *logits, CHOSEN, SIZES) {
    forward(ROUTER(NULL, 1), weights, experts);
}

void topk_softmax_backward(const DTYPE *logits, GRADIENTS, SIZES) {
    backward(ROUTER(NULL, 1), dweights, dlogits);
}

void topk_sigmoid(const DTYPE *logits, const float *bias, CHOSEN, SIZES, double scale) {
    forward(ROUTER(bias, scale), weights, experts);
}

void topk_sigmoid_backward(const DTYPE *logits, const float *bias, GRADIENTS, SIZES, double scale) {
    backward(ROUTER(bias, scale), dweights, dlogits);
}

void grouped_topk(const DTYPE *logits, const float *bias, CHOSEN, SIZES, double scale,
                  int64_t groups, int64_t top_groups) {
    forward(ROUTER(bias, scale, groups, top_groups), weights, experts);
}

void grouped_topk_backward(const DTYPE *logits, const float *bias, GRADIENTS, SIZES, double scale,
                           int64_t groups, int64_t top_groups) {
    backward(ROUTER(bias, scale, groups, top_groups), dweights, dlogits);
}
