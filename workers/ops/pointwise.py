"""Declares an elementwise op from its reference, its error bound and its derivatives.

A gradient is dy·slope, and its bound is derived from the `Slope`. Frameworks differentiate by
different formulas, so a slope declares the worst of the usual ones: what cancels, what is
exponentiated, and where an intermediate leaves its range.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from workers.model.bound import EXACT, ErrorBound
from workers.model.dtypes import Array, Kind
from workers.ops.bounds import finite_abs, overflows, storage
from workers.ops.op import Domain, Op, Values

FEW = 12.0
"""'A few ulp' in units of u, 1 or 2 to an ulp. Vector libraries promise 3.5 to 5 ulp."""
DIVISION = 6.0
"""Units of u for a quotient, which may be a product with an approximate reciprocal."""
STORED_STEPS = 5.0
"""Roundings to 16 bits in a gradient that autodiff puts together, as in dy·(1 + y·y)."""

NUMBERS: tuple[Kind, ...] = ("float", "int")
ANY_KIND: tuple[Kind, ...] = ("float", "int", "bool")

Formula = Callable[[Values], Any]
Kink = tuple[Array, Array | float, Array | float]
"""A mask of where the slope jumps, and the slopes on the two sides."""


@dataclass(frozen=True)
class ErrorFormula:
    """An error bound, and the same in words."""

    text: str
    error: Callable[[Values], ErrorBound | Array]


@dataclass(frozen=True)
class Slope:
    """The derivative with respect to one input. A NaN or infinite gradient is not judged."""

    value: Formula
    terms: Formula | None = None
    """The largest term of a usual formula that cancels. The error is relative to it."""
    stored_terms: Formula | None = None
    """The same for terms that may be rounded to 16 bits, if those must be smaller."""
    exponent: Formula | None = None
    """The argument of an `exp` in a usual formula, whose rounding the result magnifies."""
    kinks: Callable[[Values], Iterable[Kink]] | None = None
    unjudged: Formula | None = None
    exact: bool = False
    """Whether the slope needs no rounding, so the gradient is one correctly rounded product."""


def gate_overflows(v: Values) -> Array:
    """Marks where dy·x may overflow: autodiff of x·gate(x) forms it even if the slope is 0."""
    return overflows(storage(v), 2 * v.dy * v.x)


def exp_ulps(exponent: Array) -> Array:
    """Units of u for exp(x). As exp2(x·log2e) it rounds its argument, which costs |x| ulp."""
    ulps: Array = FEW + 2 * finite_abs(exponent)
    return ulps


def correctly_rounded(v: Values, name: str = "y") -> ErrorBound:
    """The bound of one IEEE operation, with a second rounding allowed where types are mixed."""
    output = v.dtypes[name]
    if output.kind != "float":
        return EXACT
    mixed = any(dtype not in (output, v.compute) and dtype.size > 1 for dtype in v.dtypes.values())
    narrowed = any(dtype.digits > output.digits for dtype in v.dtypes.values())
    if output is not v.compute and (mixed or narrowed or v.compute.digits < output.digits):
        return ErrorBound(finite_abs(getattr(v, name)))  # Rounded to the compute type first.
    # Long double is too short to tell a float64 tie from a value next to one.
    return ErrorBound(underflow=0.0, ties_to_even=output.size < 8)


SELECTED = ErrorFormula("exact", lambda v: EXACT)
ROUNDED = ErrorFormula("correctly rounded; integers wrap", correctly_rounded)
DIVIDED = ErrorFormula(
    "3 ulp, as a product with the reciprocal may lose", lambda v: DIVISION * finite_abs(v.y)
)
LIBRARY = ErrorFormula("a few ulp of the result", lambda v: FEW * finite_abs(v.y))


def exponential(exponent: Formula, text: str = "|x|") -> ErrorFormula:
    return ErrorFormula(
        f"a few ulp of the result, and {text} more",
        lambda v: exp_ulps(exponent(v)) * finite_abs(v.y),
    )


def pointwise(
    name: str,
    signature: str,
    summary: str,
    reference: Callable[..., Any],
    bound: ErrorFormula,
    slopes: Mapping[str, Slope] | None = None,
    **more: Any,
) -> Op:
    """Declares an op. `slopes` has each differentiable input, and `more` are fields of `Op`."""
    more |= {"reference": reference, "error": bound.error, "bound": bound.text}
    if slopes:
        more["differentiable"] = tuple(slopes)
        more["gradient"] = lambda v: tuple(v.dy * slope.value(v) for slope in slopes.values())
        more["gradient_error"] = partial(_gradient_bounds, slopes)
    return Op(name=name, signature=signature, summary=summary, **more)


def unary(
    name: str,
    summary: str,
    reference: Callable[..., Any],
    bound: ErrorFormula,
    slope: Slope | None = None,
    points: Iterable[float] = (),
    **more: Any,
) -> Op:
    """Declares `x -> y`, with kinks or thresholds at `points`. The domain is every float."""
    more.setdefault("domains", {"x": Domain(points=tuple(points))})
    slopes = {"x": slope} if slope else None
    return pointwise(name, "x -> y", summary, reference, bound, slopes, **more)


def binary(
    name: str,
    summary: str,
    reference: Callable[..., Any],
    bound: ErrorFormula,
    *slopes: Slope,
    **more: Any,
) -> Op:
    by_input = dict(zip("ab", slopes, strict=False))
    return pointwise(name, "a, b -> y", summary, reference, bound, by_input, **more)


def both_signs(*points: float) -> tuple[float, ...]:
    return (*points, *(-point for point in points))


EXP_LIMITS = both_signs(11.0899, 17.0, 87.3365, 88.7228, 103.972, 708.396, 709.783, 745.133)
"""Where exp overflows, turns subnormal and vanishes in each type, and where 1 + exp(-x) is 1."""


def _gradient_bounds(slopes: Mapping[str, Slope], v: Values) -> tuple[ErrorBound, ...]:
    undefined = np.isnan(v.y)
    for name in slopes:
        undefined = undefined | np.isnan(getattr(v, name))
    return tuple(_gradient_bound(v, f"d{name}", slope, undefined) for name, slope in slopes.items())


def _gradient_bound(v: Values, name: str, slope: Slope, undefined: Array) -> ErrorBound:
    gradient = getattr(v, name)
    unjudged = undefined | ~np.isfinite(gradient)
    if slope.unjudged:
        unjudged = unjudged | slope.unjudged(v)
    between = _subgradients(gradient, v.dy, slope.kinks(v)) if slope.kinks else None
    if slope.exact:
        rounded = correctly_rounded(v, name)
        return ErrorBound(rounded.scale, rounded.underflow, unjudged=unjudged, between=between)

    upstream, size, narrowest = np.abs(v.dy), finite_abs(gradient), storage(v)
    terms = np.maximum(size, upstream * finite_abs(slope.terms(v))) if slope.terms else size
    stored = np.maximum(size, upstream * slope.stored_terms(v)) if slope.stored_terms else terms
    exponent = finite_abs(slope.exponent(v)) if slope.exponent else 0.0
    near_overflow = size > np.minimum(upstream, 1) * (narrowest.largest / 4)
    # A tiny dy underflows in its first product, as in -0.5·dy, before the rest of the slope.
    steepness = size / np.maximum(upstream, v.dtypes["dy"].smallest_subnormal)
    underflows = 1 + upstream + steepness
    return ErrorBound(
        scale=2 * FEW * terms + 4 * exponent * size,  # Many slopes square a library's result.
        # An exp that underflows is often multiplied by its own argument, as in silu.
        underflow=underflows + (1 + exponent) * upstream,
        stored=STORED_STEPS * (stored + underflows * narrowest.tiny) + exponent * size,
        unjudged=unjudged | near_overflow,
        between=between,
    )


def _subgradients(gradient: Array, upstream: Array, kinks: Iterable[Kink]) -> tuple[Array, Array]:
    """The range of right gradients: at a kink, dy times anything between the two slopes."""
    low = high = gradient
    for at, left, right in kinks:
        if at.any():
            ends = upstream * left, upstream * right
            low = np.where(at, np.minimum(low, np.minimum(*ends)), low)
            high = np.where(at, np.maximum(high, np.maximum(*ends)), high)
    return low, high
