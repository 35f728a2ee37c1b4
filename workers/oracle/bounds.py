"""How far an element may be from its reference.

An op declares an `ErrorBound`, free of any dtype. A build's `Precision` turns it into numbers:

    slack   = u * scale + tiny * underflow + what storage types and declared numerics add
    allowed = slack + the rounding of |reference| + slack to the output's dtype

`u` and `tiny` are the compute type's unit roundoff and smallest normal number. The rounding is
taken at |reference| + slack because a right result may cross into the next binade, where an ulp is
twice as large. `fmax(..., 0)` makes a NaN in a bound count as 0, so that it excuses nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.dtypes import FLOAT32, FLOAT64, TF32, Array, Dtype, find_dtype
from workers.model.kernel import Numerics
from workers.system.fusion import binade

DOUBLE_ROUNDING = 2.0**-8
"""What rounding twice, or the reference's own error, may add, as a share of half an ulp."""

Index = Array | slice


def half_ulp(magnitude: Array, dtype: Dtype) -> Array:
    """Half the spacing of `dtype` at each magnitude, clamped to the dtype's normal range."""
    clipped = np.fmin(np.maximum(magnitude, dtype.tiny), dtype.largest)
    if clipped.dtype == np.float64:
        half: Array = binade(clipped) * dtype.unit
    else:
        wide = np.result_type(magnitude, np.float64)
        half = binade(clipped.astype(np.float64)).astype(wide) * dtype.unit
    return half


def pick(field: Any, index: Index) -> Any:
    """Indexes a flat field of an `ErrorBound`, where a scalar stands for every element."""
    return field[index] if isinstance(field, np.ndarray) else field


class Precision:
    """The types in which one build of a kernel computes and stores."""

    def __init__(self, dtypes: Mapping[str, Dtype], numerics: Numerics) -> None:
        floats = [dtype for dtype in dtypes.values() if dtype.kind == "float"]
        self.numerics = numerics
        self.wide = np.dtype(np.longdouble if FLOAT64 in floats else np.float64)
        """The type of the reference, which must be more precise than the kernel."""
        usual = FLOAT64 if FLOAT64 in floats else FLOAT32
        self.compute = find_dtype(numerics.compute) if numerics.compute else usual
        narrow = [dtype for dtype in floats if dtype.unit > self.compute.unit]
        self.storage = max(narrow, key=lambda dtype: dtype.unit, default=None)
        """The coarsest tensor dtype below the compute type, to which intermediates may round."""
        self.operands = operands = find_dtype(numerics.operands) if numerics.operands else None
        # Tensor cores cut float32 down to tf32 without rounding it.
        self.operand_unit = operands.unit * (2 if operands is TF32 else 1) if operands else 0.0

    def declared_slack(
        self, bound: ErrorBound, magnitude: Array, dtype: Dtype, index: Index
    ) -> Any:
        """The part of the slack that is due to narrow storage and to declared numerics."""
        slack: Any = 0.0
        if self.storage:
            stored = np.fmax(pick(bound.stored, index), 0)
            subnormal = self.storage.smallest_subnormal * np.fmax(pick(bound.underflow, index), 0)
            slack = self.storage.unit * stored + np.where(stored > 0, subnormal, 0)
        if self.operand_unit:
            slack = slack + 2 * self.operand_unit * np.fmax(pick(bound.terms, index), 0)
        if self.numerics.ulps:
            slack = slack + 2 * self.numerics.ulps * half_ulp(magnitude, dtype)
        if self.compute is not dtype and self.compute.unit > dtype.unit * DOUBLE_ROUNDING:
            slack = slack + half_ulp(magnitude, self.compute)
        return slack

    def slack(self, bound: ErrorBound, magnitude: Array, dtype: Dtype, index: Index) -> Any:
        """The error allowed before the final rounding to `dtype`."""
        if tolerance := self.numerics.tolerance:
            return tolerance.atol + tolerance.rtol * magnitude
        rounding = self.compute.unit * np.fmax(pick(bound.scale, index), 0)
        underflow = self.compute.tiny * np.fmax(pick(bound.underflow, index), 0)
        return rounding + underflow + self.declared_slack(bound, magnitude, dtype, index)

    def final_rounding(self, magnitude: Array, dtype: Dtype) -> Any:
        if self.numerics.tolerance:
            return 0.0
        halves = 1 if self.numerics.rounding == "nearest" else 2
        return half_ulp(magnitude, dtype) * (halves + DOUBLE_ROUNDING)


@dataclass(slots=True)
class Expected:
    """The reference and the bound of one output, or of a piece of it."""

    value: Array
    """The reference, not yet rounded to `dtype`."""
    bound: ErrorBound
    """Each field is a scalar or a flat array."""
    dtype: Dtype
    precision: Precision
    most_ulps: float | None = None
    """A promise that narrows `allowed`, for showing it. The comparison knows nothing of it."""

    def target(self) -> Array:
        """The flat reference, clipped to the output's range if the kernel saturates."""
        value, dtype = self.value.reshape(-1), self.dtype
        if not self.precision.numerics.saturate or dtype.kind == "bool":
            return value
        if dtype.kind == "float":
            return np.where(np.isinf(value), value, np.clip(value, -dtype.largest, dtype.largest))
        limits = np.iinfo(dtype.numpy)
        # Long double holds the ends of int64, which float64 does not.
        wide = value.astype(np.longdouble) if value.dtype.kind == "f" else value
        clipped: Array = np.clip(wide, limits.min, limits.max)
        return clipped

    @property
    def allowed(self) -> Array:
        """The error that each element may have. Infinite for elements that are not judged."""
        return self.allowed_at(slice(None)).reshape(self.value.shape)

    def allowed_at(self, index: Index) -> Array:
        with np.errstate(all="ignore"):
            magnitude = np.abs(self.value.reshape(-1)[index].astype(self.precision.wide))
            if self.dtype.kind == "float":
                slack = self.precision.slack(self.bound, magnitude, self.dtype, index)
                allowed = slack + self.precision.final_rounding(magnitude + slack, self.dtype)
            elif tolerance := self.precision.numerics.tolerance:
                allowed = tolerance.atol + tolerance.rtol * magnitude
            else:
                allowed = np.full(magnitude.shape, self.precision.numerics.ulps)
            if self.most_ulps is not None:
                ulp = 2 * half_ulp(magnitude, self.dtype) if self.dtype.kind == "float" else 1
                promised = max(self.most_ulps, 0.5) + DOUBLE_ROUNDING / 2
                allowed = np.minimum(allowed, promised * ulp)
            allowed = np.where(np.isfinite(magnitude), allowed, 0)
            return np.where(pick(self.bound.unjudged, index), np.inf, allowed)

    @property
    def unjudged(self) -> int:
        mask = self.bound.unjudged
        return (
            int(np.count_nonzero(mask)) if isinstance(mask, np.ndarray) else mask * self.value.size
        )
