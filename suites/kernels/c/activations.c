/* Activations and their gradients. Comparisons are written so that NaN stays NaN. */
#include "gates.h"

#define SELU_SCALE ((real)1.05070098735548049342)
#define SELU_ALPHA ((real)1.67326324235437728482)

INLINE real elu(real x, real alpha) { return x > 0 ? x : alpha * expm1(x); }
INLINE real elu_slope(real x, real alpha) { return x > 0 ? 1 : alpha * exp(x); }
INLINE real hardsigmoid(real x) { return clamp(x + 3, 0, 6) / 6; }

INLINE real mish_slope(real x) {
    real gate = tanh(softplus(x));
    return gate + x * sigmoid(x) * (1 - gate * gate);
}

UNARY_NUMBER(relu, x < 0 ? 0 : x, x < 0 ? 0 : x)
UNARY_BACKWARD(relu, x > 0 ? dy : 0)
UNARY(hardtanh, clamp(x, low, high), x > low && x < high ? dy : 0, double low, double high)
UNARY(leaky_relu, x > 0 ? x : x * (real)slope, x > 0 ? dy : dy * (real)slope, double slope)
UNARY(elu, elu(x, alpha), dy * elu_slope(x, alpha), double alpha)
UNARY(selu, SELU_SCALE * elu(x, SELU_ALPHA), dy * SELU_SCALE * elu_slope(x, SELU_ALPHA))
UNARY(hardsigmoid, hardsigmoid(x), fabs(x) < 3 ? dy / 6 : 0)
UNARY(hardswish, x * hardsigmoid(x), x < -3 ? 0 : x > 3 ? dy : dy * (2 * x + 3) / 6)

UNARY(sigmoid, sigmoid(x), dy * sigmoid(x) * sigmoid(-x))
UNARY(softplus, softplus(x), dy * sigmoid(x))
UNARY(logsigmoid, -softplus(-x), dy * sigmoid(-x))
UNARY(softsign, x / (1 + fabs(x)), dy / (1 + fabs(x)) / (1 + fabs(x)))
UNARY(silu, silu(x), dy * silu_slope(x))
UNARY(mish, x * tanh(softplus(x)), dy * mish_slope(x))
UNARY(gelu, x * normal_cdf(x), dy * (normal_cdf(x) + x * normal_density(x)))
UNARY(gelu_tanh, x / 2 * (1 + gelu_gate(x)), dy * gelu_tanh_slope(x))
BINARY(swiglu, silu(a) * b, dy * (silu_slope(a) * b), dy * silu(a))
