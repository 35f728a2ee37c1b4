"""Products along an axis, whole and running."""

from collections.abc import Callable

import numpy as np

from workers.model.bound import EXACT, ErrorBound
from workers.model.dtypes import Array
from workers.ops.inexact import STEP, exact
from workers.ops.op import Op, Values
from workers.ops.recipes import FACTORS, NO_MASKS

BOUND = "k·|y|; not judged where a partial product overflows in some order"

Multiply = Callable[[Array, int], Array]


def _reach(v: Values, multiply: Multiply) -> tuple[Array, Array]:
    """The largest and the smallest size that a partial product has in any order."""
    size = np.where(np.isfinite(v.x) & (v.x != 0), np.abs(v.x), 1).astype(np.float64, copy=False)
    return multiply(np.maximum(size, 1), 1), multiply(np.minimum(size, 1), 1)


def _error(multiply: Multiply) -> Callable[[Values], ErrorBound]:
    def error(v: Values) -> ErrorBound:
        if v.y.dtype.kind != "f":
            return EXACT
        most, least = _reach(v, multiply)
        underflows = least < 2 * v.compute.tiny
        has_infinity, has_nan = (multiply(~test(v.x), 1) == 0 for test in (np.isinf, np.isnan))
        undecided = (most > v.compute.largest / 2) | (underflows & has_infinity)
        return ErrorBound(
            scale=v.k * np.abs(v.y),
            underflow=np.where(underflows, 2 * most, 1),
            unjudged=undecided & ~has_nan,
        )

    return error


def _prod_gradient(v: Values) -> Array:
    before, after = np.ones_like(v.x), np.ones_like(v.x)
    before[:, 1:] = v.x[:, :-1].cumprod(1)
    after[:, :-1] = v.x[:, :0:-1].cumprod(1)[:, ::-1]
    dx: Array = before * after * v.dy[:, None]
    return dx


def _from_the_end(terms: Array) -> Array:
    return terms[:, ::-1].cumsum(1)[:, ::-1]


def _cumprod_gradient(x: Array, dy: Array) -> Array:
    """Σ dy·y / x over what follows. The first 0 of a row is left out of its own products."""
    first_zero = (x == 0) & ((x == 0).cumsum(1) == 1)
    spared = np.where(first_zero, 1, x)
    plain = _from_the_end(dy * x.cumprod(1)) / np.where(x == 0, 1, x)
    return np.where(first_zero, _from_the_end(dy * spared.cumprod(1)), plain)


def _gradient_loss(v: Values, magnitude: Array, saved: Array) -> ErrorBound:
    """Where x is not 0, a kernel may divide by it. `saved` is what a saved dy·y had lost."""
    most = _reach(v, np.prod)[0][:, None] * np.abs(v.dy).max(initial=1) * max(v.k, 1)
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


OPS = [
    Op(
        name="prod",
        signature="x[*m,k,*n] -> y[*m,*n]",
        summary="Πx along an axis",
        reference=lambda x: x.prod(1),
        error=_error(np.prod),
        bound=BOUND,
        kinds=("float", "int"),
        differentiable=("x",),
        gradient=_prod_gradient,
        gradient_error=lambda v: _gradient_loss(v, np.abs(v.dx), _saved(v)[:, None]),
        without=NO_MASKS,
        recipes=FACTORS,
    ),
    Op(
        name="cumprod",
        signature="x[*m,k,*n] -> y[*m,k,*n]",
        summary="the running product along an axis, each element included",
        reference=lambda x: x.cumprod(1),
        error=_error(np.cumprod),
        bound=BOUND,
        kinds=("float", "int"),
        differentiable=("x",),
        gradient=lambda v: _cumprod_gradient(v.x, v.dy),
        gradient_error=lambda v: _gradient_loss(
            v, _cumprod_gradient(np.abs(v.x), np.abs(v.dy)), _from_the_end(_saved(v))
        ),
        without=NO_MASKS,
        recipes=FACTORS,
    ),
]
