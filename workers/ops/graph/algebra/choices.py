"""Comparisons, steps and selections: results that rounding may tip one way or the other.

An integer or a bool carries errors like any value. A `worst` of 1 on a bool means either answer.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workers.model.dtypes import Array, Dtype, round_to
from workers.ops.graph.algebra.arithmetic import divide, multiply, subtract
from workers.ops.graph.algebra.bounded import (
    REACH,
    Bounded,
    Errors,
    exact,
    inherited,
    jump,
    model,
    spread,
)
from workers.ops.graph.algebra.functions import LEAST_STEP

LIKELY = 3.0
"""Standard deviations within which a rival for a maximum adds to its variance."""


def _doubtful(value: Any, doubt: Any) -> Bounded:
    result = exact(value)
    return result.with_errors(jump(doubt * 1.0)) if np.any(doubt) else result


def in_doubt(x: Bounded) -> Array:
    """Marks the elements of a tensor that may or may not be zero."""
    return np.asarray((x.worst != 0) & ~(x.worst < x.abs))


def truth(x: Bounded) -> Bounded:
    return _doubtful(x.value != 0, x.errors is not None and in_doubt(x))


def compare(relation: Callable[[Array, Array], Any], a: Bounded, b: Bounded) -> Bounded:
    value = np.asarray(relation(a.value, b.value))
    is_gradient = model().backward and a.is_float
    if a.errors is None and b.errors is None and not is_gradient:
        return exact(value)
    reach, is_equal = a.worst + b.worst, a.value == b.value
    # The slack keeps a constant's own rounding in reach: float32(0.1) may equal 0.1.
    doubt = (reach != 0) & ~(np.abs(a.real - b.real) > reach * (1 + 2.0**-20))
    doubt &= np.isnan(reach) | (np.isfinite(a.real) & np.isfinite(b.real))
    few = min(a, b, key=lambda each: each.value.size)
    padded = (1,) * (value.ndim - few.value.ndim) + few.shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != value.shape[axis])
    if a.is_float and b.is_float and a.errors and b.errors and (axes or a is b):
        # An element that is compared with a copy of itself, as in x == x.max(), has no rival.
        is_alone = np.sum(doubt, axes, keepdims=True) == 1
        doubt = doubt & ~(is_equal & is_alone & ~np.isnan(reach))
    if is_gradient and relation not in (np.equal, np.not_equal):
        doubt = doubt | is_equal
    elif is_gradient and few.shape:  # The gradient of a maximum may go to any of the tied.
        doubt = doubt | (is_equal & (np.sum(is_equal, axes, keepdims=True) > 1))
    return _doubtful(value, doubt)


def classify(test: Callable[[Array], Any], x: Bounded) -> Bounded:
    """For isnan, isinf and the like."""
    may_overflow = (x.abs > model().huge) & (x.worst != 0)
    return _doubtful(test(x.value), np.isnan(x.worst) | may_overflow)


def logical(operation: Callable[[Array, Array], Any], a: Bounded, b: Bounded) -> Bounded:
    a, b = truth(a), truth(b)
    value = operation(a.value, b.value)
    other_a, other_b = a.value ^ (a.worst != 0), b.value ^ (b.worst != 0)
    others = ((other_a, b.value), (a.value, other_b), (other_a, other_b))
    return _doubtful(value, np.any([operation(*each) != value for each in others], 0))


def logical_not(x: Bounded) -> Bounded:
    x = truth(x)
    return Bounded(np.asarray(~x.value), x.errors)


def bitwise(operation: Callable[..., Any], *operands: Bounded) -> Bounded:
    """An op on integers whose result is unknown if an operand is."""
    result = exact(operation(*(each.value for each in operands)))
    return result.unknown_at(sum(each.worst for each in operands) != 0)


def where(condition: Bounded, a: Bounded, b: Bounded) -> Bounded:
    chosen = condition.value != 0
    result = exact(np.where(chosen, a.value, b.value))
    if a.errors or b.errors:
        sides = [inherited(x, result.shape) or jump(np.zeros(())) for x in (a, b)]
        picked = (np.where(chosen, first, second) for first, second in zip(*sides, strict=True))
        result = result.with_errors(Errors(*picked))
    if condition.errors:
        gap = np.where(a.value == b.value, 0, np.abs(a.real - b.real))
        other = np.where(chosen, b.worst, a.worst)
        size = np.where(in_doubt(condition), gap + other, 0)
        result = result.plus_errors(jump(np.where(size < model().huge, size, np.nan)))
    return result


def monotone(function: Callable[..., Any], operands: Sequence[Bounded]) -> Bounded:
    """For maxima, minima and sorted values: functions that follow a shift of all their inputs."""
    result = exact(function(*(each.value for each in operands)))
    if all(each.errors is None for each in operands):
        return result
    errors = [each.all_errors.capped() for each in operands]
    # Errors that are too small for float64 to add are measured magnified.
    gain = max(1.0, LEAST_STEP / model().compute.unit)
    is_finite = np.isfinite(result.real)

    def moved(shifts: Sequence[Array], sign: float) -> Array:
        points = (x.real + sign * gain * by for x, by in zip(operands, shifts, strict=True))
        change = function(*points) - result.real
        change = change if gain == 1 else change / gain
        return np.asarray(change) if result.is_ordinary else np.where(is_finite, change, 0)

    def widest(shifts: Sequence[Array]) -> Array:
        return np.asarray(np.maximum(np.abs(moved(shifts, 1)), np.abs(moved(shifts, -1))))

    unknown = [~np.isfinite(each.worst) for each in errors]
    if has_unknown := any(each.any() for each in unknown):
        errors = [
            each.each(lambda part: np.where(mask, 0, part))  # noqa: B023
            for each, mask in zip(errors, unknown, strict=True)
        ]
    worst = widest([each.worst for each in errors])
    sd = widest([np.minimum(LIKELY * np.sqrt(e.variance), 4 * e.worst) for e in errors]) / LIKELY
    drift = moved([each.drift for each in errors], 1)
    result = result.with_errors(Errors(worst, np.square(np.maximum(sd, worst / REACH)), drift))
    if not has_unknown:
        return result
    low, high = (function(*(np.where(m, end, 0.0) for m in unknown)) for end in (-1.0, 1.0))
    return result.unknown_at(low != high)


def maximum(a: Bounded, b: Bounded) -> Bounded:
    return monotone(np.maximum, (a, b))


def minimum(a: Bounded, b: Bounded) -> Bounded:
    return monotone(np.minimum, (a, b))


def clamp(x: Bounded, low: Bounded | None, high: Bounded | None) -> Bounded:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def absolute(x: Bounded) -> Bounded:
    errors = x.errors and x.errors._replace(drift=x.errors.drift * np.sign(x.real))
    return Bounded(np.asarray(np.abs(x.value)), errors, x.held)


def stepped(function: Callable[[Array], Any], x: Bounded) -> Bounded:
    """For floor, round, sign and quantisers: rising functions that are flat between steps."""
    result = exact(function(x.value))
    if x.errors is None:
        return result
    low, high = (np.asarray(function(x.value + sign * x.worst), np.float64) for sign in (-1, 1))
    size = np.where(np.isfinite(result.real), np.maximum(high - result.real, result.real - low), 0)
    result = result.with_errors(jump(size)) if size.any() else result
    return result.unknown_at(~np.isfinite(x.worst))


def sign(x: Bounded) -> Bounded:
    result = stepped(np.sign, x)
    if model().backward:  # The slope of |x| at 0.
        result = result.plus_errors(jump((x.value == 0) * 1.0))
    return result.unknown_at(np.isnan(x.real))


def floor_divide(a: Bounded, b: Bounded, rounds: Callable[[Array], Any] = np.floor) -> Bounded:
    if a.is_float or b.is_float:
        return stepped(rounds, divide(a, b))
    if rounds is np.floor:
        return bitwise(np.floor_divide, a, b)
    return bitwise(lambda x, y: (x - np.fmod(x, y)) // y, a, b)


def remainder(a: Bounded, b: Bounded, rounds: Callable[[Array], Any] = np.floor) -> Bounded:
    if a.is_float or b.is_float:
        return subtract(a, multiply(floor_divide(a, b, rounds), b))
    return bitwise(np.remainder if rounds is np.floor else np.fmod, a, b)


def cast(x: Bounded, dtype: Dtype) -> Bounded:
    """A kernel may skip a cast to 16 bits or more. A cast to 8 bits is a quantiser, and stays."""
    if dtype.kind == "bool":
        return truth(x)
    if dtype.kind == "int":
        if not x.is_float:
            return replace(x, value=x.value.astype(dtype.numpy).astype(np.int64))
        whole, limits = stepped(np.trunc, x), np.iinfo(dtype.numpy)
        fits = (whole.real - whole.worst >= limits.min) & (whole.real + whole.worst <= limits.max)
        value = np.where(fits, whole.value, 0).astype(np.int64)
        return Bounded(value, whole.errors).unknown_at(~fits)
    if not x.is_float:
        x = Bounded(x.real, x.errors, None, x.if_scaled)
        lost = np.abs(round_to(x.real, model().compute).astype(np.float64) - x.real)
        x = x.plus_errors(jump(lost)) if lost.any() else x
    if dtype.size > 1:
        return x.rounded(dtype)

    def quantised(value: Array) -> Array:
        inside = np.clip(value, -dtype.largest, dtype.largest)
        return round_to(np.asarray(inside), dtype).astype(np.float64)

    return stepped(quantised, x).unknown_at(x.abs + x.worst > dtype.largest * (1 + dtype.unit / 2))


def ranked(x: Bounded, axis: int, order: Array, ties_are_free: bool) -> Bounded:
    """Bounds indices that pick elements by rank, as argmax, topk and argsort do.

    An index is unknown if another element's interval overlaps that of the chosen one. Exactly equal
    elements count only if `ties_are_free`.
    """
    result = exact(order)
    if not x.value.size or (x.errors is None and not ties_are_free):
        return result
    value = np.where(np.isnan(x.real), np.inf, x.real)
    reach = np.where(np.isfinite(x.worst), x.worst, 0)
    low, high = value - reach, value + reach
    own_low, own_high = (np.take_along_axis(end, order, axis) for end in (low, high))
    overlaps = _count_overlaps(low, high, own_low, own_high, axis)
    if not ties_are_free:
        points = np.where(reach == 0, value, np.nan)
        equal = _count_overlaps(points, points, own_low, own_high, axis)
        overlaps = overlaps - np.where(own_low == own_high, np.maximum(equal - 1, 0), 0)
    is_lost = spread((~np.isfinite(x.worst)).any(axis, keepdims=True), order.shape)
    result = result.unknown_at((overlaps > 1) | is_lost)
    if result.errors is None:
        return result

    def rivals(got: Array) -> Array:
        got = got.reshape(order.shape)
        inside = np.clip(got, 0, x.shape[axis] - 1)
        theirs = [np.take_along_axis(end, inside, axis) for end in (low, high)]
        is_close = (inside == got) & (theirs[0] <= own_high) & (theirs[1] >= own_low)
        return np.asarray(is_lost | (is_close & (_count_overlaps(got, got, got, got, axis) == 1)))

    return replace(result, rivals=rivals)


def _count_overlaps(low: Array, high: Array, own_low: Array, own_high: Array, axis: int) -> Array:
    """For each own interval, how many of the intervals along the axis touch it. NaN is none."""

    def before(ends: Array, points: Array, ends_first: bool) -> Array:
        count = ends.shape[axis]
        joined = np.concatenate((ends, points) if ends_first else (points, ends), axis)
        order = np.argsort(joined, axis, kind="stable")
        is_end = order < count if ends_first else order >= points.shape[axis]
        counts = np.empty(order.shape, np.int64)
        np.put_along_axis(counts, order, np.cumsum(is_end, axis), axis)
        start = count if ends_first else 0
        return np.take(counts, np.arange(start, start + points.shape[axis]), axis)

    if own_low.shape[axis] == 1:
        return np.asarray(((low <= own_high) & (high >= own_low)).sum(axis, keepdims=True))
    return np.asarray(before(low, own_high, True) - before(high, own_low, False))


def quantified(test: Callable[..., Any], x: Bounded, axes: tuple[int, ...]) -> Bounded:
    """For `any` and `all`."""
    holds, doubt = x.value != 0, in_doubt(x)
    value, least, most = (
        test(each, axes, keepdims=True) for each in (holds, holds & ~doubt, holds | doubt)
    )
    return _doubtful(value, least != most)


def picked(function: Callable[[Array], Any], x: Bounded) -> tuple[Bounded, Bounded]:
    """For a function that returns the maxima of windows and their positions, as pooling does."""
    values = monotone(lambda value: function(value)[0], [x])
    positions = function(x.value)[1]
    if x.errors is None:
        return values, exact(positions)
    # A position is in doubt if it changes when some elements rise and the others fall. Any two
    # places differ in some bit.
    places, doubt = np.arange(x.value.size).reshape(x.shape), np.isnan(values.worst)
    for bit in range(int(np.prod(x.shape[-3:])).bit_length() if model().will_differentiate else 0):
        shift = np.nan_to_num(x.worst) * ((places >> bit & 1) * 2 - 1)
        for moved in (x.real + shift, x.real - shift):
            doubt = doubt | (function(moved)[1] != positions)
    return values, exact(positions).unknown_at(doubt if model().will_differentiate else True)
