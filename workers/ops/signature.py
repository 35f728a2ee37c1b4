"""An op's tensors and dims, and the shape that each tensor has in a case.

| text                           | form        | a suite's shape is                    |
|--------------------------------|-------------|---------------------------------------|
| `a, b -> y`                    | elementwise | the output's own, of any rank         |
| `x[*m,k], w[k] -> y[*m,k]`     | rows        | the first input's own; k is the last  |
| `x[*m,k,*n] -> y[*m,*n]`       | axis        | the first input's own; `axis` picks k |
| `a[m,k], b[k,n] -> y[m,n]`     | dims        | the dims in order                     |

A size may be an expression over dims and attrs, which must come out whole, and a tensor may have a
dtype or a quantised format of its own: `offsets[s+1]:int64`, `w[n,k]:q4_0`.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from msgspec.structs import replace

from workers.formats.built_in import DECLARATIONS
from workers.model.case import Scalar, Shape
from workers.model.dtypes import SPELLINGS
from workers.model.expressions import ExpressionError, parse

Form = Literal["elementwise", "rows", "axis", "dims"]
Sizes = tuple[int, ...]

MAX_ROUNDING = 1024
"""The most that a generated size is raised by, and so the largest divisor in a size."""

_TENSOR = re.compile(r"\s*([A-Za-z_]\w*)\s*(?:\[([^\]]*)\])?\s*(?::\s*(\w+))?\s*(?:,|$)")
_COMMA_OUTSIDE_CALLS = re.compile(r",(?![^(]*\))")


class ShapeError(ValueError):
    """A shape does not fit the op."""


class UnevenError(ShapeError):
    """A shape gives a dim or a size that is not whole. A larger size at `axis` may fit."""

    def __init__(self, message: str, axis: int, short: int = 1) -> None:
        super().__init__(message)
        self.axis, self.short = axis, short


@dataclass(frozen=True)
class Tensor:
    name: str
    sizes: tuple[str, ...] | None
    dtype: str | None
    """The tensor's own dtype, which a suite may override. None follows the case's dtype."""


@dataclass(frozen=True)
class Geometry:
    """The dims and tensor shapes of one case."""

    dims: dict[str, int]
    shapes: dict[str, Sizes]
    """The shapes as the signature writes them, which references see. Elementwise ones are flat."""
    own_shapes: dict[str, Sizes]
    """The shapes that array kernels get, before any broadcasting."""

    @cached_property
    def largest(self) -> int:
        """The number of elements of the largest tensor."""
        return max(map(math.prod, self.shapes.values()))


class Signature:
    def __init__(self, text: str, attrs: Iterable[str] = (), dims: Iterable[str] = ()) -> None:
        self.text = text
        left, arrow, right = text.partition("->")
        self.inputs, self.outputs = _tensors(left), _tensors(right)
        self.tensors = (*self.inputs, *self.outputs)
        if not arrow or not self.outputs:
            raise ValueError(f"`{text}` needs outputs after `->`, as in `x[m,k] -> y[m]`")
        if len({tensor.name for tensor in self.tensors}) < len(self.tensors):
            raise ValueError(f"`{text}` gives two tensors one name")
        self.form = self._form()
        self._written = [size for tensor in self.tensors for size in tensor.sizes or ()]
        found = [name for size in self._written for name in _names(size) if name not in attrs]
        alone = [size.lstrip("*") for size in self._written if size.lstrip("*") in found]
        # A size of its own places a dim, so that a suite's shapes keep their meaning.
        order = alone if self.form == "dims" and set(alone) == set(found) else found
        self.dims: tuple[str, ...] = ("n",)
        if self.form != "elementwise":
            self.dims = tuple(dims or dict.fromkeys(order))

    def require_resolvable(self) -> None:
        """Raises `ValueError` unless a suite's shape gives every dim."""
        for size in self._written:
            if size.startswith("*") and size[1:] not in self.dims:
                raise ValueError(f"`{size}` in `{self.text}`: `*` goes before a dim, as in `*m`")
        if self.form in ("rows", "axis"):
            first = self.tensors[0]
            count = len(first.sizes or ())
            is_fixed_row = self.form == "rows" and len(self.dims) == 1
            if len(self.dims) != count and not is_fixed_row:
                raise ValueError(
                    f"`{self.text}` has the dims {', '.join(self.dims)}, but with `*` a shape is "
                    f"that of `{first.name}`, which gives {count}; leave out the `*`, or make a "
                    "dim an attr"
                )

    def _form(self) -> Form:
        bare = [tensor.sizes is None for tensor in self.tensors]
        if all(bare):
            return "elementwise"
        if any(bare):
            raise ValueError(f"`{self.text}` gives sizes for some tensors; give them for all")
        stars = tuple(size.startswith("*") for size in self.tensors[0].sizes or ())
        if not any(stars):
            return "dims"
        if stars == (True, False):
            return "rows"
        if stars == (True, False, True):
            return "axis"
        raise ValueError(f"`{self.text}`: a first input with `*` is `[*m,k]` or `[*m,k,*n]`")

    def geometry(self, shape: Shape, attrs: Mapping[str, Scalar]) -> Geometry:
        """Resolves a suite's shape to dims and tensor shapes. Raises `ShapeError`."""
        if self.form == "elementwise":
            n = math.prod(shape.sizes)
            own = {tensor.name: shape.sizes for tensor in self.tensors}
            return Geometry({"n": n}, dict.fromkeys(own, (n,)), own | (shape.operands or {}))
        spans = self._spans(shape.sizes, attrs)
        dims = {name: math.prod(span) for name, span in spans.items()}
        names = {**attrs, **dims}
        shapes: dict[str, Sizes] = {}
        own_shapes: dict[str, Sizes] = {}
        known: dict[str, Sizes] = {f"*{name}": span for name, span in spans.items()}
        for tensor in self.tensors:
            parts = []
            for size in tensor.sizes or ():
                if size not in known:
                    known[size] = (self._size(size, names),)
                parts.append(known[size])
            shapes[tensor.name] = tuple(map(math.prod, parts))
            own_shapes[tensor.name] = sum(parts, ())
        return Geometry(dims, shapes, own_shapes)

    def _spans(self, sizes: Sizes, attrs: Mapping[str, Scalar]) -> dict[str, Sizes]:
        """Maps each dim to the sizes of a suite's shape that it is the product of."""
        parts: list[Sizes]
        if self.form == "dims":
            if len(sizes) != len(self.dims):
                raise ShapeError(
                    f"{list(sizes)} has {len(sizes)} sizes, but a shape here is "
                    f"[{', '.join(self.dims)}]"
                )
            parts = [(size,) for size in sizes]
        else:
            axis = int(attrs["axis"]) if self.form == "axis" else -1
            if not -len(sizes) <= axis < len(sizes):
                raise ShapeError(f"{list(sizes)} has no axis {axis}")
            axis %= len(sizes)
            parts = [sizes[:axis], (self._along(sizes, axis, attrs),), sizes[axis + 1 :]]
        return dict(zip(self.dims, parts, strict=False))

    def _along(self, sizes: Sizes, axis: int, attrs: Mapping[str, Scalar]) -> int:
        """The dim that gives the first input this size along the axis without a `*`."""
        text = (self.tensors[0].sizes or ())[1]
        if text in self.dims or (len(self.dims) > 1 and self.dims[1] not in _names(text)):
            return sizes[axis]
        names = {**attrs, self.dims[0]: math.prod(sizes[:axis])}
        dim = solve(text, self.dims[1] if len(self.dims) > 1 else "", sizes[axis], names)
        if dim is None:
            raise UnevenError(f"`{text}` cannot be {sizes[axis]}", axis)
        return dim

    def _size(self, text: str, names: Mapping[str, Scalar]) -> int:
        if type(size := names.get(text)) is int and size >= 0:
            return size
        try:
            size = parse(text)(names)
        except ExpressionError as error:
            raise ShapeError(str(error)) from None
        if not isinstance(size, int | float) or not 0 <= size < math.inf:
            raise ShapeError(f"`{text}` would be {size!r}")
        if size != int(size):
            used = [at for at, dim in enumerate(self.dims) if dim in parse(text).names]
            message = f"`{text}` would be {size:g}, which is not whole"
            if not used:
                raise ShapeError(message)
            along = int(names["axis"]) if self.form == "axis" else -1
            raise UnevenError(message, used[-1] if self.form == "dims" else along)
        return int(size)

    def evened(self, shape: Shape, attrs: Mapping[str, Scalar]) -> Shape:
        """The shape with its sizes raised until all dims and sizes are whole, if that is near."""
        sizes = list(shape.sizes)
        with suppress(ShapeError):
            for _ in range(MAX_ROUNDING if self._has_expressions else 0):
                try:
                    self.geometry(moved := replace(shape, sizes=tuple(sizes)), attrs)
                except UnevenError as error:
                    sizes[error.axis] += error.short
                else:
                    return moved
        return shape

    @cached_property
    def _has_expressions(self) -> bool:
        return any(size.lstrip("*") not in self.dims for size in self._written)

    def shape_from_dims(self, dims: Mapping[str, int], attrs: Mapping[str, Scalar]) -> Shape:
        """The shape that `{ m = 3, k = 5 }` means. Raises `ShapeError`."""
        sizes = [dims[name] for name in self.dims]
        if self.form in ("rows", "axis"):
            text = (self.tensors[0].sizes or ())[1]
            if len(self.dims) == 1 or self.dims[1] in _names(text):
                sizes[1:2] = [self._size(text, {**attrs, **dims})]
        return Shape(tuple(sizes), attrs={"axis": 1} if self.form == "axis" else {})


def solve(text: str, dim: str, size: int, known: Mapping[str, Scalar]) -> int | None:
    """The least value of `dim` at which a size that grows with it is `size`, if there is one."""

    def value(guess: int) -> float:
        try:
            return float(parse(text)({**known, dim: guess}))
        except ValueError:  # Such as `2**k` for a large k.
            return math.inf

    found = bisect_left(range((size + 1) * MAX_ROUNDING), float(size), key=value)
    return found if value(found) == size else None


def _names(size: str) -> list[str]:
    """The dims and attrs in a size, in order of appearance."""
    names = parse(size.lstrip("*")).names
    return [word for word in re.findall(r"\w+", size) if word in names]


def _tensors(text: str) -> tuple[Tensor, ...]:
    tensors, position = [], 0
    while text[position:].strip():
        if not (found := _TENSOR.match(text, position)):
            raise ValueError(f"`{text[position:].strip()}` is not a tensor such as `x[m,k]:int64`")
        name, sizes, dtype = found.groups()
        if dtype and dtype.lower() in SPELLINGS:
            dtype = SPELLINGS[dtype.lower()].name
        elif dtype and dtype.lower() not in DECLARATIONS:
            raise ValueError(f"`{name}` has the unknown dtype `{dtype}`")
        if sizes is not None:
            sizes = tuple(
                size.strip() for size in _COMMA_OUTSIDE_CALLS.split(sizes) if size.strip()
            )
        tensors.append(Tensor(name, sizes, dtype and dtype.lower()))
        position = found.end()
    return tuple(tensors)
