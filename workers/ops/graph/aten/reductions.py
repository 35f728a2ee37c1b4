"""Rules for ATen's reductions, scans and selections. Results may keep their reduced axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workers.ops.graph.algebra import choices, composites, sums
from workers.ops.graph.algebra.arithmetic import multiply, scaled_early, subtract
from workers.ops.graph.algebra.bounded import Bounded, exact
from workers.ops.graph.algebra.choices import cast, monotone, ranked
from workers.ops.graph.algebra.functions import exp, sqrt
from workers.ops.graph.aten.call import Call, axes_of, rule

Dims = int | Sequence[int] | None


def _converted(call: Call, x: Bounded, dtype: Any) -> Bounded:
    return x if dtype is None else cast(x, call.dtype)


@rule("sum", "mean")
def _sum(call: Call, x: Bounded, dim: Dims = None, keep: Any = False, dtype: Any = None) -> Bounded:
    reduce = sums.total if call.name == "sum" else sums.mean
    return reduce(_converted(call, x, dtype), axes_of(x, dim))


@rule("cumsum")
def _cumsum(call: Call, x: Bounded, dim: int, dtype: Any = None) -> Bounded:
    return sums.cumulative_sum(_converted(call, x, dtype), dim % max(x.value.ndim, 1))


@rule("prod", "cumprod")
def _prod(call: Call, x: Bounded, dim: Dims = None, keep: Any = False, dtype: Any = None) -> Any:
    return sums.multiplied(_converted(call, x, dtype), axes_of(x, dim), call.name == "cumprod")


@rule("var", "std", "var_mean", "std_mean")
def _variance(
    call: Call, x: Bounded, dim: Dims = None, correction: Any = None, keepdim: bool = False
) -> Any:
    mean, _, variance = composites.moments(
        x, axes_of(x, dim), 1 if correction is None else correction
    )
    return sqrt(variance) if call.name.startswith("std") else variance, mean


@rule("linalg_vector_norm")
def _norm(
    call: Call, x: Bounded, order: float = 2, dim: Dims = None, keep: Any = False, dtype: Any = None
) -> Bounded:
    return composites.vector_norm(x, order, axes_of(x, dim))


@rule("_softmax", "_safe_softmax")
def _softmax(call: Call, x: Bounded, dim: int, widens: Any = None) -> Bounded:
    result = composites.softmax(x, axes_of(x, dim), call.common)
    if call.name == "_softmax" or result.is_ordinary:
        return result
    # torch gives 0 for a row that is wholly masked, and kernels give 0 or NaN.
    is_empty = np.all(x.real == -np.inf, axes_of(x, dim), keepdims=True)
    zeroed = Bounded(np.where(is_empty, 0, result.value), result.errors)
    return zeroed.unknown_at(np.isnan(result.real))


@rule("_log_softmax")
def _log_softmax(call: Call, x: Bounded, dim: int, widens: Any = None) -> Bounded:
    return composites.log_softmax(x, axes_of(x, dim), call.common)


@rule("logsumexp")
def _logsumexp(call: Call, x: Bounded, dim: Dims, keep: bool = False) -> Bounded:
    return composites.logsumexp(cast(x, call.dtype), axes_of(x, dim), call.common)


@rule("_softmax_backward_data")
def _softmax_backward(call: Call, grad: Bounded, y: Bounded, dim: int, dtype: Any) -> Bounded:
    # Attention takes the weighted sum from its rounded output instead.
    grad = scaled_early(grad)
    weighted = sums.total(multiply(grad, y).rounded(call.common), axes_of(y, dim))
    return multiply(y, subtract(grad, weighted.rounded(call.common)).rounded(call.common))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(call: Call, grad: Bounded, y: Bounded, dim: int, dtype: Any) -> Bounded:
    weighted = multiply(exp(y).rounded(call.common), sums.total(grad, axes_of(y, dim)))
    return subtract(grad, weighted.rounded(call.common))


@rule("amax", "amin", exact=True)
def _extreme(call: Call, x: Bounded, dim: Dims = None, keep: bool = False) -> Bounded:
    pick = np.max if call.name.endswith("max") else np.min
    return monotone(lambda value: pick(value, axes_of(x, dim), keepdims=True), [x])


@rule("any", "all", exact=True)
def _any(call: Call, x: Bounded, dim: Dims = None, keep: bool = False) -> Bounded:
    return choices.quantified(getattr(np, call.name), x, axes_of(x, dim))


@rule("argmax", "argmin", exact=True)
def _position(call: Call, x: Bounded, dim: int | None = None, keep: bool = False) -> Bounded:
    if dim is None or not x.shape:
        x, dim = x.reshaped((-1,)), 0
    pick = np.argmax if call.name.endswith("max") else np.argmin
    return ranked(x, dim, pick(x.value, dim, keepdims=True), x.is_float)


@rule("max", "min", exact=True)
def _extreme_and_position(call: Call, x: Bounded, dim: Any = None, keep: bool = False) -> Any:
    if isinstance(dim, Bounded):
        return (choices.maximum if call.name == "max" else choices.minimum)(x, dim)
    return _extreme(call, x, dim), None if dim is None else _position(call, x, dim)


def _by_rank(
    call: Call, x: Bounded, dim: int, ties_are_free: bool, /, *given: Any, **named: Any
) -> Any:
    values = monotone(lambda value: call.wide(value, *given, **named)[0], [x])
    values.held = x.held
    order = call.wide(x.value, *given, **named)[1]
    if not x.shape:
        return values, exact(order)
    order = order if order.ndim == x.value.ndim else np.expand_dims(order, dim)
    return values, ranked(x, dim, order, ties_are_free)


@rule("topk")
def _topk(call: Call, x: Bounded, k: int, dim: int = -1, largest: bool = True, _: Any = 1) -> Any:
    return _by_rank(call, x, dim, True, k, dim, largest)


@rule("sort")
def _sort(
    call: Call, x: Bounded, dim: int = -1, descending: bool = False, stable: Any = None
) -> Any:
    # Integers are sorted to group tokens, where the order within a group does not show.
    is_free = not stable and x.is_float
    return _by_rank(call, x, dim, is_free, dim=dim, descending=descending, stable=True)


@rule("kthvalue")
def _kthvalue(call: Call, x: Bounded, k: int, dim: int = -1, keep: bool = False) -> Any:
    return _by_rank(call, x, dim, True, k, dim)


@rule("median")
def _median(call: Call, x: Bounded, dim: int | None = None, keep: bool = False) -> Any:
    return monotone(call.wide, [x]) if dim is None else _by_rank(call, x, dim, True, dim)


@rule("cummax", "cummin", exact=True)
def _running_extreme(call: Call, x: Bounded, dim: int) -> Any:
    return choices.picked(lambda value: call.wide(value, dim), x)


@rule("logcumsumexp")
def _logcumsumexp(call: Call, x: Bounded, dim: int) -> Bounded:
    return composites.running_logsumexp(x, dim)
