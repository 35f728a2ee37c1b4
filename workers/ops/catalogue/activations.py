"""Smooth activations, and the gated units that are built from them."""

import math

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.dtypes import Array
from workers.ops.bounds import finite_abs, out_of_range, overflows, storage
from workers.ops.op import Domain, Values
from workers.ops.pointwise import (
    EXP_LIMITS,
    FEW,
    ErrorFormula,
    Formula,
    Slope,
    binary,
    both_signs,
    exp_ulps,
    exponential,
    gate_overflows,
    unary,
)
from workers.ops.special import constant, erfc, reference_ulps, sigmoid, softplus, times

SWITCHES = (*EXP_LIMITS, *both_signs(5, 10, 15, 20, 37, 44.36))
"""The limits of exp, and where kernels switch to an asymptote or exp(2x) overflows."""
GELU_CUBIC = "0.044715"


def _silu(x: Array) -> Array:
    return times(sigmoid(x), x)


def _silu_slope(x: Array) -> Array:
    result: Array = sigmoid(x) * (1 + x * sigmoid(-x))
    return result


def _normal_cdf(x: Array) -> Array:
    return erfc(-x * constant(x, "0.70710678118654752440084")) / 2


def _normal_density(x: Array) -> Array:
    result: Array = np.exp(-x * x / 2) * constant(x, "0.39894228040143267793995")
    return result


def _below_zero(v: Values) -> Array:
    """The exponent that counts: above zero, exp(−x) is small beside the 1 that it is added to."""
    below: Array = np.minimum(v.x, 0)
    return below


def _gated_bound(v: Values, x: Array, ulps: float = 0.0) -> ErrorBound:
    """The bound of x times a gate that decays like exp(x) below zero."""
    return ErrorBound(
        scale=(ulps + exp_ulps(np.minimum(x, 0))) * finite_abs(v.y),
        underflow=1 + finite_abs(x),
        nan_allowed=x == -np.inf,
    )


def _softplus_slope(argument: Formula) -> Slope:
    """The slope sigmoid(x). As 1 − exp(−y) it cancels; as exp(x − y) it has the rounding of y."""
    return Slope(
        lambda v: sigmoid(argument(v)),
        terms=lambda v: 1.0,
        exponent=lambda v: np.clip(argument(v), 0, -math.log(storage(v).unit)) / 4,
    )


def _softsign_unjudged(v: Values) -> Array:
    square = (1 + np.abs(v.x)) ** 2
    found: Array = np.isinf(v.x) | out_of_range(v, square, v.dy / square)
    return found


def _softsign_bound(v: Values) -> ErrorBound:
    size = finite_abs(v.y)
    return ErrorBound(6 * size, stored=size, nan_allowed=np.isinf(v.x))


def _gelu_bound(v: Values) -> ErrorBound:
    return ErrorBound(
        scale=(FEW + reference_ulps(v)) * finite_abs(v.x),
        unjudged=overflows(v.compute, 2 * np.maximum(v.x, 0)),  # In x·(1 + erf) / 2.
        nan_allowed=v.x == -np.inf,
    )


def _gelu_tanh_argument(x: Array, cubic_weight: int = 1) -> Array:
    """Twice the argument of tanh, since (1 + tanh(z)) / 2 is sigmoid(2z)."""
    cubic = cubic_weight * constant(x, GELU_CUBIC) * x * x
    argument: Array = constant(x, "1.5957691216057307117598") * x * (1 + cubic)
    return argument


def _gelu_tanh_slope(v: Values) -> Array:
    z = _gelu_tanh_argument(v.x)
    slope: Array = sigmoid(z) * (1 + sigmoid(-z) * _gelu_tanh_argument(v.x, 3))
    return slope


def _mish_slope(v: Values) -> Array:
    soft = softplus(v.x)
    slope: Array = np.tanh(soft) + v.x * sigmoid(v.x) / np.cosh(soft) ** 2
    return slope


def _swiglu_bound(v: Values) -> ErrorBound:
    gate, up = _gated_bound(v, v.a, ulps=2), finite_abs(v.b)
    vanishing = np.abs(_silu(v.a)) < storage(v).tiny * (1 + finite_abs(v.a))
    return ErrorBound(
        scale=gate.scale,
        underflow=1 + gate.underflow * up,
        stored=finite_abs(v.y) + storage(v).tiny * up,
        unjudged=(vanishing & np.isinf(v.b)) | overflows(v.compute, v.a * v.b),
        nan_allowed=gate.nan_allowed,
    )


def _silu_terms(x: Array) -> Array:
    """The terms of silu's slope s + x·s·(1 − s). Far above zero, 1 − s is exactly 0."""
    terms: Array = sigmoid(x) * (1 + np.minimum(np.abs(x), 750))
    return terms


def _gated_slope(value: Formula) -> Slope:
    return Slope(value, lambda v: _silu_terms(v.x), exponent=_below_zero, unjudged=gate_overflows)


def _swiglu_unjudged(v: Values) -> Array:
    """Where b magnifies an underflow of the gate, or the gate's upstream dy·b overflows."""
    underflows: Array = (sigmoid(v.a) < 4 * storage(v).tiny) & (np.abs(v.b) > 1)
    return underflows | overflows(storage(v), v.dy * v.b * np.maximum(finite_abs(2 * v.a), 1))


_GELU = ErrorFormula("a few ulp of x, since 1 + erf cancels; 0 or NaN at −inf", _gelu_bound)
_GATED = "a few ulp of the result, and |x| more below 0; 0 or NaN at −inf"
_EXPONENTIAL_TAIL = exponential(_below_zero, "below 0 |x|")

OPS = (
    unary(
        "sigmoid",
        "1 / (1 + exp(−x))",
        sigmoid,
        _EXPONENTIAL_TAIL,
        Slope(lambda v: v.y * sigmoid(-v.x), terms=lambda v: v.y, exponent=lambda v: v.x),
        points=SWITCHES,
    ),
    unary(
        "softplus",
        "log(1 + exp(x))",
        softplus,
        _EXPONENTIAL_TAIL,
        _softplus_slope(lambda v: v.x),
        points=SWITCHES,
    ),
    unary(
        "logsigmoid",
        "log(sigmoid(x))",
        lambda x: -softplus(-x),
        exponential(lambda v: np.maximum(v.x, 0), "above 0 |x|"),
        _softplus_slope(lambda v: -v.x),
        points=SWITCHES,
    ),
    unary(
        "softsign",
        "x / (1 + |x|)",
        lambda x: np.where(np.isinf(x), np.sign(x), x / (1 + np.abs(x))),
        ErrorFormula(
            "3 ulp; 1 + |x| may be rounded to 16 bits; ±1 or NaN at ±inf", _softsign_bound
        ),
        Slope(
            lambda v: 1 / (1 + np.abs(v.x)) ** 2,
            terms=lambda v: 1 / (1 + np.abs(v.x)),
            unjudged=_softsign_unjudged,
        ),
    ),
    unary(
        "silu",
        "x·sigmoid(x)",
        _silu,
        ErrorFormula(_GATED, lambda v: _gated_bound(v, v.x)),
        _gated_slope(lambda v: _silu_slope(v.x)),
        points=(*SWITCHES, -1.27846),
    ),
    unary(
        "mish",
        "x·tanh(softplus(x))",
        lambda x: times(np.tanh(softplus(x)), x),
        ErrorFormula(_GATED, lambda v: _gated_bound(v, v.x, ulps=FEW)),
        _gated_slope(_mish_slope),
        points=SWITCHES,
    ),
    unary(
        "gelu",
        "x·(1 + erf(x/√2)) / 2",
        lambda x: times(_normal_cdf(x), x),
        _GELU,
        Slope(
            lambda v: _normal_cdf(v.x) + v.x * _normal_density(v.x),
            terms=lambda v: 1.0,
            unjudged=gate_overflows,
        ),
        points=both_signs(0.75, 3, 4, 5.5, 8.3, 10),
    ),
    unary(
        "gelu_tanh",
        "x·(1 + tanh(√(2/π)·(x + 0.044715x³))) / 2",
        lambda x: times(sigmoid(_gelu_tanh_argument(x)), x),
        _GELU,
        Slope(
            _gelu_tanh_slope,
            terms=lambda v: 1 + _gelu_tanh_argument(np.minimum(np.abs(v.x), 8), 3) / 4,
            unjudged=lambda v: overflows(v.compute, v.x**3) | gate_overflows(v),
        ),
        points=both_signs(0.75, 3, 5, 10.06, 21.2),
    ),
    binary(
        "swiglu",
        "silu(a)·b",
        lambda a, b: _silu(a) * b,
        ErrorFormula(
            "that of silu(a), times |b|; silu(a) may be rounded to 16 bits", _swiglu_bound
        ),
        Slope(
            lambda v: _silu_slope(v.a) * v.b,
            terms=lambda v: _silu_terms(v.a) * v.b,
            exponent=lambda v: np.minimum(v.a, 0),
            unjudged=_swiglu_unjudged,
        ),
        Slope(lambda v: _silu(v.a), exponent=lambda v: v.a, unjudged=lambda v: np.isinf(v.a)),
        domains={"a": Domain(points=SWITCHES)},
    ),
)
