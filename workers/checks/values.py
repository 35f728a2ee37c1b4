"""Holds an output to its reference: element by element, and where errors average, as a whole."""

import math
from dataclasses import dataclass

import numpy as np

from workers.checks.bounds import DOUBLE_ROUNDING, Expected, half_ulp, pick
from workers.dtypes import Array, round_to

CHUNK = 2**16
"""Elements compared at once, which keeps the temporaries small and in the cache."""
SMALL_SAMPLE_MARGIN = 3.0


@dataclass(slots=True)
class Comparison:
    wrong: Array | None = None
    """The flat indices of the elements that are out of bounds."""
    bound_used: float = 0.0
    """The largest error beyond the final rounding, as a share of what was allowed there."""


def compare(got: Array, expected: Expected) -> Comparison:
    """`got` is flat, and in the output's dtype."""
    comparison, wrong = Comparison(), []
    value, dtype, numerics = expected.target(), expected.dtype, expected.precision.numerics
    for start in range(0, got.size, CHUNK):
        part = slice(start, start + CHUNK)
        differs = got[part].view(dtype.bits) != round_to(value[part], dtype).view(dtype.bits)
        if numerics.rounding == "toward_zero" and dtype.kind == "float":
            differs[:] = True
        if expected.loss.unjudged is not False:
            differs &= np.logical_not(pick(expected.loss.unjudged, part))
        index = differs.nonzero()[0]
        if not index.size:
            continue
        index += start
        judge = _judge_floats if dtype.kind == "float" else _judge_integers
        right, used = judge(got[index], value[index], expected, index)
        comparison.bound_used = max(comparison.bound_used, used)
        if not right.all():
            wrong.append(index[~right])
    if wrong:
        comparison.wrong = np.concatenate(wrong)
    return comparison


def _nearest_right(got: Array, value: Array, expected: Expected, index: Array) -> Array:
    """Where a range of values is right, the one that is closest to what the kernel gave."""
    if expected.loss.between is None:
        return value
    low, high = (pick(end, index) for end in expected.loss.between)
    return np.where((low < high) & (got == got), np.clip(got, low, high), value)


def _judge_integers(
    stored: Array, value: Array, expected: Expected, index: Array
) -> tuple[Array, float]:
    got = stored.view(np.uint8) if expected.dtype.kind == "bool" else stored
    target = _nearest_right(got, round_to(value, expected.dtype), expected, index)
    error = np.abs(got.astype(np.longdouble) - target)
    return (got == target) | ((error <= expected.allowed_at(index)) & (error > 0)), 0.0


def _judge_floats(
    stored: Array, value: Array, expected: Expected, index: Array
) -> tuple[Array, float]:
    precision, dtype, loss = expected.precision, expected.dtype, expected.loss
    numerics = precision.numerics
    wide = precision.wide if value.dtype.kind == "f" else np.dtype(np.longdouble)
    got = (stored.astype(np.float32) if dtype.size < 4 else stored).astype(wide)
    value = _nearest_right(got, value.astype(wide, copy=False), expected, index)
    magnitude, error = np.abs(value), np.abs(got - value)
    slack = precision.slack(loss, magnitude, dtype, index)
    rounding = precision.final_rounding(magnitude + slack, dtype)
    right = (error <= slack + rounding) & (error < np.inf)
    used = float(np.fmax.reduce((error - rounding) / slack, initial=0.0, where=right))
    if numerics.rounding == "toward_zero" and not numerics.tolerance:
        right &= np.abs(got) - magnitude <= slack + rounding * DOUBLE_ROUNDING
    elif loss.ties_to_even and numerics.rounding == "nearest" and not numerics.tolerance:
        # Only elements that differ from the correctly rounded value come here.
        is_tie = (error == half_ulp(magnitude, dtype)) & (got != 0)
        right &= ~is_tie | (slack > rounding * DOUBLE_ROUNDING)
    if not right.all():
        right |= _is_right_extreme(got, value, slack, expected)
        right |= np.isnan(got) & (np.isnan(value) | pick(loss.nan_allowed, index))
        right |= got == round_to(value, dtype).astype(np.float64) if numerics.tolerance else False
    return right, min(used, 1.0)


def _is_right_extreme(got: Array, value: Array, slack: Array, expected: Expected) -> Array:
    """Overflow, saturation and flushing, where the reference is near enough to them."""
    dtype, numerics = expected.dtype, expected.precision.numerics
    narrowest = min(dtype, expected.precision.compute, key=lambda each: each.largest)
    top = np.array([narrowest.largest], got.dtype)
    threshold = top + half_ulp(top, narrowest) * (1 - DOUBLE_ROUNDING)
    reach = np.where(np.isfinite(value), slack, 0)
    above, below = value + reach >= threshold, value - reach <= -threshold
    right: Array = (above & (got == np.inf)) | (below & (got == -np.inf))
    if not dtype.has_infinity:
        right = (above | below) & np.isnan(got)
    if numerics.saturate:
        right &= np.isinf(value)
    if numerics.saturate or numerics.rounding != "nearest":
        stops = np.isfinite(value) | numerics.saturate
        right |= stops & ((above & (got == dtype.largest)) | (below & (got == -dtype.largest)))
    if numerics.subnormals == "flush":
        right |= (got == 0) & (np.abs(value) - reach < dtype.tiny)
    return right


def rms_excess(got: Array, expected: Expected) -> float:
    """The RMS error as a multiple of the most that independent rounding errors come to.

    The worst case of a long sum is far above this, and would hide a narrow operand.
    """
    loss, precision, dtype = expected.loss, expected.precision, expected.dtype
    squares, count = 0.0, 0
    for start in range(0, got.size, CHUNK):
        part = slice(start, start + CHUNK)
        value = expected.value.reshape(-1)[part]
        magnitude = np.abs(value)
        error = np.abs(got[part].astype(np.float64) - value)
        error -= precision.final_rounding(magnitude + error, dtype)
        error -= precision.conventional(loss, magnitude, dtype, part)
        shares = np.maximum(error, 0) / (precision.compute.unit * pick(loss.typical, part))
        shares = shares[np.isfinite(shares) & np.logical_not(pick(loss.unjudged, part))]
        squares += float(shares @ shares)
        count += shares.size
    return math.sqrt(squares / count) / (1 + SMALL_SAMPLE_MARGIN / math.sqrt(count)) if count else 0
