"""The number types of a format's fields, from one bit to 32. Values are held as float64."""

import re
from abc import ABC, abstractmethod
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ties = Literal["even", "away", "toward_zero", "up", "down", "any"]
ElementName = str | tuple[float, ...]

FLOAT_BITS = {
    "float4_e2m1fn": 4,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
    "float8_e4m3fn": 8,
    "float8_e4m3fnuz": 8,
    "float8_e5m2": 8,
    "float8_e5m2fnuz": 8,
    "float8_e8m0fnu": 8,
    "float16": 16,
    "bfloat16": 16,
    "float32": 32,
}
_ALIASES = {name.split("_")[-1].removesuffix("fn"): name for name in FLOAT_BITS}
_ALIASES |= {name.removesuffix("fn"): name for name in FLOAT_BITS}
_ALIASES |= {"e8m0": "float8_e8m0fnu", "fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_INTEGER = re.compile(r"(u?)int([1-9]|[12][0-9]|3[0-2])")


def canonical(written: ElementName) -> ElementName:
    """The one name of a type, or its table as a tuple. Raises `ValueError`."""
    if not isinstance(written, str):
        table = tuple(map(float, written))
        if len(table) not in (2, 4, 8, 16, 32, 64, 128, 256) or not np.isfinite(table).all():
            raise ValueError("a table has a finite value for each code: 2, 4, 8, … or 256 of them")
        return table
    name = _ALIASES.get(written.lower(), written.lower())
    if name not in FLOAT_BITS and not _INTEGER.fullmatch(name):
        raise ValueError(
            f"unknown type `{written}`; there are int2 to int32, uint1 to uint32, "
            f"{', '.join(FLOAT_BITS)}, and a list with the value of each code"
        )
    return name


def bits_of(name: ElementName) -> int:
    if not isinstance(name, str):
        return len(name).bit_length() - 1
    return FLOAT_BITS.get(name) or int(name.partition("int")[2])


def numpy_dtype(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes  # Most runs do without it.

    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return found


class Element(ABC):
    """A set of numbers, each with a bit pattern."""

    bits: int
    lowest: float
    highest: float
    is_float = False

    @abstractmethod
    def decode(self, patterns: Array) -> Array: ...

    @abstractmethod
    def encode(self, values: Array) -> Array:
        """The bit patterns of values that the type holds."""

    @abstractmethod
    def neighbours(self, x: Array) -> tuple[Array, Array]:
        """The nearest finite values at or below `x`, and at or above it. Both stay in range."""

    def nearest(self, x: Array, ties: Ties = "even") -> Array:
        below, above = self.neighbours(x)
        middle = (below + above) / 2
        goes_up = np.asarray(x > middle)
        tied = (x == middle) & (below < above)
        if ties in ("even", "any"):
            goes_up[tied] = self.encode(below[tied]) & 1 == 1
        elif ties != "down":
            goes_up[tied] = ties == "up" or (x[tied] > 0) == (ties == "away")
        return np.where(goes_up, above, below)


class _Integer(Element):
    def __init__(self, name: str) -> None:
        self.bits = bits_of(name)
        self.lowest = 0.0 if name.startswith("u") else -(2.0 ** (self.bits - 1))
        self.highest = self.lowest + 2.0**self.bits - 1

    def decode(self, patterns: Array) -> Array:
        values = patterns.astype(np.float64)
        return values - (values > self.highest) * 2.0**self.bits if self.lowest else values

    def encode(self, values: Array) -> Array:
        return np.asarray(values.astype(np.int64) & (2**self.bits - 1), np.uint32)

    def neighbours(self, x: Array) -> tuple[Array, Array]:
        inside = np.fmin(np.fmax(x, self.lowest), self.highest)
        return np.floor(inside), np.ceil(inside) + 0.0


class _Table(Element):
    def __init__(self, values: Array) -> None:
        self.bits, self._values = values.size.bit_length() - 1, values
        finite = np.flatnonzero(np.isfinite(values))
        self._grid, firsts = np.unique(values[finite], return_index=True)
        self._patterns = finite[firsts].astype(np.uint32)
        self.lowest, self.highest = float(self._grid[0]), float(self._grid[-1])

    def decode(self, patterns: Array) -> Array:
        values: Array = self._values[patterns]
        return values

    def encode(self, values: Array) -> Array:
        patterns: Array = self._patterns[np.searchsorted(self._grid, values)]
        return patterns

    def neighbours(self, x: Array) -> tuple[Array, Array]:
        inside = np.fmin(np.fmax(x, self.lowest), self.highest)
        index = np.searchsorted(self._grid, inside)
        above = self._grid[index]
        return np.where(above == inside, above, self._grid[index - 1]), above


class _NarrowFloat(_Table):
    is_float = True

    def __init__(self, name: str) -> None:
        self._dtype = numpy_dtype(name)
        self._unsigned = np.dtype(f"u{self._dtype.itemsize}")
        every = np.arange(2 ** FLOAT_BITS[name], dtype=self._unsigned).view(self._dtype)
        with np.errstate(invalid="ignore"):
            super().__init__(every.astype(np.float32).astype(np.float64))
        self._finest = float(self._grid[self._grid > 0][0])
        self._step_below_one = (float(self._grid[self._grid > 1][0]) - 1) / 2

    def neighbours(self, x: Array) -> tuple[Array, Array]:
        """Several times as fast as a search of the table."""
        inside = np.fmin(np.fmax(x, self.lowest), self.highest)
        step = np.maximum(np.ldexp(self._step_below_one, np.frexp(inside)[1]), self._finest)
        steps = inside / step
        below, above = (np.asarray(each(steps), np.float64) for each in (np.floor, np.ceil))
        return below * step + 0.0, above * step + 0.0

    def encode(self, values: Array) -> Array:
        """Unlike a search of the table, it keeps −0, NaN and infinities."""
        return values.astype(self._dtype).view(self._unsigned).astype(np.uint32)


class _Float32(Element):
    bits, is_float = 32, True
    highest = float(np.finfo(np.float32).max)
    lowest = -highest

    def decode(self, patterns: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return patterns.astype(np.uint32).view(np.float32).astype(np.float64)

    def encode(self, values: Array) -> Array:
        return values.astype(np.float32).view(np.uint32)

    def neighbours(self, x: Array) -> tuple[Array, Array]:
        inside = np.fmin(np.fmax(x, self.lowest), self.highest)
        near = inside.astype(np.float32)
        other = np.nextafter(near, np.where(near > inside, -np.inf, np.inf).astype(np.float32))
        other = np.where(near == inside, near, other).astype(np.float64)
        return np.minimum(near, other), np.maximum(near, other)


@cache
def element(name: ElementName) -> Element:
    """`name` is canonical."""
    if not isinstance(name, str):
        return _Table(np.array(name))
    if name == "float32":
        return _Float32()
    return _NarrowFloat(name) if name in FLOAT_BITS else _Integer(name)
