/* Losses and similarities with one result for each row. */
#include "lines.h"

void cross_entropy(const DTYPE *logits, const int64_t *target, DTYPE *y, int64_t m, int64_t k,
                   int64_t ignore_index) {
    EACH_ROW(l, m, k) {
        real loss = 0;
        if (target[l.index] != ignore_index) {
            real chosen = LOAD(LOGITS, logits, l.start + target[l.index]);
            loss = -log_probability(exponentials_of(logits, l), chosen);
        }
        STORE(Y, y, l.index, loss);
    }
}

void cross_entropy_backward(const DTYPE *logits, const int64_t *target, const DTYPE *dy,
                            DTYPE *dlogits, int64_t m, int64_t k, int64_t ignore_index) {
    EACH_ROW(l, m, k) {
        struct exponentials e = exponentials_of(logits, l);
        int64_t chosen = target[l.index];
        ALONG(l, at) {
            real slope = probability(e, LOAD(LOGITS, logits, at)) - (at - l.start == chosen);
            STORE(DLOGITS, dlogits, at, chosen == ignore_index ? 0 : slope * LOAD(DY, dy, l.index));
        }
    }
}

void soft_cross_entropy(const DTYPE *logits, const DTYPE *target, DTYPE *y, int64_t m, int64_t k) {
    EACH_ROW(l, m, k) {
        struct exponentials e = exponentials_of(logits, l);
        real loss = 0;
        ALONG(l, at) {
            real share = LOAD(TARGET, target, at);
            if (share != 0) loss -= share * log_probability(e, LOAD(LOGITS, logits, at));
        }
        STORE(Y, y, l.index, loss);
    }
}

void soft_cross_entropy_backward(const DTYPE *logits, const DTYPE *target, const DTYPE *dy,
                                 DTYPE *dlogits, int64_t m, int64_t k) {
    EACH_ROW(l, m, k) {
        struct exponentials e = exponentials_of(logits, l);
        real total = 0;
        ALONG(l, at) total += LOAD(TARGET, target, at);
        ALONG(l, at) {
            real slope =
                probability(e, LOAD(LOGITS, logits, at)) * total - LOAD(TARGET, target, at);
            STORE(DLOGITS, dlogits, at, slope * LOAD(DY, dy, l.index));
        }
    }
}

void nll_loss(const DTYPE *x, const int64_t *target, DTYPE *y, int64_t m, int64_t k,
              int64_t ignore_index) {
    for (int64_t i = 0; i < m; i++)
        STORE(Y, y, i, target[i] == ignore_index ? 0 : -LOAD(X, x, i * k + target[i]));
}

void nll_loss_backward(const DTYPE *x, const int64_t *target, const DTYPE *dy, DTYPE *dx, int64_t m,
                       int64_t k, int64_t ignore_index) {
    EACH_ROW(l, m, k) {
        ALONG(l, at) dx[at] = 0;
        if (target[l.index] != ignore_index)
            STORE(DX, dx, l.start + target[l.index], -LOAD(DY, dy, l.index));
    }
}

struct angle {
    real length_a, length_b, cosine;
};

static struct angle angle_of(const DTYPE *a, const DTYPE *b, struct line l, real eps) {
    real aa = 0, bb = 0, ab = 0;
    ALONG(l, at) {
        real p = LOAD(A, a, at), q = LOAD(B, b, at);
        aa += p * p;
        bb += q * q;
        ab += p * q;
    }
    real length_a = fmax(sqrt(aa), eps), length_b = fmax(sqrt(bb), eps);
    return (struct angle){length_a, length_b, ab / length_a / length_b};
}

void cosine_similarity(const DTYPE *a, const DTYPE *b, DTYPE *y, int64_t m, int64_t k, double eps) {
    EACH_ROW(l, m, k) STORE(Y, y, l.index, angle_of(a, b, l, eps).cosine);
}

void cosine_similarity_backward(const DTYPE *a, const DTYPE *b, const DTYPE *dy, DTYPE *da,
                                DTYPE *db, int64_t m, int64_t k, double eps) {
    EACH_ROW(l, m, k) {
        struct angle t = angle_of(a, b, l, eps);
        real upstream = LOAD(DY, dy, l.index);
        real along_a = t.length_a > (real)eps ? t.cosine : 0;
        real along_b = t.length_b > (real)eps ? t.cosine : 0;
        ALONG(l, at) {
            real p = LOAD(A, a, at) / t.length_a, q = LOAD(B, b, at) / t.length_b;
            STORE(DA, da, at, (q - p * along_a) / t.length_a * upstream);
            STORE(DB, db, at, (p - q * along_b) / t.length_b * upstream);
        }
    }
}
