/* The functions that activations share with their gated forms. NaN stays NaN. */
#ifndef GATES_H
#define GATES_H

#include "pointwise.h"

#define ROOT_HALF ((real)0.707106781186547524401)
#define ROOT_TWO_OVER_PI ((real)0.797884560802865355880)
#define GELU_CUBIC ((real)0.044715)

INLINE real clamp(real x, real low, real high) { return x < low ? low : x > high ? high : x; }
INLINE real silu(real x) { return x * sigmoid(x); }
INLINE real silu_slope(real x) { return sigmoid(x) * (1 + x * sigmoid(-x)); }
INLINE real normal_cdf(real x) { return (1 + erf(x * ROOT_HALF)) / 2; }
INLINE real normal_density(real x) { return ROOT_TWO_OVER_PI / 2 * exp(-x * x / 2); }
INLINE real gelu_gate(real x) { return tanh(ROOT_TWO_OVER_PI * (x + GELU_CUBIC * x * x * x)); }

INLINE real gelu_tanh_slope(real x) {
    real gate = gelu_gate(x), inner_slope = ROOT_TWO_OVER_PI * (1 + 3 * GELU_CUBIC * x * x);
    return (1 + gate + x * (1 - gate * gate) * inner_slope) / 2;
}

#endif
