"""Reductions along one axis that round: sums, products, moments and norms."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from workers.dtypes import Array
from workers.ops.exponentials import Exponentials, logsumexp, softmax
from workers.ops.inexact import STEP, Inexact, exact
from workers.ops.moments import centred_and_variance, inexact_moments, inexact_squares, mean
from workers.ops.op import EXACT, Draw, Loss, Op, Values
from workers.ops.recipes import FLAT, RISING, SPIKES, along_rows, long_rows
from workers.ops.summation import SUM_BOUND, finite_size, sum_loss, terms_loss

VARIANCE_BOUND = "k·(1 + |mean|/sd) of y: two passes and Welford meet it, E[x²] − E[x]² does not"


def _spread(v: Values) -> Array:
    """The upstream gradient, at every element of its row."""
    return np.broadcast_to(v.dy[:, None], v.x.shape)


def _spoilt(v: Values) -> Array:
    """Rows whose result a NaN or an infinity decides."""
    spoilt: Array = ~np.isfinite(v.x).all(1)
    return spoilt


def _mean_error(v: Values) -> Loss:
    """A kernel may divide each term or keep a running mean, so whole numbers are not exact."""
    size, k = finite_size(v.x).astype(np.float64, copy=False), max(v.k, 1)
    total = sum_loss(v, v.y * k, size.sum(1), k + 2 * STEP, squares=(size * size).sum(1))
    assert total.typical is not None
    return replace(total, scale=total.scale / k, terms=total.terms / k, typical=total.typical / k)


def _product_reach(v: Values) -> tuple[Array, Array]:
    """The largest and the smallest size that a partial product has in any order."""
    size = np.where(np.isfinite(v.x) & (v.x != 0), np.abs(v.x), 1).astype(np.float64, copy=False)
    return np.maximum(size, 1).prod(1), np.minimum(size, 1).prod(1)


def _product_error(v: Values) -> Loss:
    if v.y.dtype.kind != "f":
        return EXACT
    most, least = _product_reach(v)
    underflows = least < 2 * v.compute.tiny
    undecided = (most > v.compute.largest / 2) | (underflows & np.isinf(v.x).any(1))
    return Loss(
        scale=v.k * np.abs(v.y),
        underflow=np.where(underflows, most, 1),
        unjudged=undecided & ~np.isnan(v.x).any(1),
    )


def _product_gradient(v: Values) -> Array:
    before, after = np.ones_like(v.x), np.ones_like(v.x)
    before[:, 1:] = v.x[:, :-1].cumprod(1)
    after[:, :-1] = v.x[:, :0:-1].cumprod(1)[:, ::-1]
    dx: Array = before * after * v.dy[:, None]
    return dx


def _product_gradient_error(v: Values) -> Loss:
    """Where no element is 0, a kernel may divide the product, which it may have saved, by x."""
    most, _ = _product_reach(v)
    most = most * np.maximum(np.abs(v.dy), 1)
    divisor = np.where(v.x == 0, 1, np.abs(v.x))
    saved = exact(v, v.y).stored().error * np.abs(v.dy)
    return Loss(
        scale=(v.k + 2 * STEP) * np.abs(v.dx) + saved[:, None] / divisor / v.compute.unit,
        underflow=most[:, None] / np.minimum(divisor, 1),
        stored=np.abs(v.dx),
        unjudged=(_spoilt(v) | (most > v.compute.largest / 2) | np.isinf(saved))[:, None],
    )


def _near_one(draw: Draw, rows: int, k: int) -> Array:
    """Factors of either sign whose product stays in range at any length."""
    sizes = np.exp(draw.rng.standard_normal((rows, k)) * min(0.5, 16 / k))
    return np.where(draw.rng.random((rows, k)) < 0.5, sizes, -sizes)


def _variance(x: Array) -> Array:
    return centred_and_variance(x, 1)[1][:, 0]


def _deviation_error(finish: Callable[[Inexact], Inexact]) -> Callable[[Values], Loss]:
    def error(v: Values) -> Loss:
        _, variance = inexact_moments(exact(v, v.x), 1)
        return finish(variance).loss(v.y, certain=_spoilt(v) | (v.k == 0))

    return error


def _variance_gradient_error(v: Values) -> Loss:
    centred, _ = inexact_moments(exact(v, v.x), 1)
    return (centred.stored() * (exact(v, v.dy[:, None]) * 2 / v.k).stored()).loss(v.dx)


def _std_gradient_error(v: Values) -> Loss:
    centred, variance = inexact_moments(exact(v, v.x), 1)
    factor = exact(v, v.dy[:, None]) / variance.sqrt().stored() / v.k
    return (centred.stored() * factor.stored()).loss(v.dx)


def _logsumexp_error(v: Values) -> Loss:
    y = Exponentials(exact(v, v.x), 1).logsumexp()
    return y.loss(v.y, certain=~np.isfinite(v.y))


def _logsumexp_gradient_error(v: Values) -> Loss:
    """The usual backward pass is exp(x − y), with y as it was stored."""
    rows = Exponentials(exact(v, v.x), 1)
    p = rows.recomputed(stored=True, saved_total=True)
    return (p.stored() * v.dy[:, None]).loss(v.dx)


def _l1_error(v: Values) -> Loss:
    return replace(terms_loss(v, np.abs(v.x), 1), typical=None)


def _l1_gradient_error(v: Values) -> Loss:
    reach = np.abs(_spread(v))
    low, high = np.where(v.x == 0, -reach, v.dx), np.where(v.x == 0, reach, v.dx)
    return replace(EXACT, between=(low, high), unjudged=np.isnan(v.x))


def _inexact_length(v: Values) -> Inexact:
    """Scaling by the largest element, as BLAS does, spoils whole numbers: hence the product."""
    return inexact_squares(exact(v, v.x) * 1.0, 1).sqrt()


def _reduction(name: str, summary: str, **more: Any) -> Op:
    signature = "x[*m,k,*n] -> y[*m,*n]"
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
        extra_cases=long_rows("spikes"),
    ),
    _reduction(
        "prod",
        "Πx along an axis",
        reference=lambda x: x.prod(1),
        error=_product_error,
        bound="k·|y|; not judged where a partial product overflows in some order",
        kinds=("float", "int"),
        gradient=_product_gradient,
        gradient_error=_product_gradient_error,
        recipes={"normal": along_rows(_near_one)},
    ),
    _reduction(
        "var",
        "Σ(x − mean)² / k along an axis",
        reference=_variance,
        error=_deviation_error(lambda variance: variance),
        bound=VARIANCE_BOUND,
        gradient=lambda v: (v.x - mean(v.x, 1)) * (2 * v.dy[:, None] / v.k),
        gradient_error=_variance_gradient_error,
        recipes=SPIKES | FLAT,
        extra_cases=long_rows("spikes"),
    ),
    _reduction(
        "std",
        "√(Σ(x − mean)² / k) along an axis",
        reference=lambda x: np.sqrt(_variance(x)),
        error=_deviation_error(Inexact.sqrt),
        bound=VARIANCE_BOUND,
        gradient=lambda v: (v.x - mean(v.x, 1)) * (v.dy / (v.k * v.y))[:, None],
        gradient_error=_std_gradient_error,
        recipes=SPIKES | FLAT,
        extra_cases=long_rows("spikes"),
    ),
    _reduction(
        "logsumexp",
        "log Σ exp(x) along an axis; −inf if it is empty or wholly −inf",
        reference=lambda x: logsumexp(x, 1)[:, 0],
        error=_logsumexp_error,
        bound="2k and a few ulp of the larger of the maximum and the logarithm",
        gradient=lambda v: softmax(v.x, 1) * v.dy[:, None],
        gradient_error=_logsumexp_gradient_error,
        recipes=SPIKES | RISING,
        extra_cases=long_rows("spikes"),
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
        recipes=SPIKES,
        extra_cases=long_rows("spikes"),
    ),
]
