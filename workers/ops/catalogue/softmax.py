"""Softmax and its logarithm, along the last axis."""

from dataclasses import replace

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.dtypes import Array
from workers.ops.bounds.exponentials import Exponentials, log_softmax, softmax
from workers.ops.bounds.inexact import exact
from workers.ops.bounds.labels import logits_gradient
from workers.ops.inputs import RISING, SOFTMAX_CASES, SPIKES, ZEROS, confident_rows
from workers.ops.op import Draw, Op, Values

UNDEFINED = "a row with +inf, or with only −inf, is not judged"


def _softmax_bound(v: Values) -> ErrorBound:
    # A kernel may store the exponentials in y and sum them from there: two roundings.
    y = Exponentials(exact(v, v.x)).probabilities().stored().stored()
    return y.bound(v.y, certain=np.isnan(v.x).any(-1, keepdims=True))


def _softmax_gradient_bound(v: Values) -> ErrorBound:
    y = Exponentials(exact(v, v.x)).recomputed().stored().stored()
    weighted = y * exact(v, v.dy)
    return (weighted - y * weighted.sum(-1)).bound(v.dx)


def _log_softmax_bound(v: Values) -> ErrorBound:
    return (
        Exponentials(exact(v, v.x))
        .log_probabilities()
        .bound(v.y, certain=np.isnan(v.x).any(-1, keepdims=True))
    )


def _log_softmax_gradient_bound(v: Values) -> ErrorBound:
    return logits_gradient(exact(v, v.x), v.dy).bound(v.dx)


def _labelled_spikes(draw: Draw) -> dict[str, Array]:
    """In some rows only the spike has an upstream gradient, as under a cross entropy."""
    x, at = confident_rows(draw, "x")
    dy = draw.rng.standard_normal(x.shape)
    dy[at[0]], dy[at] = 0, dy[at]
    return {"x": x, "dy": dy}


_SOFTMAX = Op(
    name="softmax",
    signature="x[*m,k] -> y[*m,k]",
    summary="exp(x) / Σ exp(x) along the last axis",
    reference=softmax,
    error=_softmax_bound,
    bound=f"y·(2k + 4·|x − max| + 20); {UNDEFINED}",
    differentiable=("x",),
    gradient=lambda v: v.y * (v.dy - (v.dy * v.y).sum(-1, keepdims=True)),
    gradient_error=_softmax_gradient_bound,
    own_profiles=SPIKES | RISING | ZEROS,
    extra_cases=SOFTMAX_CASES,
)
_LOG_SOFTMAX = replace(
    _SOFTMAX,
    name="log_softmax",
    summary="x − log Σ exp(x) along the last axis",
    reference=log_softmax,
    error=_log_softmax_bound,
    bound=f"2k and a few ulp of the larger of x and the logarithm; {UNDEFINED}",
    gradient=lambda v: v.dy - np.exp(v.y) * v.dy.sum(-1, keepdims=True),
    gradient_error=_log_softmax_gradient_bound,
    own_profiles={**_SOFTMAX.own_profiles, "spikes": _labelled_spikes},
)

OPS = (_SOFTMAX, _LOG_SOFTMAX)
