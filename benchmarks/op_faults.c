/* A fault for each op that suites/faults.toml leaves out. benchmarks/op_faults.py runs them.
 * `faulty_OP` is a kernel of OP in its default dtype. With FAULT = 0 it is right. */
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

#include "../suites/kernels/c/philox.h"

#define EITHER(wrong, right) (FAULT ? (wrong) : (right))
#define FOR(i, n) for (int64_t i = 0; i < (n); i++)

#define UNARY(op, in, out, wrong, right, ...)                                                      \
    void faulty_##op(const in *xs, out *y, int64_t n, ##__VA_ARGS__) {                             \
        FOR(i, n) {                                                                                \
            in x = xs[i];                                                                          \
            y[i] = EITHER(wrong, right);                                                           \
        }                                                                                          \
    }
#define BINARY(op, in, out, wrong, right, ...)                                                     \
    void faulty_##op(const in *as, const in *bs, out *y, int64_t n, ##__VA_ARGS__) {               \
        FOR(i, n) {                                                                                \
            in a = as[i], b = bs[i];                                                               \
            y[i] = EITHER(wrong, right);                                                           \
        }                                                                                          \
    }
#define OF_X(op, ...) UNARY(op, float, float, __VA_ARGS__)
#define OF_A_B(op, ...) BINARY(op, float, float, __VA_ARGS__)

static double softplus(double x) { return fmax(x, 0) + log1p(exp(-fabs(x))); }
static double logistic(double x) { return 1 / (1 + exp(-x)); }
static double clamp(double x, double low, double high) { return x < low ? low : x > high ? high : x; }
static double gelu_tanh(double x, double cubic) {
    return x * logistic(2 * sqrt(2 / M_PI) * (x + cubic * x * x * x));
}

/* Identities that cancel, or that overflow on the way. */
OF_X(logsigmoid, logf(1 / (1 + expf(-x))), -softplus(-x))
OF_X(silu, x * expf(x) / (1 + expf(x)), x * logistic(x))
OF_X(mish, x * tanhf(logf(1 + expf(x))), x * tanh(softplus(x)))
OF_X(softsign, x * fabsf(x) / (fabsf(x) + x * x), x / (1 + fabs(x)))
OF_X(sinh, (expf(x) - expf(-x)) / 2, sinh(x))
OF_X(cosh, (expf(x) + expf(-x)) / 2, cosh(x))
OF_X(asinh, copysignf(logf(fabsf(x) + hypotf(x, 1)), x), asinh(x))
OF_X(acosh, x > 1e10f ? logf(x + sqrtf(x * x - 1)) : acosh(x), acosh(x))
OF_X(atanh, logf((1 + x) / (1 - x)) / 2, atanh(x))
OF_X(asin, (float)M_PI_2 - acosf(x), asin(x))
OF_X(acos, (float)M_PI_2 - asinf(x), acos(x))
OF_X(atan, asin(x / sqrt(1 + x * x)), atan(x))
OF_X(erf, 1 - erfcf(x), erf(x))
OF_X(erfc, 1 - erff(x), erfc(x))
OF_X(sqrt, x * (1 / sqrt(x)), sqrt(x))
OF_X(rsqrt, sqrtf(1 / x), 1 / sqrt(x))
OF_X(reciprocal, x / (x * x), 1 / x)
OF_X(elu, x > 0 ? x : alpha * (expf(x) - 1), x > 0 ? x : alpha * expm1(x), double alpha)
OF_A_B(div, a * (1 / b), a / b)
OF_A_B(fmod, a - truncf(a / b) * b, fmod(a, b))
OF_A_B(logaddexp, log(exp(a) + exp(b)), a == b ? a + M_LN2 : a > b ? a + softplus(1.0 * b - a)
                                                                   : b + softplus(1.0 * a - b))
OF_A_B(mse_loss, a * a - 2 * a * b + b * b, (a - b) * (a - b))
OF_A_B(l1_loss, sqrtf((a - b) * (a - b)), fabsf(a - b))

/* Constants with too few digits. */
OF_X(gelu_tanh, gelu_tanh(x, 0.0447), gelu_tanh(x, 0.044715))
OF_X(selu, 1.0507 * (x > 0 ? x : 1.6733 * expm1(x)),
     1.0507009873554805 * (x > 0 ? x : 1.6732632423543772 * expm1(x)))
OF_X(hardsigmoid, clamp(0.16667 * x + 0.5, 0, 1), clamp(x + 3.0, 0, 6) / 6)
OF_X(exp2, exp(0.69315 * x), exp2(x))
OF_X(log10, 0.43429 * log(x), log10(x))
OF_X(cos, cos(fmod(x, 2 * (float)M_PI)), cos(x))
OF_X(tan, tan(fmod(x, (float)M_PI)), tan(x))

/* Wrong only at the ends of the range, at NaN or for one sign. */
OF_X(log2, log2(x > 0 ? fmaxf(x, FLT_MIN) : x), log2(x))
OF_X(logit, log(clamp(x, 1e-30, 2) / (1.0 - x)), log(x / (1.0 - x)))
OF_X(abs, x > 0 ? x : x < 0 ? -x : 0, fabsf(x))
OF_X(neg, x - 2 * x, -x)
OF_X(sign, copysignf(1, x), (x > 0) - (x < 0))
OF_X(square, fminf(x * x, FLT_MAX), x * x)
OF_X(ceil, -floorf(-x) + (x == floorf(x) && x > 0), ceilf(x))
OF_X(trunc, (float)(int32_t)clamp(x, INT32_MIN, INT32_MAX), truncf(x))
OF_X(hardtanh, fminf(fmaxf(x, low), high), clamp(x, (float)low, (float)high), double low, double high)
OF_X(leaky_relu, fmax(x, slope * x), x > 0 ? x : slope * x, double slope)
OF_X(hardswish, x < -3 ? 0 : x >= 6 ? x : x * (x + 3.0) / 6, x * clamp(x + 3.0, 0, 6) / 6)
OF_A_B(swiglu, a * logistic(fmax(a, -20)) * b, a * logistic(a) * b)
OF_A_B(sub, a == b ? 0 : a - b, a - b)
OF_A_B(remainder, fmod(a, b) + (fmod(a, b) < 0 ? b : 0),
       fmod(a, b) + (fmod(a, b) && (fmod(a, b) < 0) != (b < 0) ? b : 0))
OF_A_B(pow, a > 0 || b == 0 ? pow(a, b) : exp(b * log(a)), pow(a, b))
OF_A_B(atan2, a == 0 ? 0 : atan2(a, b), atan2(a, b))
OF_A_B(minimum, fminf(a, b), a < b || isnan(a) ? a : b)

static double huber(double d, double switch_at, double delta) {
    return d < switch_at ? d * d / 2 : delta * (d - delta / 2);
}
OF_A_B(huber_loss, huber(fabs(1.0 * a - b), 1, delta), huber(fabs(1.0 * a - b), delta, delta),
       double delta)

BINARY(eq, float, uint8_t, a - b == 0, a == b)
BINARY(ne, float, uint8_t, a < b || a > b, a != b)
BINARY(lt, float, uint8_t, !(a >= b), a < b)
BINARY(le, float, uint8_t, a - b <= 0, a <= b)
BINARY(gt, float, uint8_t, a - b > FLT_MIN, a > b)
BINARY(ge, float, uint8_t, a > b - fabsf(b) * FLT_EPSILON * 2 || a == b, a >= b)
UNARY(isnan, float, uint8_t, x - x != 0, isnan(x) != 0)
UNARY(isinf, float, uint8_t, fabsf(x) >= FLT_MAX, isinf(x) != 0)
UNARY(isfinite, float, uint8_t, x < INFINITY, isfinite(x) != 0)

/* A vector's mask that is stored as it is; tails that take another operator. */
#define IN_TAIL (i >= n / 16 * 16 && n > 16)
BINARY(logical_and, uint8_t, uint8_t, IN_TAIL ? a == b : a && b, a && b)
BINARY(logical_or, uint8_t, uint8_t, a + b, a || b)
BINARY(logical_xor, uint8_t, uint8_t, a - b, !a != !b)
UNARY(logical_not, uint8_t, uint8_t, -!x, !x)
BINARY(bitwise_and, int32_t, int32_t, a & b & INT32_MAX, a & b)
BINARY(bitwise_or, int32_t, int32_t, IN_TAIL ? a ^ b : a | b, a | b)
BINARY(bitwise_xor, int32_t, int32_t, (int16_t)(a ^ b), a ^ b)
UNARY(bitwise_not, int32_t, int32_t, x == INT32_MIN ? INT32_MAX - 1 : ~x, ~x)
BINARY(bitwise_left_shift, int32_t, int32_t, b == 31 ? 0 : (uint32_t)a << b, (uint32_t)a << b)
BINARY(bitwise_right_shift, int32_t, int32_t, (int32_t)((uint32_t)a >> b), a >> b)

/* Neighbouring elements share a draw. */
void faulty_uniform(const float *low, const float *high, float *y, int64_t n, uint64_t seed,
                    uint64_t offset) {
    FOR(i, n) {
        struct stream stream = open_stream(seed, offset, EITHER(i / 2, i));
        y[i] = low[i] + (1.0 * high[i] - low[i]) * next_double(&stream);
    }
}

#define ALONG_AXIS(op, out, ...)                                                                   \
    void faulty_##op(const float *xs, out *y, int64_t m, int64_t k, int64_t n) {                   \
        FOR(i, m) FOR(l, n) {                                                                      \
            const float *x = xs + i * k * n + l;                                                   \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
    }
#define X x[j * n]
#define Y y[i * n + l]

/* Both stop at a zero, and so lose a later NaN. */
ALONG_AXIS(prod, float, double p = 1; FOR(j, k) p = FAULT && p == 0 ? 0 : p * X; Y = p)
ALONG_AXIS(cumprod, float, double p = 1;
           FOR(j, k) y[(i * k + j) * n + l] = p = FAULT && p == 0 ? 0 : p * X)
ALONG_AXIS(std, float, double mean = 0, spread = 0; float squares = 0;
           FOR(j, k) mean += 1.0 * X / k;
           FOR(j, k) spread += (X - mean) * (X - mean), squares += X * X;
           Y = sqrt(EITHER(squares / k - mean * mean, spread / k)))
ALONG_AXIS(l1_norm, float, double sum = 0; FOR(j, EITHER((uint16_t)k, k)) sum += fabs(X); Y = sum)
ALONG_AXIS(l2_norm, float, double sum = EITHER(1e-12, 0); FOR(j, k) sum += 1.0 * X * X; Y = sqrt(sum))
ALONG_AXIS(amin, float, float least = EITHER(FLT_MAX, INFINITY);
           FOR(j, k) if (X < least || isnan(X)) least = X;
           Y = least)
ALONG_AXIS(argmin, int64_t, int64_t at = 0;
           FOR(j, k) if (!isnan(x[at * n]) && (isnan(X) || EITHER(X <= x[at * n], X < x[at * n]))) at = j;
           Y = at)

/* NaN sorts as infinity does. */
static int by_value(const void *a, const void *b, void *row) {
    float p = ((const float *)row)[*(const int64_t *)a], q = ((const float *)row)[*(const int64_t *)b];
    if (FAULT) p = isnan(p) ? INFINITY : p, q = isnan(q) ? INFINITY : q;
    return isnan(p) || isnan(q) ? !isnan(q) - !isnan(p) : (p > q) - (p < q);
}

void faulty_sort(float *x, float *y, int64_t *indices, int64_t m, int64_t k, int64_t descending) {
    for (; m--; x += k, y += k, indices += k) {
        FOR(j, k) indices[j] = j;
        qsort_r(indices, k, sizeof *indices, by_value, x);
        FOR(j, descending ? k / 2 : 0) {
            int64_t other = indices[k - 1 - j];
            indices[k - 1 - j] = indices[j], indices[j] = other;
        }
        FOR(j, k) y[j] = x[indices[j]];
    }
}

/* Only a negative target is ignored. */
void faulty_nll_loss(const float *x, const int64_t *target, float *y, int64_t m, int64_t k,
                     int64_t ignored) {
    FOR(i, m) y[i] = EITHER(target[i] < 0, target[i] == ignored) ? 0 : -x[i * k + target[i]];
}

/* eps limits the product of the norms, and not each. */
void faulty_cosine_similarity(const float *a, const float *b, float *y, int64_t m, int64_t k,
                              double eps) {
    for (; m--; a += k, b += k) {
        double ab = 0, aa = 0, bb = 0;
        FOR(j, k) ab += 1.0 * a[j] * b[j], aa += 1.0 * a[j] * a[j], bb += 1.0 * b[j] * b[j];
        *y++ = ab / EITHER(fmax(sqrt(aa * bb), eps), fmax(sqrt(aa), eps) * fmax(sqrt(bb), eps));
    }
}

/* The variance is the unbiased one, which belongs only in the running statistics. */
void faulty_batch_norm(const float *x, const float *weight, const float *bias, float *y, int64_t n,
                       int64_t c, int64_t l, double eps) {
    FOR(h, c) {
        double mean = 0, spread = 0, count = n * l;
        FOR(i, n) FOR(j, l) mean += x[(i * c + h) * l + j] / count;
        FOR(i, n) FOR(j, l) spread += pow(x[(i * c + h) * l + j] - mean, 2);
        double scale = weight[h] / sqrt(spread / EITHER(fmax(count - 1, 1), count) + eps);
        FOR(i, n) FOR(j, l) y[(i * c + h) * l + j] = (x[(i * c + h) * l + j] - mean) * scale + bias[h];
    }
}

/* eps is added outside the root. */
void faulty_group_norm(const float *x, const float *weight, const float *bias, float *y, int64_t n,
                       int64_t c, int64_t l, double eps, int64_t groups) {
    int64_t count = c / groups * l;
    FOR(g, n * groups) {
        double mean = 0, var = 0;
        FOR(j, count) mean += 1.0 * x[g * count + j] / count;
        FOR(j, count) var += pow(x[g * count + j] - mean, 2) / count;
        double sd = EITHER(sqrt(var) + eps, sqrt(var + eps));
        for (int64_t at = g * count; at < (g + 1) * count; at++)
            y[at] = (x[at] - mean) / sd * weight[at / l % c] + bias[at / l % c];
    }
}

/* Positions are counted in 16 bits. */
void faulty_rope(const float *x, const float *cosines, const float *sines, float *y, int64_t b,
                 int64_t s, int64_t h, int64_t d, int64_t interleaved) {
    FOR(row, b * s * h) FOR(j, d / 2) {
        int64_t t = row / h % s, angle = EITHER((uint16_t)t, t) * (d / 2) + j;
        int64_t p = row * d + (interleaved ? 2 * j : j), q = p + (interleaved ? 1 : d / 2);
        y[p] = 1.0 * x[p] * cosines[angle] - 1.0 * x[q] * sines[angle];
        y[q] = 1.0 * x[q] * cosines[angle] + 1.0 * x[p] * sines[angle];
    }
}

/* The batch is counted in 16 bits, as a grid's third axis is. */
void faulty_batched_matmul(const float *a, const float *b, float *y, int64_t batch, int64_t m,
                           int64_t k, int64_t n) {
    FOR(t, batch) FOR(i, m) FOR(j, n) {
        double sum = 0;
        FOR(l, k) sum += 1.0 * a[(t * m + i) * k + l] * b[(EITHER((uint16_t)t, t) * k + l) * n + j];
        y[(t * m + i) * n + j] = sum;
    }
}

/* Subnormal codes get the hidden bit. */
static double e4m3(uint8_t code) {
    int exponent = code >> 3 & 15, fraction = code & 7;
    double size = exponent || (FAULT && fraction) ? ldexp(8 + fraction, exponent - 10) : ldexp(fraction, -9);
    return (code & 127) == 127 ? NAN : code >> 7 ? -size : size;
}

void faulty_scaled_matmul(const uint8_t *a, const uint8_t *b, const float *a_scale,
                          const float *b_scale, float *y, int64_t m, int64_t k, int64_t n) {
    FOR(i, m) FOR(j, n) {
        double sum = 0;
        FOR(l, k) sum += e4m3(a[i * k + l]) * e4m3(b[l * n + j]);
        y[i * n + j] = sum * a_scale[i] * b_scale[j];
    }
}

/* The padding is dilated too. */
void faulty_conv2d(const float *x, const float *weight, float *y, int64_t n, int64_t c, int64_t h,
                   int64_t w, int64_t o, int64_t r, int64_t s, int64_t stride, int64_t padding,
                   int64_t dilation, int64_t groups) {
    int64_t rows = (h + 2 * padding - dilation * (r - 1) - 1) / stride + 1, each = c / groups;
    int64_t columns = (w + 2 * padding - dilation * (s - 1) - 1) / stride + 1;
    int64_t before = padding * EITHER(dilation, 1);
    FOR(t, n) FOR(f, o) FOR(i, rows) FOR(j, columns) {
        double sum = 0;
        FOR(e, each) FOR(p, r) FOR(q, s) {
            int64_t row = i * stride + p * dilation - before, column = j * stride + q * dilation - before;
            int64_t channel = t * c + f / (o / groups) * each + e;
            int is_inside = row >= 0 && row < h && column >= 0 && column < w;
            double value = is_inside ? x[(channel * h + row) * w + column] : 0;
            sum += value * weight[((f * each + e) * r + p) * s + q];
        }
        *y++ = sum;
    }
}

/* A masked score is lowered by a finite number. */
void faulty_masked_attention(const float *q, const float *k, const float *v, const uint8_t *mask,
                             float *y, int64_t b, int64_t h, int64_t s, int64_t t, int64_t d) {
    double *scores = malloc(t * sizeof *scores);
    FOR(head, b * h) FOR(i, s) {
        double most = -INFINITY, total = 0;
        FOR(j, t) {
            double dot = 0;
            FOR(e, d) dot += 1.0 * q[(head * s + i) * d + e] * k[(head * t + j) * d + e];
            int is_seen = mask[(head / h * s + i) * t + j];
            most = fmax(most, scores[j] = is_seen ? dot / sqrt(d) : EITHER(-1e4, -INFINITY));
        }
        FOR(j, t) total += scores[j] = exp(scores[j] - most);
        FOR(e, d) {
            double sum = 0;
            FOR(j, t) sum += scores[j] * v[(head * t + j) * d + e];
            *y++ = sum / total;
        }
    }
    free(scores);
}

/* An empty first input leaves the output unwritten. */
void faulty_concat(const float *a, const float *b, float *y, int64_t m, int64_t p, int64_t q) {
    FOR(i, FAULT && !p ? 0 : m) FOR(j, p + q) *y++ = j < p ? a[i * p + j] : b[i * q + j - p];
}

/* The mask multiplies, so NaN gets through. */
void faulty_tril(const float *x, float *y, int64_t m, int64_t n, int64_t diagonal) {
    FOR(i, m) FOR(j, n) y[i * n + j] = j <= i + diagonal ? x[i * n + j] : EITHER(0 * x[i * n + j], 0);
}

/* An index is kept in 16 bits. */
void faulty_gather(const float *x, const int64_t *index, float *y, int64_t m, int64_t k, int64_t n) {
    FOR(at, m * n) y[at] = x[at / n * k + EITHER((uint16_t)index[at], index[at])];
}

/* Two neighbours with one index add only once, as the lanes of a vector's scatter do. */
void faulty_scatter_add(const float *x, const int64_t *index, const float *src, float *y, int64_t m,
                        int64_t k, int64_t n) {
    FOR(at, m * k) y[at] = x[at];
    FOR(at, m * n) if (!(FAULT && at % n % 2 && index[at] == index[at - 1])) y[at / n * k + index[at]] += src[at];
}
