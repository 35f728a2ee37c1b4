"""The functions of one argument that a maths library has."""

import math
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import DEFAULT_PROFILE
from workers.model.dtypes import Array
from workers.ops.bounds import finite_abs, out_of_range, overflows, storage
from workers.ops.op import Values
from workers.ops.pointwise import (
    DIVIDED,
    EXP_LIMITS,
    FEW,
    LIBRARY,
    ErrorFormula,
    Slope,
    both_signs,
    exp_ulps,
    exponential,
    unary,
)
from workers.ops.special import constant, erf, erfc, reference_ulps

QUARTER_TURNS = both_signs(*(turns * math.pi / 2 for turns in (0.5, 1, 2, 3, 4, 64, 10_001)))
HYPERBOLIC_LIMITS = both_signs(9.01, 11.783, 19.06, 44.36, 88.7228, 89.416, 354.9, 709.783, 710.476)


def _ln(v: Values, base: int) -> Array:
    return np.log(constant(v.x, str(base)))


def _erf_slope(v: Values) -> Array:
    slope: Array = constant(v.x, "1.1283791670955125738962") * np.exp(-v.x * v.x)
    return slope


def _gap_to_one(v: Values) -> Array:
    """|1 − x²| without cancelling."""
    gap: Array = np.abs((1 - v.x) * (1 + v.x))
    return gap


def _over_gap(sign: int, power: float) -> Slope:
    """The slope sign / |1 − x²|^power. Near ±1, rounding x² leaves few digits of 1 − x²."""
    return Slope(
        lambda v: sign / _gap_to_one(v) ** power,
        terms=lambda v: (1 + v.x * v.x / _gap_to_one(v) / 2) / _gap_to_one(v) ** power,
        unjudged=_square_overflows,
    )


def _square_overflows(v: Values) -> Array:
    return overflows(storage(v), v.x * v.x)


def _result_overflows(v: Values) -> Array:
    """Marks where y overflows, so that a slope computed from the saved y is wrong too."""
    return overflows(storage(v), v.y)


def _defined_on(low: float, high: float, *points: float) -> dict[str, Any]:
    """`Op` fields for a function that is NaN outside an interval: `normal` inputs stay inside."""
    own = {DEFAULT_PROFILE: lambda draw: {"x": draw.rng.uniform(low, high, draw.shapes["x"])}}
    profiles = (DEFAULT_PROFILE, "special", "wide", "edges")
    return {"points": points, "profiles": profiles, "own_profiles": own}


def _logit_bound(v: Values) -> ErrorBound:
    """The bound has an absolute part, because log(x) − log1p(−x) cancels at 1/2."""
    return ErrorBound(FEW * (finite_abs(v.y) + 1), stored=2.0)


def _rsqrt_bound(v: Values) -> ErrorBound:
    size = finite_abs(v.y)
    return ErrorBound(FEW * size, stored=size)


_WITHIN_ONE = _defined_on(-1, 1, *both_signs(0.5, 1))
_EXPONENTIAL = exponential(lambda v: v.x)

OPS = (
    unary("sqrt", "√x", np.sqrt, DIVIDED, Slope(lambda v: 0.5 / v.y)),
    unary(
        "rsqrt",
        "1 / √x",
        lambda x: 1 / np.sqrt(x),
        ErrorFormula("a few ulp of the result; √x may be rounded to 16 bits", _rsqrt_bound),
        Slope(lambda v: -0.5 * v.y / v.x, terms=lambda v: v.y / v.x),
    ),
    unary(
        "reciprocal",
        "1 / x",
        lambda x: 1 / x,
        DIVIDED,
        Slope(lambda v: -v.y * v.y, unjudged=lambda v: out_of_range(v, v.x * v.x)),
    ),
    unary(
        "exp",
        "eˣ",
        np.exp,
        _EXPONENTIAL,
        Slope(lambda v: v.y, exponent=lambda v: v.x),
        points=EXP_LIMITS,
    ),
    unary(
        "exp2",
        "2ˣ",
        np.exp2,
        _EXPONENTIAL,
        Slope(lambda v: v.y * _ln(v, 2), exponent=lambda v: v.x, unjudged=_result_overflows),
        points=(16, 127, 128, 1023, 1024, -14, -24, -126, -149, -1022, -1074),
    ),
    unary(
        "expm1",
        "eˣ − 1",
        np.expm1,
        exponential(lambda v: np.maximum(v.x, 0), "above 0 |x|"),
        Slope(lambda v: np.exp(v.x), terms=lambda v: 1.0, exponent=lambda v: v.x),  # As y + 1.
        points=(*EXP_LIMITS, *both_signs(0.3466, 0.5)),
    ),
    unary("log", "ln x", np.log, LIBRARY, Slope(lambda v: 1 / v.x), points=(1, 0.7071, 1.4142)),
    unary("log2", "log₂ x", np.log2, LIBRARY, Slope(lambda v: 1 / (v.x * _ln(v, 2))), points=(1,)),
    unary(
        "log10",
        "log₁₀ x",
        np.log10,
        LIBRARY,
        Slope(
            lambda v: 1 / (v.x * _ln(v, 10)), unjudged=lambda v: out_of_range(v, v.x * _ln(v, 10))
        ),
        points=(1, 10),
    ),
    unary("log1p", "ln(1 + x)", np.log1p, LIBRARY, Slope(lambda v: 1 / (1 + v.x)), points=(-1, 0)),
    unary(
        "logit",
        "ln(x / (1 − x))",
        lambda x: np.log(x / (1 - x)),
        ErrorFormula("a few ulp of the result or of 1; the ratio may be in 16 bits", _logit_bound),
        Slope(lambda v: 1 / (v.x * (1 - v.x))),
        **_defined_on(0, 1, 0, 1e-6, 1e-3, 0.1, 0.3, 0.5, 0.65, 0.9, 0.99, 1),
    ),
    unary("sin", "sin x", np.sin, LIBRARY, Slope(lambda v: np.cos(v.x)), points=QUARTER_TURNS),
    unary("cos", "cos x", np.cos, LIBRARY, Slope(lambda v: -np.sin(v.x)), points=QUARTER_TURNS),
    unary("tan", "tan x", np.tan, LIBRARY, Slope(lambda v: 1 + v.y * v.y), points=QUARTER_TURNS),
    unary("asin", "arcsin x", np.arcsin, LIBRARY, _over_gap(1, 0.5), **_WITHIN_ONE),
    unary("acos", "arccos x", np.arccos, LIBRARY, _over_gap(-1, 0.5), **_WITHIN_ONE),
    unary(
        "atan",
        "arctan x",
        np.arctan,
        LIBRARY,
        Slope(lambda v: 1 / (1 + v.x * v.x), unjudged=_square_overflows),
        points=both_signs(0.4142, 2.4142),
    ),
    unary(
        "sinh",
        "sinh x",
        np.sinh,
        _EXPONENTIAL,
        Slope(lambda v: np.cosh(v.x), exponent=lambda v: v.x),
        points=HYPERBOLIC_LIMITS,
    ),
    unary(
        "cosh",
        "cosh x",
        np.cosh,
        _EXPONENTIAL,
        Slope(lambda v: np.sinh(v.x), exponent=lambda v: v.x),
        points=HYPERBOLIC_LIMITS,
    ),
    unary(
        "tanh",
        "tanh x",
        np.tanh,
        LIBRARY,
        Slope(lambda v: 1 / np.cosh(v.x) ** 2, terms=lambda v: 1.0),  # As 1 − y².
        points=(*HYPERBOLIC_LIMITS, *both_signs(0.625, 3, 5)),
    ),
    unary(
        "asinh",
        "arsinh x",
        np.arcsinh,
        LIBRARY,
        Slope(lambda v: 1 / np.hypot(v.x, 1), unjudged=_square_overflows),
    ),
    unary("acosh", "arcosh x", np.arccosh, LIBRARY, _over_gap(1, 0.5), **_defined_on(1, 5, 1, 2)),
    unary("atanh", "artanh x", np.arctanh, LIBRARY, _over_gap(1, 1), **_WITHIN_ONE),
    unary(
        "erf",
        "the error function",
        erf,
        ErrorFormula(LIBRARY.text, lambda v: (FEW + reference_ulps(v)) * finite_abs(v.y)),
        Slope(_erf_slope, exponent=lambda v: v.x * v.x),
        points=both_signs(0.84375, 1.25, 2.857, 3.92, 5.93),
    ),
    unary(
        "erfc",
        "1 − erf(x)",
        erfc,
        ErrorFormula(
            "a few ulp of the result, and above 0 x² more",
            lambda v: (exp_ulps(np.maximum(v.x, 0) ** 2) + reference_ulps(v)) * finite_abs(v.y),
        ),
        Slope(lambda v: -_erf_slope(v), exponent=lambda v: v.x * v.x),
        points=(*both_signs(0.84375, 1.25, 2.857), 9.19, 10.05, 26.54, 27.2),
    ),
)
