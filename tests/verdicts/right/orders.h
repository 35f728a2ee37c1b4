/* Ways to add up terms, all of them right. The suite picks one with `defines = { ORDER = ... }`. */
#include <stdlib.h>

#include "../../../suites/kernels/c/element.h"

#ifndef ORDER
#define ORDER sequential
#endif

static real sequential(const real *terms, int64_t count) {
    real total = 0;
    for (int64_t j = 0; j < count; j++) total += terms[j];
    return total;
}

static real backwards(const real *terms, int64_t count) {
    real total = 0;
    while (count--) total += terms[count];
    return total;
}

static real pairwise(const real *terms, int64_t count) {
    if (count < 2) return count ? terms[0] : 0;
    return pairwise(terms, count / 2) + pairwise(terms + count / 2, count - count / 2);
}

static real lanes(const real *terms, int64_t count) {
    real lane[16] = {0};
    int64_t body = count / 16 * 16;
    for (int64_t j = 0; j < body; j++) lane[j % 16] += terms[j];
    return pairwise(lane, 16) + sequential(terms + body, count - body);
}

static real split(const real *terms, int64_t count) {
    real total = 0;
    for (int64_t j = 0; j < count; j += 96)
        total += sequential(terms + j, count - j < 96 ? count - j : 96);
    return total;
}

static real wider(const real *terms, int64_t count) {
    long double total = 0;
    for (int64_t j = 0; j < count; j++) total += terms[j];
    return total;
}

/* Σ term over j < count. */
#define SUM(count, term)                                                                         \
    ({                                                                                           \
        real *terms = malloc(((count) + 1) * sizeof *terms);                                     \
        for (int64_t j = 0; j < (count); j++) terms[j] = term;                                   \
        real sum_of_terms = ORDER(terms, count);                                                 \
        free(terms);                                                                             \
        sum_of_terms;                                                                            \
    })

/* Rounded to the tensors' own type. */
INLINE real narrowed(real value) {
    DTYPE stored;
    STORE(Y, &stored, 0, value);
    return LOAD(Y, &stored, 0);
}

struct moments {
    real count, mean, squares;
};

INLINE struct moments with_value(struct moments a, real value) {
    real delta = value - a.mean, mean = a.mean + delta / (a.count + 1);
    return (struct moments){a.count + 1, mean, a.squares + delta * (value - mean)};
}

/* Welford's method in `width` lanes, which are then merged. */
INLINE struct moments welford(const DTYPE *x, int64_t step, int64_t count, int width) {
    struct moments lane[8] = {0};
    for (int64_t j = 0; j < count; j++)
        lane[j % width] = with_value(lane[j % width], LOAD(X, x, j * step));
    struct moments a = lane[0];
    for (int i = 1; i < width && i < count; i++) {
        real delta = lane[i].mean - a.mean, share = lane[i].count / (a.count + lane[i].count);
        a.squares += lane[i].squares + delta * delta * share * a.count;
        a.mean += delta * share;
        a.count += lane[i].count;
    }
    return a;
}
