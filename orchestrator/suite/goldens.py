"""Golden values: cases whose inputs and expected outputs the suite spells out."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from orchestrator.suite.axes import read_attr, read_variant
from orchestrator.suite.conform import INVALID
from orchestrator.suite.draft import Draft
from orchestrator.suite.format import ExampleTable, GoldensFile, GoldenTable
from orchestrator.suite.mistakes import Location, MistakeError, choose
from orchestrator.suite.paths import find_file, read_table
from orchestrator.suite.shapes import expand, fitting, from_inputs
from workers.model.case import Direction, Shape, Variant
from workers.model.kernel import Golden, GoldenValues
from workers.ops.op import Op
from workers.ops.signature import Sizes

MAX_FILLED = 2**20

Numbers = tuple[int | float, ...]


def read_goldens(
    draft: Draft, op: Op, variants: Sequence[Variant], why_no_backward: str | None
) -> tuple[Golden, ...]:
    goldens = []
    for table, location in _tables(draft):
        with draft.mistakes.at(location):
            goldens.append(_runnable(_golden(table, op), variants, why_no_backward))
    return tuple(goldens)


def read_example(
    table: ExampleTable, op: Op, variants: Sequence[Variant], why_no_backward: str | None
) -> Golden:
    """Reads an `xfail` rule's example. It is a backward case if it gives an upstream gradient."""
    backward = any(name.lower() in op.primal_of for name in table.inputs)
    return _runnable(_given(table, op, backward), variants, why_no_backward)


def _runnable(golden: Golden, variants: Sequence[Variant], why_no_backward: str | None) -> Golden:
    if golden.direction == "backward" and why_no_backward:
        raise MistakeError(f"it expects a gradient, but {why_no_backward}")
    dtypes = [variant.dtype for variant in variants]
    if golden.dtype and dtypes and golden.dtype not in dtypes:
        raise MistakeError(f"it would never run: {golden.dtype} is not among the `dtypes`")
    return golden


def _tables(draft: Draft) -> list[tuple[GoldenTable, Location]]:
    tables = []
    for index, entry in enumerate(draft.table.goldens):
        location = draft.location("goldens", index)
        if not isinstance(entry, str):
            tables.append((entry, location))
            continue
        with draft.mistakes.at(location):
            keys, top = read_table(find_file(entry, location.folder), GoldensFile, draft.mistakes)
            if keys is not INVALID:
                found = msgspec.convert(keys, GoldensFile).goldens
                tables += [(table, top / "goldens" / i) for i, table in enumerate(found)]
    return tables


def _golden(table: GoldenTable, op: Op) -> Golden:
    _, outputs = op.read_and_written("forward")
    _, gradients = op.read_and_written("backward")
    what = f"output of {op.name}"
    expect = {choose(name, outputs + gradients, what): v for name, v in table.expect.items()}
    if not expect:
        raise MistakeError(f"`expect` is empty; give values of {' or '.join(outputs)}")
    backward = not expect.keys().isdisjoint(gradients)
    if backward and not expect.keys().isdisjoint(outputs):
        raise MistakeError("give outputs and gradients in goldens of their own")
    golden = _given(table, op, backward)
    sizes = op.geometry(golden.shape, golden.attrs).own_shapes
    parts = (part for name, v in expect.items() for part in _expected(name, v, sizes[name]))
    return msgspec.structs.replace(
        golden, expect=tuple(parts), seed=table.seed, offset=table.offset
    )


def _given(table: ExampleTable, op: Op, backward: bool) -> Golden:
    """A golden with its inputs, shape, attrs and dtype, and no expected values yet."""
    primal = [tensor.name for tensor in op.parsed.inputs]
    direction: Direction = "backward" if backward else "forward"
    needed, _ = op.read_and_written(direction)
    what = f"input of {op.name}"
    given = {choose(name, needed, what): _array(name, v) for name, v in table.inputs.items()}
    if missing := [name for name in needed if name not in given]:
        raise MistakeError(f"`inputs` leaves out {', '.join(missing)}")

    attrs = dict(op.default_attrs)
    for written, value in table.attrs.items():
        name = choose(written, op.all_attrs, f"attr of {op.name}")
        attrs[name] = read_attr(op, name, value)
    shape = _shape(table, op, {name: given[name][0] for name in primal if given[name][0]})
    attrs |= shape.attrs
    fitting([shape], op, [attrs])
    sizes = op.geometry(shape, attrs).own_shapes
    for name, (nested, values) in given.items():
        if nested:
            _check_fit(name, nested, len(values), sizes[name])
    return Golden(
        shape=shape,
        inputs={name: values for name, (_, values) in given.items()},
        expect=(),
        attrs=attrs,
        dtype=None if table.dtype is None else read_variant(table.dtype, op).dtype,
        direction=direction,
    )


def _shape(table: ExampleTable, op: Op, nested: dict[str, Sizes]) -> Shape:
    if table.shape is None:
        if not nested and op.parsed.form != "elementwise":
            raise MistakeError("`shape` is missing, and no input is a list that shows it")
        return from_inputs(nested, op)
    shape, *others = expand(table.shape, op)
    if others:
        raise MistakeError("it has one shape, not a range")
    return shape


def _expected(name: str, written: Any, sizes: Sizes) -> Iterator[GoldenValues]:
    total = math.prod(sizes)
    parts = written if isinstance(written, list) else [written]
    if not parts or not all(isinstance(part, dict) for part in parts):
        nested, values = _array(name, written)
        if not nested and total > MAX_FILLED:
            raise MistakeError(f"one value can fill {MAX_FILLED:,} elements of `{name}` at most")
        if nested:
            _check_fit(name, nested, len(values), sizes)
        yield GoldenValues(name, values if nested else values * total)
        return
    for part in parts:
        keys = {choose(key, ("start", "values"), "key of a slice"): v for key, v in part.items()}
        if "values" not in keys:
            raise MistakeError(f"a slice of `{name}` has no `values`")
        values = _array(name, keys["values"])[1]
        start, position = _start(name, keys.get("start", [0] * len(sizes)), sizes)
        if position + len(values) > total:
            raise MistakeError(
                f"{len(values)} values from {list(start)} run past the end of {name}"
            )
        yield GoldenValues(name, values, start)


def _start(name: str, written: Any, sizes: Sizes) -> tuple[Sizes, int]:
    """An index into a tensor, and its position in row-major order."""
    start = tuple(written) if isinstance(written, list) else (written,)
    inside = all(type(i) is int and 0 <= i < size for i, size in zip(start, sizes, strict=False))
    if len(start) != len(sizes) or not inside:
        raise MistakeError(f"`start` = {written} is no index into `{name}`, which is {list(sizes)}")
    return start, sum(i * math.prod(sizes[axis + 1 :]) for axis, i in enumerate(start))


def _check_fit(name: str, nested: Sizes, count: int, sizes: Sizes) -> None:
    """Checks nested lists against a shape. A flat list fits any shape with as many elements."""
    if count != math.prod(sizes) or (len(nested) > 1 and count and nested != sizes):
        raise MistakeError(f"`{name}` is given as {list(nested)}, but must be {list(sizes)}")


def _array(name: str, written: Any) -> tuple[Sizes, Numbers]:
    """The shape and the elements of nested lists."""
    if not isinstance(written, list):
        return (), (_number(name, written),)
    rows = [_array(name, row) for row in written]
    if len({sizes for sizes, _ in rows}) > 1:
        raise MistakeError(f"the rows of `{name}` differ in length")
    inner = rows[0][0] if rows else ()
    return (len(rows), *inner), tuple(value for _, values in rows for value in values)


def _number(name: str, written: Any) -> int | float:
    if isinstance(written, int) and -(2**63) <= written < 2**63:
        return int(written)
    try:
        return float(written)  # JSON can hold "nan" and "inf" only as strings.
    except (TypeError, ValueError, OverflowError):
        raise MistakeError(f"`{name}` holds {written!r}, which is not a number") from None
