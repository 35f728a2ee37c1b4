"""Rules for ATen's moves, gathers and scatters."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workers.model.dtypes import Array
from workers.ops.graph.algebra.arithmetic import divide
from workers.ops.graph.algebra.bounded import Bounded, exact, spread
from workers.ops.graph.algebra.choices import cast, floor_divide, in_doubt, monotone, where
from workers.ops.graph.algebra.indices import members, reachable
from workers.ops.graph.algebra.moves import gathered, numbered, perturbed
from workers.ops.graph.algebra.sums import summed
from workers.ops.graph.aten.call import Call, rule
from workers.ops.graph.aten.elementwise import scaled
from workers.ops.graph.nested import found, mapped


@rule(
    *("cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed", "im2col", "rot90"),
    *("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter", "block_diag"),
    *("slice_backward", "select_backward", "diagonal_backward", "channel_shuffle"),
    *("pixel_shuffle", "pixel_unshuffle"),
    *(f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)),
    *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
    exact=True,
)
def _move(call: Call, *arguments: Any, **keywords: Any) -> Bounded:
    operands = found(Bounded, arguments)
    numbers = iter(numbered(operands))
    # Some of these ops take only floats.
    given = mapped(lambda x: next(numbers).astype(np.float64), Bounded, arguments)
    return gathered(operands, call.wide(*given, **keywords).astype(np.int64))


@rule("constant_pad_nd")
def _pad(call: Call, x: Bounded, widths: Sequence[int], value: Any = 0) -> Bounded:
    operands = [x, call.lift(value)]
    numbers, fill = numbered(operands)
    result = gathered(operands, call.wide(numbers, widths, int(fill)))
    result.held = x.held
    return result


def _indexed(
    operands: Sequence[Bounded],
    indices: Sequence[Bounded | None],
    sizes: Sequence[int],
    move: Callable[[list[Array], Any], Array],
) -> Bounded:
    """Moves elements by indices, each of which is below its size, and marks what is in doubt."""
    numbers = numbered(operands)
    result = gathered(operands, move(numbers, [x and x.value for x in indices]))
    scatters = len(operands) > 1
    return result.unknown_at(reachable(lambda at: move(numbers, at), indices, sizes, scatters))


def _size(x: Bounded, dim: int) -> list[int]:
    return [x.shape[dim] if x.shape else 1]


@rule("gather", "index_select", exact=True)
def _gather(call: Call, x: Bounded, dim: int, index: Bounded, **hints: Any) -> Bounded:
    return _indexed([x], [index], _size(x, dim), lambda n, at: call.wide(n[0], dim, at[0]))


@rule("embedding", exact=True)
def _embedding(call: Call, table: Bounded, index: Bounded, *hints: Any) -> Bounded:
    return _indexed([table], [index], table.shape[:1], lambda n, at: n[0][at[0]])


@rule("nonzero", exact=True)
def _nonzero(call: Call, x: Bounded) -> Bounded:
    if not x.shape:
        return exact(np.zeros(tuple(call.outputs[0].shape), np.int64))
    places = members(x)
    return gathered(places, np.stack(numbered(places), 1))


def _without_masks(indices: Sequence[Bounded | None]) -> list[Bounded | None]:
    expanded: list[Bounded | None] = []
    for x in indices:
        if x is not None and x.value.dtype == bool and x.shape:
            expanded += members(x)
        else:
            expanded.append(x)
    return expanded


@rule("index", "_unsafe_index", exact=True)
def _index(call: Call, x: Bounded, indices: Sequence[Bounded | None]) -> Bounded:
    return _indexed([x], _without_masks(indices), x.shape, lambda n, at: call.wide(n[0], at))


@rule("masked_select", exact=True)
def _masked_select(call: Call, x: Bounded, mask: Bounded) -> Bounded:
    result = gathered([x], call.wide(numbered([x])[0], mask.value))
    shape = np.broadcast_shapes(x.shape, mask.shape)
    return result.unknown_at(spread(in_doubt(mask), shape)[spread(mask.value, shape)])


@rule("masked_scatter", exact=True)
def _masked_scatter(call: Call, x: Bounded, mask: Bounded, source: Bounded) -> Bounded:
    old, new = numbered([x, source])
    return gathered([x, source], call.wide(old, mask.value, new)).unknown_at(in_doubt(mask).any())


def _accumulated(
    x: Bounded,
    source: Bounded,
    indices: Sequence[Bounded | None],
    sizes: Sequence[int],
    add_into: Callable[[Array, Any, Array], Array],
) -> Bounded:
    """Adds the source's elements to those of x that the indices name."""
    places, numbers = [each and each.value for each in indices], numbered([x, source])
    both = gathered([x, source], np.concatenate([each.ravel() for each in numbers]))

    def add_up(part: Array) -> Array:
        return add_into(part[numbers[0] - 1], places, part[numbers[1] - 1])

    result = summed(add_up, both, add_up(np.ones(both.shape)))
    marks = np.asarray(np.sqrt(numbers[1]))
    doubt = reachable(lambda at: add_into(np.zeros(x.shape), at, marks), indices, sizes, True)
    return result.unknown_at(doubt)


@rule("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(
    call: Call, x: Bounded, given: Any, source: Bounded, accumulate: bool = False, *hints: Any
) -> Bounded:
    source = cast(source, call.dtype)
    if len(given) == 1 and given[0].value.dtype == bool and not source.shape and not accumulate:
        mask = given[0].reshaped(given[0].shape + (1,) * (x.value.ndim - given[0].value.ndim))
        return where(mask, source, x)
    indices = _without_masks(given)

    def put(old: Array, at: Any, new: Array) -> Any:
        return call.wide(np.asarray(old), at, np.asarray(new), accumulate, name="index_put")

    if accumulate:
        return _accumulated(x, source, indices, x.shape, put)
    return _indexed([x, source], indices, x.shape, lambda n, at: put(n[0], at, n[1]))


@rule("scatter", "index_copy", "index_fill")
def _scatter(call: Call, x: Bounded, dim: int, index: Bounded, new: Any, reduce: Any = None) -> Any:
    source = cast(call.lift(new), call.dtype)
    if call.name == "scatter" and not source.shape:
        source = source.rearranged(lambda part: spread(part, index.shape))
    if reduce:
        return _scatter_reduce(call, x, dim, index, source, "sum" if reduce == "add" else "prod")
    return _indexed(
        [x, source], [index], _size(x, dim), lambda n, at: call.wide(n[0], dim, at[0], n[1])
    )


@rule("scatter_add", "index_add")
def _scatter_add(
    call: Call, x: Bounded, dim: int, index: Bounded, source: Bounded, alpha: Any = 1
) -> Bounded:
    name = "index_add" if call.name == "index_add" else "scatter_add"

    def add_into(old: Array, at: Any, new: Array) -> Any:
        return call.wide(np.asarray(old), dim, at[0], np.asarray(new), name=name)

    return _accumulated(x, scaled(call, source, alpha), [index], _size(x, dim), add_into)


@rule("scatter_reduce")
def _scatter_reduce(
    call: Call,
    x: Bounded,
    dim: int,
    index: Bounded,
    source: Bounded,
    reduce: str,
    include_self: bool = True,
) -> Any:
    def run(old: Array, new: Array, how: str = reduce, counts_old: bool = include_self) -> Any:
        return call.wide(
            old, dim, index.value, new, how, include_self=counts_old, name="scatter_reduce"
        )

    if reduce in ("amax", "amin"):
        return monotone(run, [x, source]).unknown_at((index.worst != 0).any())
    if reduce == "prod":
        return perturbed(call.name, lambda old, new: [run(old, new)], [x, source])
    hits = run(np.zeros(x.shape), np.ones(source.shape), "sum", True)
    kept = x if include_self else where(exact(hits > 0), exact(0), x)
    total = _scatter_add(call, kept, dim, index, source)
    if reduce == "sum":
        return total
    count = exact(np.maximum(hits + include_self, 1))
    return divide(total, count) if total.is_float else floor_divide(total, count)


@rule("embedding_dense_backward")
def _embedding_backward(
    call: Call, grad: Bounded, index: Bounded, rows: int, padding: int, by_frequency: bool
) -> Bounded:
    def add_into(old: Array, at: Any, new: Array) -> Any:
        return call.wide(new, at[0], rows, padding, by_frequency)

    return _accumulated(exact(np.zeros((rows, grad.shape[-1]))), grad, [index], [rows], add_into)


@rule("bincount")
def _bincount(call: Call, index: Bounded, weights: Any = None, minlength: int = 0) -> Bounded:
    size = call.outputs[0].numel()

    def add_into(old: Array, at: Any, new: Array) -> Any:
        return np.bincount(at[0], new, size).astype(new.dtype)

    weights = weights or exact(np.ones(index.shape, np.int64))
    return _accumulated(exact(np.zeros(size, np.int64)), weights, [index], [size], add_into)


@rule("col2im", "unfold_backward")
def _fold(call: Call, x: Bounded, *geometry: Any) -> Bounded:
    def add_up(part: Array) -> Any:
        return call.wide(part, *geometry)

    return summed(add_up, x, add_up(np.ones(x.shape)))
