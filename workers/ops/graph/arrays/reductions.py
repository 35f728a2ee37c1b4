"""Rules for NumPy's reductions, scans, sorts and products, with their gradients."""

import math
import string
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from workers.ops.graph.algebra import choices, composites, sums
from workers.ops.graph.algebra.bounded import Bounded
from workers.ops.graph.arrays.movement import added_at, gather
from workers.ops.graph.arrays.tracked import RULES, Tracked, lift, result, rule
from workers.ops.graph.arrays.ufuncs import unbroadcast
from workers.ops.graph.refusals import Opaque


def axes_of(x: Tracked, axis: Any) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def reduced(
    reduction: Callable[[Bounded, tuple[int, ...]], Bounded],
    gradient: Callable[..., Any] | None,
    x: Tracked,
    axis: Any,
    keepdims: bool,
    rounds: bool = True,
) -> Tracked:
    """`gradient` takes the result's gradient and the result, both with x's rank, x and the axes."""
    axes = axes_of(x, axis)
    kept = reduction(x.x, axes)

    def backward(g: Tracked) -> Any:
        assert gradient is not None
        spread = np.broadcast_to(g.reshape(kept.shape), x.shape)
        return gradient(spread, result(kept, [x], rounds=rounds), x, axes)

    shape = kept.shape if keepdims else [n for i, n in enumerate(x.shape) if i not in axes]
    dtype = np.int64 if rounds and kept.value.dtype.kind == "i" else None
    return result(kept.reshaped(shape), [x], [gradient and backward], dtype, rounds)


def _as(a: Any, dtype: Any) -> Tracked:
    """A narrow `dtype` allows no narrow accumulator."""
    x: Tracked = lift(a) if dtype is None else lift(a).astype(dtype)
    return x


def _count(x: Tracked, axis: Any) -> int:
    return math.prod(x.shape[each] for each in axes_of(x, axis))


@rule(np.sum)
def _sum(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = 0, where: Any = None
) -> Any:
    x = _as(a if where is None else np.where(where, a, 0), dtype)
    return reduced(sums.total, lambda g, *rest: g, x, axis, keepdims)


@rule(np.mean)
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    x = _as(a, dtype)
    return reduced(sums.mean, lambda g, y, x, axes: g / _count(x, axes), x, axis, keepdims)


@rule(np.var)
def _var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    def gradient(g: Any, y: Any, x: Any, axes: Any) -> Any:
        return g * (x - x.mean(axes, keepdims=True)) * 2 / (_count(x, axes) - ddof)

    def variance(x: Bounded, axes: tuple[int, ...]) -> Bounded:
        return composites.moments(x, axes, ddof)[2]

    return reduced(variance, gradient, _as(a, dtype), axis, keepdims)


rule(np.std)(lambda *given, **named: np.sqrt(_var(*given, **named)))
rule(np.count_nonzero)(lambda a, *given, **named: _sum(a != 0, *given, **named))
rule(np.trace)(lambda a, *given, **named: np.diagonal(a, *given, **named).sum(-1))


@rule(np.prod)
def _prod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    multiplied = partial(sums.multiplied, running=False)
    return reduced(multiplied, lambda g, y, x, axes: g * y / x, _as(a, dtype), axis, keepdims)


def _extreme(
    pick: Any,
    a: Any,
    axis: Any = None,
    *,
    keepdims: Any = 0,
    initial: Any = None,
    where: Any = None,
) -> Any:
    def extreme(x: Bounded, axes: tuple[int, ...]) -> Bounded:
        start = {} if initial is None else {"initial": initial}
        picked = choices.monotone(lambda value: pick(value, axes, keepdims=True, **start), [x])
        return Bounded(picked.value, picked.errors, x.held)

    def gradient(g: Any, y: Any, x: Any, axes: Any) -> Any:
        return np.where(x == y, g, 0) / np.maximum((x == y).sum(axes, keepdims=True), 1)

    x = lift(a if where is None else np.where(where, a, initial))
    return reduced(extreme, gradient, x, axis, keepdims, rounds=False)


def _quantified(test: Any, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return reduced(partial(choices.quantified, test), None, lift(a), axis, keepdims, rounds=False)


def _along(a: Any, axis: int | None) -> tuple[Tracked, int]:
    x = lift(a)
    return (lift(x.ravel()), 0) if axis is None else (x, axes_of(x, axis)[0])


def _position(pick: Any, a: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    x, along = _along(a, axis)
    chosen = choices.ranked(x.x, along, pick(x.x.value, along, keepdims=True), x.x.is_float)
    shape = np.shape(pick(np.broadcast_to(0, a.shape), axis, keepdims=keepdims))
    return result(chosen.reshaped(shape), [])


for _pick, _alias, _where in ((np.max, np.amax, np.argmax), (np.min, np.amin, np.argmin)):
    rule(_pick, _alias)(partial(_extreme, _pick))
    rule(_where)(partial(_position, _where))
for _test in (np.any, np.all):
    rule(_test)(partial(_quantified, _test))


@rule(np.argsort)
def _argsort(a: Any, axis: int | None = -1, kind: Any = None, stable: Any = None) -> Any:
    x, along = _along(a, axis)
    is_free = x.x.is_float and not stable and kind not in ("stable", "mergesort")
    order = np.argsort(x.x.value, along, kind="stable")
    return result(choices.ranked(x.x, along, order, is_free), [])


@rule(np.sort)
def _sort(a: Any, axis: int | None = -1, kind: Any = None, stable: Any = None) -> Any:
    x, along = _along(a, axis)

    def backward(g: Tracked) -> Any:
        order = _argsort(x, along)
        places = np.take_along_axis(np.arange(x.size).reshape(x.shape), order.x.value, along)
        doubt = added_at(lift(order.x.worst != 0).astype(np.int64), places, x.shape).x.value
        return result(added_at(g, places, x.shape).x.unknown_at(doubt != 0), [g], rounds=False)

    ordered = choices.monotone(lambda value: np.sort(value, along), [x.x])
    return result(ordered, [x], [backward], rounds=False)


# A full sort is one of the partitions that NumPy may return.
rule(np.partition)(lambda a, kth, axis=-1: _sort(a, axis))
rule(np.argpartition)(lambda a, kth, axis=-1: _argsort(a, axis))


def _summed_from_end(g: Any, axis: int) -> Any:
    return np.flip(np.cumsum(np.flip(g, axis), axis), axis)


@rule(np.cumsum)
def _cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    x, along = _along(_as(a, dtype), axis)
    total = sums.cumulative_sum(x.x, along)
    dtype = None if total.is_float else np.int64
    return result(total, [x], [partial(_summed_from_end, axis=along)], dtype)


@rule(np.cumprod)
def _cumprod(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    x, along = _along(_as(a, dtype), axis)
    running = sums.multiplied(x.x, (along,), True)
    return result(running, [x], [lambda g: _summed_from_end(g * result(running, [x]), along) / x])


def _running_extreme(pick: Any, a: Any, axis: int = 0) -> Any:
    x = lift(a)
    running = choices.monotone(lambda value: pick.accumulate(value, axis), [x.x])
    return result(running, [x], [None], rounds=False)


for _ufunc in (np.maximum, np.minimum):
    rule(f"{_ufunc.__name__}.accumulate")(partial(_running_extreme, _ufunc))


@rule(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord in (None, "fro") or (ord == 2 and len(axes_of(x, axis)) == 1):
        return np.sqrt(np.sum(x * x, axis, keepdims=keepdims))
    if len(axes_of(x, axis)) != 1 or ord not in (1, np.inf):
        return RULES[None](np.linalg.norm, x, ord, axis, keepdims)
    return (np.sum if ord == 1 else np.max)(np.abs(x), axis, keepdims=keepdims)


@rule(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    moved = np.moveaxis(a, axis, -1)
    for _ in range(n):
        moved = moved[..., 1:] - moved[..., :-1]
    return np.moveaxis(moved, -1, axis)


@rule(np.matmul)
def _matmul(first: Any, second: Any) -> Any:
    a, b = lift(first), lift(second)
    if b.ndim == 1:
        return _matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return _matmul(a[None], b)[..., 0, :]
    backwards = (
        lambda g: unbroadcast(g @ b.mT, a.shape),
        lambda g: unbroadcast(a.mT @ g, b.shape),
    )
    return result(sums.matmul(a.x, b.x), [a, b], backwards)


@rule(np.tensordot)
def _tensordot(first: Any, second: Any, axes: Any = 2) -> Any:
    a: Any = lift(first)
    b: Any = lift(second)
    if isinstance(axes, int):
        axes = tuple(range(-axes, 0)), tuple(range(axes))
    inner_a, inner_b = axes_of(a, axes[0]), axes_of(b, axes[1])
    count, size = len(inner_a), _count(a, inner_a)
    left = np.moveaxis(a, inner_a, range(-count, 0))
    right = np.moveaxis(b, inner_b, range(count))
    rows, columns = left.shape[: a.ndim - count], right.shape[count:]
    flat = left.reshape(math.prod(rows), size) @ right.reshape(size, math.prod(columns))
    return flat.reshape(rows + columns)


@rule(np.dot)
def _dot(a: Any, b: Any) -> Any:
    if not np.ndim(a) or not np.ndim(b):
        return a * b
    return _tensordot(a, b, (-1, max(np.ndim(b) - 2, 0)))


rule(np.inner)(lambda a, b: _tensordot(a, b, (-1, -1)))
rule(np.outer)(lambda a, b: lift(a).ravel()[:, None] * lift(b).ravel())
rule(np.vdot)(lambda a, b: lift(a).ravel() @ lift(b).ravel())

Term = tuple[Any, str]


@rule(np.einsum)
def _einsum(subscripts: str, *given: Any, optimize: Any = None) -> Any:
    if not isinstance(subscripts, str):
        raise Opaque
    operands = [lift(each) for each in given]
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    terms, broadcast = [], ""
    for x, letters in zip(operands, inputs.split(","), strict=True):
        hidden = spare[: x.ndim - len(letters) + 3][::-1] if "..." in letters else ""
        letters, broadcast = letters.replace("...", hidden), max(broadcast, hidden, key=len)
        distinct = "".join(dict.fromkeys(letters))
        if distinct != letters:
            numbers = np.arange(1, x.size + 1).reshape(x.shape)
            x = gather([x], np.einsum(f"{letters}->{distinct}", numbers))
        terms.append((x, distinct))
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    output = output.replace("...", broadcast)
    total = terms[0]
    for position in range(1, len(terms)):
        needed = output + "".join(letters for _, letters in terms[position + 1 :])
        total = _contracted(total, terms[position], needed)
    x, letters = _summed_out(total, output)
    return np.transpose(x, [letters.index(letter) for letter in output])


def _summed_out(term: Term, needed: str) -> Term:
    x, letters = term
    axes = tuple(axis for axis, letter in enumerate(letters) if letter not in needed)
    return x.sum(axes) if axes else x, "".join(letter for letter in letters if letter in needed)


def _contracted(first: Term, second: Term, needed: str) -> Term:
    """The product of two terms, summed over the letters that are no longer needed."""
    (a, left), (b, right) = (
        _summed_out(first, needed + second[1]),
        _summed_out(second, needed + first[1]),
    )
    sizes = dict(zip(left, a.shape, strict=True))
    sizes |= {c: n for c, n in zip(right, b.shape, strict=True) if sizes.get(c, 1) == 1}
    batch = [c for c in left if c in right and c in needed]
    inner = [c for c in left if c in right and c not in needed]
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]

    def grouped(x: Any, letters: str, *groups: list[str]) -> Any:
        order = reduce(list.__add__, groups)
        x = np.broadcast_to(x, [sizes[c] for c in letters]).transpose(
            list(map(letters.index, order))
        )
        return x.reshape([math.prod(sizes[c] for c in group) for group in groups])

    a, b = grouped(a, left, batch, rows, inner), grouped(b, right, batch, inner, columns)
    kept = batch + rows + columns
    return (a @ b if inner else a * b).reshape([sizes[c] for c in kept]), "".join(kept)
