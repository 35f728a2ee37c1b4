"""Running error analysis: evaluating an op's formula on `Inexact` values yields its error bound.

Each step adds its own rounding to the errors of its operands. An addition is charged on Σ|terms|,
not on its result, so the bound also holds for other ways to bracket the formula. The error is
infinite where a step overflows the compute type, and NaN or infinite where a value is;
`Inexact.bound` leaves such elements unjudged.
"""

import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.dtypes import Array, Dtype
from workers.ops.bounds import storage
from workers.ops.op import Values

STEP = 2.0
"""Units of u for one operation: twice a rounding, to allow a reciprocal or a truncating adder."""
LIBRARY_CALL = 8.0
"""Units of u charged for exp, log or a root: 4 ulp."""
OVERFLOW_MARGIN = 1 + 2.0**-10
"""A value this close to overflow counts as overflowing, since a kernel's may be higher."""

AxisSet = int | tuple[int, ...]


@dataclass(slots=True)
class Formats:
    """The float types in which a kernel computes, stores intermediates and multiplies matrices."""

    compute: Dtype
    storage: Dtype
    """The narrowest float among the tensors, or the compute type."""
    operands: Dtype | None

    def exact(self, value: Array | float) -> "Inexact":
        # A bound needs no long double, which is slow.
        return Inexact(np.asarray(value, np.float64), 0.0, self)


@dataclass(slots=True)
class Inexact:
    """An exact value, and a bound on how far a kernel's version of it may be off."""

    value: Array
    error: Array | float
    """The absolute error. It broadcasts to the value."""
    formats: Formats
    _abs: Array | None = field(default=None, repr=False)

    @property
    def abs(self) -> Array:
        if self._abs is None:
            self._abs = np.abs(self.value)
        return self._abs

    @property
    def is_exact(self) -> bool:
        return isinstance(self.error, float) and self.error == 0

    def result(
        self, value: Array, inherited: Array | float, size: Array | None = None, units: Any = STEP
    ) -> "Inexact":
        """Adds units·u·size (|value| by default) and an underflow to a step's inherited error."""
        compute = self.formats.compute
        own = np.abs(value) if size is None else None
        error = _rounding(own if size is None else size, units, compute)
        error += inherited
        error += compute.tiny
        return Inexact(value, error, self.formats, own)

    def __add__(self, other: "Operand") -> "Inexact":
        b = self._lift(other)
        return self.result(self.value + b.value, self.error + b.error, self.abs + b.abs)

    def __sub__(self, other: "Operand") -> "Inexact":
        b = self._lift(other)
        return self.result(self.value - b.value, self.error + b.error, self.abs + b.abs)

    def __mul__(self, other: "Operand") -> "Inexact":
        b = self._lift(other)
        return self.result(self.value * b.value, self._crossed(np.multiply, b))

    def __truediv__(self, other: "Operand") -> "Inexact":
        b = self._lift(other)
        value = self.value / b.value
        size, least = np.abs(value), np.maximum(b.abs - b.error, 0)
        return self.result(value, (self.error + size * b.error) / least, size, 2 * STEP)

    def __matmul__(self, other: "Operand") -> "Inexact":
        a, b = self._as_operand(), self._lift(other)._as_operand()
        count = a.value.shape[-1]
        inherited = a._crossed(np.matmul, b) + count * self.formats.compute.tiny
        return self.result(a.value @ b.value, inherited, a.abs @ b.abs, count + 2 * STEP)

    def sum(self, axis: AxisSet) -> "Inexact":
        """Sums in any order, keeping the axes."""
        total = self.value.sum(axis, keepdims=True)
        inherited = 0.0 if self.is_exact else self._errors().sum(axis, keepdims=True)
        count = self.value.size // max(total.size, 1)
        return self.result(total, inherited, self.abs.sum(axis, keepdims=True), count + STEP)

    def mean(self, axis: AxisSet) -> "Inexact":
        total = self.sum(axis)
        return total.over(self.value.size // max(total.value.size, 1))

    def over(self, count: int) -> "Inexact":
        """Divides by a count, perhaps through its reciprocal. NaN if the count is 0."""
        share = 1 / count if count else np.nan
        return self.result(self.value * share, self.error * share, units=2 * STEP)

    def sqrt(self) -> "Inexact":
        """The root of a value that no kernel computes as negative. √error caps the error near 0."""
        root = np.sqrt(self.value)
        inherited = np.fmin(self.error / root, np.sqrt(self.error))
        return self.result(root, inherited, root, LIBRARY_CALL)

    def stored(self) -> "Inexact":
        """Allows a rounding to the storage type, for an intermediate that kernels usually store."""
        return self._rounded_to(self.formats.storage)

    def transposed(self) -> "Inexact":
        error = self.error if self.is_exact else self._errors().swapaxes(-1, -2)
        return Inexact(self.value.swapaxes(-1, -2), error, self.formats)

    def where(self, kept: Array) -> "Inexact":
        """Keeps the masked elements, and makes the others exactly 0."""
        value, error = np.where(kept, self.value, 0), np.where(kept, self.error, 0)
        return Inexact(value, error, self.formats)

    def unbounded(self, at: Array) -> "Inexact":
        return Inexact(self.value, np.where(at, np.inf, self.error), self.formats)

    def bound(self, like: Array, certain: Array | bool = False) -> ErrorBound:
        """The bound for `like`. Where the error is not finite, only `certain` is judged."""
        error = self._errors().reshape(like.shape)
        bounded = np.isfinite(error)
        if bounded.all():
            return ErrorBound(scale=error / self.formats.compute.unit)
        scale = np.where(bounded, error, 0) / self.formats.compute.unit
        return ErrorBound(scale=scale, unjudged=~(bounded | certain))

    def _errors(self) -> Array:
        if isinstance(self.error, np.ndarray) and self.error.shape == self.value.shape:
            return self.error
        return np.broadcast_to(self.error, self.value.shape)

    def _lift(self, other: "Operand") -> "Inexact":
        return other if isinstance(other, Inexact) else self.formats.exact(other)

    def _crossed(self, product: np.ufunc, other: "Inexact") -> Array | float:
        """The error that a product inherits: |a|·error(b) + error(a)·(|b| + error(b))."""
        if other.is_exact:
            return 0.0 if self.is_exact else product(self._errors(), other.abs)
        theirs: Array = product(self.abs, other._errors())
        if not self.is_exact:
            theirs += product(self._errors(), other.abs + other.error)
        return theirs

    def _as_operand(self) -> "Inexact":
        operands = self.formats.operands
        return self._rounded_to(operands, roundings=2) if operands else self

    def _rounded_to(self, dtype: Dtype, roundings: int = 1) -> "Inexact":
        if dtype.digits >= self.formats.compute.digits:
            return self
        error = _rounding(self.abs + self.error + dtype.tiny, roundings, dtype)
        error += self.error
        return Inexact(self.value, error, self.formats, self._abs)


Operand = Inexact | Array | float


def exact(values: Values, array: Array) -> Inexact:
    """Wraps an input of the case, with no error, to start a formula."""
    return Formats(values.compute, storage(values), values.operands).exact(array)


def _rounding(size: Any, units: Any, dtype: Dtype) -> Array:
    """units·u·size, or infinity where `size` overflows `dtype`."""
    # Scaling dtype's largest value to float64's makes the overflow happen here, with no mask.
    stretch = sys.float_info.max / dtype.largest * OVERFLOW_MARGIN
    error: Array = size * stretch
    error *= units * (dtype.unit / stretch)
    return error
