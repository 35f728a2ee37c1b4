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

SMALL_WHOLE = 2**20
"""Exact whole numbers below this, such as positions, add and multiply exactly in any order."""


def step(value: Any, parts: Sequence[Errors | None], units: Any, size: Any = None) -> Bounded:
    """A result with inherited errors, an underflow, and units·u·size (|value| by default)."""
    result = Bounded(np.asarray(value))
    if not result.is_float or units is None:
        return result.with_errors(combined(parts))
    compute = model().compute
    worst = (result.abs if size is None else size) * (units * compute.unit)
    errors = rounding(worst + np.minimum(result.abs, compute.tiny), result.real)
    for part in parts:
        errors = errors.plus(part)
    return result.with_errors(errors)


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
    result.abs, result.is_ordinary = x.abs, x.is_ordinary
    return result if x.is_ordinary else settled(result, (x,))


def _as_first_term(x: Bounded, terms: int) -> Errors:
    """The errors of an accumulator that starts at x, as at a bias."""
    size = x.abs * model().compute.unit
    sd = size * max(math.sqrt(terms) / 2, 0 if model().independent else terms / REACH)
    return Errors(np.minimum(size * terms, REACH * sd), sd * sd, np.zeros(()))


def add(a: Bounded, b: Bounded) -> Bounded:
    """The rounding is charged on |a| + |b|, so it covers other ways to bracket or scale a sum."""
    value = np.asarray(a.value + b.value)
    parts, size = [inherited(a, value.shape), inherited(b, value.shape)], a.abs + b.abs
    if value.dtype.kind == "f":
        parts += [_as_first_term(x, other.terms) for x, other in ((a, b), (b, a)) if other.terms]
    result = step(value, parts, None if _is_exact_step(a, b, value) else STEP, size)
    result.terms = max(a.terms, b.terms)
    pending = [each.if_scaled for each in (a, b) if each.if_scaled is not None]
    if value.dtype.kind == "i":
        pending.append(size * model().compute.unit)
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


def multiply(a: Bounded, b: Bounded) -> Bounded:
    value, is_square = np.asarray(a.value * b.value), a is b
    if value.dtype.kind == "f" and not is_square:
        a, b = scaled_early(a), scaled_early(b)
    of_a, of_b = inherited(a, value.shape), inherited(b, value.shape)
    if is_square:
        parts = [of_a and of_a.times(2 * a.real)]
    else:
        parts = [of_a and of_a.times(b.real), of_b and of_b.times(a.real)]
    if of_a and of_b:
        both = of_a.worst * of_b.worst
        variance = np.maximum(of_a.variance * of_b.variance, np.square(both / REACH))
        first = parts[0]
        assert first is not None
        parts[0] = Errors(first.worst + both, first.variance + variance, first.drift)
    units: float | None = STEP
    if _is_exact_step(a, b, value):
        units = None
    elif _is_power_of_two(a) or _is_power_of_two(b):
        units = 0
    result = step(value, parts, units)
    if a.is_ordinary and b.is_ordinary and result.is_ordinary:
        return result
    # A mask of zeros and ones may be multiplied by the type's lowest value.
    is_mask = any(each.value.size == 1 and each.abs.item() < np.inf for each in (a, b))
    zeroed = ((a.real == 0) & (a.worst == 0)) | ((b.real == 0) & (b.worst == 0))
    kept = settled(result, (a, b), masks=True)
    fell = (kept.abs < model().huge) & ~(np.maximum(a.abs, b.abs) < model().huge)
    # A kernel may skip what the reference multiplies by zero, NaN included.
    return kept.unknown_at(np.where(zeroed, np.isnan(value) | (fell & (not is_mask)), fell))


def divide(a: Bounded, b: Bounded) -> Bounded:
    value, huge = np.asarray(np.true_divide(a.value, b.value)), model().huge
    a = scaled_early(a)
    of_a, of_b = inherited(a, value.shape), inherited(b, value.shape)
    least = b.abs if of_b is None else b.abs - of_b.worst
    inverse = np.copysign(1 / least, b.real)
    parts = [of_a and of_a.times(inverse), of_b and of_b.times(value * -inverse)]
    if value.dtype != np.float64:
        parts = [part and part.each(lambda each: np.asarray(each, np.float64)) for part in parts]
    result = step(value, parts, 0 if _is_power_of_two(b) else 2 * STEP)
    if not b.is_ordinary:  # A divisor that overflows gives 0, as in 1 / (1 + exp(−x)).
        lost = np.where(b.real > huge, result.abs, 0)
        result = result.plus_errors(rounding(lost, value))
        b = Bounded(np.where((b.real > huge) & (b.real < np.inf), 1, b.value), b.errors)
    result = settled(result, (a, b))
    return result.unknown_at((least < 1 / huge) & ((b.abs > 0) | (b.worst > 0)))
