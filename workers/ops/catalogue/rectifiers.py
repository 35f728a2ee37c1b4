"""Piecewise activations, with kinks where the pieces meet."""

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.dtypes import Array
from workers.ops.bounds import finite_abs, overflows, storage
from workers.ops.op import Attr, Values
from workers.ops.pointwise import (
    EXP_LIMITS,
    FEW,
    NUMBERS,
    SELECTED,
    ErrorFormula,
    Kink,
    Slope,
    gate_overflows,
    unary,
)
from workers.ops.special import constant

SELU_SCALE = "1.0507009873554804934193"
SELU_ALPHA = "1.6732632423543772848170"


def _window(v: Values, low: float, high: float) -> Array:
    inside: Array = (v.x > low) & (v.x < high)
    return inside


def _window_kinks(v: Values, low: float, high: float) -> list[Kink]:
    """The kinks at both ends. An end that the dtype cannot hold has it at its rounded value."""
    unit = v.dtypes["x"].unit
    return [(np.abs(v.x - end) <= unit * abs(end), 0, 1) for end in (low, high)]


def _elu(x: Array, alpha: Array | float) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(x))


def _selu_slope(v: Values) -> Array:
    below = constant(v.x, SELU_ALPHA) * np.exp(v.x)
    return constant(v.x, SELU_SCALE) * np.where(v.x > 0, 1, below)


def _hardsigmoid(x: Array) -> Array:
    result: Array = np.clip(x + 3, 0, 6) / 6
    return result


def _at_kink(v: Values, kink: float) -> Array:
    """Marks neighbours of ±3, which reach the kink when x + 3 or x / 6 + 1/2 is rounded."""
    near: Array = np.abs(v.x - kink) <= 6 * storage(v).unit
    return near


def _hardswish_bound(v: Values) -> ErrorBound:
    return ErrorBound(
        scale=4 * finite_abs(np.maximum(v.x, -3)) * (v.x >= -3),
        unjudged=overflows(v.compute, 6 * np.maximum(v.x, 0)),
        nan_allowed=v.x == -np.inf,
    )


_NEGATIVE_SIDE = ErrorFormula(
    "exact above 0; below, a few ulp of the result", lambda v: FEW * finite_abs(v.y) * (v.x < 0)
)

OPS = (
    unary(
        "relu",
        "max(x, 0)",
        lambda x: np.maximum(x, 0),
        SELECTED,
        Slope(lambda v: v.x > 0, kinks=lambda v: [(v.x == 0, 0, 1)], exact=True),
        kinds=NUMBERS,
    ),
    unary(
        "relu6",
        "min(max(x, 0), 6)",
        lambda x: np.minimum(np.maximum(x, 0), 6),
        SELECTED,
        Slope(
            lambda v: _window(v, 0, 6),
            kinks=lambda v: [((v.x == 0) | (v.x == 6), 0, 1)],
            exact=True,
        ),
        points=(0, 6),
        kinds=NUMBERS,
    ),
    unary(
        "hardtanh",
        "min(max(x, min_val), max_val)",
        lambda x, min_val, max_val: np.minimum(np.maximum(x, min_val), max_val),
        SELECTED,
        Slope(
            lambda v: _window(v, v.min_val, v.max_val),
            kinks=lambda v: _window_kinks(v, v.min_val, v.max_val),
            exact=True,
        ),
        points=(-1, 1, 0.5, 2.5),
        attrs={"min_val": Attr(-1.0, (0.5,)), "max_val": Attr(1.0, (2.5,))},
        where=("min_val <= max_val",),
    ),
    unary(
        "leaky_relu",
        "x above 0, else negative_slope·x",
        lambda x, negative_slope: np.where(x > 0, x, negative_slope * x),
        ErrorFormula("exact above 0; below, 2 ulp", lambda v: 4 * finite_abs(v.y) * (v.x < 0)),
        Slope(
            lambda v: np.where(v.x > 0, 1, v.negative_slope),
            kinks=lambda v: [(v.x == 0, v.negative_slope, 1)],
        ),
        attrs={"negative_slope": Attr(0.01, (1.5,))},
    ),
    unary(
        "elu",
        "x above 0, else alpha·(exp(x) − 1)",
        _elu,
        _NEGATIVE_SIDE,
        Slope(
            lambda v: np.where(v.x > 0, 1, v.alpha * np.exp(v.x)),
            terms=lambda v: abs(v.alpha) * (v.x <= 0),  # As y + alpha.
            kinks=lambda v: [(v.x == 0, v.alpha, 1)],
        ),
        points=EXP_LIMITS,
        attrs={"alpha": Attr(1.0, (0.3,))},
    ),
    unary(
        "selu",
        "1.0507·elu(x) with alpha 1.6733",
        lambda x: constant(x, SELU_SCALE) * _elu(x, constant(x, SELU_ALPHA)),
        ErrorFormula(
            "a few ulp of the result", lambda v: ErrorBound(FEW * finite_abs(v.y), underflow=2.0)
        ),
        Slope(
            _selu_slope,
            terms=lambda v: 2.0 * (v.x <= 0),
            kinks=lambda v: [(v.x == 0, _selu_slope(v), float(SELU_SCALE))],
        ),
        points=EXP_LIMITS,
    ),
    unary(
        "hardsigmoid",
        "relu6(x + 3) / 6",
        _hardsigmoid,
        ErrorFormula("2 ulp of 1 from −3 to 3, exact outside", lambda v: 4.0 * (np.abs(v.x) <= 3)),
        Slope(
            lambda v: _window(v, -3, 3) / constant(v.x, "6"),
            kinks=lambda v: [(_at_kink(v, -3) | _at_kink(v, 3), 0, 1 / 6)],
        ),
        points=(-3, 3),
    ),
    unary(
        "hardswish",
        "x·relu6(x + 3) / 6",
        lambda x: np.where(x < -3, 0, x * _hardsigmoid(x)),
        ErrorFormula("2 ulp of x; 0 or NaN at −inf", _hardswish_bound),
        Slope(
            lambda v: np.where(_window(v, -3, 3), v.x / 3 + 0.5, v.x >= 3),
            terms=lambda v: 1.0 * (np.abs(v.x) <= 3),
            kinks=lambda v: [(_at_kink(v, -3), 0, -0.5), (_at_kink(v, 3), 1.5, 1)],
            unjudged=lambda v: np.isinf(v.x) | gate_overflows(v),
        ),
        points=(-3, -1.5, 3),
    ),
)
