"""Products along an axis: total and cumulative."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from workers.model.bound import EXACT, ErrorBound
from workers.model.dtypes import Array
from workers.ops.bounds.inexact import STEP, exact
from workers.ops.inputs import FACTORS, NO_MASKS
from workers.ops.op import Op, Values

Multiply = Callable[[Array, int], Array]


def _partial_range(v: Values, multiply: Multiply) -> tuple[Array, Array]:
    """The largest and the smallest magnitude that a partial product has in any order."""
    size = np.where(np.isfinite(v.x) & (v.x != 0), np.abs(v.x), 1).astype(np.float64, copy=False)
    return multiply(np.maximum(size, 1), 1), multiply(np.minimum(size, 1), 1)


def _bound(multiply: Multiply, v: Values) -> ErrorBound:
    if v.y.dtype.kind != "f":
        return EXACT
    most, least = _partial_range(v, multiply)
    underflows = least < 2 * v.compute.tiny
    has_infinity, has_nan = (multiply(~test(v.x), 1) == 0 for test in (np.isinf, np.isnan))
    undecided = (most > v.compute.largest / 2) | (underflows & has_infinity)
    return ErrorBound(
        scale=v.k * np.abs(v.y),
        underflow=np.where(underflows, 2 * most, 1),
        unjudged=undecided & ~has_nan,
    )


def _prod_gradient(v: Values) -> Array:
    before, after = np.ones_like(v.x), np.ones_like(v.x)
    before[:, 1:] = v.x[:, :-1].cumprod(1)
    after[:, :-1] = v.x[:, :0:-1].cumprod(1)[:, ::-1]
    dx: Array = before * after * v.dy[:, None]
    return dx


def _suffix_sums(terms: Array) -> Array:
    return terms[:, ::-1].cumsum(1)[:, ::-1]


def _cumprod_gradient(x: Array, dy: Array) -> Array:
    """Suffix sums of dy·y, over x. A row's first 0 is replaced by 1 for its own gradient."""
    first_zero = (x == 0) & ((x == 0).cumsum(1) == 1)
    spared = np.where(first_zero, 1, x)
    plain = _suffix_sums(dy * x.cumprod(1)) / np.where(x == 0, 1, x)
    return np.where(first_zero, _suffix_sums(dy * spared.cumprod(1)), plain)


def _gradient_bound(v: Values, magnitude: Array, saved: Array) -> ErrorBound:
    """Allows dy·y / x where x is not 0. `saved` is the error of dy·y from a stored y."""
    most = _partial_range(v, np.prod)[0][:, None] * np.abs(v.dy).max(initial=1) * max(v.k, 1)
    divisor = np.where(v.x == 0, 1, np.abs(v.x))
    scale = 2 * (v.k + STEP) * magnitude + saved / divisor / v.compute.unit
    return ErrorBound(
        scale=scale,
        underflow=most / np.minimum(divisor, 1),
        stored=2 * magnitude,
        unjudged=~np.isfinite(v.x).all(1, keepdims=True)
        | ~np.isfinite(scale)
        | (most > v.compute.largest / 2),
    )


def _saved(v: Values) -> Array:
    error: Array = exact(v, v.y).stored().error * np.abs(v.dy)
    return error


_PROD = Op(
    name="prod",
    signature="x[*m,k,*n] -> y[*m,*n]",
    summary="Πx along an axis",
    reference=lambda x: x.prod(1),
    error=partial(_bound, np.prod),
    bound="k·|y|; not judged where a partial product overflows in some order",
    kinds=("float", "int"),
    differentiable=("x",),
    gradient=_prod_gradient,
    gradient_error=lambda v: _gradient_bound(v, np.abs(v.dx), _saved(v)[:, None]),
    without=NO_MASKS,
    own_profiles=FACTORS,
)
_CUMPROD = replace(
    _PROD,
    name="cumprod",
    signature="x[*m,k,*n] -> y[*m,k,*n]",
    summary="the running product along an axis, each element included",
    reference=lambda x: x.cumprod(1),
    error=partial(_bound, np.cumprod),
    gradient=lambda v: _cumprod_gradient(v.x, v.dy),
    gradient_error=lambda v: _gradient_bound(
        v, _cumprod_gradient(np.abs(v.x), np.abs(v.dy)), _suffix_sums(_saved(v))
    ),
)

OPS = (_PROD, _CUMPROD)
