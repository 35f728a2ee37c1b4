"""Declares an op that works element by element, from its formula, its bound and its slopes."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from workers.model.bound import EXACT, ErrorBound
from workers.model.dtypes import Array, Dtype, Kind
from workers.ops.op import Domain, Op, Values
from workers.ops.summation import finite_size

FEW = 12.0
"""'A few ulp' in units of u, of which an ulp is one to two. Vector libraries promise 3.5 to 5."""
DIVISION = 6.0
STORED_STEPS = 5.0
"""Roundings to 16 bits in a gradient that autodiff puts together, as in dy·(1 + y·y)."""

NUMBERS: tuple[Kind, ...] = ("float", "int")
ANY_KIND: tuple[Kind, ...] = ("float", "int", "bool")

Formula = Callable[[Values], Any]
Kink = tuple[Array, Array | float, Array | float]
"""Where it is, and the slopes on its two sides."""


@dataclass(frozen=True)
class ErrorFormula:
    """An error scale, and the same in words."""

    text: str
    loss: Callable[[Values], ErrorBound | Array]


@dataclass(frozen=True)
class Slope:
    """The derivative by one input. Where it is NaN or infinite, the gradient is not judged."""

    value: Formula
    terms: Formula | None = None
    """The largest term, where its usual formulas cancel."""
    exponent: Formula | None = None
    """What its usual formulas take `exp` of."""
    kinks: Callable[[Values], Iterable[Kink]] | None = None
    unjudged: Formula | None = None
    exact: bool = False
    """It is known without rounding, so the gradient is one correctly rounded product."""


FLAT = Slope(lambda v: 0.0, exact=True)


def storage(v: Values) -> Dtype:
    """The narrowest float type that an intermediate may be kept in."""
    floats = (dtype for dtype in v.dtypes.values() if dtype.kind == "float")
    return min((v.compute, *floats), key=lambda dtype: dtype.digits)


def overflows(dtype: Dtype, intermediate: Array) -> Array:
    size = np.abs(intermediate)
    beyond: Array = (size > dtype.largest * (1 - 4 * dtype.unit)) & (size < math.inf)
    return beyond


def out_of_range(v: Values, *intermediates: Array) -> Array:
    """Where one of them is neither zero nor a normal number of the storage type."""
    dtype, found = storage(v), np.zeros((), bool)
    for size in map(np.abs, intermediates):
        found = found | (size > dtype.largest / 4) | ((size < dtype.tiny * 4) & (size > 0))
    return found


def gate_overflows(v: Values) -> Array:
    """Autodiff of x·gate(x) forms dy·x, before a slope of 0 could tame it."""
    return overflows(storage(v), 2 * v.dy * v.x)


def exp_ulps(exponent: Array) -> Array:
    """`exp2(x·log2e)` rounds its argument, which costs the result |x| ulp."""
    ulps: Array = FEW + 2 * finite_size(exponent)
    return ulps


def correctly_rounded(v: Values, name: str = "y") -> ErrorBound:
    output = v.dtypes[name]
    if output.kind != "float":
        return EXACT
    mixed = any(dtype not in (output, v.compute) and dtype.size > 1 for dtype in v.dtypes.values())
    narrowed = any(dtype.digits > output.digits for dtype in v.dtypes.values())
    if output is not v.compute and (mixed or narrowed or v.compute.digits < output.digits):
        return ErrorBound(finite_size(getattr(v, name)))  # Rounded to the compute type first.
    # Long double is too short to tell a float64 tie from a value next to one.
    return ErrorBound(underflow=0.0, ties_to_even=output.size < 8)


def relative(ulps: float) -> Callable[[Values], Array]:
    return lambda v: ulps * finite_size(v.y)


SELECTED = ErrorFormula("exact", lambda v: EXACT)
ROUNDED = ErrorFormula("correctly rounded; integers wrap", correctly_rounded)
DIVIDED = ErrorFormula("3 ulp, as a product with the reciprocal may lose", relative(DIVISION))
LIBRARY = ErrorFormula("a few ulp of the result", relative(FEW))


def exponential(exponent: Formula, text: str = "|x|") -> ErrorFormula:
    return ErrorFormula(
        f"a few ulp of the result, and {text} more",
        lambda v: exp_ulps(exponent(v)) * finite_size(v.y),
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
    """`slopes` has an entry for each differentiable input, and `more` are fields of `Op`."""
    if slopes:
        more["differentiable"] = tuple(slopes)
        more["gradient"] = partial(_gradients, slopes)
        more["gradient_error"] = partial(_gradient_losses, slopes)
    return Op(
        name=name,
        signature=signature,
        summary=summary,
        reference=reference,
        error=bound.loss,
        bound=bound.text,
        **more,
    )


def unary(
    name: str,
    summary: str,
    reference: Callable[..., Any],
    bound: ErrorFormula,
    slope: Slope | None = None,
    points: Iterable[float] = (),
    **more: Any,
) -> Op:
    """`points` are its kinks and thresholds. Every x is in its domain: NaN is a result too."""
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


def _gradients(slopes: Mapping[str, Slope], v: Values) -> Array | tuple[Array, ...]:
    gradients = tuple(v.dy * slope.value(v) for slope in slopes.values())
    return gradients if len(gradients) > 1 else gradients[0]


def _gradient_losses(slopes: Mapping[str, Slope], v: Values) -> tuple[ErrorBound, ...]:
    undefined = np.isnan(v.y)
    for name in slopes:
        undefined = undefined | np.isnan(getattr(v, name))
    return tuple(_gradient_loss(v, f"d{name}", slope, undefined) for name, slope in slopes.items())


def _gradient_loss(v: Values, name: str, slope: Slope, undefined: Array) -> ErrorBound:
    gradient = getattr(v, name)
    unjudged = undefined | ~np.isfinite(gradient)
    if slope.unjudged:
        unjudged = unjudged | slope.unjudged(v)
    between = _subgradients(gradient, v.dy, slope.kinks(v)) if slope.kinks else None
    if slope.exact:
        rounded = correctly_rounded(v, name)
        return ErrorBound(rounded.scale, rounded.underflow, unjudged=unjudged, between=between)

    upstream, size, kept_in = np.abs(v.dy), finite_size(gradient), storage(v)
    terms = np.maximum(size, upstream * finite_size(slope.terms(v))) if slope.terms else size
    exponent = finite_size(slope.exponent(v)) if slope.exponent else 0.0
    near_overflow = size > np.minimum(upstream, 1) * (kept_in.largest / 4)
    # A tiny dy underflows in its first product, as in -0.5·dy, before the rest of the slope.
    steepness = size / np.maximum(upstream, v.dtypes["dy"].smallest_subnormal)
    underflows = 1 + upstream + steepness
    return ErrorBound(
        scale=2 * FEW * terms + 4 * exponent * size,  # Many slopes square a library's result.
        # An exp that underflows is often multiplied by its own argument, as in silu.
        underflow=underflows + (1 + exponent) * upstream,
        stored=STORED_STEPS * (terms + underflows * kept_in.tiny) + exponent * size,
        unjudged=unjudged | near_overflow,
        between=between,
    )


def _subgradients(gradient: Array, upstream: Array, kinks: Iterable[Kink]) -> tuple[Array, Array]:
    low = high = gradient
    for at, left, right in kinks:
        if at.any():
            ends = upstream * left, upstream * right
            low = np.where(at, np.minimum(low, np.minimum(*ends)), low)
            high = np.where(at, np.maximum(high, np.maximum(*ends)), high)
    return low, high
