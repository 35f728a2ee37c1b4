"""Follows a reference on a large case in blocks of rows, whose intermediates stay in the cache.

Nothing declares that rows are independent. It is tried for each case: the reference runs plainly on
the whole and on every block, and unless they agree, the whole is followed at once.

A block has a prime number of rows that divides no other size. So an intermediate has the rows if
that number divides its size, and the rules can give it the errors that it has in the whole.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.dtypes import Array
from workers.ops.graph.refusals import Opaque

BLOCK = 2**16
"""Elements in a block of the largest input. Fewer would leave more of the time to Python."""
FEWEST_BLOCKS = 6
FEWEST_ROWS = 5
MOST_DIFFERENT = 0.02
"""The share of elements that may round otherwise in a block, as in a vector loop's tail."""
MOST_ULPS = 4

Analysed = list[tuple[Array, ErrorBound]]
Axes = Sequence[int | None]
"""For each tensor, the axis of its rows, if it has them."""


@dataclass(frozen=True)
class Split:
    rows: int
    step: int
    inputs: Axes
    outputs: Axes = ()

    def blocks(self) -> Iterator[slice]:
        """All of one size, so the last overlaps the one before it."""
        starts = (min(start, self.rows - self.step) for start in range(0, self.rows, self.step))
        return (slice(start, start + self.step) for start in starts)


def _index(axis: int | None, block: slice) -> Any:
    return ... if axis is None else (*[slice(None)] * axis, block)


def cut(tensors: Sequence[Any], axes: Axes, block: slice) -> list[Any]:
    pairs = zip(tensors, axes, strict=True)
    return [x if x is None or axis is None else x[_index(axis, block)] for x, axis in pairs]


def likely_splits(inputs: Sequence[Array]) -> Iterator[Split]:
    """The axes of the largest input that may be rows, the longest first."""
    main = max(inputs, key=lambda x: x.size, default=np.zeros(()))
    if main.size < FEWEST_BLOCKS * BLOCK:
        return
    for axis in sorted(range(max(main.ndim - 1, 1)), key=lambda axis: -main.shape[axis]):
        rows, axes = main.shape[axis], [_matching(x.shape, main.shape, axis) for x in inputs]
        others = math.prod(x.size // (1 if a is None else rows) or 1 for x, a in zip(inputs, axes))  # noqa: B905
        least = max(BLOCK * rows // main.size, FEWEST_ROWS)
        step = next(n for n in count(least) if others % n and _is_prime(n))
        repeated = sum(x.size for x, a in zip(inputs, axes, strict=True) if a is None)
        if rows >= FEWEST_BLOCKS * step and repeated <= main.size // rows * step:
            yield Split(rows, step, axes)


def _matching(shape: tuple[int, ...], main: tuple[int, ...], axis: int) -> int | None:
    """The axis that goes with the main one's: by broadcasting, or as a row's label does."""
    from_end = axis - len(main) + len(shape)
    broadcasts = all(a in (1, b) for a, b in zip(shape[::-1], main[::-1], strict=False))
    at = from_end if broadcasts else axis
    return at if 0 <= at < len(shape) and shape[at] == main[axis] else None


def _is_prime(number: int) -> bool:
    return all(number % each for each in range(2, math.isqrt(number) + 1))


def confirmed(
    split: Split,
    whole: Sequence[Any],
    plainly: Callable[[list[Array]], Sequence[Any]],
    inputs: Sequence[Array],
    read: Callable[[Any], tuple[Array, float]],
) -> Split:
    """Adds the outputs' axes. Raises `Opaque` unless every block gives its part of `whole`.

    `read` gives a tensor's values, and the spacing of its dtype at 1.
    """
    for block in split.blocks():
        parts = plainly(cut(inputs, split.inputs, block))
        axes = [_rows_of(x.shape, part.shape, split) for x, part in zip(whole, parts, strict=True)]
        for wanted, part in zip(cut(whole, axes, block), parts, strict=True):
            if not (wanted == part).all() and not _rounds_otherwise(read(wanted)[0], *read(part)):
                raise Opaque
    return replace(split, outputs=axes)


def _rows_of(whole: Sequence[int], part: Sequence[int], split: Split) -> int:
    (axis,) = (at for at, (a, b) in enumerate(zip(whole, part, strict=True)) if a != b)
    if (whole[axis], part[axis]) != (split.rows, split.step):
        raise Opaque
    return axis


def _rounds_otherwise(wanted: Array, got: Array, spacing: float) -> bool:
    differs = (wanted != got) & ((wanted == wanted) | (got == got))
    if differs.mean() > MOST_DIFFERENT or (differs.any() and not spacing):
        return False
    return not spacing or np.allclose(got[differs], wanted[differs], MOST_ULPS * spacing, 0)


def joined(split: Split, axes: Axes, analyse: Callable[[slice], Analysed]) -> Analysed:
    """The blocks' results as whole arrays. Raises `Opaque` if their bounds differ in kind."""
    wholes: list[dict[str, Any]] = [{} for _ in axes]
    kinds: list[ErrorBound] = []
    for block in split.blocks():
        found = analyse(block)
        kinds = kinds or [bound for _, bound in found]
        for whole, axis, kind, (value, bound) in zip(wholes, axes, kinds, found, strict=True):
            is_plain = not (bound.also_right or bound.between or bound.estimated)
            if not is_plain or _kind(bound) != _kind(kind):
                raise Opaque
            shape = [split.rows if at == axis else n for at, n in enumerate(value.shape)]
            fields = {"scale": bound.scale, "typical": bound.typical, "unjudged": bound.unjudged}
            for name, part in (fields | {"value": value}).items():
                if isinstance(part, np.ndarray):
                    if name not in whole:
                        whole[name] = (np.zeros if name == "unjudged" else np.empty)(
                            shape, part.dtype
                        )
                    whole[name][_index(axis, block)] = part
    pairs = zip(wholes, kinds, strict=True)
    return [(whole.pop("value"), replace(kind, **whole)) for whole, kind in pairs]


def _kind(bound: ErrorBound) -> tuple[Any, ...]:
    return bound.underflow, bound.typical is None
