"""Arithmetic on one or two numbers, and rounding to whole numbers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from workers.model.bound import EXACT, ErrorBound
from workers.model.dtypes import Array
from workers.ops.bounds import finite_abs, out_of_range, storage
from workers.ops.op import Domain, Values
from workers.ops.pointwise import (
    DIVIDED,
    DIVISION,
    EXP_LIMITS,
    FEW,
    LIBRARY,
    NUMBERS,
    ROUNDED,
    SELECTED,
    ErrorFormula,
    Slope,
    binary,
    both_signs,
    correctly_rounded,
    unary,
)
from workers.ops.special import sigmoid

HALVES = both_signs(0.5, 1.5, 2.5, 2.0**10, 2.0**22 + 0.5, 2.0**23, 2.0**31, 2.0**52, 2.0**63)
"""Ties, the last values with a fraction, and the ends of the integer types."""

_ZERO = Slope(lambda v: 0.0, exact=True)
_ONE = Slope(lambda v: 1.0, exact=True)
_MINUS_ONE = Slope(lambda v: -1.0, exact=True)
_to_whole = partial(unary, bound=SELECTED, slope=_ZERO, points=HALVES)
_division = partial(binary, kinds=NUMBERS, domains={"b": Domain(divisor=True, points=(-1, 2, 3))})


def _floor_divide(a: Array, b: Array) -> Array:
    return np.floor(a / b) if "f" in a.dtype.kind + b.dtype.kind else a // b


def _floor_divide_bound(v: Values) -> ErrorBound:
    """Python floors the exact quotient and C code the rounded one: 1 // 0.1 is 9 or 10."""
    if v.y.dtype.kind != "f":
        return EXACT
    quotient, unit = v.a / v.b, v.compute.unit
    size = finite_abs(quotient)
    slack = np.where(quotient == v.y, size * (size > 1 / (8 * unit)), size) * 4 * unit
    low, high = np.floor(quotient - slack), np.floor(quotient + slack)
    if v.compute.size == 8:  # The reference's quotient may itself have been rounded to a whole.
        doubtful = np.flatnonzero((quotient == v.y) & (size > 0))
        low[doubtful] -= np.fmod(v.a[doubtful], v.b[doubtful]) != 0
    vanishing = (size < v.compute.tiny) & (v.a != 0) & (np.signbit(v.a) != np.signbit(v.b))
    between = np.where(vanishing, -1, low), np.where(vanishing, 0, high)
    unjudged = _rest_is_flushed(v) | _reciprocal_is_flushed(v)
    return ErrorBound(underflow=0.0, between=between, nan_allowed=np.isinf(v.a), unjudged=unjudged)


def _reciprocal_is_flushed(v: Values) -> Array | bool:
    """Marks divisors so large that 1 / b is subnormal, if the kernel flushes subnormals."""
    return v.flushes and finite_abs(v.b) * v.compute.tiny > 1


def _division_bound(v: Values) -> ErrorBound:
    bound = ErrorBound(DIVISION * finite_abs(v.y))
    if (flushed := _reciprocal_is_flushed(v)) is False:
        return bound
    underflow = 1 + finite_abs(v.a) * flushed
    return replace(bound, underflow=underflow, nan_allowed=flushed & np.isinf(v.a))


def _quotient_unjudged(v: Values) -> Array:
    """Marks where an intermediate of dy·a / b², taken in any order, is out of range."""
    square = v.b * v.b
    return out_of_range(v, square, v.y, v.dy * v.a, v.dy * v.y, v.dy / square)


def _rest_is_flushed(v: Values) -> Array | bool:
    """Marks where flushing fmod(a, b) drops its sign, which decides whether to round down."""
    if not v.flushes or v.y.dtype.kind != "f":
        return False
    rest = np.abs(np.fmod(v.a, v.b))
    found: Array = (rest > 0) & (rest < storage(v).tiny)
    return found


def _remainder_bound(v: Values) -> ErrorBound:
    return replace(correctly_rounded(v), unjudged=_rest_is_flushed(v))


def _by_divisor(whole_part: Callable[[Array], Array]) -> Slope:
    """The slope of a − whole_part(a / b)·b. It jumps where the quotient is whole."""

    def near_jump(v: Values) -> Array:
        quotient = v.a / v.b
        near = np.abs(quotient - np.rint(quotient)) <= 4 * storage(v).unit * np.abs(quotient)
        jumps: Array = near | out_of_range(v, quotient) | np.isinf(v.b) | _rest_is_flushed(v)
        return jumps

    return Slope(lambda v: -whole_part(v.a / v.b), unjudged=near_jump)


def _power_exponent(v: Values) -> Array:
    """Twice |b·ln a|, since exp(b·ln a) rounds both the logarithm and the product."""
    return 2 * finite_abs(v.b * np.log(np.abs(v.a)))


def _power_unjudged(v: Values) -> Array:
    extreme = out_of_range(v, v.y, v.y / v.a, v.a) | np.isinf(v.a) | np.isinf(v.b)
    found: Array = extreme | (v.a == 0) | (v.y == 0) | (np.abs(v.b) >= 1 / storage(v).unit)
    return found


def _angle_unjudged(v: Values) -> Array:
    squares = v.a * v.a + v.b * v.b
    # A square that is flushed would still have counted in such a sum.
    drops_term = v.flushes & (squares < v.compute.tiny / v.compute.unit)
    found: Array = out_of_range(v, squares, v.dy * v.a, v.dy * v.b) | drops_term
    return found


def _hypot_bound(v: Values) -> ErrorBound:
    """C's hypot(inf, NaN) is inf, but NaN is accepted too."""
    return ErrorBound(FEW * finite_abs(v.y), nan_allowed=np.isnan(v.a) | np.isnan(v.b))


def _logaddexp_bound(v: Values) -> Array:
    larger = np.maximum(v.a, v.b)
    added = finite_abs(v.y - larger)
    bound: Array = FEW * finite_abs(larger) + (FEW + 3 * finite_abs(v.a - v.b)) * added
    return bound


def _share(own: str, other: str) -> Slope:
    """The slope of logaddexp. As exp(a − y), its relative error is the absolute error of y."""
    return Slope(
        lambda v: sigmoid(getattr(v, own) - getattr(v, other)),
        terms=lambda v: 1 + np.abs(v.y),
        unjudged=lambda v: np.isinf(v.y),
    )


OPS = (
    unary(
        "abs",
        "|x|",
        np.abs,
        SELECTED,
        Slope(lambda v: np.sign(v.x), kinks=lambda v: [(v.x == 0, -1, 1)], exact=True),
        kinds=NUMBERS,
    ),
    unary("neg", "−x", np.negative, SELECTED, _MINUS_ONE, kinds=NUMBERS),
    unary(
        "sign",
        "−1, 0 or 1",
        lambda x: np.where(x != x, 0, np.sign(x)),
        ErrorFormula(
            "exact; 0 or NaN at NaN", lambda v: ErrorBound(underflow=0.0, nan_allowed=v.x != v.x)
        ),
        _ZERO,
        kinds=NUMBERS,
    ),
    unary("square", "x²", np.square, ROUNDED, Slope(lambda v: 2 * v.x), kinds=NUMBERS),
    _to_whole("floor", "the largest whole number up to x", np.floor),
    _to_whole("ceil", "the smallest whole number from x on", np.ceil),
    _to_whole("trunc", "x without its fraction", np.trunc),
    _to_whole("round", "the nearest whole number; ties go to the even one", np.rint),
    binary("add", "a + b", np.add, ROUNDED, _ONE, _ONE, kinds=NUMBERS),
    binary("sub", "a − b", np.subtract, ROUNDED, _ONE, _MINUS_ONE, kinds=NUMBERS),
    binary(
        "mul",
        "a·b",
        np.multiply,
        ROUNDED,
        Slope(lambda v: v.b, exact=True),
        Slope(lambda v: v.a, exact=True),
        kinds=NUMBERS,
    ),
    binary(
        "div",
        "a / b",
        np.divide,
        ErrorFormula(DIVIDED.text, _division_bound),
        Slope(lambda v: 1 / v.b),
        Slope(lambda v: -v.y / v.b, unjudged=_quotient_unjudged),
    ),
    _division(
        "floor_divide",
        "a / b, rounded down",
        _floor_divide,
        ErrorFormula(
            "exact; the floor of a float quotient as rounded is right too", _floor_divide_bound
        ),
        _ZERO,
        _ZERO,
    ),
    _division(
        "remainder",
        "a − floor(a / b)·b, which has the sign of b",
        np.remainder,
        ErrorFormula(ROUNDED.text, _remainder_bound),
        _ONE,
        _by_divisor(np.floor),
    ),
    _division(
        "fmod",
        "a − trunc(a / b)·b, which has the sign of a",
        np.fmod,
        SELECTED,
        _ONE,
        _by_divisor(np.trunc),
    ),
    binary(
        "pow",
        "a to the power b, with the special values of C's pow",
        np.power,
        ErrorFormula(
            "a few ulp of the result, and 2|b·ln a| more",
            lambda v: (FEW + 2 * _power_exponent(v)) * finite_abs(v.y),
        ),
        Slope(
            lambda v: v.b * v.y / v.a,
            # b − 1 is rounded before it becomes an exponent.
            terms=lambda v: v.b * v.y / v.a * (1 + (1 + np.abs(v.b)) * np.abs(np.log(np.abs(v.a)))),
            unjudged=_power_unjudged,
        ),
        Slope(lambda v: v.y * np.log(v.a), exponent=_power_exponent, unjudged=_power_unjudged),
        domains={"b": Domain(points=both_signs(0.5, 2, 3))},
    ),
    binary(
        "atan2",
        "the angle of the point (b, a)",
        np.arctan2,
        LIBRARY,
        Slope(lambda v: v.b / (v.a * v.a + v.b * v.b), unjudged=_angle_unjudged),
        Slope(lambda v: -v.a / (v.a * v.a + v.b * v.b), unjudged=_angle_unjudged),
    ),
    binary(
        "hypot",
        "√(a² + b²), without overflow or underflow in the squares",
        np.hypot,
        ErrorFormula(LIBRARY.text, _hypot_bound),
        Slope(lambda v: v.a / v.y, unjudged=lambda v: out_of_range(v, v.y, v.dy * v.a)),
        Slope(lambda v: v.b / v.y, unjudged=lambda v: out_of_range(v, v.y, v.dy * v.b)),
    ),
    binary(
        "logaddexp",
        "ln(exp(a) + exp(b))",
        np.logaddexp,
        ErrorFormula("a few ulp of max(a, b) and of what is added to it", _logaddexp_bound),
        _share("a", "b"),
        _share("b", "a"),
        domains=dict.fromkeys("ab", Domain(points=EXP_LIMITS)),
    ),
)
