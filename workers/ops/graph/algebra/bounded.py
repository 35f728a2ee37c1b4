"""An exact tensor, with three measures of how far a right kernel's version of it may be off.

`worst` is a limit. It grows too fast through sums of sums, so each sum cuts it down to `REACH`
standard deviations, which `variance` tracks. Variances add only if errors are independent, so
`drift` follows the signed error that elements may have in common, as from a rounded row total.

NaN in `worst` marks an element that may hold anything. It spreads through arithmetic by itself.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workers.model.dtypes import FLOAT16, TF32, Array, Dtype, round_to
from workers.ops.bounds import finite_abs
from workers.ops.graph.refusals import Opaque
from workers.system.fusion import fused

REACH = 8.0
"""Standard deviations that an error is taken never to exceed."""
ROUNDING_SD = 0.43
"""The standard deviation of one rounding, in units of u·|value|."""


if TYPE_CHECKING:
    lazy = cached_property
else:

    class lazy:
        """A `cached_property` without Python 3.11's lock, which costs more than a small array."""

        def __init__(self, compute):
            self._compute, self._name = compute, compute.__name__

        def __get__(self, instance, owner):
            found = instance.__dict__[self._name] = self._compute(instance)
            return found


def greatest(array: Array) -> Any:
    """The maximum of sizes, which is NaN if any is, and 0 if there are none."""
    return np.maximum.reduce(array, None, initial=0)


@dataclass
class Model:
    """What is known of the kernel's arithmetic, and what one analysis has met so far."""

    compute: Dtype
    storage: Dtype | None
    """The 16-bit type among the kernel's tensors, to which it may round a product's operands."""
    operands: Dtype | None
    independent: bool
    """Whether the inputs are random enough for different elements to round differently."""
    everywhere: Dtype | None = None
    """A type to which any step may be rounded, for a reference that is written without types."""
    is_catalogue: bool = False
    """Whether the reference is one of ours, which passes no stand-in to `np.asarray` or its kin."""
    will_differentiate: bool = False
    """Whether a backward pass follows, for which pooling must bound the positions it picks."""
    backward: bool = False
    """Whether gradients are being computed, for which either side of a kink is right."""
    estimated: set[str] = field(default_factory=set)
    """The ops without a rule, whose errors were found by perturbation."""
    undecided: bool = False
    """Whether Python has branched on a value that rounding could change."""
    unordered: dict[tuple[int, ...], int] = field(default_factory=dict)
    """The shapes of results whose order is free, as for topk(sorted=False), with their axes."""
    scalar_error: float = 0.0
    """The largest relative error of a number that has left a tensor, as through `item()`."""
    decoded: "dict[int, Bounded]" = field(default_factory=dict)
    """The quantised inputs by position, with what decoding them may lose."""
    block: tuple[int, int] | None = None
    """While a block of rows is followed: its prime number of rows, and that of the whole."""

    def in_whole(self, size: int) -> int:
        """The size that a tensor of a block would have with all rows."""
        if self.block is None or size % self.block[0]:
            return size
        return size // self.block[0] * self.block[1]

    def require_within_rows(self, terms: int) -> None:
        """A mean over the rows of a block may equal that of the whole, but it errs less."""
        if self.in_whole(terms) != terms:
            raise Opaque

    @lazy
    def huge(self) -> float:
        """From here on a product may overflow, if a kernel takes its factors in another order."""
        return min(math.sqrt(max(self.compute.largest, 2.0**128)), self.compute.largest / 4)

    @property
    def has_variances(self) -> bool:
        """The square of a float64's error may underflow. Its worst case is tight enough."""
        return self.compute.size < 8


_model: ContextVar[Model] = ContextVar("model")
model = _model.get


@contextmanager
def analysing(chosen: Model) -> Iterator[None]:
    token = _model.set(chosen)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _model.reset(token)


class Errors(NamedTuple):
    worst: Array
    variance: Array
    drift: Array

    def times(self, slope: Any) -> "Errors":
        return Errors(self.worst * abs(slope), self.variance * (slope * slope), self.drift * slope)

    def plus(self, other: "Errors | None") -> "Errors":
        if other is None:
            return self
        # Drifts have separate causes, so they must not cancel.
        size = np.maximum(np.abs(self.drift), np.abs(other.drift))
        drift = np.copysign(size, self.drift + other.drift)
        return Errors(self.worst + other.worst, self.variance + other.variance, drift)

    def each(self, change: Callable[[Array], Array]) -> "Errors":
        return Errors(change(self.worst), change(self.variance), change(self.drift))

    def capped(self) -> "Errors":
        """Cuts the worst case down to what is likely."""
        return self.cut() if model().has_variances else self

    def cut(self) -> "Errors":
        worst, variance, drift = self
        return Errors(np.minimum(worst, REACH * np.sqrt(variance)), variance, drift)


_plus = fused(Errors.plus)


def finite_size(x: Array, is_ordinary: bool) -> Array:
    """|x|, with 0 for what is not finite."""
    size: Array = np.abs(x) if is_ordinary else finite_abs(x)
    return size


def combined(parts: Iterable[Errors | None]) -> Errors | None:
    present = [part for part in parts if part is not None]
    return reduce(_plus, present) if present else None


def rounding(worst: Array, sign: Any) -> Errors:
    """The errors of a rounding of at most `worst`. Its drift scales values of this sign alike."""
    sd = worst * ROUNDING_SD
    return Errors(worst, sd * sd, np.copysign(sd, sign))


def jump(size: Array) -> Errors:
    """The errors of a value that is either right or off by `size`."""
    return Errors(size, size * size, np.zeros(np.shape(size)))


@dataclass(eq=False)
class Bounded:
    value: Array
    """float64 or long double, int64 or bool."""
    errors: Errors | None = None
    """Arrays of the value's shape. None if every kernel has exactly this value."""
    held: Dtype | None = None
    """The narrow type that the value is already rounded to."""
    if_scaled: Array | None = None
    """The further standard deviation if this sum is scaled, since a kernel may scale its terms."""
    rivals: Callable[[Array], Array] | None = None
    """For chosen indices: maps a kernel's to a mask of those that are as good."""
    terms: int = 0
    """The length of this sum. What is added to it may be its first term, and round as often."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def is_float(self) -> bool:
        return self.value.dtype.kind == "f"

    @lazy
    def real(self) -> Array:
        """The value in float64, which is enough for an error."""
        return np.asarray(self.value, np.float64)

    @lazy
    def abs(self) -> Array:
        return np.asarray(np.abs(self.real))

    @lazy
    def is_ordinary(self) -> bool:
        """Whether every element is finite and far from overflow."""
        flat, huge = self.real.ravel("K"), model().huge
        # The first test is the faster, and settles nearly all data.
        return bool(flat.dot(flat) < huge * (huge / 2) or greatest(self.abs) < huge)

    @property
    def worst(self) -> Array:
        return np.zeros(self.shape) if self.errors is None else self.errors.worst

    @property
    def all_errors(self) -> Errors:
        return self.errors or Errors(*[np.zeros(self.shape)] * 3)

    def with_errors(self, errors: Errors | None) -> "Bounded":
        shape = self.value.shape
        for part in errors or ():
            if type(part) is not np.ndarray or part.shape != shape:
                errors = errors and errors.each(lambda part: spread(part, shape))
                break
        changed = self.copy()
        changed.errors, changed.held, changed.rivals = errors, None, None
        return changed

    def copy(self) -> "Bounded":
        """It shares the arrays, and what has been computed from the value."""
        other = object.__new__(Bounded)
        other.__dict__ = self.__dict__.copy()
        return other

    def plus_errors(self, errors: Errors) -> "Bounded":
        return self.with_errors(_plus(errors, self.errors) if self.errors else errors)

    def rearranged(self, change: Callable[[Array], Array]) -> "Bounded":
        """Applies a function that only moves, repeats or drops elements."""
        errors = self.errors and self.errors.each(change)
        if_scaled = None if self.if_scaled is None else change(self.if_scaled)
        moved = Bounded(
            np.asarray(change(self.value)), errors, self.held, if_scaled, None, self.terms
        )
        if self.__dict__.get("is_ordinary"):
            moved.is_ordinary = True
        return moved

    def reshaped(self, shape: Sequence[int]) -> "Bounded":
        if shape == self.shape:
            return self.copy()
        moved = self.rearranged(lambda part: part.reshape(shape))
        moved.rivals = self.rivals
        return moved

    def unknown_at(self, mask: Any) -> "Bounded":
        if mask is False or not np.count_nonzero(mask):
            return self
        errors = self.all_errors
        return self.with_errors(errors._replace(worst=np.where(mask, np.nan, errors.worst)))

    def shared(self, sources: int | None = None) -> "Bounded":
        """For a tensor that is broadcast: all that use one element have its error in common."""
        if self.errors is None:
            return self
        worst, variance, drift = self.errors
        # Few errors are a small sample, whose RMS may well be above its expected value.
        chance = 1 + 3 / math.sqrt(max(model().in_whole(sources or self.value.size), 1))
        result = self.copy()
        result.errors = Errors(worst, variance * chance, np.copysign(np.sqrt(variance), drift))
        return result

    def rounded(self, dtype: Dtype | None, roundings: int = 1) -> "Bounded":
        """Allows a rounding to a type that is narrower than the compute type."""
        if dtype is None or dtype.digits >= model().compute.digits or self.held is dtype:
            return self
        least = dtype.smallest_subnormal if dtype.tiny > model().compute.tiny else None
        about = self.real, self.errors, roundings * dtype.unit, least, self.is_ordinary
        if self.errors and self.value.size:
            result = self.with_errors(_with_rounding(*about))
        elif (is_held := is_held_by(self.value, dtype)).all():
            result = self.copy()
        else:
            worst = _worst_rounding(*about) * ~is_held
            result = self.with_errors(rounding(worst, self.real)) if worst.any() else self.copy()
        if dtype.largest < model().huge:
            size = finite_size(self.real, self.is_ordinary)
            result = _overflowed(result, size + result.worst > dtype.largest * (1 + dtype.unit))
        result.held = dtype
        return result


def _worst_rounding(
    x: Array, errors: Errors | None, unit: float, subnormal: float | None, is_ordinary: bool
) -> Any:
    size = finite_size(x, is_ordinary)
    if subnormal is None:
        return size * unit
    return size * unit + np.minimum(size + errors.worst if errors else size, subnormal)


@fused
def _with_rounding(x: Array, errors: Errors | None, *about: Any) -> Errors:
    return rounding(_worst_rounding(x, errors, *about), x).plus(errors)


def _overflowed(x: Bounded, beyond: Array) -> Bounded:
    """A value below a narrow type's range still masks, as −inf does. One above it is unknown."""
    if not beyond.any():
        return x
    masks = beyond & (x.worst < -x.real / 2)
    value = np.where(masks, -(model().huge ** 1.5), x.value)
    return Bounded(value, x.errors).unknown_at(beyond & ~masks)


def is_held_by(value: Array, dtype: Dtype) -> Array:
    if dtype is TF32:  # It has float16's digits, and float32's range.
        value, dtype = np.asarray(np.frexp(value)[0]), FLOAT16
    return np.asarray(round_to(value, dtype).astype(np.float64) == value)


def spread(array: Any, shape: tuple[int, ...]) -> Array:
    found: Array = np.asarray(array)
    return found if found.shape == shape else np.broadcast_to(found, shape)


def exact(value: Any) -> Bounded:
    return Bounded(np.asarray(value))


def constant(number: Any, dtype: Dtype | None = None) -> Bounded:
    """A Python number, which a kernel may round to the compute type or to `dtype`."""
    value = np.asarray(number)
    if value.dtype.kind != "f" and dtype is None:
        return Bounded(value)
    value, context = value.astype(np.promote_types(value.dtype, np.float64)), model()
    worst = _lost_in(float(value), context.compute, dtype or context.compute)
    if context.scalar_error and math.isfinite(value) and not float(value).is_integer():
        worst += context.scalar_error * abs(float(value))
    if not worst:
        return Bounded(value)
    size = np.asarray(worst)
    # The error is known, not random: `shared` must not make more of it than it is.
    return Bounded(value, Errors(size, size * size / 4, size))


@lru_cache(maxsize=256)
def _lost_in(number: float, *types: Dtype) -> float:
    gaps = [abs(float(round_to(np.asarray(number), each)) - number) for each in types]
    return max((gap for gap in gaps if gap < math.inf), default=0.0)


def inherited(x: Bounded, shape: tuple[int, ...]) -> Errors | None:
    """The errors of an operand of an elementwise op whose result has this shape."""
    return x.errors and (x.shared() if x.value.size < math.prod(shape) else x).errors


def settled(result: Bounded, operands: Sequence[Bounded], masks: bool = False) -> Bounded:
    """Decides which results of an elementwise op are known, where values are huge or not finite.

    A NaN that an operand brought is certain, as is an infinity. A huge value stays known while it
    stays huge. What is finite again may be NaN in a kernel, unless the op `masks`, as exp does.
    """
    for each in (result, *operands):
        if not each.is_ordinary:
            break
    else:
        return result

    def any_operand(test: Callable[[Bounded], Array]) -> Any:
        return reduce(np.logical_or, map(test, operands))

    huge, value = model().huge, result.real
    had_nan = any_operand(lambda x: np.isnan(x.real))
    had_infinity = any_operand(lambda x: np.isinf(x.real))
    unknown = any_operand(lambda x: np.isnan(x.worst))
    unknown = unknown | np.isnan(value) & (had_infinity | ~had_nan)
    at_pole = any_operand(lambda x: (x.real == 0) & (x.worst == 0))
    unknown = unknown | np.isinf(value) & ~(had_infinity | at_pole)
    # Only −inf that was given as such is a mask.
    unknown = unknown | (value == -np.inf) & any_operand(lambda x: x.real == np.inf)
    if not masks:
        unknown = unknown | (result.abs < huge) & any_operand(lambda x: ~(x.abs < huge))
    finite = np.isfinite(value)
    errors = result.errors and result.errors.each(lambda part: np.where(finite, part, 0))
    return result.with_errors(errors).unknown_at(unknown)
