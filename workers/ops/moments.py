"""Means and variances, and what the two-pass method and Welford's may lose on them."""

from dataclasses import replace

import numpy as np

from workers.model.dtypes import Array
from workers.ops.inexact import LIBRARY, STEP, Axes, Inexact

KEPT_VARIANCE = 0.25
"""Rounding at most doubles a step of Welford's mean, which then follows a trend too closely."""


def mean(x: Array, axis: Axes) -> Array:
    """With the axes kept, and NaN for an empty one."""
    total: Array = x.sum(axis, keepdims=True)
    return total / (x.size // max(total.size, 1))


def centre(x: Array, axis: Axes) -> Array:
    """x − mean. The second pass takes out the first mean's rounding: a constant row gives 0."""
    centred: Array = x - mean(x, axis)
    centred -= mean(centred, axis)
    return centred


def centred_and_variance(x: Array, axis: Axes) -> tuple[Array, Array]:
    centred = centre(x, axis)
    return centred, mean(centred * centred, axis)


def inexact_moments(x: Inexact, axis: Axes) -> tuple[Inexact, Inexact]:
    """x − mean and the variance, whose error has |mean|·sd in it but not mean²."""
    middle = x.mean(axis)
    centred = x.result(centre(x.value, axis), middle.error)
    count = x.value.size // max(middle.value.size, 1)
    squares = (centred.value * centred.value).sum(axis, keepdims=True)
    # Welford's method loses the first term, and two passes around a mean that is off the second.
    drift = count * middle.error * (2 * np.sqrt(squares / count) + middle.error)
    inherited = drift + count * x.precision.compute.tiny
    return centred, x.result(squares, inherited, squares + drift, count + 4 * STEP).over(count)


def around_stored_mean(x: Inexact, centred: Inexact, axis: Axes) -> Inexact:
    """x − mean in a backward pass, for which the forward one may have stored the mean."""
    if x.precision.storage is x.precision.compute:
        return centred
    saved = x.precision.exact(mean(x.value, axis)).stored()
    return replace(centred, error=centred.error + saved.error)


def inexact_squares(x: Inexact, axis: int) -> Inexact:
    """Σx² of an exact x. Zeros add exactly, so a sparse row shows a lost term at any length."""
    count = (x.value != 0).sum(axis, keepdims=True)
    squares = (x.value * x.value).sum(axis, keepdims=True)
    return x.result(squares, count * x.precision.compute.tiny, squares, count + 4 * STEP)


def inexact_rstd(variance: Inexact, eps: float) -> Inexact:
    """1/√(variance + eps). Even with a poor mean, no sound method loses most of a variance."""
    total = variance.value + eps
    floor = np.maximum(variance.value * KEPT_VARIANCE - variance.precision.compute.tiny, 0) + eps
    moved = variance.error / (2 * np.maximum(total - variance.error, floor))
    moved = np.where(np.isinf(moved), moved, np.minimum(moved, np.sqrt(total / floor)))
    rstd = 1 / np.sqrt(total)
    return variance.result(rstd, rstd * moved, rstd, LIBRARY + 4 * STEP)
