"""Rules for SciPy's softmax and its kin, which NumPy's dispatch does not reach."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workers.ops.graph.algebra import composites
from workers.ops.graph.algebra.bounded import model
from workers.ops.graph.arrays.reductions import axes_of, reduced
from workers.ops.graph.arrays.tracked import Tracked, lift, result, rule


@rule("logaddexp.reduce")
def _reduce(a: Any, axis: Any = 0, keepdims: bool = False) -> Any:
    return _logsumexp(a, axis, keepdims=keepdims)


def _logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tracked:
    def total(x: Any, axes: tuple[int, ...]) -> Any:
        return composites.logsumexp(x, axes, model().everywhere)

    return reduced(total, lambda g, y, x, axes: g * np.exp(x - y), lift(a), axis, keepdims)


def _softmax(x: Any, axis: Any = None) -> Tracked:
    scores, axes = lift(x), axes_of(x, axis)
    y = result(
        composites.softmax(scores.x, axes, model().everywhere),
        [scores],
        [lambda g: frozen * (g - (g * frozen).sum(axes, keepdims=True))],
    )
    frozen = y.frozen()
    return y


def _log_softmax(x: Any, axis: Any = None) -> Any:
    return x - _logsumexp(x, axis, keepdims=True)


SCIPY_RULES: dict[str, Callable[..., Any]] = {
    "logsumexp": _logsumexp,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
}
