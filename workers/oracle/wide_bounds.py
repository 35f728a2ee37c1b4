"""Finds the elements whose bound is so wide that meeting it says nothing.

They are compared like all others, since a result outside even a wide bound is wrong. This decides
only what a pass may claim. A bound is too wide if zero would meet it and

- it is not small against the output's mean magnitude, or
- zeros would meet the bounds of the whole output, although its reference is not zero.

So an element that is 0, or cancels to nearly 0, among larger ones stays judged. Two kinds of output
show no magnitude of their own, and are measured against the inputs: one that is 0 throughout, and a
few elements of an elementwise op, which may all happen to lie where it is flat.

Callers must silence NumPy's warnings.
"""

import numpy as np

from workers.model.dtypes import FLOAT32, Array, round_to
from workers.oracle.bounds import Expected, Index, pick
from workers.oracle.case_data import CaseData, widen
from workers.oracle.comparison import CHUNK, rms_excess
from workers.oracle.dense import dense

SMALL_SHARE = 0.25
"""A bound below this share of the output's mean magnitude is small."""
SMALL_SHARE_OF_INPUTS = 2.0**-5
"""The same for the largest input, or for 1 if that is more."""
FEW_ELEMENTS = 16


def count_too_wide(expected: Expected, case_data: CaseData) -> int:
    """How many elements that the op defines have a bound that is too wide."""
    if expected.bound.also_right and expected.dtype.kind != "float":
        return _count_open_choices(expected)
    negligible = _negligible(expected)
    if _is_tight(expected, negligible):
        return 0
    value, unjudged = expected.value.reshape(-1), expected.bound.unjudged
    if value.dtype.kind != "f":
        value = value.astype(np.float64)
    index = _suspects(expected, value, negligible)
    if not index.size:
        return 0
    allowed = _allowed(expected, index)
    is_met = (np.abs(value[index]) <= allowed) & np.logical_not(pick(unjudged, index))
    index, allowed = index[is_met], allowed[is_met]
    if not index.size:
        return 0
    sizes = np.abs(value)
    if unjudged is not False or not sizes.max() < np.inf:
        sizes = sizes[np.isfinite(value) & np.logical_not(unjudged)]
    nonzero = np.count_nonzero(sizes > negligible)
    is_few = case_data.largest <= FEW_ELEMENTS and case_data.op.parsed.form == "elementwise"
    if not nonzero or (is_few and not expected.precision.numerics.tolerance):
        limit = SMALL_SHARE_OF_INPUTS
        if allowed.max() >= limit:
            limit *= max(map(_largest, case_data.inputs.values()), default=1.0)
    elif nonzero == np.count_nonzero(np.abs(value[index]) > negligible):
        return sizes.size
    else:
        limit = SMALL_SHARE * sizes.sum() / sizes.size
    return int(np.count_nonzero(allowed >= limit))


def admits_scaled(expected: Expected, case_data: CaseData) -> bool:
    """Whether the output would pass if all of it were 1% too large, or 10% in narrower types.

    The bounds of a deep network get there long before zeros would meet them.
    """
    precision, dtype, value = expected.precision, expected.dtype, expected.value.reshape(-1)
    is_declared = precision.numerics.tolerance or precision.numerics.ulps
    is_narrow = precision.storage or precision.operands or precision.compute.size < 4
    # In 16 bits, a few elements may all cancel that far by chance.
    share, fewest = (0.1, 8) if is_narrow else (0.01, 1)
    if dtype.kind != "float" or dtype.size < 2 or value.size < fewest or is_declared:
        return False
    sample = slice(0, None, value.size // FEW_ELEMENTS + 1)
    for part in (sample, slice(None)):  # The sample settles most cases.
        if (share * np.abs(value[part]) > expected.allowed_at(part)).any():
            return False
    is_judged = np.isfinite(value) & np.logical_not(expected.bound.unjudged)
    if not (np.abs(value[is_judged]) > _negligible(expected)).any():
        return False
    has_typical = expected.bound.typical is not None and case_data.errors_are_independent
    return not has_typical or rms_excess(round_to(value * (1 + share), dtype), expected) <= 1


def _count_open_choices(expected: Expected) -> int:
    """Counts chosen indices for which the bounds of the scores would let 0 pass as well."""
    assert expected.bound.also_right
    value = expected.value.reshape(-1)
    telling = (value != 0) & np.logical_not(expected.bound.unjudged)
    if not telling.any():
        return 0
    zeros = widen(
        np.zeros(value.size, expected.dtype.numpy), expected.dtype, expected.precision.wide
    )
    count = int(np.count_nonzero(expected.bound.also_right(zeros) & telling))
    return value.size - expected.unjudged if count == telling.sum() else count


def _is_tight(expected: Expected, negligible: float) -> bool:
    """Whether the bound is only the final rounding, which can be told without an array."""
    bound, precision = expected.bound, expected.precision
    if precision.numerics.tolerance or precision.numerics.ulps:
        return False
    if expected.dtype.kind != "float":
        return bound.between is None
    for field in (bound.scale, bound.stored, bound.terms):
        if isinstance(field, np.ndarray) or field:
            return False
    if isinstance(bound.underflow, np.ndarray):
        return False
    return bool(precision.compute.tiny * bound.underflow <= negligible)


def _negligible(expected: Expected) -> float:
    """The size up to which a number counts as 0: it rounds to 0, or any kernel may flush it."""
    if expected.dtype.kind != "float":
        return 0.5
    flushed = min(expected.precision.compute.tiny, FLOAT32.tiny)
    return max(expected.dtype.smallest_subnormal / 2, flushed)


def _suspects(expected: Expected, value: Array, negligible: float) -> Array:
    """A cheap superset of the elements that may be too wide. Most cases have none."""
    found, at_once = [], dense(expected)
    for start in range(0, value.size, CHUNK):
        part = slice(start, start + CHUNK)
        if at_once:
            found.append(at_once.near_zero(part, negligible).nonzero()[0] + start)
            continue
        magnitude = np.abs(value[part])
        if expected.dtype.kind == "float":
            slack = expected.precision.slack(expected.bound, magnitude, expected.dtype, part)
        else:
            slack = _allowed(expected, part)
        # Twice the slack leaves room for the final rounding.
        found.append((np.maximum(magnitude, 2 * negligible) <= 2 * slack).nonzero()[0] + start)
    index = found[0] if len(found) == 1 else np.concatenate([np.empty(0, np.intp), *found])
    return index[np.isfinite(value[index])] if index.size else index


def _allowed(expected: Expected, index: Index) -> Array:
    """An integer's bound may be a range. A float's range is a kink, where the op itself is open."""
    allowed = expected.allowed_at(index)
    if expected.dtype.kind == "float" or expected.bound.between is None:
        return allowed
    low, high = (pick(end, index) for end in expected.bound.between)
    widened: Array = allowed + np.where((low <= 0) & (high >= 0), high - np.float64(low), 0)
    return widened


def _largest(array: Array) -> float:
    sizes = np.abs(array.astype(np.float64))
    return float(sizes.max(initial=1.0, where=np.isfinite(sizes)))
