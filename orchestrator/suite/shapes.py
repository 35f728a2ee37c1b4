"""Shapes in every form that a suite may write them."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from orchestrator.suite.draft import Draft
from orchestrator.suite.format import ShapeForm, Size
from orchestrator.suite.mistakes import MistakeError, choose
from workers.model.case import MAX_RANK, Scalar, Shape
from workers.model.expressions import parse
from workers.ops.op import Op
from workers.ops.signature import ShapeError, solve

MAX_SHAPES = 1_000_000
MAX_SIZE = 2**63 - 1

_SIZE = re.compile(r"\s*([0-9]{1,30})\s*(?:\.\.\s*([0-9]{1,30})\s*)?")


def read_shapes(
    draft: Draft, op: Op, attrs: Mapping[str, Sequence[Scalar]]
) -> tuple[Shape, ...] | None:
    """The `shapes` key. Of a range, the shapes that the op has no meaning for are left out."""
    forms = draft.table.shapes
    if forms is None:
        return None
    sizes = [form for form in forms if isinstance(form, int) or _is_range(form)]
    if forms and len(sizes) == len(forms):
        forms = [sizes]  # type: ignore[list-item]  # One shape, written without its list.
    choices = {name: attrs.get(name, (a.default, *a.others)) for name, a in op.all_attrs.items()}
    settings = [dict(zip(choices, v, strict=True)) for v in itertools.product(*choices.values())]
    shapes: dict[tuple[tuple[int, ...], str], Shape] = {}
    for index, form in enumerate(forms):
        with draft.at("shapes", index):
            for shape in fitting(expand(form, op, MAX_SHAPES - len(shapes)), op, settings):
                named = f"{shape.operands} {shape.attrs}" if shape.operands or shape.attrs else ""
                shapes[shape.sizes, named] = shape
    return tuple(shapes.values())


def fitting(shapes: list[Shape], op: Op, settings: Sequence[Mapping[str, Scalar]]) -> list[Shape]:
    """The shapes that fit the op under some setting of its attrs. Raises if none does."""
    if op.parsed.form == "elementwise" and not op.where:
        return shapes
    kept, reasons = [], []
    for shape in shapes:
        for attrs in settings:
            try:
                op.geometry(shape, {**attrs, **shape.attrs})
            except ShapeError as error:
                reasons.append(str(error))
            else:
                kept.append(shape)
                break
    if not kept:
        raise MistakeError(f"the shape does not fit {op.name} ({op.signature}): {reasons[0]}")
    return kept


def expand(form: ShapeForm, op: Op, limit: int = MAX_SHAPES) -> list[Shape]:
    if not isinstance(form, dict):
        return [Shape(sizes) for sizes in _product(_ranges(form), limit)]
    signature = op.parsed
    inputs = [tensor.name for tensor in signature.inputs]
    by_input = any(name in inputs and name not in signature.dims for name in form)
    if by_input or not set(form) <= set(signature.dims):
        names = [*signature.dims, *inputs]
        form = {choose(name, names, f"dim or input of {op.name}"): v for name, v in form.items()}
    if form and not set(form) <= set(signature.dims):
        return [from_inputs({name: _exact(sizes) for name, sizes in form.items()}, op)]
    if missing := [dim for dim in signature.dims if dim not in form]:
        raise MistakeError(f"the shape leaves out {', '.join(missing)}, which {op.name} needs")
    ranges = [_ranges(form[dim]) for dim in signature.dims]
    if any(len(sizes) != 1 for sizes in ranges):
        raise MistakeError('a dim has one size, or a range such as "1..50"')
    shapes, reason = [], ""
    for sizes in _product([only for (only,) in ranges], limit):
        try:
            dims = dict(zip(signature.dims, sizes, strict=True))
            shapes.append(signature.shape_from_dims(dims, op.default_attrs))
        except ShapeError as error:
            reason = str(error)
    if not shapes:
        raise MistakeError(f"the shape does not fit {op.name} ({op.signature}): {reason}")
    return shapes


def from_inputs(given: Mapping[str, tuple[int, ...]], op: Op) -> Shape:
    """The shape of the case whose inputs have these shapes."""
    signature = op.parsed
    inputs = [tensor.name for tensor in signature.inputs]
    if strays := [name for name in given if name not in inputs]:
        raise MistakeError(f"a shape names either dims or inputs, and `{strays[0]}` is a dim")
    if signature.form == "elementwise":
        try:
            sizes = np.broadcast_shapes(*given.values())
        except ValueError:
            listed = " and ".join(str(list(sizes)) for sizes in given.values())
            raise MistakeError(f"{listed} do not broadcast") from None
        operands = {name: given.get(name, sizes) for name in inputs}
        return Shape(sizes, None if set(operands.values()) == {sizes} else operands)
    if signature.form != "dims" and inputs[0] not in given:
        raise MistakeError(f"the shape of `{inputs[0]}` is missing")
    dims: dict[str, int] = {}
    for tensor in signature.inputs:
        if tensor.name not in given:
            continue
        written, sizes = tensor.sizes or (), given[tensor.name]
        if not any(size.startswith("*") for size in written) and len(sizes) != len(written):
            raise MistakeError(f"`{tensor.name}` is [{', '.join(written)}], not {list(sizes)}")
        for name, size in zip(reversed(written), reversed(sizes), strict=False):
            if name in signature.dims and dims.setdefault(name, size) != size:
                raise MistakeError(f"{name} is both {dims[name]} and {size} in {op.signature}")
    if signature.form != "dims":
        return Shape(given[inputs[0]])
    for tensor in signature.inputs:  # Dims that an input shows only inside an expression.
        for text, size in zip(tensor.sizes or (), given.get(tensor.name, ()), strict=False):
            known = op.default_attrs | dims
            if len(unknown := [*parse(text.lstrip("*")).names - known.keys()]) == 1:
                if (found := solve(text, unknown[0], size, known)) is None:
                    raise MistakeError(f"`{text}` cannot be {size} in {op.signature}")
                dims[unknown[0]] = found
    if missing := [dim for dim in signature.dims if dim not in dims]:
        raise MistakeError(f"the inputs do not show {', '.join(missing)}; give the shape by dims")
    return signature.shape_from_dims(dims, op.default_attrs)


def check_spelling(form: ShapeForm) -> None:
    for sizes in form.values() if isinstance(form, dict) else [form]:
        _ranges(sizes)


def _is_range(form: ShapeForm) -> bool:
    return isinstance(form, str) and ".." in form and bool(_SIZE.fullmatch(form))


def _ranges(form: Size | list[Size]) -> list[range]:
    if isinstance(form, str):
        text = form.strip().lower().strip("[]()").rstrip(",")
        form = [] if text in ("", "scalar") else [*re.split("[x×*,]", text)]
    sizes = form if isinstance(form, list) else [form]
    if len(sizes) > MAX_RANK:
        raise MistakeError(f"the shape has {len(sizes)} sizes; the limit is {MAX_RANK}")
    return [_range(size) for size in sizes]


def _range(size: Size) -> range:
    if not (found := _SIZE.fullmatch(str(size))):
        raise MistakeError(f'`{size}` is not a size; write a shape as [32, 64], "32x64" or "1..50"')
    low, high = int(found[1]), int(found[2] or found[1])
    if low > high:
        raise MistakeError(f"the range `{size}` is empty")
    if high >= MAX_SIZE:
        raise MistakeError(f"a size must be below {MAX_SIZE:,}")
    return range(low, high + 1)


def _exact(form: Size | list[Size]) -> tuple[int, ...]:
    ranges = _ranges(form)
    if any(len(sizes) > 1 for sizes in ranges):
        raise MistakeError("an input's own shape cannot hold a range")
    return tuple(sizes[0] for sizes in ranges)


def _product(ranges: list[range], limit: int) -> Iterator[tuple[int, ...]]:
    if (count := math.prod(map(len, ranges))) > limit:
        count += MAX_SHAPES - limit
        raise MistakeError(f"that makes {count:,} shapes; the limit is {MAX_SHAPES:,} a kernel")
    return itertools.product(*ranges)
