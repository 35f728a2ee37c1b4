"""Losses and log-probabilities of single elements, with no reduction."""

from collections.abc import Callable

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.dtypes import Array
from workers.ops.bounds import finite_abs, overflows, storage
from workers.ops.bounds.labels import CANCELLATION
from workers.ops.op import Attr, Domain, Draw, Op, Values
from workers.ops.pointwise import EXP_LIMITS, FEW, LIBRARY, ROUNDED, ErrorFormula, Slope, pointwise
from workers.ops.special import sigmoid, softplus, times

_PROBABILITY = Domain(0, 1, points=(0, 0.5, 1), nan=False)
_OUTCOME = Domain(
    0, 1, nan=False, whole=True, make=lambda draw: draw.rng.integers(0, 2, draw.shapes["x"]) * 1.0
)


def _bce_with_logits(logits: Array, target: Array) -> Array:
    tail = softplus(-np.abs(logits))
    return times(np.where(logits < 0, target, 1 - target), np.abs(logits)) + tail


def _bce_bound(v: Values) -> ErrorBound:
    """The bound of the form (1 − target)·logits − logsigmoid(logits), whose terms cancel."""
    largest = np.maximum(finite_abs(v.logits), finite_abs(v.y))
    return ErrorBound(FEW * largest, stored=3 * largest)


_BCE_SLOPE = Slope(
    lambda v: sigmoid(v.logits) - v.target,
    terms=lambda v: 1.0,
    # A rounded probability must keep its distance from 0 and from 1, whichever is nearer.
    stored_terms=lambda v: np.minimum(CANCELLATION * sigmoid(-np.abs(v.logits)), 1),
)


def _labels(draw: Draw) -> dict[str, Array]:
    """Targets of exactly 0 or 1, with logits up to ±inf that agree or disagree with them."""
    rng, shape = draw.rng, draw.shapes["logits"]
    sizes = rng.choice([0, 1, 7, 20, 100, 1e4, 1e30, np.inf], shape)
    return {
        "logits": sizes * rng.choice([-1, 1], shape),
        "target": rng.integers(0, 2, draw.shapes["target"]) * 1.0,
    }


def _difference(v: Values) -> Array:
    gap: Array = v.x - v.target
    return gap


def _huber(x: Array, target: Array, delta: float) -> Array:
    size = np.abs(x - target)
    loss: Array = np.where(size < delta, size * size / 2, delta * (size - delta / 2))
    return loss


def _difference_bound(v: Values) -> ErrorBound:
    size = finite_abs(v.y)
    return ErrorBound(
        scale=8 * size,
        stored=3 * size + storage(v).tiny,
        unjudged=overflows(storage(v), _difference(v)),
    )


def _regression(
    name: str,
    summary: str,
    reference: Callable[..., Array],
    bound: ErrorFormula,
    slope: Slope,
    **attrs: Attr,
) -> Op:
    return pointwise(name, "x, target -> y", summary, reference, bound, {"x": slope}, attrs=attrs)


_DIFFERENCE_BOUND = ErrorFormula(
    "4 ulp of the result; x − target may be rounded to 16 bits", _difference_bound
)

OPS = (
    pointwise(
        "bernoulli_log_prob",
        "x, probs -> y",
        "ln(probs) where x is 1, ln(1 − probs) where it is 0",
        lambda x, probs: np.where(x != 0, np.log(probs), np.log1p(-probs)),
        LIBRARY,
        {"probs": Slope(lambda v: 1 / np.where(v.x != 0, v.probs, v.probs - 1))},
        domains={"x": _OUTCOME, "probs": _PROBABILITY},
    ),
    pointwise(
        "bce_with_logits",
        "logits, target -> y",
        "−target·ln(sigmoid(logits)) − (1 − target)·ln(1 − sigmoid(logits)), where 0·inf is 0",
        _bce_with_logits,
        ErrorFormula(
            "a few ulp of the logit or the result, whichever is larger; "
            "its two terms may be rounded to 16 bits",
            _bce_bound,
        ),
        {"logits": _BCE_SLOPE},
        domains={"logits": Domain(points=EXP_LIMITS), "target": _PROBABILITY},
        own_profiles={"labels": _labels},
    ),
    _regression(
        "mse_loss",
        "(x − target)²",
        lambda x, target: (x - target) ** 2,
        _DIFFERENCE_BOUND,
        Slope(lambda v: 2 * _difference(v)),
    ),
    _regression(
        "l1_loss",
        "|x − target|",
        lambda x, target: np.abs(x - target),
        ROUNDED,
        Slope(
            lambda v: np.sign(_difference(v)),
            kinks=lambda v: [(v.x == v.target, -1, 1)],
            exact=True,
        ),
    ),
    _regression(
        "huber_loss",
        "d² / 2 where d = |x − target| is below delta, else delta·(d − delta / 2)",
        _huber,
        _DIFFERENCE_BOUND,
        Slope(lambda v: np.clip(_difference(v), -v.delta, v.delta)),
        delta=Attr(1.0, (0.25,)),
    ),
)
