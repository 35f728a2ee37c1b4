"""Reductions along one axis that round: sums, moments and norms."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from workers.model.bound import EXACT, ErrorBound
from workers.model.dtypes import Array
from workers.ops import inputs
from workers.ops.bounds import finite_abs, is_whole, moments
from workers.ops.bounds.exponentials import Exponentials, logsumexp, softmax
from workers.ops.bounds.inexact import STEP, Inexact, exact
from workers.ops.bounds.summation import SUM_BOUND, sum_bound, terms_bound
from workers.ops.op import Op, Values


def _broadcast_dy(v: Values) -> Array:
    return np.broadcast_to(v.dy[:, None], v.x.shape)


def _has_non_finite(v: Values) -> Array:
    non_finite: Array = ~np.isfinite(v.x).all(1)
    return non_finite


def _cumsum_bound(v: Values) -> ErrorBound:
    if v.y.dtype.kind != "f":
        return EXACT
    size, counts = finite_abs(v.x).astype(np.float64, copy=False), np.arange(1, v.k + 1)[:, None]
    squares = (size * size).cumsum(1)
    return sum_bound(v, v.y, size.cumsum(1), counts, squares=squares, whole=is_whole(v.x))


def _cumsum_gradient_bound(v: Values) -> ErrorBound:
    """A kernel may compute each suffix sum as the row's total minus a prefix sum."""
    magnitude = finite_abs(v.dy).sum(1, keepdims=True)
    return sum_bound(v, v.dx, magnitude, 2 * v.k, whole=is_whole(v.dy))


def _mean_bound(v: Values) -> ErrorBound:
    """A kernel may divide each term or keep a running mean, so whole numbers are not exact."""
    size, k = finite_abs(v.x).astype(np.float64, copy=False), max(v.k, 1)
    total = sum_bound(v, v.y * k, size.sum(1), k + 2 * STEP, squares=(size * size).sum(1))
    assert total.typical is not None
    return replace(total, scale=total.scale / k, terms=total.terms / k, typical=total.typical / k)


def _variance(x: Array) -> Array:
    return moments.centred_and_variance(x, 1)[1][:, 0]


def _inexact_variance(v: Values) -> Inexact:
    return moments.inexact_moments(exact(v, v.x), 1)[1]


def _reduced_bound(v: Values, y: Inexact) -> ErrorBound:
    return y.bound(v.y, certain=_has_non_finite(v) | (v.k == 0))


def _moments_in_backward(v: Values) -> tuple[Inexact, Inexact]:
    x = exact(v, v.x)
    centred, variance = moments.inexact_moments(x, 1)
    return moments.around_stored_mean(x, centred, 1), variance


def _variance_gradient_bound(v: Values) -> ErrorBound:
    centred, _ = _moments_in_backward(v)
    dx = centred.stored() * exact(v, 2 * v.dy[:, None]).over(v.k).stored()
    # A kernel may as well divide by k last.
    undivided = 2 * centred.abs * np.maximum(np.abs(v.dy[:, None]), 1)
    return dx.unbounded(undivided > v.compute.largest / 2).bound(v.dx)


def _std_gradient_bound(v: Values) -> ErrorBound:
    centred, variance = _moments_in_backward(v)
    factor = (exact(v, v.dy[:, None]) / variance.sqrt().stored()).stored().over(v.k)
    return (centred.stored() * factor.stored()).bound(v.dx)


def _logsumexp_bound(v: Values) -> ErrorBound:
    y = Exponentials(exact(v, v.x), 1).logsumexp()
    return y.bound(v.y, certain=~np.isfinite(v.y))


def _logsumexp_gradient_bound(v: Values) -> ErrorBound:
    """The usual backward pass is exp(x − y), with y as it was stored."""
    rows = Exponentials(exact(v, v.x), 1)
    p = rows.recomputed(stored=True, saved_total=True)
    return (p.stored() * exact(v, v.dy[:, None])).bound(v.dx)


def _l1_gradient_bound(v: Values) -> ErrorBound:
    reach = np.abs(_broadcast_dy(v))
    low, high = np.where(v.x == 0, -reach, v.dx), np.where(v.x == 0, reach, v.dx)
    return replace(EXACT, between=(low, high), unjudged=np.isnan(v.x))


def _inexact_length(v: Values) -> Inexact:
    return moments.inexact_squares(exact(v, v.x), 1).sqrt()


def _reduction(name: str, summary: str, **more: Any) -> Op:
    more = {"signature": "x[*m,k,*n] -> y[*m,*n]", "without": inputs.NO_MASKS} | more
    return Op(name=name, summary=summary, differentiable=("x",), **more)


_deviation = partial(
    _reduction,
    bound="k·(1 + |mean|/sd) of y: two passes and Welford meet it, E[x²] − E[x]² does not",
    own_profiles=inputs.SPIKES | inputs.FLAT,
    extra_cases=inputs.long_rows("spikes") + inputs.split_rows("shifted"),
)

OPS = [
    _reduction(
        "sum",
        "Σx along an axis",
        reference=lambda x: x.sum(1),
        error=lambda v: terms_bound(v, v.x, 1),
        bound=SUM_BOUND,
        kinds=("float", "int"),
        gradient=_broadcast_dy,
        own_profiles=inputs.BALANCED,
        extra_cases=inputs.split_rows(),
    ),
    _reduction(
        "cumsum",
        "the running sum along an axis, each element included",
        signature="x[*m,k,*n] -> y[*m,k,*n]",
        reference=lambda x: x.cumsum(1),
        error=_cumsum_bound,
        bound=SUM_BOUND,
        kinds=("float", "int"),
        gradient=lambda v: v.dy[:, ::-1].cumsum(1)[:, ::-1],
        gradient_error=_cumsum_gradient_bound,
    ),
    _reduction(
        "mean",
        "Σx / k along an axis; NaN if it is empty",
        reference=lambda x: moments.mean(x, 1)[:, 0],
        error=_mean_bound,
        bound="Σ|x|, the worst case of any order",
        gradient=lambda v: _broadcast_dy(v) / v.k,
        gradient_error=lambda v: 2 * STEP * np.abs(v.dx),
        own_profiles=inputs.SPIKES,
        extra_cases=inputs.long_rows("spikes") + inputs.split_rows(),
    ),
    _deviation(
        "var",
        "Σ(x − mean)² / k along an axis",
        reference=_variance,
        error=lambda v: _reduced_bound(v, _inexact_variance(v)),
        gradient=lambda v: moments.centre(v.x, 1) * (2 * v.dy[:, None] / v.k),
        gradient_error=_variance_gradient_bound,
    ),
    _deviation(
        "std",
        "√(Σ(x − mean)² / k) along an axis",
        reference=lambda x: np.sqrt(_variance(x)),
        error=lambda v: _reduced_bound(v, _inexact_variance(v).sqrt()),
        gradient=lambda v: moments.centre(v.x, 1) * (v.dy / (v.k * v.y))[:, None],
        gradient_error=_std_gradient_bound,
    ),
    _reduction(
        "logsumexp",
        "log Σ exp(x) along an axis; −inf if it is empty or wholly −inf",
        reference=lambda x: logsumexp(x, 1)[:, 0],
        error=_logsumexp_bound,
        bound="2k and a few ulp of the larger of the maximum and the logarithm",
        gradient=lambda v: softmax(v.x, 1) * v.dy[:, None],
        gradient_error=_logsumexp_gradient_bound,
        without=(),
        own_profiles=inputs.SPIKES | inputs.RISING | inputs.ZEROS,
        extra_cases=inputs.SOFTMAX_CASES,
    ),
    _reduction(
        "l1_norm",
        "Σ|x| along an axis",
        reference=lambda x: np.abs(x).sum(1),
        error=lambda v: replace(terms_bound(v, np.abs(v.x), 1), typical=None),
        bound=SUM_BOUND,
        gradient=lambda v: np.sign(v.x) * v.dy[:, None],
        gradient_error=_l1_gradient_bound,
    ),
    _reduction(
        "l2_norm",
        "√Σx² along an axis",
        reference=lambda x: np.sqrt((x * x).sum(1)),
        error=lambda v: _inexact_length(v).bound(v.y, certain=_has_non_finite(v)),
        bound="k·y; not judged where Σx² overflows",
        gradient=lambda v: v.x * (v.dy / v.y)[:, None],
        gradient_error=lambda v: (
            (exact(v, v.x) / _inexact_length(v).stored()).stored() * v.dy[:, None]
        ).bound(v.dx),
        own_profiles=inputs.SPARSE,
        extra_cases=inputs.long_rows("sparse"),
    ),
]
