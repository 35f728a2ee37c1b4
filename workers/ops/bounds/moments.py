"""Means and variances, with error bounds that admit the two-pass method and Welford's.

A variance's error may grow with |mean|·sd but not with mean², so E[x²] − E[x]² fails on rows whose
mean dwarfs their spread.
"""

from dataclasses import replace

import numpy as np

from workers.model.dtypes import Array
from workers.ops.bounds.inexact import LIBRARY_CALL, STEP, AxisSet, Inexact

KEPT_VARIANCE = 0.25
"""The least share of a variance that is computed: rounding can double a step of Welford's mean."""


def mean(x: Array, axis: AxisSet) -> Array:
    """The mean with its axes kept, and NaN over an empty axis."""
    total: Array = x.sum(axis, keepdims=True)
    return total / (x.size // max(total.size, 1))


def centre(x: Array, axis: AxisSet) -> Array:
    """x − mean. The second pass takes out the first mean's rounding: a constant row gives 0."""
    centred: Array = x - mean(x, axis)
    centred -= mean(centred, axis)
    return centred


def centred_and_variance(x: Array, axis: AxisSet) -> tuple[Array, Array]:
    centred = centre(x, axis)
    return centred, mean(centred * centred, axis)


def inexact_moments(x: Inexact, axis: AxisSet) -> tuple[Inexact, Inexact]:
    """Returns x − mean and the variance, for an exact x."""
    middle = x.mean(axis)
    centred = x.result(centre(x.value, axis), middle.error)
    count = x.value.size // max(middle.value.size, 1)
    squares = (centred.value * centred.value).sum(axis, keepdims=True)
    # A mean that is off by e costs Welford's method 2·k·e·sd, and the two-pass method k·e².
    drift = count * middle.error * (2 * np.sqrt(squares / count) + middle.error)
    inherited = drift + count * x.formats.compute.tiny
    return centred, x.result(squares, inherited, squares + drift, count + 4 * STEP).over(count)


def around_stored_mean(x: Inexact, centred: Inexact, axis: AxisSet) -> Inexact:
    """Adds to x − mean the rounding of a mean that the forward pass saved in the storage type."""
    if x.formats.storage is x.formats.compute:
        return centred
    saved = x.formats.exact(mean(x.value, axis)).stored()
    return replace(centred, error=centred.error + saved.error)


def inexact_squares(x: Inexact, axis: int) -> Inexact:
    """Σx² of an exact x. Zeros add exactly, so a sparse row shows a dropped term at any length."""
    count = (x.value != 0).sum(axis, keepdims=True)
    squares = (x.value * x.value).sum(axis, keepdims=True)
    return x.result(squares, count * x.formats.compute.tiny, squares, count + 4 * STEP)


def inexact_rstd(variance: Inexact, eps: float) -> Inexact:
    """1/√(variance + eps). It stays bounded even where the variance's error exceeds its value."""
    total = variance.value + eps
    floor = np.maximum(variance.value * KEPT_VARIANCE - variance.formats.compute.tiny, 0) + eps
    moved = variance.error / (2 * np.maximum(total - variance.error, floor))
    moved = np.where(np.isinf(moved), moved, np.minimum(moved, np.sqrt(total / floor)))
    rstd = 1 / np.sqrt(total)
    return variance.result(rstd, rstd * moved, rstd, LIBRARY_CALL + 4 * STEP)
