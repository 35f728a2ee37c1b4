"""The four operations, elementwise."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from workers.model.dtypes import Array
from workers.ops.bounds import is_whole
from workers.ops.bounds.inexact import STEP
from workers.ops.graph.algebra.bounded import (
    REACH,
    Bounded,
    Errors,
    combined,
    inherited,
    model,
    rounding,
    settled,
    spread,
)
from workers.system.fusion import fused

SMALL_WHOLE = 2**20
"""Exact whole numbers below this, such as positions, add and multiply exactly in any order."""


def step(value: Any, parts: Sequence[Errors | None], units: Any, size: Any = None) -> Bounded:
    """A result with inherited errors, an underflow, and units·u·size (|value| by default)."""
    result = Bounded(np.asarray(value))
    if not result.is_float or units is None:
        return result.with_errors(combined(parts))
    return result.with_errors(of_step(result.real, parts, size, *rates(units)))


def rates(units: Any) -> tuple[Any, float]:
    """The relative error of a step, and what it may lose by underflow."""
    compute = model().compute
    return units * compute.unit, compute.tiny


@fused
def of_step(y: Array, parts: Sequence[Errors | None], size: Any, rate: Any, tiny: float) -> Errors:
    magnitude = np.abs(y)
    worst = (magnitude if size is None else size) * rate
    errors = rounding(worst + np.minimum(magnitude, tiny), y)
    for part in parts:
        errors = errors.plus(part)
    return errors


def _is_exact_step(a: Bounded, b: Bounded, value: Array) -> bool:
    if a.errors or b.errors or value.dtype.kind != "f" or not value.size:
        return False
    # The first element settles it for nearly all data.
    if not float(value.flat[0]).is_integer() or not is_whole(a.real, b.real):
        return False
    return bool(np.abs(value).max() < min(SMALL_WHOLE, 1 / model().compute.unit))


def negative(x: Bounded) -> Bounded:
    errors = x.errors and Errors(x.errors.worst, x.errors.variance, -x.errors.drift)
    result = Bounded(np.asarray(-x.value), errors, x.held, x.if_scaled, None, x.terms)
    result.is_ordinary = x.is_ordinary
    return result if x.is_ordinary else settled(result, (x,))


def _as_first_term(x: Bounded, terms: int) -> Errors:
    """The errors of an accumulator that starts at x, as at a bias."""
    size = x.abs * model().compute.unit
    sd = size * max(math.sqrt(terms) / 2, 0 if model().independent else terms / REACH)
    return Errors(np.minimum(size * terms, REACH * sd), sd * sd, np.zeros(()))


@fused
def _of_sum(y: Array, a: Array, b: Array, parts: Sequence[Errors], *own: Any) -> Errors:
    return of_step(y, parts, np.abs(a) + np.abs(b), *own)


def add(a: Bounded, b: Bounded) -> Bounded:
    """The rounding is charged on |a| + |b|, so it covers other ways to bracket or scale a sum."""
    value = np.asarray(a.value + b.value)
    parts = [each for x in (a, b) if (each := inherited(x, value.shape))]
    if value.dtype.kind == "f":
        parts += [_as_first_term(x, other.terms) for x, other in ((a, b), (b, a)) if other.terms]
    result = Bounded(value)
    if result.is_float and not _is_exact_step(a, b, value):
        result = result.with_errors(_of_sum(result.real, a.real, b.real, parts, *rates(STEP)))
    else:
        result = result.with_errors(combined(parts))
    result.terms = max(a.terms, b.terms)
    pending = [each.if_scaled for each in (a, b) if each.if_scaled is not None]
    if value.dtype.kind == "i":
        pending.append((a.abs + b.abs) * model().compute.unit)
    if pending:
        result.if_scaled = spread(sum(pending), value.shape)
    result = settled(result, (a, b))
    if a.is_ordinary or b.is_ordinary:
        return result
    huge = model().huge
    return result.unknown_at((a.abs > huge) & (b.abs > huge) & (a.real * b.real < 0))


def subtract(a: Bounded, b: Bounded) -> Bounded:
    return add(a, Bounded(-b.value.astype(np.int64)) if b.value.dtype == bool else negative(b))


def scaled_early(x: Bounded) -> Bounded:
    """Charges a sum for a kernel that scales its terms instead of the total."""
    if x.if_scaled is None:
        return x
    sd = x.if_scaled
    result = x.plus_errors(Errors(REACH / 2 * sd, sd * sd, np.zeros(x.shape)))
    result.if_scaled = None
    return result


def _is_power_of_two(x: Bounded) -> bool:
    return x.errors is None and x.value.size == 1 and abs(math.frexp(x.real.item())[0]) == 0.5


def _from_factors(
    a: Array, b: Array, of_a: Errors | None, of_b: Errors | None, is_square: bool
) -> list[Errors | None]:
    if is_square:
        parts = [of_a and of_a.times(2 * a)]
    else:
        parts = [of_a and of_a.times(b), of_b and of_b.times(a)]
    if of_a and of_b:
        both = of_a.worst * of_b.worst
        variance = np.maximum(of_a.variance * of_b.variance, np.square(both / REACH))
        first = parts[0]
        assert first is not None
        parts[0] = Errors(first.worst + both, first.variance + variance, first.drift)
    return parts


@fused
def _of_product(y: Array, factors: Sequence[Any], *own: Any) -> Errors:
    return of_step(y, _from_factors(*factors), None, *own)


def multiply(a: Bounded, b: Bounded) -> Bounded:
    value, is_square = np.asarray(a.value * b.value), a is b
    if value.dtype.kind == "f" and not is_square:
        a, b = scaled_early(a), scaled_early(b)
    factors = a.real, b.real, inherited(a, value.shape), inherited(b, value.shape), is_square
    result = Bounded(value)
    if result.is_float and not _is_exact_step(a, b, value):
        units = 0 if _is_power_of_two(a) or _is_power_of_two(b) else STEP
        result = result.with_errors(_of_product(result.real, factors, *rates(units)))
    else:
        result = result.with_errors(combined(_from_factors(*factors)))
    if a.is_ordinary and b.is_ordinary and result.is_ordinary:
        return result
    # A mask of zeros and ones may be multiplied by the type's lowest value.
    is_mask = any(each.value.size == 1 and each.abs.item() < np.inf for each in (a, b))
    zeroed = ((a.real == 0) & (a.worst == 0)) | ((b.real == 0) & (b.worst == 0))
    kept = settled(result, (a, b), masks=True)
    fell = (kept.abs < model().huge) & ~(np.maximum(a.abs, b.abs) < model().huge)
    # A kernel may skip what the reference multiplies by zero, NaN included.
    return kept.unknown_at(np.where(zeroed, np.isnan(value) | (fell & (not is_mask)), fell))


@fused
def _of_quotient(
    y: Array, value: Array, inverse: Array, of_a: Errors | None, of_b: Errors | None, *own: Any
) -> Errors:
    parts = [of_a and of_a.times(inverse), of_b and of_b.times(value * -inverse)]
    if value.dtype != np.float64:
        parts = [part and part.each(lambda each: np.asarray(each, np.float64)) for part in parts]
    return of_step(y, parts, None, *own)


def divide(a: Bounded, b: Bounded) -> Bounded:
    value, huge = np.asarray(np.true_divide(a.value, b.value)), model().huge
    a = scaled_early(a)
    of_a, of_b = inherited(a, value.shape), inherited(b, value.shape)
    least = b.abs if of_b is None else b.abs - of_b.worst
    inverse, own = np.copysign(1 / least, b.real), rates(0 if _is_power_of_two(b) else 2 * STEP)
    result = Bounded(value)
    result = result.with_errors(_of_quotient(result.real, value, inverse, of_a, of_b, *own))
    if not b.is_ordinary:  # A divisor that overflows gives 0, as in 1 / (1 + exp(−x)).
        lost = np.where(b.real > huge, result.abs, 0)
        result = result.plus_errors(rounding(lost, value))
        b = Bounded(np.where((b.real > huge) & (b.real < np.inf), 1, b.value), b.errors)
    result = settled(result, (a, b))
    is_small = least < 1 / huge
    return result.unknown_at(is_small & ((b.abs > 0) | (b.worst > 0))) if is_small.any() else result
