"""Rules for products, convolutions, pools and norms.

A 16-bit kernel may round a product before it adds the bias, and a normalised value before it
applies the weight, as these layers do when they are written in several steps.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workers.model.dtypes import Array
from workers.ops.bounds.inexact import STEP
from workers.ops.graph.algebra import composites, sums
from workers.ops.graph.algebra.arithmetic import add, divide, multiply, negative, subtract
from workers.ops.graph.algebra.bounded import Bounded, constant, exact, model, rounding
from workers.ops.graph.algebra.choices import cast, compare, picked, where
from workers.ops.graph.algebra.moves import gathered, numbered
from workers.ops.graph.algebra.sums import Axes, matmul, product, summed
from workers.ops.graph.aten.call import Call, rule
from workers.ops.graph.aten.elementwise import ONE, ZERO, scaled

rule("mm", "bmm", "mv", "dot", "vdot", "_int_mm")(lambda call, a, b, *dtype: matmul(a, b))


@rule("addmm", "baddbmm", "addmv")
def _biased_product(
    call: Call, bias: Bounded, a: Bounded, b: Bounded, beta: Any = 1, alpha: Any = 1
) -> Bounded:
    result = scaled(call, matmul(a, b).rounded(call.common), alpha)
    return add(result, scaled(call, bias, beta)) if beta else result


@rule("_scaled_mm")
def _scaled_product(
    call: Call,
    a: Bounded,
    b: Bounded,
    scale_a: Bounded,
    scale_b: Bounded,
    bias: Any = None,
    *rest: Any,
) -> Bounded:
    result = multiply(multiply(matmul(a, b), scale_a), scale_b)
    return cast(result if bias is None else add(result, bias), call.dtype)


def _per_channel(x: Bounded | None, rank: int) -> Any:
    return x and x.reshaped((-1,) + (1,) * (rank - 2))


@rule("convolution")
def _convolution(call: Call, x: Bounded, weight: Bounded, bias: Any, *geometry: Any) -> Bounded:
    count = x.shape[1] // geometry[-1] * math.prod(weight.shape[2:])
    result = product(lambda a, b: call.wide(a, b, None, *geometry), x, weight, count)
    if bias is None:
        return result
    return add(result.rounded(call.common), _per_channel(bias, x.value.ndim))


@rule("convolution_backward")
def _convolution_backward(
    call: Call, grad: Bounded, x: Bounded, weight: Bounded, bias_sizes: Any, *rest: Any
) -> Any:
    *geometry, needed = rest

    def part(which: int, *arrays: Array) -> Any:
        return call.wide(*arrays, bias_sizes, *geometry, [i == which for i in range(3)])[which]

    taps = grad.shape[1] // geometry[-1] * math.prod(weight.shape[2:])
    places = grad.shape[0] * max(math.prod(grad.shape[2:]), math.prod(x.shape[2:]))
    results: tuple[Callable[[], Bounded], ...] = (
        lambda: product(lambda g, w: part(0, g, x.real, w), grad, weight, taps),
        lambda: product(lambda g, v: part(1, g, v, weight.real), grad, x, places),
        lambda: sums.total(grad, (0, *range(2, grad.value.ndim))),
    )
    return [result() if wanted else None for result, wanted in zip(results, needed, strict=True)]


@rule(
    *("max_pool2d_with_indices", "max_pool3d_with_indices"),
    *("adaptive_max_pool2d", "adaptive_max_pool3d"),
    exact=True,
)
def _max_pool(call: Call, x: Bounded, *geometry: Any) -> Any:
    return picked(lambda value: call.wide(value, *geometry), x)


@rule(
    *("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward"),
    *("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward"),
)
def _max_pool_backward(call: Call, grad: Bounded, x: Bounded, *rest: Any) -> Bounded:
    *geometry, positions = rest
    result = summed(lambda part: call.wide(part, x.real, *geometry, positions.value), grad, 27)
    planes = tuple(range(-3 if "3d" in call.name else -2, 0))
    return result.unknown_at(np.any(positions.worst != 0, planes, keepdims=True))


@rule("avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _average_pool(call: Call, x: Bounded, size: Sequence[int], *geometry: Any) -> Bounded:
    rank = 3 if "3d" in call.name else 2
    if "adaptive" in call.name:
        size = [n // max(m, 1) + 2 for n, m in zip(x.shape[-rank:], size, strict=True)]
        geometry, count = (call.outputs[0].shape[-rank:],), math.prod(size)
    else:
        geometry, count = (size, *geometry), math.prod(size) ** (rank // len(size))
    weight = min(1.0, 2**rank / count)  # A window in a corner has fewer elements.
    return summed(lambda part: call.wide(part, *geometry), x, count + 4, weight)


@rule(
    *("avg_pool2d_backward", "avg_pool3d_backward"),
    *("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"),
    *(f"{kind}_pad{n}d_backward" for kind in ("reflection", "replication") for n in (1, 2, 3)),
)
def _spread_back(call: Call, grad: Bounded, x: Bounded, *geometry: Any) -> Bounded:
    return summed(lambda part: call.wide(part, x.real, *geometry), grad, 64)


_INTERPOLATIONS = ("linear1d", "bilinear2d", "trilinear3d")


@rule(
    *(f"upsample_{kind}{way}" for kind in _INTERPOLATIONS for way in ("", "_backward")),
    *(f"upsample_nearest{n}d_backward" for n in (1, 2, 3)),
)
def _interpolate(call: Call, x: Bounded, *geometry: Any) -> Bounded:
    result = summed(lambda part: call.wide(part, *geometry), x, 64)
    if "nearest" in call.name:
        return result
    # A coordinate is rounded, which shifts weight between neighbours, as does a rounded weight.
    axes, longest = tuple(range(2, x.value.ndim)), max(*x.shape[2:], *result.shape[2:])
    shift = 2 * STEP * longest * model().compute.unit + call.dtype.unit
    return result.plus_errors(rounding(shift * x.abs.max(axes, keepdims=True), result.real))


def _affine(call: Call, normal: Bounded, weight: Any, bias: Any) -> Bounded:
    if weight is not None:
        normal = multiply(normal.rounded(call.common), weight)
    return normal if bias is None else add(normal.rounded(call.common), bias)


def _normalised(x: Bounded, axes: Axes, eps: float) -> tuple[Bounded, Bounded, Bounded]:
    normal, mean, _, rstd = composites.standardised(x, axes, eps)
    return normal, mean, rstd


@rule("native_layer_norm")
def _layer_norm(call: Call, x: Bounded, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    normal, *statistics = _normalised(x, tuple(range(x.value.ndim))[-len(shape) :], eps)
    return _affine(call, normal, weight, bias), *statistics


@rule("native_group_norm")
def _group_norm(call: Call, x: Bounded, weight: Any, bias: Any, *sizes: Any) -> Any:
    batch, channels, places, groups, eps = sizes
    grouped = x.reshaped((batch, groups, channels // groups * places))
    normal, *statistics = _normalised(grouped, (2,), eps)
    weight, bias = (_per_channel(each, x.value.ndim) for each in (weight, bias))
    return _affine(call, normal.reshaped(x.shape), weight, bias), *statistics


@rule("native_batch_norm", "_native_batch_norm_legit")
def _batch_norm(call: Call, x: Bounded, weight: Any, bias: Any, *rest: Any) -> Any:
    *running, is_training, momentum, eps = rest
    rank = x.value.ndim
    weight, bias, *running = (_per_channel(each, rank) for each in (weight, bias, *running))
    if not is_training:
        rstd = composites.inverse_root(running[1], eps).rounded(call.common)
        return _affine(call, multiply(subtract(x, running[0]), rstd), weight, bias)
    axes = (0, *range(2, rank))
    # torch keeps both statistics in the tensor's own type.
    normal, mean, variance, rstd = composites.standardised(x, axes, eps, call.common)
    count = sums.count_of(x, axes)
    unbiased = multiply(variance, constant(count / max(count - 1, 1)))
    for position, old, new in zip((3, 4), running, (mean, unbiased), strict=False):
        if old is not None:
            kept = scaled(call, old, 1 - momentum)
            call.updated[position] = add(kept, scaled(call, new.rounded(call.common), momentum))
    return _affine(call, normal, weight, bias), mean, rstd


def _norm_gradient(
    call: Call, weighted: Bounded, normal: Bounded, rstd: Bounded, axes: Axes
) -> Any:
    weighted = weighted.rounded(call.common)
    along = multiply(normal, sums.mean(multiply(weighted, normal), axes))
    return multiply(subtract(weighted, add(along, sums.mean(weighted, axes))), rstd)


def _weighted(grad: Bounded, weight: Bounded | None) -> Bounded:
    return grad if weight is None else multiply(grad, weight)


def _affine_gradients(grad: Bounded, normal: Bounded, axes: Axes) -> tuple[Bounded, Bounded]:
    return sums.total(multiply(grad, normal), axes), sums.total(grad, axes)


@rule("native_layer_norm_backward")
def _layer_norm_backward(call: Call, grad: Bounded, x: Bounded, shape: Any, *rest: Any) -> Any:
    mean, rstd, weight, _, _ = rest
    axes = tuple(range(x.value.ndim))
    normal = multiply(subtract(x, mean), rstd).rounded(call.common)
    dx = _norm_gradient(call, _weighted(grad, weight), normal, rstd, axes[-len(shape) :])
    return dx, *_affine_gradients(grad, normal, axes[: -len(shape)])


@rule("native_group_norm_backward")
def _group_norm_backward(call: Call, grad: Bounded, x: Bounded, *rest: Any) -> Any:
    mean, rstd, weight, batch, channels, places, groups, _ = rest
    shape = (batch, groups, channels // groups, places)
    mean, rstd = (each.reshaped((batch, groups, 1, 1)) for each in (mean, rstd))
    grad, weight = grad.reshaped(shape), weight and weight.reshaped((*shape[1:3], 1))
    normal = multiply(subtract(x.reshaped(shape), mean), rstd).rounded(call.common)
    dx = _norm_gradient(call, _weighted(grad, weight), normal, rstd, (2, 3))
    return dx, *_affine_gradients(grad, normal, (0, 3))


@rule("native_batch_norm_backward")
def _batch_norm_backward(call: Call, grad: Bounded, x: Bounded, *rest: Any) -> Any:
    *tensors, is_training, eps, _ = rest
    weight, mean, variance, *saved = (_per_channel(each, x.value.ndim) for each in tensors)
    mean, rstd = saved if is_training else (mean, composites.inverse_root(variance, eps))
    axes, weighted = (0, *range(2, x.value.ndim)), _weighted(grad, weight)
    normal = multiply(subtract(x, mean), rstd).rounded(call.common)
    if is_training:
        dx = _norm_gradient(call, weighted, normal, rstd, axes)
    else:
        dx = multiply(weighted.rounded(call.common), rstd.rounded(call.common))
    return dx, *_affine_gradients(grad, normal, axes)


@rule("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss(call: Call, x: Bounded, target: Bounded, weight: Any, *rest: int) -> Any:
    reduction, ignore_index = rest
    counts = compare(np.not_equal, target, exact(ignore_index))
    classes, axis = np.where(counts.value, target.value, 0), min(x.value.ndim - 1, 1)
    places = np.take_along_axis(numbered([x])[0], np.expand_dims(classes, axis), axis)
    losses = negative(gathered([x], places.squeeze(axis))).unknown_at(target.worst != 0)
    weights = ONE if weight is None else gathered([weight], classes + 1)
    losses = losses if weight is None else multiply(losses, weights).rounded(call.common)
    losses, every = where(counts, losses, ZERO), tuple(range(target.value.ndim))
    if reduction == 0:
        return losses
    total = sums.total(losses, every)
    whole = sums.total(where(counts, weights, ZERO), every)
    if reduction == 1:
        total = divide(total.rounded(call.common), whole.rounded(call.common))
    return total, whole
