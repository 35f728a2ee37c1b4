"""An op as a kernel sees it when some of its tensors are in quantised formats.

Each such tensor is replaced by the plain tensors that store it, so launches, guards, back ends and
reports need to know nothing of formats. A suite's shapes, and the dims, stay those of the values.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache

from workers.formats.declaration import Format
from workers.formats.packing import stored_shape
from workers.model.case import Scalar, Shape, Variant
from workers.model.dtypes import DTYPES, FLOAT32, Array, Dtype
from workers.model.expressions import parse
from workers.ops.op import Domain, Draw, Op
from workers.ops.signature import Geometry, ShapeError, Signature, Sizes, Tensor, UnevenError

MOST_VALUES = 9_000_000
"""An op's extra case is left out if whole blocks make it larger: 65,539 rows of 128 still fit."""


@dataclass(frozen=True)
class StoredGeometry(Geometry):
    logical: Geometry
    """The shapes of the values."""

    @cached_property
    def largest(self) -> int:
        return max(self.logical.largest, *map(math.prod, self.shapes.values()))


class StoredSignature(Signature):
    def __init__(self, logical: Signature, formats: Mapping[str, Format]) -> None:
        vars(self).update(vars(logical))
        self._logical, self._formats, self._has_expressions = logical, formats, True
        inputs: list[Tensor] = []
        outputs: list[Tensor] = []
        for tensor in logical.tensors:
            side = inputs if tensor in logical.inputs else outputs
            if tensor.name not in formats:
                side.append(tensor)
                continue
            for part in formats[tensor.name].parts:
                stored = Tensor(tensor.name + part.suffix, tensor.sizes, part.dtype)
                (inputs if part.fields[0].given else side).append(stored)
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.tensors = (*inputs, *outputs)

    def geometry(self, shape: Shape, attrs: Mapping[str, Scalar]) -> StoredGeometry:
        logical = self._logical.geometry(shape, attrs)
        shapes, own_shapes = dict(logical.shapes), dict(logical.own_shapes)
        for tensor in (each for each in self._logical.tensors if each.name in self._formats):
            format, sizes = self._formats[tensor.name], logical.shapes[tensor.name]
            self._require_blocks(tensor, format, sizes, shape)
            own = sizes if format.spans_rows else logical.own_shapes[tensor.name]
            for part in format.parts:
                shapes[tensor.name + part.suffix] = stored_shape(format, part, sizes)
                own_shapes[tensor.name + part.suffix] = stored_shape(format, part, own)
        return StoredGeometry(logical.dims, shapes, own_shapes, logical)

    def _require_blocks(self, tensor: Tensor, format: Format, sizes: Sizes, shape: Shape) -> None:
        written = reversed(tensor.sizes or ())
        for text, size, multiple in zip(written, sizes[::-1], format.multiples[::-1], strict=False):
            if not size % multiple:
                continue
            dim = text.lstrip("*")
            message = (
                f"{tensor.name} in {format} needs {dim} % {multiple} == 0, and {dim} is {size}"
            )
            used = [at for at, each in enumerate(self.dims) if each in parse(dim).names]
            if not used or (dim != text and len(shape.sizes) < 2):
                raise ShapeError(message)
            axis = used[-1] if self.form == "dims" else -1 - (dim != text)
            raise UnevenError(message, axis, -size % multiple if text in self.dims else 1)


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredOp(Op):
    logical_dtypes: Mapping[str, Dtype]
    """The dtypes that the reference sees. A quantised tensor has that of the plain floats."""
    decoding: Op
    """The op on values, with `formats` set."""

    @cached_property
    def parsed(self) -> StoredSignature:
        return StoredSignature(self.decoding.parsed, self.formats)

    @cached_property
    def with_rows(self) -> frozenset[str]:
        return frozenset()

    def peak(self, geometry: Geometry) -> int:
        return geometry.largest

    def formats_of(self, tensors: tuple[Tensor, ...]) -> dict[str, Format]:
        return {t.name: self.formats[t.name] for t in tensors if t.name in self.formats}

    @cached_property
    def quantised_inputs(self) -> dict[str, Format]:
        return self.formats_of(self.decoding.parsed.inputs)

    @cached_property
    def quantised_outputs(self) -> dict[str, Format]:
        return self.formats_of(self.decoding.parsed.outputs)


def stored_op(op: Op, variant: Variant) -> Op:
    return _stored(op.logical or op, tuple(variant.formats.items()), tuple(variant.dtypes.items()))


@lru_cache(maxsize=256)
def _stored(
    op: Op, named: tuple[tuple[str, Format], ...], stored: tuple[tuple[str, str], ...]
) -> Op:
    formats, dtypes = dict(named), dict(stored)
    plain = {t.name: DTYPES[dtypes[t.name]] for t in op.parsed.tensors if t.name not in formats}
    floats = (dtype for dtype in plain.values() if dtype.kind == "float" and dtype.size > 1)
    decoding = replace(op, formats=formats, differentiable=())
    parts = (name + part.suffix for name, format in named for part in format.parts)
    kept = {field.name: getattr(decoding, field.name) for field in fields(Op)}
    kept.update(logical=op, domains={**op.domains, **dict.fromkeys(parts, _PACKED)})
    whole = StoredOp(
        **kept,
        decoding=decoding,
        logical_dtypes=plain | dict.fromkeys(formats, next(floats, FLOAT32)),
    )
    return replace(whole, extra_cases=[each for each in op.extra_cases if _fits(whole, each[0])])


def _fits(op: Op, shape: Shape) -> bool:
    attrs = op.default_attrs | shape.attrs
    try:
        return op.geometry(op.parsed.evened(shape, attrs), attrs).largest <= MOST_VALUES
    except ShapeError:
        return False


def _drawn_by_field(draw: Draw) -> Array:
    raise AssertionError("a quantised tensor is drawn by its fields")


_PACKED = Domain(make=_drawn_by_field, ordered=True)
"""Keeps shrinking and hints from treating packed bits as numbers."""
