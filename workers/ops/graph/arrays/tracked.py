"""The stand-in for a NumPy array that a reference computes with.

It is no subclass of `ndarray`, so no library can drop its errors unnoticed: a conversion to a plain
array raises `Opaque`.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from workers.model.dtypes import DTYPES, Array, Dtype
from workers.ops.bounds.inexact import STEP
from workers.ops.graph.algebra.bounded import Bounded, constant, is_held_by, model, rounding
from workers.ops.graph.algebra.choices import in_doubt
from workers.ops.graph.refusals import Opaque

MOST_STEPS = 20_000
MOST_SCALAR_STEPS = 1_000
"""A reference that loops in Python for longer than this is too slow to follow."""

Backward = Callable[["Tracked"], Any]
"""Maps the gradient of a result to that of one operand."""

RULES: dict[Any, Callable[..., Any]] = {}
"""By NumPy function, or by the name of a ufunc or a method. None is for all without a rule."""


@dataclass
class Progress:
    steps: int = 0
    scalar_steps: int = 0


progress: ContextVar[Progress | None] = ContextVar("progress", default=None)
_serials = count()


@dataclass(eq=False, slots=True)
class Node:
    """One result, which never changes, and how its gradient reaches its operands."""

    x: Bounded
    sources: Sequence[tuple["Node", Backward | None]] = ()
    needs_gradient: bool = False
    serial: int = field(default_factory=_serials.__next__)


@dataclass(eq=False, slots=True)
class Buffer:
    """What an array and its views have in common. A write replaces the node."""

    node: Node


class Tracked(NDArrayOperatorsMixin):
    def __init__(self, buffer: Buffer, dtype: Any, places: Array | None = None) -> None:
        """A view has `places`: the numbers, from 1, of its elements in the buffer."""
        self.buffer, self.dtype, self.places = buffer, np.dtype(dtype), places
        self._seen: tuple[Node, Node] | None = None

    @property
    def node(self) -> Node:
        whole = self.buffer.node
        if self.places is None:
            return whole
        if self._seen is None or self._seen[0] is not whole:
            base = Tracked(Buffer(whole), self.dtype)
            self._seen = whole, RULES["view"](base, self.places).node
        return self._seen[1]

    @property
    def x(self) -> Bounded:
        return (self.buffer.node if self.places is None else self.node).x

    @property
    def shape(self) -> tuple[int, ...]:
        return self.buffer.node.x.value.shape if self.places is None else self.places.shape

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    T = property(lambda self: np.transpose(self))
    mT = property(lambda self: np.swapaxes(self, -1, -2))

    def frozen(self) -> "Tracked":
        """The present value, which later writes do not change."""
        return Tracked(Buffer(self.node), self.dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        return RULES["ufunc"](ufunc, method, *operands, **keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function in RULES and "out" not in keywords:
            return RULES[function](*arguments, **keywords)
        return RULES[None](function, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        function = RULES.get(f".{name}") or (name in _LIKE_FUNCTIONS and getattr(np, name))
        if not function:
            raise AttributeError(f"an array has no attribute `{name}`")
        return lambda *arguments, **keywords: function(self, *arguments, **keywords)

    def __getitem__(self, index: Any) -> Any:
        return RULES["getitem"](self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        RULES["setitem"](self, index, value)

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        if self.x.is_float:
            raise Opaque
        model().undecided |= bool((self.x.worst != 0).any())
        array = self.x.value.astype(dtype or self.dtype)
        array.flags.writeable = bool(copy)
        return array

    def __bool__(self) -> bool:
        model().undecided |= bool(in_doubt(self.x).any())
        return bool(self.x.value)

    def __index__(self) -> int:
        return operator.index(self.__array__()[()])

    def __int__(self) -> int:
        return int(self.astype(np.int64).__array__().item())

    def __float__(self) -> float:
        return float(self.__array__().item())


_LIKE_FUNCTIONS = {
    *("sum", "mean", "var", "std", "prod", "max", "min", "argmax", "argmin", "any", "all", "dot"),
    *("cumsum", "cumprod", "clip", "round", "argsort", "squeeze", "swapaxes", "repeat", "take"),
    *("ravel", "copy", "diagonal", "trace", "nonzero"),
}


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "iubc"  # ml_dtypes' kinds vary.


def lift(operand: Any) -> Tracked:
    """Any operand as a `Tracked` that no write changes."""
    if isinstance(operand, Tracked):
        return operand.frozen()
    if isinstance(operand, list | tuple) and holds_tracked(operand):
        stacked: Any = RULES[np.stack]([lift(each) for each in operand])
        return lift(stacked)
    array = np.asarray(operand)
    if array.dtype.kind in "cOUS":
        raise Opaque
    if not is_float(array.dtype):
        value = array.astype(bool if array.dtype == bool else np.int64)
        return Tracked(Buffer(Node(Bounded(value))), array.dtype)
    value = array.astype(np.longdouble if array.dtype == np.longdouble else np.float64)
    if not array.ndim:
        return Tracked(Buffer(Node(constant(value, model().everywhere))), array.dtype)
    x, compute = Bounded(value), model().compute
    is_exact = is_held_by(value, compute) | ~np.isfinite(value)
    if not is_exact.all():  # A table, which a kernel may compute or round.
        x = x.plus_errors(
            rounding(np.where(is_exact, 0, x.abs) * (2 * STEP * compute.unit), x.real)
        )
    return Tracked(Buffer(Node(x.rounded(model().everywhere))), array.dtype)


def holds_tracked(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(holds_tracked, value))
    return isinstance(value, Tracked)


def common_dtype(x: Bounded, operands: Sequence[Tracked]) -> np.dtype[Any]:
    """The type of a result. Operands without axes do not widen it."""
    if x.value.dtype == bool:
        return x.value.dtype
    if len(given := {t.dtype for t in operands}) == 1 and x.value.dtype in given:
        return x.value.dtype
    alike = [t for t in operands if is_float(t.dtype) == x.is_float and t.dtype != bool]
    dtypes = {t.dtype for t in alike if t.ndim} or {t.dtype for t in alike if t.x.held}
    dtypes = dtypes or {t.dtype for t in alike} or {x.value.dtype}
    if len(dtypes) == 1:
        only: np.dtype[Any] = dtypes.pop()
        return only
    return np.result_type(*(np.float32 if is_float(d) and d.itemsize < 4 else d for d in dtypes))


@cache
def _narrow_type(dtype: np.dtype[Any]) -> Dtype | None:
    return DTYPES.get(dtype.name) if dtype.itemsize > 1 else None


def result(
    x: Bounded,
    operands: Sequence[Tracked],
    backwards: Sequence[Backward | None] | None = None,
    dtype: Any = None,
    rounds: bool = True,
) -> Tracked:
    """Makes an op's result. Without `backwards` it has no gradient, like a step function."""
    if so_far := progress.get():
        so_far.steps += 1
        so_far.scalar_steps += not x.shape
        if so_far.steps > MOST_STEPS or so_far.scalar_steps > MOST_SCALAR_STEPS:
            raise Opaque
    dtype = np.dtype(dtype or common_dtype(x, operands))
    if x.is_float and rounds:
        x = x.rounded(_narrow_type(dtype)).rounded(model().everywhere)
    elif x.value.dtype.kind == "i" and dtype.itemsize < 8:
        x = replace(x, value=x.value.astype(dtype).astype(np.int64))
    sources = []
    if x.is_float and backwards and not model().backward:
        pairs = zip(operands, backwards, strict=True)
        sources = [(each.node, backward) for each, backward in pairs if each.node.needs_gradient]
    return Tracked(Buffer(Node(x, sources, bool(sources))), dtype)


def rule(*keys: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(keys, function))
        return function

    return register
