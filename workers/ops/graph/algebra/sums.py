"""Sums in any order: reductions, scans, pools, scatters, matrix products and convolutions.

Each is given as a function of arrays, and the same function carries the errors. Accumulators have
the compute type.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workers.model.dtypes import TF32, Array
from workers.ops.bounds import finite_abs
from workers.ops.bounds.inexact import STEP
from workers.ops.graph.algebra.arithmetic import divide, step
from workers.ops.graph.algebra.bounded import (
    REACH,
    ROUNDING_SD,
    Bounded,
    Errors,
    combined,
    exact,
    greatest,
    model,
    spread,
)
from workers.system.fusion import fused

LONGEST_CHAIN = 2**16
"""The most additions in a row that may all round the same way. Longer sums must be split."""
COMMON_SHARE = 1 / 16
"""The share of its terms' errors that adds up linearly: 16-bit values repeat, and round alike."""

Axes = tuple[int, ...]


def common_share() -> float:
    return COMMON_SHARE if model().independent else 1.0


def _accumulation(total: Array, magnitude: Array, squares: Array, count: Any) -> Errors:
    """The errors of the additions, for terms with this sum, Σ|terms| and Σterms²."""
    context = model()
    about = context.compute.unit, context.compute.tiny, bool(context.independent)
    return _of_additions(total, magnitude, squares, count, *about)


@fused
def _of_additions(
    total: Array,
    magnitude: Array,
    squares: Array,
    count: Any,
    unit: float,
    tiny: float,
    independent: bool,
) -> Errors:
    # Equal terms, or a truncating matrix unit, make the roundings of a running sum agree.
    bias = total * (np.minimum(count, LONGEST_CHAIN) * (unit / REACH))
    # The last part is for terms that are grouped by sign, whose partial sums exceed the total.
    variance = (count / 4 * (unit * unit)) * (squares + total * total) + bias * bias
    grouped = np.sqrt(count) / 16 if independent else np.maximum(count / 4, 1)
    underflow = np.minimum(magnitude, count * tiny)
    variance = variance + np.square(magnitude * unit) * (grouped + 1) + underflow * underflow
    return Errors((count + STEP) * unit * magnitude + underflow, variance, bias)


def _carried(
    errors: Errors, signed: Callable[[Array], Array], sizes: Any, squared: Any = None
) -> Errors:
    """Errors through a linear map, given also with its weights' sizes and their squares."""
    drift = signed(errors.drift)
    common = signed(np.sqrt(errors.variance)) * common_share()
    variance = np.maximum((squared or sizes)(errors.variance), drift * drift) + common * common
    return Errors(sizes(errors.worst), variance, drift)


def _tamed(x: Bounded) -> Bounded:
    """x with 0 in place of all that is huge, not finite or unknown."""
    wild = ~(x.abs < model().huge) | ~np.isfinite(x.worst)
    errors = x.errors and x.errors.each(lambda part: np.where(wild, 0, part))
    return Bounded(np.where(wild, 0, x.real), errors, x.held)


def _is_tame(x: Bounded) -> bool:
    return x.is_ordinary and (x.errors is None or bool(greatest(x.worst) < math.inf))


def summed(add_up: Callable[[Array], Array], x: Bounded, count: Any, weight: float = 1) -> Bounded:
    """A linear map with weights from 0 to `weight`, of up to `count` terms for each result."""
    result = exact(add_up(x.value.astype(np.int64) if x.value.dtype == bool else x.value))
    tame = x if _is_tame(x) else _tamed(x)
    total = result.real if tame is x else add_up(tame.real)

    def squared(part: Array) -> Array:
        return add_up(part) if weight == 1 else add_up(part) * weight

    own = _accumulation(total, add_up(tame.abs), squared(np.square(tame.real)), count)
    errors = tame.errors and _carried(tame.errors, add_up, add_up, squared)
    if result.is_float:
        result = result.with_errors(own.plus(errors).capped())
    else:
        result = result.with_errors(errors)
        result.if_scaled = spread(np.sqrt(own.variance), result.shape)
    if tame is x:
        return result
    finite = np.isfinite(result.real)
    result = result.with_errors(result.all_errors.each(lambda part: np.where(finite, part, 0)))
    is_huge = add_up((finite_abs(x.real) > model().huge) * 1.0) > 0
    is_unknown = add_up(~np.isfinite(x.worst) * 1.0) > 0
    is_stray = ~finite & (add_up(~np.isfinite(x.real) * 1.0) == 0)
    return result.unknown_at(is_unknown | (is_huge & finite) | is_stray)


def count_of(x: Bounded, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def total(x: Bounded, axes: Axes) -> Bounded:
    """Sums, keeping the axes."""
    count = count_of(x, axes)
    model().require_within_rows(count)
    if count == 1 and x.value.dtype != bool:
        return x
    result = summed(lambda part: np.add.reduce(part, axes, keepdims=True), x, count)
    result.terms = count
    if count < 256 or not result.is_float or result.errors is None or not x.is_ordinary:
        return result
    # A sum in the natural order rounds each of these partial sums, which may dwarf the total.
    lines = np.moveaxis(x.real, axes, range(-len(axes), 0)).reshape(-1, count)
    partial = np.cumsum(lines, 1)
    sd = np.sqrt(np.einsum("ij,ij->i", partial, partial)).reshape(result.shape)
    sd *= ROUNDING_SD * model().compute.unit
    return result.plus_errors(Errors(REACH / 2 * sd, sd * sd, np.zeros(())))


def mean(x: Bounded, axes: Axes) -> Bounded:
    return divide(total(x, axes), exact(float(count_of(x, axes))))


def cumulative_sum(x: Bounded, axis: int) -> Bounded:
    if not x.shape:
        return x
    count = np.arange(1.0, x.shape[axis] + 1).reshape((-1,) + (1,) * (x.value.ndim - 1 - axis))
    result = summed(lambda part: np.cumsum(part, axis), x, count)
    if not result.is_float or result.errors is None:
        return result
    partial = finite_abs(result.real)
    sd = np.sqrt(np.cumsum(partial * partial, axis)) * (ROUNDING_SD * model().compute.unit)
    return result.plus_errors(Errors(REACH / 2 * sd, sd * sd, np.zeros(())))


def multiplied(x: Bounded, axes: Axes, running: bool) -> Bounded:
    """A product along the axes, or the running product along one. Relative errors add up."""

    def over(operation: np.ufunc, part: Array) -> Any:
        if running:
            return operation.accumulate(part, axes[0]) if axes else part
        return operation.reduce(part, axes, keepdims=True)

    value, context = over(np.multiply, x.value), model()
    if not x.is_float:
        return exact(value).unknown_at(over(np.add, x.worst) != 0)
    size, count = np.abs(np.asarray(value, np.float64)), over(np.add, np.ones(x.shape))
    most = over(np.multiply, np.maximum(x.abs + x.worst, 1))
    worst = np.where(size < 1e-30 * most, context.compute.tiny * most, 0)
    if x.errors:
        grown = size * np.expm1(over(np.add, np.log1p(x.worst / x.abs)))
        worst = worst + np.where(size > 0, grown, over(np.multiply, x.abs + x.worst))
    errors = Errors(worst, np.square(worst * ROUNDING_SD), np.copysign(worst / REACH, value))
    return step(value, [errors], STEP * count).unknown_at(~(most < context.compute.largest / 4))


def as_operand(x: Bounded) -> Bounded:
    """Matrix units take narrow operands. They cut float32 down to tf32 without rounding it."""
    context = model()
    if not x.is_float:
        return x
    return x.rounded(context.storage).rounded(context.operands, 1 + (context.operands is TF32))


def product(
    combine: Callable[[Array, Array], Array], a: Bounded, b: Bounded, count: int
) -> Bounded:
    """A function that is linear in both operands, and sums up to `count` products."""
    model().require_within_rows(count)
    values = [x.value.astype(np.int64) if x.value.dtype == bool else x.value for x in (a, b)]
    result = exact(combine(*values))
    rounded = as_operand(a), as_operand(b)
    is_tame = all(map(_is_tame, rounded))
    left, right = rounded if is_tame else map(_tamed, rounded)
    total = result.real if is_tame else combine(left.real, right.real)
    left_squares, right_squares = left.abs * left.abs, right.abs * right.abs
    squares = combine(left_squares, right_squares)
    own = _accumulation(total, combine(left.abs, right.abs), squares, count + 1)
    parts = []
    if left.errors:
        reach, wider = right.abs, right_squares
        if right.errors:
            reach, wider = reach + right.worst, wider + right.errors.variance
        parts.append(
            _carried(
                left.errors,
                lambda part: combine(part, right.real),
                lambda part: combine(part, reach),
                lambda part: combine(part, wider),
            )
        )
    if right.errors:
        parts.append(
            _carried(
                right.errors,
                lambda part: combine(left.real, part),
                lambda part: combine(left.abs, part),
                lambda part: combine(left_squares, part),
            )
        )
    errors = combined([*parts, own if result.is_float else None])
    result = result.with_errors(errors and errors.capped())
    result.terms = count
    pending = 0.0 if result.is_float else own.variance
    if (narrow := model().storage or model().operands) and not (left.errors and right.errors):
        pending = pending + (ROUNDING_SD * narrow.unit) ** 2 * np.maximum(squares, total * total)
    if np.ndim(pending):
        result.if_scaled = np.sqrt(pending)
    if is_tame and result.is_ordinary:
        return result
    return _with_wild_operands(combine, result, *rounded)


def _with_wild_operands(
    combine: Callable[[Array, Array], Array], result: Bounded, a: Bounded, b: Bounded
) -> Bounded:
    """NaN is certain if it meets a factor that is not 0. What else is not ordinary is unknown."""

    def reaches(test: Callable[[Bounded], Array], other: Callable[[Bounded], Array]) -> Array:
        hits = combine(test(a) * 1.0, other(b) * 1.0) + combine(other(a) * 1.0, test(b) * 1.0)
        return np.asarray(hits > 0)

    huge, finite = model().huge, np.isfinite(result.real)
    is_certain = reaches(
        lambda x: np.isnan(x.real) & (x.worst == 0),
        lambda x: ~(x.abs <= np.fmax(x.worst, 1 / huge)),
    )
    is_touched = reaches(lambda x: ~(x.abs < huge) | ~np.isfinite(x.worst), lambda x: x.abs != -1)
    result = result.with_errors(result.all_errors.each(lambda part: np.where(finite, part, 0)))
    return result.unknown_at(np.where(finite, is_touched, ~is_certain))


def matmul(a: Bounded, b: Bounded) -> Bounded:
    return product(lambda x, y: np.asarray(x @ y), a, b, a.shape[-1])
