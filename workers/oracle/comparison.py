"""Compares an output with its reference.

`compare` holds each element to its bound. That bound is a worst case, so three more tests look for
faults that hide inside it: `rms_excess` for operands that were rounded to a narrow type,
`share_truncated` for a store that truncates, and `inconsistent_pair` for code paths that disagree.

Callers must silence NumPy's warnings: NaN and infinities flow through all the arithmetic here.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from workers.model.dtypes import Array, convert
from workers.oracle.bounds import DOUBLE_ROUNDING, Expected, half_ulp, pick
from workers.oracle.dense import dense, typical_shares

CHUNK = 2**16
"""Elements compared at once, which keeps the temporaries small and in the cache."""
FEW = 2**13
"""Up to so many elements, comparing copies of the bytes is faster than starting a ufunc."""
SMALL_SAMPLE_MARGIN = 3.0
"""The RMS of n errors varies by chance, so its limit is raised by this much over sqrt(n)."""

MIN_ROWS = 32
"""A rounded row total pushes its whole row one way, so a bias counts only over many rows."""
MIN_DISTINCT = 256
"""Equal results round alike, so a bias counts only over many distinct ones."""
SAMPLE = 2**13
MAX_SHARE_ABOVE = 0.05
"""Rounding to nearest leaves about half above the reference, however often it is repeated."""
MAX_SHARE_NOT_TRUNCATED = 0.015
"""A graph may round one factor of the whole output, which pushes all of it one way too. That leaves
more elements than this above the reference, or a whole ulp below it."""

MIN_DIFFERENCE = 0.125
"""The share of the larger output by which two must differ to be inconsistent."""


@dataclass(slots=True)
class Comparison:
    wrong: Array | None = None
    """The flat indices of the elements that are out of bounds."""
    bound_used: float = 0.0
    """The largest error beyond the final rounding, as a share of what was allowed there."""


def compare(got: Array, expected: Expected) -> Comparison:
    """Finds the elements of `got`, which is flat and in the output's dtype, that are out of bounds.

    An element with the bits of the correctly rounded reference is right. Most are, so the bound is
    computed for the others only.
    """
    comparison, wrong = Comparison(), []
    value, dtype, numerics = expected.target(), expected.dtype, expected.precision.numerics
    at_once = dense(expected)
    for start in range(0, got.size, CHUNK):
        part = slice(start, start + CHUNK)
        if at_once and (used := at_once.bound_used(got, part)) is not None:
            comparison.bound_used = max(comparison.bound_used, used)
            continue
        stored, nearest = got[part], convert(value[part], dtype)
        if numerics.rounding == "toward_zero" and dtype.kind == "float":
            differs = np.ones(stored.size, bool)  # The nearest value may lie on the wrong side.
        elif stored.size <= FEW and stored.tobytes() == nearest.tobytes():
            continue
        else:
            differs = stored.view(dtype.bits) != nearest.view(dtype.bits)
        if expected.bound.unjudged is not False:
            differs &= np.logical_not(pick(expected.bound.unjudged, part))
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
    """Where a range of values is right, as at a kink, picks the one closest to the kernel's."""
    if expected.bound.between is None:
        return value
    low, high = (pick(end, index) for end in expected.bound.between)
    return np.where((low < high) & (got == got), np.clip(got, low, high), value)


def _judge_integers(
    stored: Array, value: Array, expected: Expected, index: Array
) -> tuple[Array, float]:
    got = stored.view(np.uint8) if expected.dtype.kind == "bool" else stored
    target = _nearest_right(got, convert(value, expected.dtype), expected, index)
    error = np.abs(got.astype(np.longdouble) - target)
    return (got == target) | ((error <= expected.allowed_at(index)) & (error > 0)), 0.0


def _judge_floats(
    stored: Array, value: Array, expected: Expected, index: Array
) -> tuple[Array, float]:
    precision, dtype, bound = expected.precision, expected.dtype, expected.bound
    numerics = precision.numerics
    wide = precision.wide if value.dtype.kind == "f" else np.dtype(np.longdouble)
    got = (stored.astype(np.float32) if dtype.size < 4 else stored).astype(wide)
    value = _nearest_right(got, value.astype(wide, copy=False), expected, index)
    magnitude, error = np.abs(value), np.abs(got - value)
    slack = precision.slack(bound, magnitude, dtype, index)
    rounding = precision.final_rounding(magnitude + slack, dtype)
    right = (error <= slack + rounding) & (error < np.inf)
    used = float(np.fmax.reduce((error - rounding) / slack, initial=0.0, where=right))
    if numerics.rounding == "toward_zero" and not numerics.tolerance:
        right &= np.abs(got) - magnitude <= slack + rounding * DOUBLE_ROUNDING
    elif bound.ties_to_even and numerics.rounding == "nearest" and not numerics.tolerance:
        # Only elements that differ from the correctly rounded value come here.
        is_tie = (error == half_ulp(magnitude, dtype)) & (got != 0)
        right &= ~is_tie | (slack > rounding * DOUBLE_ROUNDING)
    if not right.all():
        right |= _is_right_extreme(got, value, slack, expected)
        right |= np.isnan(got) & (np.isnan(value) | pick(bound.nan_allowed, index))
        right |= bound.any_non_finite & ~np.isfinite(got) & ~np.isfinite(value)
        right |= got == convert(value, dtype).astype(np.float64) if numerics.tolerance else False
    return right, min(used, 1.0)


def _is_right_extreme(got: Array, value: Array, slack: Array, expected: Expected) -> Array:
    """Accepts overflow, saturation and flushing where the reference is within `slack` of them."""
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
    """The RMS error, as a multiple of the most that independent rounding errors add up to."""
    bound, precision, dtype = expected.bound, expected.precision, expected.dtype
    squares, count, at_once = 0.0, 0, dense(expected)
    for start in range(0, got.size, CHUNK):
        part = slice(start, start + CHUNK)
        if at_once:
            shares = at_once.typical_shares(got, part)
        else:
            pair = got[part].astype(np.float64), expected.value.reshape(-1)[part]
            shares = typical_shares(*pair, bound, precision, dtype, part)
        if bound.unjudged is not False or not np.isfinite(shares).all():
            shares = shares[np.isfinite(shares) & np.logical_not(pick(bound.unjudged, part))]
        squares += float(shares @ shares)
        count += shares.size
    return math.sqrt(squares / count) / (1 + SMALL_SAMPLE_MARGIN / math.sqrt(count)) if count else 0


def share_truncated(
    got: Array, expected: Expected, rows: int, exactly: bool = False
) -> float | None:
    """The share of inexact elements nearer to zero than the reference; None unless nearly all."""
    precision, dtype = expected.precision, expected.dtype
    is_narrow = dtype.kind == "float" and dtype.unit > precision.compute.unit
    if not is_narrow or precision.numerics.rounding != "nearest" or precision.numerics.ulps:
        return None
    if rows < MIN_ROWS or got.size < MIN_DISTINCT:
        return None
    step = got.size // SAMPLE | 1
    sizes = np.abs(got[::step].astype(np.float64))
    excess = sizes - np.abs(expected.value.reshape(-1)[::step])
    # Smaller differences may be the compute type's, or a flush to zero.
    inexact = (np.abs(excess) > sizes * dtype.unit / 8) & (sizes > 0)
    if np.unique(sizes[inexact]).size < MIN_DISTINCT:
        return None
    above = float((excess[inexact] > 0).mean())
    ulps = (-excess / (2 * half_ulp(sizes, dtype)))[inexact]
    # A factor next to a power of two gives errors of one size. Truncation gives all up to an ulp.
    is_spread = min((ulps < 0.3).mean(), (ulps > 0.7).mean()) > MAX_SHARE_ABOVE
    if exactly and (above + (ulps >= 1).mean() > MAX_SHARE_NOT_TRUNCATED or not is_spread):
        return None
    return 1 - above if above < MAX_SHARE_ABOVE else None


def inconsistent_pair(
    got: Array, expected: Expected, inputs: Iterable[Array], unjudged_too: bool
) -> tuple[int, int] | None:
    """Finds two elements with equal inputs and clearly different outputs. All arrays are flat.

    It looks only where several answers are right: elsewhere `compare` catches one of the two.
    """
    bound = expected.bound
    has_latitude = bound.nan_allowed | (bound.unjudged if unjudged_too else False)
    if bound.between is not None:
        has_latitude = has_latitude | (bound.between[0] < bound.between[1])
    if not isinstance(has_latitude, np.ndarray) or expected.dtype.kind != "float":
        return None
    index = has_latitude.nonzero()[0]
    if index.size < 2:
        return None
    keys = np.stack([each[index].view(f"u{each.itemsize}").astype(np.uint64) for each in inputs])
    order = np.lexsort(keys)
    index, keys = index[order], keys[:, order]
    outputs = got[index].astype(np.float64)
    first, second = outputs[:-1], outputs[1:]
    magnitude = np.abs(outputs)
    noise = np.nan_to_num(
        expected.precision.slack(bound, magnitude, expected.dtype, index), posinf=0
    )
    margin = MIN_DIFFERENCE * np.nan_to_num(magnitude, posinf=0) + 2 * noise + expected.dtype.tiny
    apart = np.abs(first - second) > np.maximum(margin[:-1], margin[1:])
    apart |= np.isnan(first) != np.isnan(second)
    pairs = (apart & (keys[:, :-1] == keys[:, 1:]).all(axis=0)).nonzero()[0]
    return (int(index[pairs[0]]), int(index[pairs[0] + 1])) if pairs.size else None
