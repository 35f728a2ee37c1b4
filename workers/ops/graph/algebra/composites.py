"""Ops with well-known stable kernels: softmax and its kin, variances and norms."""

import math
from typing import Any

import numpy as np

from workers.model.dtypes import Array, Dtype
from workers.ops.bounds import finite_abs
from workers.ops.bounds.inexact import LIBRARY_CALL, STEP
from workers.ops.graph.algebra.arithmetic import add, divide, multiply, scaled_early, step, subtract
from workers.ops.graph.algebra.bounded import (
    REACH,
    Bounded,
    Errors,
    constant,
    exact,
    jump,
    model,
    settled,
)
from workers.ops.graph.algebra.choices import absolute, monotone, truth
from workers.ops.graph.algebra.functions import exp, log, power, rsqrt, sqrt
from workers.ops.graph.algebra.sums import Axes, common_share, count_of, mean, total
from workers.system.fusion import fused

WIDEST_EXPONENT = 300.0


def _top(value: Array, axes: Axes) -> Array:
    top = np.max(value, axes, keepdims=True, initial=-np.inf)
    return np.where(np.isfinite(top), top, 0)


def _logsumexp(value: Array, axes: Axes) -> Array:
    top = _top(value, axes)
    return np.asarray(top + np.log(np.exp(value - top).sum(axes, keepdims=True)))


def _unbounded_rows(x: Bounded, axes: Axes) -> Array:
    """Rows with an unknown element, or a maximum so large that x·scale − max may not be 0."""
    top = np.max(x.real, axes, keepdims=True, initial=-np.inf)
    is_large = (np.abs(top) * model().compute.unit > 1) & (top > -np.inf)
    if x.errors is None:
        return np.asarray(is_large)
    return np.asarray(is_large | (~np.isfinite(x.worst)).any(axes, keepdims=True))


def _shifted(x: Bounded, axes: Axes) -> Bounded:
    """x − max for an exact x. The shift is the same for all of a row, so it cancels."""
    return subtract(exact(x.value), exact(_top(x.value, axes)))


@fused
def _reach_of_share(p: Array, high: Array, low: Array, all_high: Array, all_low: Array) -> Array:
    """A probability is largest with its own score at its highest, and all others lowest."""
    most = high / (high + np.maximum(all_low - low, 0))
    least = low / (low + np.maximum(all_high - high, 0))
    reach = np.maximum(most - p, p - least)
    return np.where(np.isnan(p), 0, np.where(np.isnan(reach), 1, np.maximum(reach, 0)))


@fused
def _weighted_by_share(p: Array, variance: Array, drift: Array) -> tuple[Array, ...]:
    p = np.where(np.isfinite(p), p, 0)
    variance, drift = (np.where(p > 0, part, 0) for part in (variance, drift))
    return p, variance, drift, p * p * variance, p * drift


@fused
def _of_share(p: Array, errors: Errors, all_squared: Array, all_weighted: Array) -> Errors:
    reach, variance, drift = errors
    others = np.maximum(all_squared - p * p * variance, 0)
    variance = p * p * (np.square(1 - p) * variance + others)
    return Errors(reach, np.maximum(variance, np.square(reach / REACH)), p * (drift - all_weighted))


def softmax(x: Bounded, axes: Axes, stored: Dtype | None = None) -> Bounded:
    """`stored` is the type to which a kernel may round the exponentials."""
    terms = exp(_shifted(x, axes))
    result = divide(terms.rounded(stored), total(terms, axes))
    x = scaled_early(x)  # By log2(e).
    if x.errors is None:
        return result.unknown_at(_unbounded_rows(x, axes))

    def added(part: Array) -> Any:
        return np.add.reduce(part, axes, keepdims=True)

    worst, variance, drift = x.errors.capped()
    logs = x.real - _logsumexp(x.real, axes)
    high = np.exp(np.minimum(logs + worst, WIDEST_EXPONENT))
    low = np.exp(logs - worst)
    reach = _reach_of_share(result.real, high, low, added(high), added(low))
    p, variance, drift, squared, weighted = _weighted_by_share(result.real, variance, drift)
    errors = _of_share(p, Errors(reach, variance, drift), added(squared), added(weighted))
    return result.plus_errors(errors).unknown_at(_unbounded_rows(x, axes))


def logsumexp(x: Bounded, axes: Axes, stored: Dtype | None = None) -> Bounded:
    """`stored` is the type to which a kernel may round each step, as torch does."""
    terms = exp(_shifted(x, axes).rounded(stored)).rounded(stored)
    logs = log(total(terms, axes).rounded(stored)).rounded(stored)
    result = add(logs, exact(_top(x.value, axes)))
    x = scaled_early(x)
    if x.errors:
        moved = monotone(lambda value: _logsumexp(value, axes), [x])
        result = result.plus_errors(moved.all_errors)
    return result.unknown_at((~np.isfinite(x.worst)).any(axes, keepdims=True))


def log_softmax(x: Bounded, axes: Axes, stored: Dtype | None = None) -> Bounded:
    terms = exp(_shifted(x, axes))
    logs = log(total(terms, axes).rounded(stored)).rounded(stored)
    whole = add(logs, exact(_top(x.value, axes)))
    if x.errors:
        moved = monotone(lambda value: _logsumexp(value, axes), [scaled_early(x)])
        whole = whole.plus_errors(moved.all_errors)
    return subtract(scaled_early(x), whole).unknown_at(_unbounded_rows(x, axes))


def moments(x: Bounded, axes: Axes, correction: float = 0) -> tuple[Bounded, Bounded, Bounded]:
    """The mean, x − mean and the variance. Two passes meet them, as does Welford's method."""
    middle = mean(x, axes)
    centred = subtract(x, middle)
    count = float(max(count_of(x, axes) - correction, 0))
    return middle, centred, divide(total(multiply(centred, centred), axes), exact(count))


def inverse_root(variance: Bounded, eps: float) -> Bounded:
    return rsqrt(add(variance, constant(eps)))


def standardised(
    x: Bounded, axes: Axes, eps: float, stored: Dtype | None = None
) -> tuple[Bounded, Bounded, Bounded, Bounded]:
    """(x − mean) / √(variance + eps), with the mean, the variance and the inverse root.

    x's own errors go through the derivative, since they largely cancel. That holds however large
    they are: scaling to unit length moves a vector by at most twice its relative change. `stored`
    is the type to which a kernel may round the mean and the inverse root.
    """
    middle, centred, variance = moments(exact(x.value), axes)
    rstd = inverse_root(variance, eps)
    if stored is not None:
        centred = subtract(exact(x.value), middle.rounded(stored))
    y = multiply(centred, rstd.rounded(stored))
    if x.errors is None:
        return y, middle, variance, rstd
    count = max(count_of(x, axes), 1)

    def average(part: Array) -> Array:
        return np.asarray(part.sum(axes, keepdims=True) / count)

    def through(errors: Errors, weight: Any) -> Errors:
        """The errors of mean(weight·x)."""
        worst, variance, drift = errors.times(weight).each(average)
        common = average(np.sqrt(errors.variance) * weight) * common_share()
        return Errors(worst, np.maximum(variance / count, drift * drift) + common * common, drift)

    shift, stretch = through(x.errors, 1.0).capped(), through(x.errors, y.real).capped()
    moved = x.errors.plus(shift).plus(stretch.times(y.real))
    moved = moved._replace(drift=x.errors.drift - shift.drift - stretch.drift * y.real)
    scale, limit = rstd.real, 2 * math.sqrt(count)
    worst, spread, drift = moved.times(scale)
    y = y.plus_errors(Errors(np.minimum(worst, limit), np.minimum(spread, limit * limit), drift))
    variance = variance.plus_errors(stretch.times(2 / scale))
    variance = variance.plus_errors(jump(average(x.errors.variance)))
    return y, middle.plus_errors(shift), variance, inverse_root(variance, eps)


def vector_norm(x: Bounded, order: float, axes: Axes) -> Bounded:
    if order == 2:
        return sqrt(total(multiply(x, x), axes))
    size = absolute(x)
    if np.isinf(order):
        pick = np.max if order > 0 else np.min
        return monotone(lambda value: pick(value, axes, keepdims=True), [size])
    if order == 0:
        count = total(truth(x), axes)
        return Bounded(count.real, count.errors)
    if order == 1:
        return total(size, axes)
    return power(total(power(size, constant(order)), axes), constant(1 / order))


def running_logsumexp(x: Bounded, axis: int) -> Bounded:
    result = monotone(lambda value: np.logaddexp.accumulate(value, axis), [x])
    size = np.maximum.accumulate(finite_abs(result.real), axis) + 1
    units = LIBRARY_CALL + STEP * x.shape[axis]
    return settled(step(result.value, [result.errors], units, size), [result], masks=True)
