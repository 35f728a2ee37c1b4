"""Catalogue ops whose bounds and gradients are read from the graph of their NumPy reference.

    derived(name="gate", signature="x[*m,k] -> y[*m,k]", reference=lambda x: x * sigmoid(x), ...)

The reference runs on stand-ins for its float inputs, and on plain arrays in tests. Tensors that the
signature declares as integers or bools are always plain, so they can be looped over. An array to
write into comes from `np.zeros_like(x, shape=...)`. The functions below take either kind of array,
and allow each of the formulas that kernels use for them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import Direction
from workers.model.dtypes import Array
from workers.ops.bounds import exponentials
from workers.ops.op import Op, Values

Analysed = list[tuple[Array, ErrorBound]]
Amendment = Callable[[Values, Direction, Analysed], Analysed]
"""Adds to the bounds what no graph shows, such as elements that the op leaves undefined."""

FROM_THE_GRAPH = "carried through the reference's steps"


def derived(*, amend: Amendment | None = None, rounds_steps: bool = True, **fields: Any) -> Op:
    """Declares an op from the fields of `Op`, less `error`, `gradient` and `gradient_error`.

    Without `rounds_steps`, a 16-bit kernel rounds only products' operands and `stored` values.
    """
    op = Op(**{"bound": FROM_THE_GRAPH, "is_costly": True, **fields})
    return replace(op, analyse=_Analysis(op, amend, rounds_steps))


@dataclass(frozen=True)
class _Analysis:
    """An `Op.analyse` that raises where a user's op would fall back on an estimate."""

    op: Op
    amend: Amendment | None
    rounds_steps: bool

    def __call__(self, values: Values, direction: Direction) -> Analysed:
        from workers.ops.graph import Opaque, follow

        op, known = self.op, vars(values)
        inputs = op.parsed.inputs
        followed = [t.name for t in inputs if t.dtype is None or "float" in t.dtype]

        def outputs(*tensors: Any) -> tuple[Any, ...]:
            assert op.reference
            given = known | dict(zip(followed, tensors, strict=True))
            attrs = {name: known[name] for name in op.attrs}
            returned = op.reference(*(given[t.name] for t in inputs), **attrs)
            return returned if isinstance(returned, tuple) else (returned,)

        upstream = [
            known.get(f"d{t.name}") if t in op.upstream else None for t in op.parsed.outputs
        ]
        try:
            found = follow(
                outputs,
                "numpy",
                [known[name] for name in followed],
                [values.dtypes[name] for name in followed],
                values,
                upstream if direction == "backward" else None,
                [followed.index(name) for name in op.differentiable],
                untyped=True,
                rounds_steps=self.rounds_steps,
                is_catalogue=True,
            )
        except Opaque as error:
            raise error.__cause__ or NotImplementedError("a step has no known gradient") from None
        if estimated := {name for _, bound in found for name in bound.estimated}:
            raise NotImplementedError(f"no rule bounds {', '.join(sorted(estimated))}")
        return self.amend(values, direction, found) if self.amend else found


def _function(name: str, x: Any) -> Any:
    from workers.ops.graph.algebra.functions import FUNCTIONS

    if isinstance(x, np.ndarray | np.generic):
        return FUNCTIONS[name].evaluate(np.asarray(x))
    from workers.ops.graph.arrays.ufuncs import named

    return named(name, x)


sigmoid, softplus, silu, gelu, gelu_tanh, rsqrt = (
    partial(_function, name)
    for name in ("sigmoid", "softplus", "silu", "gelu", "gelu_tanh", "rsqrt")
)


@contextmanager
def unrounded(like: Any) -> Iterator[None]:
    """Within it a 16-bit kernel may round only the operands of products. `like` is any input."""
    if isinstance(like, np.ndarray):
        yield
        return
    from workers.ops.graph.algebra.bounded import model

    before, model().everywhere = model().everywhere, None
    try:
        yield
    finally:
        model().everywhere = before


def top_indices(x: Any, count: int) -> Any:
    """Where each row's `count` largest are, largest first. As an output it allows any near tie."""
    if isinstance(x, np.ndarray):
        return np.argsort(-x, axis=-1, kind="stable")[..., :count]
    from workers.ops.graph.algebra.choices import ranked
    from workers.ops.graph.arrays.tracked import result

    return result(ranked(x.x, x.ndim - 1, top_indices(x.x.value, count), True), [])


def softmax(x: Any, axis: int = -1) -> Any:
    if isinstance(x, np.ndarray):
        return exponentials.softmax(x, axis)
    from workers.ops.graph.arrays.exponentials import SCIPY_RULES

    return SCIPY_RULES["softmax"](x, axis)


def logsumexp(x: Any, axis: int = -1) -> Any:
    """log Σ exp(x), with the axis kept."""
    if isinstance(x, np.ndarray):
        return exponentials.logsumexp(x, axis)
    return np.logaddexp.reduce(x, axis, keepdims=True)


def _allowing(name: str, x: Any, *others: Any) -> Any:
    if isinstance(x, np.ndarray):
        return x
    from workers.ops.graph.arrays import recurrences

    return getattr(recurrences, name)(x, *others)


stored, log_decay, undecayed = (partial(_allowing, n) for n in ("stored", "log_decay", "undecayed"))
"""x as it is, with the further errors that `workers/ops/graph/arrays/recurrences.py` describes."""


def solve_unit_lower(strict: Any, rhs: Any) -> Any:
    """The x for which x + strict @ x = rhs, where `strict` is 0 on and above its diagonal."""
    from workers.ops.graph.arrays import recurrences

    if isinstance(strict, np.ndarray):
        return recurrences.unit_lower_inverse(strict) @ rhs
    return recurrences.solve_unit_lower(strict, rhs)
