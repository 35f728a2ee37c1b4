"""Reductions along one axis that round: sums, moments and norms."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from workers.model.bound import EXACT, ErrorBound
from workers.model.dtypes import Array
from workers.ops.exponentials import Exponentials, logsumexp, softmax
from workers.ops.extra_cases import LONG_ZEROS, long_rows, split_rows
from workers.ops.inexact import STEP, Inexact, exact
from workers.ops.moments import (
    around_stored_mean,
    centre,
    centred_and_variance,
    inexact_moments,
    inexact_squares,
    mean,
)
from workers.ops.op import Op, Values
from workers.ops.recipes import BALANCED, FLAT, NO_MASKS, RISING, SPARSE, SPIKES, ZEROS
from workers.ops.summation import SUM_BOUND, finite_size, is_whole, sum_loss, terms_loss

VARIANCE_BOUND = "k·(1 + |mean|/sd) of y: two passes and Welford meet it, E[x²] − E[x]² does not"


def _spread(v: Values) -> Array:
    """The upstream gradient, at every element of its row."""
    return np.broadcast_to(v.dy[:, None], v.x.shape)


def _spoilt(v: Values) -> Array:
    """Rows whose result a NaN or an infinity decides."""
    spoilt: Array = ~np.isfinite(v.x).all(1)
    return spoilt


def _cumsum_error(v: Values) -> ErrorBound:
    if v.y.dtype.kind != "f":
        return EXACT
    size, counts = finite_size(v.x).astype(np.float64, copy=False), np.arange(1, v.k + 1)[:, None]
    squares = (size * size).cumsum(1)
    return sum_loss(v, v.y, size.cumsum(1), counts, squares=squares, whole=is_whole(v.x))


def _cumsum_gradient_error(v: Values) -> ErrorBound:
    """A kernel may take each sum as the row's total less what came before."""
    magnitude = finite_size(v.dy).sum(1, keepdims=True)
    return sum_loss(v, v.dx, magnitude, 2 * v.k, whole=is_whole(v.dy))


def _mean_error(v: Values) -> ErrorBound:
    """A kernel may divide each term or keep a running mean, so whole numbers are not exact."""
    size, k = finite_size(v.x).astype(np.float64, copy=False), max(v.k, 1)
    total = sum_loss(v, v.y * k, size.sum(1), k + 2 * STEP, squares=(size * size).sum(1))
    assert total.typical is not None
    return replace(total, scale=total.scale / k, terms=total.terms / k, typical=total.typical / k)


def _variance(x: Array) -> Array:
    return centred_and_variance(x, 1)[1][:, 0]


def _deviation_error(finish: Callable[[Inexact], Inexact]) -> Callable[[Values], ErrorBound]:
    def error(v: Values) -> ErrorBound:
        _, variance = inexact_moments(exact(v, v.x), 1)
        return finish(variance).loss(v.y, certain=_spoilt(v) | (v.k == 0))

    return error


def _moments_in_backward(v: Values) -> tuple[Inexact, Inexact]:
    x = exact(v, v.x)
    centred, variance = inexact_moments(x, 1)
    return around_stored_mean(x, centred, 1), variance


def _variance_gradient_error(v: Values) -> ErrorBound:
    centred, _ = _moments_in_backward(v)
    dx = centred.stored() * exact(v, 2 * v.dy[:, None]).over(v.k).stored()
    # A kernel may as well divide by k last.
    undivided = 2 * centred.size * np.maximum(np.abs(v.dy[:, None]), 1)
    error = np.where(undivided > v.compute.largest / 2, np.inf, dx.error)
    return Inexact(dx.value, error, dx.precision).loss(v.dx)


def _std_gradient_error(v: Values) -> ErrorBound:
    centred, variance = _moments_in_backward(v)
    factor = (exact(v, v.dy[:, None]) / variance.sqrt().stored()).over(v.k)
    return (centred.stored() * factor.stored()).loss(v.dx)


def _logsumexp_error(v: Values) -> ErrorBound:
    y = Exponentials(exact(v, v.x), 1).logsumexp()
    return y.loss(v.y, certain=~np.isfinite(v.y))


def _logsumexp_gradient_error(v: Values) -> ErrorBound:
    """The usual backward pass is exp(x − y), with y as it was stored."""
    rows = Exponentials(exact(v, v.x), 1)
    p = rows.recomputed(stored=True, saved_total=True)
    return (p.stored() * exact(v, v.dy[:, None])).loss(v.dx)


def _l1_error(v: Values) -> ErrorBound:
    return replace(terms_loss(v, np.abs(v.x), 1), typical=None)


def _l1_gradient_error(v: Values) -> ErrorBound:
    reach = np.abs(_spread(v))
    low, high = np.where(v.x == 0, -reach, v.dx), np.where(v.x == 0, reach, v.dx)
    return replace(EXACT, between=(low, high), unjudged=np.isnan(v.x))


def _inexact_length(v: Values) -> Inexact:
    return inexact_squares(exact(v, v.x), 1).sqrt()


def _reduction(name: str, summary: str, **more: Any) -> Op:
    signature = "x[*m,k,*n] -> y[*m,*n]"
    more = {"without": NO_MASKS} | more
    return Op(name=name, signature=signature, summary=summary, differentiable=("x",), **more)


OPS = [
    _reduction(
        "sum",
        "Σx along an axis",
        reference=lambda x: x.sum(1),
        error=lambda v: terms_loss(v, v.x, 1),
        bound=SUM_BOUND,
        kinds=("float", "int"),
        gradient=_spread,
        gradient_error=lambda v: EXACT,
        recipes=BALANCED,
        extra_cases=split_rows(),
    ),
    Op(
        name="cumsum",
        signature="x[*m,k,*n] -> y[*m,k,*n]",
        summary="the running sum along an axis, each element included",
        reference=lambda x: x.cumsum(1),
        error=_cumsum_error,
        bound=SUM_BOUND,
        kinds=("float", "int"),
        differentiable=("x",),
        gradient=lambda v: v.dy[:, ::-1].cumsum(1)[:, ::-1],
        gradient_error=_cumsum_gradient_error,
        without=NO_MASKS,
    ),
    _reduction(
        "mean",
        "Σx / k along an axis; NaN if it is empty",
        reference=lambda x: mean(x, 1)[:, 0],
        error=_mean_error,
        bound="Σ|x|, the worst case of any order",
        gradient=lambda v: _spread(v) / v.k,
        gradient_error=lambda v: 2 * STEP * np.abs(v.dx),
        recipes=SPIKES,
        extra_cases=long_rows("spikes") + split_rows(),
    ),
    _reduction(
        "var",
        "Σ(x − mean)² / k along an axis",
        reference=_variance,
        error=_deviation_error(lambda variance: variance),
        bound=VARIANCE_BOUND,
        gradient=lambda v: centre(v.x, 1) * (2 * v.dy[:, None] / v.k),
        gradient_error=_variance_gradient_error,
        recipes=SPIKES | FLAT,
        extra_cases=long_rows("spikes") + split_rows("shifted"),
    ),
    _reduction(
        "std",
        "√(Σ(x − mean)² / k) along an axis",
        reference=lambda x: np.sqrt(_variance(x)),
        error=_deviation_error(Inexact.sqrt),
        bound=VARIANCE_BOUND,
        gradient=lambda v: centre(v.x, 1) * (v.dy / (v.k * v.y))[:, None],
        gradient_error=_std_gradient_error,
        recipes=SPIKES | FLAT,
        extra_cases=long_rows("spikes") + split_rows("shifted"),
    ),
    _reduction(
        "logsumexp",
        "log Σ exp(x) along an axis; −inf if it is empty or wholly −inf",
        reference=lambda x: logsumexp(x, 1)[:, 0],
        error=_logsumexp_error,
        bound="2k and a few ulp of the larger of the maximum and the logarithm",
        gradient=lambda v: softmax(v.x, 1) * v.dy[:, None],
        gradient_error=_logsumexp_gradient_error,
        without=(),
        recipes=SPIKES | RISING | ZEROS,
        extra_cases=long_rows("spikes") + split_rows("masked", "large", "negative") + LONG_ZEROS,
    ),
    _reduction(
        "l1_norm",
        "Σ|x| along an axis",
        reference=lambda x: np.abs(x).sum(1),
        error=_l1_error,
        bound=SUM_BOUND,
        gradient=lambda v: np.sign(v.x) * v.dy[:, None],
        gradient_error=_l1_gradient_error,
    ),
    _reduction(
        "l2_norm",
        "√Σx² along an axis",
        reference=lambda x: np.sqrt((x * x).sum(1)),
        error=lambda v: _inexact_length(v).loss(v.y, certain=_spoilt(v)),
        bound="k·y; not judged where Σx² overflows",
        gradient=lambda v: v.x * (v.dy / v.y)[:, None],
        gradient_error=lambda v: (
            (exact(v, v.x) / _inexact_length(v).stored()).stored() * v.dy[:, None]
        ).loss(v.dx),
        recipes=SPARSE,
        extra_cases=long_rows("sparse"),
    ),
]
