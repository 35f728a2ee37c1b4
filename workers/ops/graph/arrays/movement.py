"""Rules for NumPy's views, copies, indexing and assignment, and for functions without a rule."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from workers.model.dtypes import Array
from workers.ops.graph.algebra.indices import members, reachable
from workers.ops.graph.algebra.moves import gathered, numbered, perturbed, viewed
from workers.ops.graph.algebra.sums import summed
from workers.ops.graph.arrays.tracked import Tracked, lift, result, rule
from workers.ops.graph.nested import found, mapped
from workers.ops.graph.refusals import Opaque


def added_at(terms: Any, places: Array, shape: tuple[int, ...]) -> Tracked:
    """Sums the terms into an array of zeros, at flat places. Places outside it are dropped."""
    size = math.prod(shape)
    bins = np.where((places >= 0) & (places < size), places, size).ravel()

    def add_up(part: Array) -> Array:
        total = np.zeros(size + 1, part.dtype)
        np.add.at(total, bins, part.ravel())
        return total[:size].reshape(shape)

    def backward(g: Tracked) -> Tracked:
        return gather([g], np.where(bins < size, bins + 1, 0).reshape(terms.shape))

    counts = np.bincount(bins, minlength=size)[:size]
    if counts.max(initial=0) <= 1:
        numbers = np.zeros(size + 1, np.int64)
        numbers[bins] = np.arange(1, bins.size + 1)
        return gather([terms], numbers[:size].reshape(shape))
    return result(summed(add_up, terms.x, counts.reshape(shape) * 1.0), [terms], [backward])


def gather(operands: Sequence[Tracked], numbers: Array, doubt: Any = False) -> Tracked:
    starts = list(accumulate((each.size for each in operands), initial=1))

    def backward(position: int, g: Tracked) -> Tracked:
        total = added_at(g, numbers - starts[position], operands[position].shape)
        return result(total.x.unknown_at(np.any(doubt)), [total], rounds=False)

    x = gathered([each.x for each in operands], numbers).unknown_at(doubt)
    return result(x, operands, [partial(backward, i) for i in range(len(operands))], rounds=False)


@rule("view")
def _view(x: Tracked, places: Array) -> Tracked:
    def backward(g: Tracked) -> Tracked:
        if places.size == x.size and places.flags.c_contiguous:
            return result(g.x.reshaped(x.shape), [g], rounds=False)
        return added_at(g, places - 1, x.shape)

    return result(viewed(x.x, places), [x], [backward], x.dtype, rounds=False)


def _numbers(x: Tracked) -> Array:
    return np.arange(1, x.size + 1).reshape(x.shape) if x.places is None else x.places


def _with_indices(run: Callable[[Any], Any], given: Any, size: int, scatters: bool) -> Any:
    """Runs a move whose arguments hold indices. Returns its result, and what is in doubt."""
    indices = [each.x for each in found(Tracked, given)]
    if not indices:
        return run(given), False

    def move(values: Sequence[Any]) -> Any:
        remaining = iter(values)
        return run(mapped(lambda each: next(remaining), Tracked, given))

    moved = move([x.value for x in indices])
    try:
        return moved, reachable(move, indices, [size] * len(indices), scatters)
    except IndexError:  # The indices are along a shorter axis.
        return moved, True


def _without_masks(index: Any) -> tuple[Any, ...]:
    parts: list[Any] = []
    for each in index if isinstance(index, tuple) else (index,):
        is_mask = isinstance(each, Tracked) and each.dtype == bool and each.ndim
        if isinstance(each, Tracked) and not each.ndim and each.dtype != bool and not each.x.errors:
            each = int(each)
        parts += np.nonzero(each) if is_mask else [each]
    return tuple(parts)


def _indexed_size(x: Tracked, index: tuple[Any, ...]) -> int:
    """The length of the first axis whose index is in doubt."""
    used = [each for each in index if each is not None]
    for position, each in enumerate(used):
        if isinstance(each, Tracked) and each.x.errors:
            is_after_ellipsis = any(other is Ellipsis for other in used[:position])
            return x.shape[position - len(used) if is_after_ellipsis else position]
    return 1


def _moved(x: Tracked, numbers: Array, moved: Any, doubt: Any = False) -> Any:
    """A view of x if NumPy's result is one of `numbers`, and otherwise a copy."""
    if isinstance(moved, list | tuple):
        return type(moved)(_moved(x, numbers, each) for each in moved)
    if isinstance(moved, np.ndarray) and np.may_share_memory(moved, numbers):
        return Tracked(x.buffer, x.dtype, moved)
    return gather([Tracked(x.buffer, x.dtype).frozen()], np.asarray(moved), doubt)


@rule("getitem")
def _getitem(x: Tracked, index: Any) -> Any:
    numbers, index = _numbers(x), _without_masks(index)
    size = _indexed_size(x, index)
    return _moved(x, numbers, *_with_indices(lambda at: numbers[at], index, size, False))


@rule("setitem")
def _setitem(x: Tracked, index: Any, value: Any) -> None:
    new: Any = lift(value)
    new = new if new.dtype == x.dtype else new.astype(x.dtype)
    if isinstance(index, Tracked) and index.dtype == bool and not new.ndim:
        mask = index.reshape(index.shape + (1,) * (x.ndim - index.ndim))
        new, index = np.where(mask, new, x), ...
    whole = Tracked(x.buffer, x.dtype).frozen()
    old, fresh = numbered([whole.x, new.x])
    places, index = _numbers(x) - 1, _without_masks(index)

    def assign(at: Any) -> Array:
        numbers, chosen = old.copy(), places[at]
        leading = max(fresh.ndim - np.ndim(chosen), 0)  # NumPy drops these axes of length 1.
        numbers.reshape(-1)[chosen] = fresh.reshape(fresh.shape[leading:])
        return numbers

    moved = _with_indices(assign, index, _indexed_size(x, index), True)
    x.buffer.node = gather([whole, new], *moved).node


@rule("add.at")
def _add_at(x: Tracked, index: Any, value: Any) -> None:
    index = _without_masks(index)
    numbers = np.arange(x.size).reshape(x.shape)
    places, doubt = _with_indices(lambda at: numbers[at], index, _indexed_size(x, index), False)
    total = added_at(np.broadcast_to(lift(value), np.shape(places)), np.asarray(places), x.shape)
    x[...] = x + result(total.x.unknown_at(np.any(doubt)), [total], [lambda g: g], rounds=False)


@rule(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    size = max(minlength, int(lift(x).x.value.max(initial=-1)) + 1)
    total = lift(np.zeros(size, np.int64 if weights is None else lift(weights).dtype))
    _add_at(total, lift(x), 1 if weights is None else weights)
    return total


@rule(np.put_along_axis)
def _put_along_axis(arr: Tracked, indices: Any, values: Any, axis: int) -> None:
    index = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    arr[tuple(index)] = values


@rule(np.nonzero)
def _nonzero(x: Tracked) -> tuple[Tracked, ...]:
    return tuple(result(each, []) for each in members(x.x))


def _move_one(function: Callable[..., Any], x: Any, *arguments: Any, **keywords: Any) -> Any:
    x = x if isinstance(x, Tracked) else lift(x)
    numbers = _numbers(x)
    axis = keywords.get("axis", arguments[1] if len(arguments) > 1 else -1)
    size = x.shape[axis] if function in (np.take, np.take_along_axis) and axis is not None else 1
    moved = _with_indices(
        lambda given: function(numbers, *given[0], **given[1]), [arguments, keywords], size, False
    )
    return _moved(x, numbers, *moved)


def _move_several(function: Callable[..., Any], arrays: Any, *rest: Any, **keywords: Any) -> Any:
    operands = [lift(each) for each in arrays]
    return gather(operands, function(numbered([each.x for each in operands]), *rest, **keywords))


for _name in (
    *("reshape", "transpose", "swapaxes", "moveaxis", "squeeze", "expand_dims", "broadcast_to"),
    *("flip", "fliplr", "flipud", "roll", "rot90", "repeat", "tile", "tril", "triu", "ravel"),
    *("split", "array_split", "hsplit", "vsplit", "take", "take_along_axis", "diag", "diagonal"),
    *("copy", "delete", "atleast_1d", "atleast_2d", "matrix_transpose"),
):
    rule(getattr(np, _name))(partial(_move_one, getattr(np, _name)))
_windows = np.lib.stride_tricks.sliding_window_view
rule(_windows)(partial(_move_one, _windows))
for _join in (np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack):
    rule(_join)(partial(_move_several, _join))
rule(np.append)(lambda a, b, axis=None: _move_several(np.concatenate, (a, b), axis))
rule(".reshape")(lambda x, *shape: np.reshape(x, shape[0] if len(shape) == 1 else shape))
rule(".transpose")(lambda x, *axes: np.transpose(x, axes[0] if len(axes) == 1 else axes or None))
rule(".flatten")(lambda x: np.ravel(x).copy())
rule(".fill")(lambda x, value: _setitem(x, ..., value))
rule(".item")(lambda x: np.asarray(x.__array__()).item())
rule(".tolist")(lambda x: x.__array__().tolist())
for _name in ("shape", "ndim"):
    rule(getattr(np, _name))(lambda x, name=_name: getattr(x, name))
rule(np.size)(lambda x, axis=None: x.size if axis is None else x.shape[axis])
rule(np.result_type)(lambda *given: np.result_type(*mapped(lambda x: x.dtype, Tracked, given)))


@rule(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return _move_one(np.pad, array, pad_width, mode)
    if mode != "constant" or np.ndim(constant_values):
        raise Opaque
    operands = [lift(array), lift(constant_values).astype(array.dtype)]
    numbers, fill = numbered([each.x for each in operands])
    return gather(operands, np.pad(numbers, pad_width, constant_values=fill))


def filled(like: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Tracked:
    value = lift(fill_value).astype(dtype or like.dtype)
    return gather([value], np.broadcast_to(_numbers(value), like.shape if shape is None else shape))


rule(np.full_like)(filled)
for _like, _value in ((np.zeros_like, 0), (np.empty_like, 0), (np.ones_like, 1)):
    rule(_like)(lambda like, *given, fill=_value, **named: filled(like, fill, *given, **named))


@rule(None)
def _without_rule(function: Any, *arguments: Any, **keywords: Any) -> Any:
    if "out" in keywords:
        raise Opaque
    operands, structure = [each.frozen() for each in found(Tracked, [arguments, keywords])], []

    def run(*arrays: Array) -> list[Any]:
        # Copies that refuse writes, since a function that changes its argument cannot be followed.
        copies = (np.broadcast_to(_for_libraries(each), each.shape) for each in arrays)
        given = mapped(lambda each: next(copies), Tracked, [arguments, keywords])
        structure.append(function(*given[0], **given[1]))
        return found(np.ndarray | np.generic, structure[-1])

    name = getattr(function, "__name__", "a function")
    if not any(x.x.is_float or x.x.errors for x in operands):
        run(*(each.x.value for each in operands))
        return mapped(lift, np.ndarray, structure[0])
    parts = iter(perturbed(name, run, [each.x for each in operands]))

    def tracked(array: Any) -> Tracked:
        return result(next(parts), operands, [None] * len(operands))

    return mapped(tracked, np.ndarray | np.generic, structure[0])


def _for_libraries(array: Array) -> Array:
    return array.astype(np.float64) if array.dtype == np.longdouble else array
