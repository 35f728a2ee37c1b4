"""Softmax and its logarithm, along the last axis."""

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.dtypes import Array
from workers.ops.exponentials import Exponentials, log_softmax, softmax
from workers.ops.extra_cases import LONG_ZEROS, long_rows, split_rows
from workers.ops.inexact import exact
from workers.ops.op import Op, Values
from workers.ops.recipes import RISING, SPIKES, ZEROS

UNDEFINED = "a row with +inf, or with only −inf, is not judged"


def _has_nan(x: Array) -> Array:
    return np.asarray(np.isnan(x).any(-1, keepdims=True))


def _softmax_error(v: Values) -> ErrorBound:
    # A kernel may park the exponentials in y, and add them up from there, before it divides.
    y = Exponentials(exact(v, v.x)).probabilities().stored().stored()
    return y.loss(v.y, certain=_has_nan(v.x))


def _softmax_gradient_error(v: Values) -> ErrorBound:
    y = Exponentials(exact(v, v.x)).recomputed().stored().stored()
    weighted = y * exact(v, v.dy)
    return (weighted - y * weighted.sum(-1)).loss(v.dx)


def _log_softmax_error(v: Values) -> ErrorBound:
    return Exponentials(exact(v, v.x)).log_probabilities().loss(v.y, certain=_has_nan(v.x))


def _log_softmax_gradient_error(v: Values) -> ErrorBound:
    dy = exact(v, v.dy)
    return (dy - Exponentials(exact(v, v.x)).recomputed(stored=True) * dy.sum(-1)).loss(v.dx)


OPS = [
    Op(
        name="softmax",
        signature="x[*m,k] -> y[*m,k]",
        summary="exp(x) / Σ exp(x) along the last axis",
        reference=softmax,
        error=_softmax_error,
        bound=f"y·(2k + 4·|x − max| + 20); {UNDEFINED}",
        differentiable=("x",),
        gradient=lambda v: v.y * (v.dy - (v.dy * v.y).sum(-1, keepdims=True)),
        gradient_error=_softmax_gradient_error,
        recipes=SPIKES | RISING | ZEROS,
        extra_cases=long_rows("spikes") + split_rows("masked", "large", "negative") + LONG_ZEROS,
    ),
    Op(
        name="log_softmax",
        signature="x[*m,k] -> y[*m,k]",
        summary="x − log Σ exp(x) along the last axis",
        reference=log_softmax,
        error=_log_softmax_error,
        bound=f"2k and a few ulp of the larger of x and the logarithm; {UNDEFINED}",
        differentiable=("x",),
        gradient=lambda v: v.dy - np.exp(v.y) * v.dy.sum(-1, keepdims=True),
        gradient_error=_log_softmax_gradient_error,
        recipes=SPIKES | RISING | ZEROS,
        extra_cases=long_rows("spikes") + split_rows("masked", "large", "negative") + LONG_ZEROS,
    ),
]
