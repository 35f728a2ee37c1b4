"""Running error analysis: write an op's formula once more, and get what it may lose.

Each step adds its own rounding to what its operands had lost. A sum is charged on its largest
term, so the result also holds for the other ways to bracket the formula. The error is infinite
where a step overflows, and NaN or infinite where a value is.
"""

import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.dtypes import Array, Dtype
from workers.ops.op import Values
from workers.ops.pointwise import storage

STEP = 2.0
"""Units of u charged for one step, which leaves room for a reciprocal or a truncating adder."""
LIBRARY = 8.0
"""Units of u charged for exp, log or a root: 4 ulp."""
OVERFLOW_MARGIN = 1 + 2.0**-10
"""A kernel's own value may lie this much higher than the reference's."""

Axes = int | tuple[int, ...]


@dataclass(slots=True)
class Formats:
    compute: Dtype
    storage: Dtype
    """The narrowest float among the tensors, or the compute type."""
    operands: Dtype | None

    @classmethod
    def of(cls, values: Values) -> "Formats":
        return cls(values.compute, storage(values), values.operands)

    def exact(self, value: Array | float) -> "Inexact":
        # A bound needs no long double, which is slow.
        return Inexact(np.asarray(value, np.float64), 0.0, self)


@dataclass(slots=True)
class Inexact:
    value: Array
    error: Array | float
    """Absolute. It broadcasts to the value."""
    precision: Formats
    _size: Array | None = field(default=None, repr=False)

    @property
    def size(self) -> Array:
        if self._size is None:
            self._size = np.abs(self.value)
        return self._size

    @property
    def is_exact(self) -> bool:
        return isinstance(self.error, float) and self.error == 0

    def result(
        self, value: Array, inherited: Array | float, size: Array | None = None, units: Any = STEP
    ) -> "Inexact":
        """The outcome of a step that loses `units`·u of `size`, which defaults to its own."""
        compute = self.precision.compute
        own = np.abs(value) if size is None else None
        error = _rounding(own if size is None else size, units, compute)
        error += inherited
        error += compute.tiny
        return Inexact(value, error, self.precision, own)

    def __add__(self, other: "Operand") -> "Inexact":
        b = self._lift(other)
        return self.result(self.value + b.value, self.error + b.error, self.size + b.size)

    def __sub__(self, other: "Operand") -> "Inexact":
        b = self._lift(other)
        return self.result(self.value - b.value, self.error + b.error, self.size + b.size)

    def __mul__(self, other: "Operand") -> "Inexact":
        b = self._lift(other)
        return self.result(self.value * b.value, self._crossed(np.multiply, b))

    def __truediv__(self, other: "Operand") -> "Inexact":
        b = self._lift(other)
        value = self.value / b.value
        size, least = np.abs(value), np.maximum(b.size - b.error, 0)
        return self.result(value, (self.error + size * b.error) / least, size, 2 * STEP)

    def __matmul__(self, other: "Operand") -> "Inexact":
        a, b = self._as_operand(), self._lift(other)._as_operand()
        count = a.value.shape[-1]
        inherited = a._crossed(np.matmul, b) + count * self.precision.compute.tiny
        return self.result(a.value @ b.value, inherited, a.size @ b.size, count + 2 * STEP)

    def sum(self, axis: Axes) -> "Inexact":
        """In any order. The axes are kept."""
        total = self.value.sum(axis, keepdims=True)
        inherited = 0.0 if self.is_exact else self._errors().sum(axis, keepdims=True)
        count = self.value.size // max(total.size, 1)
        return self.result(total, inherited, self.size.sum(axis, keepdims=True), count + STEP)

    def mean(self, axis: Axes) -> "Inexact":
        total = self.sum(axis)
        return total.over(self.value.size // max(total.value.size, 1))

    def over(self, count: int) -> "Inexact":
        """Divided by a number of elements."""
        share = 1 / count if count else np.nan
        return self.result(self.value * share, self.error * share, units=2 * STEP)

    def sqrt(self) -> "Inexact":
        """Of a value that no kernel computes as negative."""
        root = np.sqrt(self.value)
        inherited = np.fmin(self.error / root, np.sqrt(self.error))
        return self.result(root, inherited, root, LIBRARY)

    def stored(self) -> "Inexact":
        """A usual intermediate, which a kernel may round to the type of its tensors."""
        return self._rounded_to(self.precision.storage)

    def transposed(self) -> "Inexact":
        error = self.error if self.is_exact else self._errors().swapaxes(-1, -2)
        return Inexact(self.value.swapaxes(-1, -2), error, self.precision)

    def where(self, kept: Array) -> "Inexact":
        """Exactly 0 elsewhere."""
        value, error = np.where(kept, self.value, 0), np.where(kept, self.error, 0)
        return Inexact(value, error, self.precision)

    def loss(self, like: Array, certain: Array | bool = False) -> ErrorBound:
        """For the reference `like`. Where the error is not finite, only `certain` is judged."""
        error = self._errors().reshape(like.shape)
        bounded = np.isfinite(error)
        if bounded.all():
            return ErrorBound(scale=error / self.precision.compute.unit)
        scale = np.where(bounded, error, 0) / self.precision.compute.unit
        return ErrorBound(scale=scale, unjudged=~(bounded | certain))

    def _errors(self) -> Array:
        if isinstance(self.error, np.ndarray) and self.error.shape == self.value.shape:
            return self.error
        return np.broadcast_to(self.error, self.value.shape)

    def _lift(self, other: "Operand") -> "Inexact":
        return other if isinstance(other, Inexact) else self.precision.exact(other)

    def _crossed(self, product: np.ufunc, other: "Inexact") -> Array | float:
        """What a product inherits from both factors."""
        if other.is_exact:
            return 0.0 if self.is_exact else product(self._errors(), other.size)
        theirs: Array = product(self.size, other._errors())
        if not self.is_exact:
            theirs += product(self._errors(), other.size + other.error)
        return theirs

    def _as_operand(self) -> "Inexact":
        operands = self.precision.operands
        return self._rounded_to(operands, roundings=2) if operands else self

    def _rounded_to(self, dtype: Dtype, roundings: int = 1) -> "Inexact":
        if dtype.digits >= self.precision.compute.digits:
            return self
        error = _rounding(self.size + self.error + dtype.tiny, roundings, dtype)
        error += self.error
        return Inexact(self.value, error, self.precision, self._size)


Operand = Inexact | Array | float


def exact(values: Values, array: Array) -> Inexact:
    """An input of the case, from which a formula starts."""
    return Formats.of(values).exact(array)


def _rounding(size: Any, units: Any, dtype: Dtype) -> Array:
    """units·u·size, or infinity where that size overflows: stretched, it overflows here too."""
    stretch = sys.float_info.max / dtype.largest * OVERFLOW_MARGIN
    error: Array = size * stretch
    error *= units * (dtype.unit / stretch)
    return error
