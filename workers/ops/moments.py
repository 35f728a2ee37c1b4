"""Means and variances, and what the two-pass method and Welford's may lose on them."""

import math

import numpy as np

from workers.dtypes import Array
from workers.ops.inexact import STEP, Axes, Inexact
from workers.ops.summation import is_whole


def mean(x: Array, axis: Axes) -> Array:
    """With the axes kept, and NaN for an empty one."""
    total: Array = x.sum(axis, keepdims=True)
    return total / (x.size // max(total.size, 1))


def centred_and_variance(x: Array, axis: Axes) -> tuple[Array, Array]:
    centred = x - mean(x, axis)
    return centred, mean(centred * centred, axis)


def inexact_moments(x: Inexact, axis: Axes) -> tuple[Inexact, Inexact]:
    """x − mean and the variance, whose error has |mean|·sd in it but not mean²."""
    middle = x.mean(axis)
    centred = x.result(x.value - middle.value, middle.error)
    count = x.value.size // max(middle.value.size, 1)
    squares = (centred.value * centred.value).sum(axis, keepdims=True)
    # Welford's method loses the first term, and two passes around a mean that is off the second.
    drift = count * middle.error * (2 * np.sqrt(squares / count) + middle.error)
    inherited = drift + count * x.precision.compute.tiny
    return centred, x.result(squares, inherited, squares + drift, count + 4 * STEP) / count


def inexact_squares(x: Inexact, axis: int) -> Inexact:
    """Σx², which is exact for small whole numbers."""
    compute, count = x.precision.compute, x.value.shape[axis]
    squares = (x.value * x.value).sum(axis, keepdims=True)
    adds_exactly = x.is_exact and is_whole(x.value) and (squares <= 1 / compute.unit)
    inherited = count * compute.tiny
    if not x.is_exact:
        inherited += (x.error * (2 * x.size + x.error)).sum(axis, keepdims=True)
    return x.result(squares, inherited, squares, np.where(adds_exactly, 0, count) + STEP)


def inexact_rstd(variance: Inexact, eps: float) -> Inexact:
    """1/√(variance + eps). However wrong the variance is, it is not negative."""
    total = variance + eps
    least = np.maximum(total.value - total.error, eps * (1 - math.sqrt(2.0**-24)))
    one = variance.precision.exact(1.0)
    rstd = one / Inexact(total.value, 0.0, variance.precision).sqrt()
    return rstd.result(rstd.value, rstd.error + rstd.value * total.error / (2 * least))
