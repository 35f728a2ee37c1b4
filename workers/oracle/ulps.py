"""`max_ulps`: the error of each element in units in the last place, whatever the op's bound."""

import dataclasses
import sys
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from workers.model.dtypes import Array, round_to
from workers.model.result import Failed
from workers.oracle.bounds import DOUBLE_ROUNDING, Expected, half_ulp
from workers.oracle.case_data import CaseData, widen
from workers.oracle.mismatch import MismatchReport


@dataclasses.dataclass
class UlpsUsed:
    most: float = 0.0
    broken: Failed | None = None
    """Set if that is more than the kernel promises."""


def measure_ulps(case_data: CaseData, outputs: Mapping[str, Array], limit: float) -> UlpsUsed:
    used = UlpsUsed()
    if case_data.op.logical:  # A quantised output is right by its codes, and has no ulps.
        from workers.oracle.quantised_data import StoredData  # Most runs do without it.

        assert isinstance(case_data, StoredData)
        quantised = case_data.op.quantised_outputs
        outputs = {name: array for name, array in outputs.items() if name not in quantised}
        case_data = case_data.decoded
    for name, start, expected in case_data.pieces_of(outputs):
        got = outputs[name].reshape(-1)[start : start + expected.value.size]
        errors = ulp_errors(got, expected)
        worst = float(min(errors.max(initial=0), sys.float_info.max))  # JSON has no infinity.
        used.most = max(used.most, worst)
        wrong = np.flatnonzero(_exceeds(got, errors, expected, limit))
        if wrong.size and not used.broken:
            report = MismatchReport(case_data, name, got, start)
            failure = report.mismatch("value", wrong, promised(expected, limit)).failure
            message = f"{failure.message}: up to {worst:.3g} ulp off, and `max_ulps` is {limit:g}"
            used.broken = Failed(replace(failure, cause="max_ulps", message=message))
    return used


def promised(expected: Expected, limit: float | None) -> Expected:
    return dataclasses.replace(expected, most_ulps=limit)


def _exceeds(got: Array, errors: Array, expected: Expected, limit: float) -> Array:
    """A correctly rounded result keeps any promise, and the reference has an error too."""
    is_nearest = got == round_to(expected.target(), expected.dtype)
    found: Array = (errors > limit + DOUBLE_ROUNDING / 2) & ~is_nearest
    return found


def ulp_errors(stored: Array, expected: Expected) -> Array:
    """The distance from the nearest right value, in ulps there. NaN and infinities count as 0.

    Those are the op's bound's to judge, as are elements that it leaves open.
    """
    dtype, bound, precision = expected.dtype, expected.bound, expected.precision
    wide = precision.wide if dtype.kind == "float" else np.dtype(np.longdouble)
    as_seen = widen(stored, dtype, precision.wide)
    got, value = as_seen.astype(wide, copy=False), expected.target()
    value = (value if dtype.kind == "float" else round_to(value, dtype)).astype(wide, copy=False)
    if bound.between is not None:
        low, high = bound.between
        value = np.where(low < high, np.clip(got, low, high), value)
    is_open = ~np.isfinite(got) | ~np.isfinite(value) | bound.unjudged
    if bound.also_right:
        is_open |= bound.also_right(as_seen)
    if dtype.kind != "float":
        return np.where(is_open, 0, np.abs(got - value))
    if precision.numerics.subnormals == "flush":
        is_open |= (got == 0) & (np.abs(value) < dtype.tiny)
    value = np.clip(value, -dtype.largest, dtype.largest)
    return np.where(is_open, 0, np.abs(got - value) / (2 * half_ulp(np.abs(value), dtype)))
