"""An op's tensors and dims, and the shape that each tensor has in a case.

| text                           | form        | a suite's shape is                    |
|--------------------------------|-------------|---------------------------------------|
| `a, b -> y`                    | elementwise | the output's own, of any rank         |
| `x[*m,k], w[k] -> y[*m,k]`     | rows        | the first input's own; k is the last  |
| `x[*m,k,*n] -> y[*m,*n]`       | axis        | the first input's own; `axis` picks k |
| `a[m,k], b[k,n] -> y[m,n]`     | dims        | the dims in order                     |

A size may be an expression over dims and attrs, and a tensor may have a dtype of its own:
`offsets[s+1]:int64`.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from workers.model.case import Scalar, Shape
from workers.model.dtypes import SPELLINGS
from workers.model.expressions import ExpressionError, parse

Form = Literal["elementwise", "rows", "axis", "dims"]
Sizes = tuple[int, ...]

_TENSOR = re.compile(r"\s*([A-Za-z_]\w*)\s*(?:\[([^\]]*)\])?\s*(?::\s*(\w+))?\s*(?:,|$)")
_COMMA_OUTSIDE_CALLS = re.compile(r",(?![^(]*\))")


class ShapeError(ValueError):
    """A shape does not fit the op."""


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
        written = [size.lstrip("*") for tensor in self.tensors for size in tensor.sizes or ()]
        found = dict.fromkeys(size for size in written if size.isidentifier())
        self.dims: tuple[str, ...] = ("n",)
        if self.form != "elementwise":
            self.dims = tuple(dims) or tuple(name for name in found if name not in attrs)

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
        for tensor in self.tensors:
            parts = [
                spans[size[1:]] if size.startswith("*") else (_size(size, names),)
                for size in tensor.sizes or ()
            ]
            shapes[tensor.name] = tuple(math.prod(part) for part in parts)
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
            parts = [sizes[:axis], (sizes[axis],), sizes[axis + 1 :]]
        return dict(zip(self.dims, parts, strict=False))

    def shape_from_dims(self, dims: Mapping[str, int]) -> Shape:
        """The shape that `{ m = 3, k = 5 }` means."""
        sizes = tuple(dims[name] for name in self.dims)
        return Shape(sizes, attrs={"axis": 1} if self.form == "axis" else {})


def _size(text: str, names: Mapping[str, Scalar]) -> int:
    try:
        size = int(parse(text)(names))
    except ExpressionError as error:
        raise ShapeError(str(error)) from None
    if size < 0:
        raise ShapeError(f"`{text}` would be {size}")
    return size


def _tensors(text: str) -> tuple[Tensor, ...]:
    tensors, position = [], 0
    while text[position:].strip():
        if not (found := _TENSOR.match(text, position)):
            raise ValueError(f"`{text[position:].strip()}` is not a tensor such as `x[m,k]:int64`")
        name, sizes, dtype = found.groups()
        if dtype and dtype.lower() not in SPELLINGS:
            raise ValueError(f"`{name}` has the unknown dtype `{dtype}`")
        if sizes is not None:
            sizes = tuple(
                size.strip() for size in _COMMA_OUTSIDE_CALLS.split(sizes) if size.strip()
            )
        tensors.append(Tensor(name, sizes, dtype and SPELLINGS[dtype.lower()].name))
        position = found.end()
    return tuple(tensors)
