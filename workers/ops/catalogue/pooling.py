"""Pooling over square windows."""

from dataclasses import replace
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops.bounds import finite_abs
from workers.ops.bounds.inexact import STEP
from workers.ops.bounds.summation import scattered_bound
from workers.ops.inputs import varied
from workers.ops.op import Attr, Op, Values
from workers.ops.window import EDGE_SIZES, Window, positions_along


def _window(v: Values) -> Window:
    return Window(v.x.shape[2:], (v.kernel_size, v.kernel_size), v.stride, v.padding)


def _maxima(v: Values) -> Array:
    """For each window, the taps that hold its maximum."""
    tied: Array = _window(v).unfold(v.x, np.nan) == v.y[:, :, None]
    return tied


def _max_pool_gradient(v: Values) -> Array:
    tied = _maxima(v)
    first = tied & (tied.cumsum(2) == 1)
    return _window(v).fold(np.where(first, v.dy[:, :, None], 0))


def _max_pool_gradient_bound(v: Values) -> ErrorBound:
    """Tied maxima may share a window's gradient in any way, if each image's dx sums to its dy."""
    window, tied = _window(v), _maxima(v)
    terms = np.where(tied, v.dy[:, :, None], 0)
    bound = scattered_bound(v, v.dx, window.fold, terms)
    undefined = ~np.isfinite(v.y)

    def shares_add_up(dx: Array) -> Array:
        alone, dtype = tied.sum(2, keepdims=True) == 1, v.dtypes["dx"]
        low, high = (window.fold(np.where(alone, terms, f(terms, 0))) for f in (np.fmin, np.fmax))
        slack = (v.kernel_size**2 * v.compute.unit + STEP * dtype.unit) * (bound.terms + dtype.tiny)
        balanced = np.abs(dx.sum((2, 3)) - v.dy.sum((2, 3))) <= slack.sum((2, 3))
        balanced |= undefined.any((2, 3))
        right: Array = (dx >= low - slack) & (dx <= high + slack) & balanced[:, :, None, None]
        return right

    beside_undefined = window.fold(np.broadcast_to(1.0 * undefined[:, :, None], tied.shape)) > 0
    return replace(bound, unjudged=beside_undefined, also_right=shares_add_up)


def _average(window: Window, x: Array) -> Array:
    total: Array = window.unfold(x).sum(2)
    return total / (window.taps[0] * window.taps[1])


def _average_back(window: Window, dy: Array) -> Array:
    count = window.taps[0] * window.taps[1]
    return window.fold(np.repeat(dy[:, :, None] / count, count, axis=2))


def _average_bound(v: Values) -> ErrorBound:
    magnitude = _average(_window(v), finite_abs(v.x))
    count = v.kernel_size**2
    overflows = magnitude * count > v.compute.largest * (1 - count * v.compute.unit)
    scale = (count + 2 * STEP) * magnitude
    return ErrorBound(scale=scale, underflow=count, unjudged=overflows & ~np.isnan(v.y))


def _average_gradient_bound(v: Values) -> ErrorBound:
    magnitude = _average_back(_window(v), finite_abs(v.dy))
    return ErrorBound(scale=(v.kernel_size**2 + 2 * STEP) * magnitude, underflow=v.kernel_size**2)


def _pool(name: str, summary: str, **more: Any) -> Op:
    rows, columns = positions_along("h", "kernel_size"), positions_along("w", "kernel_size")
    usual = {"kernel_size": 2, "stride": 2, "padding": 0}
    return Op(
        name=name,
        signature=f"x[n,c,h,w] -> y[n,c,{rows},{columns}]",
        summary=summary,
        attrs={
            "kernel_size": Attr(3, others=(2,)),
            "stride": Attr(2, others=(1, 4)),
            "padding": Attr(1, others=(0,)),
        },
        where=(
            "stride > 0 and kernel_size > 0 and 0 <= 2 * padding <= kernel_size",
            "h > 0 and h + 2 * padding >= kernel_size",
            "w > 0 and w + 2 * padding >= kernel_size",
        ),
        differentiable=("x",),
        shapes=[Shape((2, 3, 7, 10))],
        extra_cases=[
            *varied((2, 3, 5, 6), EDGE_SIZES, ("normal", "negative")),
            *varied((2, 3, 5, 6), (2, 3, 16, 17, 33), ("special",), (2, 3), **usual),
            *varied((1, 1, 2, 2), (66_001,)),
        ],
        timed_sizes=(8, 32, 64, 64),
        flops="n * c * h * w * kernel_size * kernel_size // (stride * stride)",
        **more,
    )


OPS = [
    _pool(
        "max_pool2d",
        "the largest element of each square window, or NaN; the padding never wins",
        reference=lambda x, **attrs: _window(Values(x=x, **attrs)).unfold(x, -np.inf).max(2),
        gradient=_max_pool_gradient,
        gradient_error=_max_pool_gradient_bound,
    ),
    _pool(
        "avg_pool2d",
        "the mean of each square window, in which the padding counts as zeros",
        reference=lambda x, **attrs: _average(_window(Values(x=x, **attrs)), x),
        error=_average_bound,
        bound="Σ|x| of the window, the worst case of any order",
        gradient=lambda v: _average_back(_window(v), v.dy),
        gradient_error=_average_gradient_bound,
    ),
]
