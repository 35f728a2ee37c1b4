"""Losses and similarities with one value for each row, unreduced."""

from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops.bounds.exponentials import Exponentials, growth, log_softmax, softmax
from workers.ops.bounds.inexact import Inexact, exact
from workers.ops.bounds.labels import logits_gradient
from workers.ops.bounds.moments import inexact_squares
from workers.ops.derived import derived
from workers.ops.inputs import (
    NO_MASKS,
    confident_rows,
    draw_indices,
    indices,
    long_rows,
    split_rows,
    varied,
)
from workers.ops.op import Attr, Domain, Draw, Op, Values

IGNORE_INDEX = {"ignore_index": Attr(-100, others=(0,))}
IGNORED_SHARE = 0.15
CANCELS = "2k and a few ulp of the largest logit; a row with +inf, or only −inf, is not judged"


def _targets(draw: Draw) -> Array:
    ignored = draw.rng.random(draw.shapes["target"]) < IGNORED_SHARE
    ignored[-1:] = False
    return np.where(ignored, draw.attrs["ignore_index"], draw_indices(draw, "target", "k"))


def _shares(draw: Draw) -> Array:
    """Target probabilities: rows that add up to 1, with exact zeros."""
    shape = draw.shapes["target"]
    shares: Array = draw.rng.exponential(size=shape) * (draw.rng.random(shape) < 0.7)
    shares[:, -1:] += 0.1
    shares /= shares.sum(1, keepdims=True)
    return shares


def _spikes(draw: Draw) -> dict[str, Array]:
    logits, at = confident_rows(draw, "logits")
    target = _targets(draw)
    target[at[0]] = at[1]
    return {"logits": logits, "target": target}


def _soft_spikes(draw: Draw) -> dict[str, Array]:
    logits, at = confident_rows(draw, "logits")
    target = _shares(draw)
    target[at[0]], target[at] = 0, 1
    return {"logits": logits, "target": target}


def _picked(rows: Array, target: Array, ignore_index: int) -> Array:
    """Each row's element at its target, or 0 if that is ignored."""
    kept = target != ignore_index
    return np.where(kept, rows[np.arange(len(rows)), target * kept], 0)


def _one_hot(v: Values) -> Array:
    hot: Array = (np.arange(v.k) == v.target[:, None]) & _kept(v)
    return hot


def _kept(v: Values) -> Array:
    kept: Array = (v.target != v.ignore_index)[:, None]
    return kept


def _cross_entropy_bound(v: Values) -> ErrorBound:
    total = Exponentials(exact(v, v.logits)).logsumexp()
    chosen = _picked(v.logits, v.target, v.ignore_index)[:, None]
    y: Inexact = (total - chosen).where(_kept(v))
    impossible = np.isfinite(total.value[:, 0]) & np.isinf(v.y)
    return y.bound(v.y, certain=np.isnan(v.logits).any(1) | impossible)


def _cross_entropy_gradient_bound(v: Values) -> ErrorBound:
    dlogits = logits_gradient(exact(v, v.logits), _one_hot(v) * 1.0, v.dy[:, None])
    # An ignored row may be multiplied by 0, which keeps its NaN.
    return dlogits.where(_kept(v) | ~np.isfinite(dlogits.error)).bound(v.dlogits)


def _soft_cross_entropy(logits: Array, target: Array) -> Array:
    y: Array = -np.where(target == 0, 0, target * log_softmax(logits)).sum(1)
    return y


def _soft_bound(v: Values) -> ErrorBound:
    logs = Exponentials(exact(v, v.logits)).log_probabilities().stored()
    terms: Inexact = logs * v.target
    return terms.stored().sum(1).bound(v.y, certain=np.isnan(v.logits).any(1))


def _soft_gradient_bound(v: Values) -> ErrorBound:
    return logits_gradient(exact(v, v.logits), v.target, v.dy[:, None]).bound(v.dlogits)


def _smoothed_labels(k: int, target: Array, label_smoothing: Any, ignore_index: int) -> Array:
    labels = (np.arange(k) == target[:, None]) * (1 - label_smoothing) + label_smoothing / k
    return np.where(target[:, None] != ignore_index, labels, 0)


def _smoothed(logits: Array, target: Array, label_smoothing: float, ignore_index: int) -> Array:
    share = logits.dtype.type(label_smoothing)
    return _soft_cross_entropy(
        logits, _smoothed_labels(logits.shape[1], target, share, ignore_index)
    )


def _smoothed_bound(v: Values) -> ErrorBound:
    """A kernel may average the log-probabilities, or the logits themselves."""
    logits = exact(v, v.logits)
    logs = Exponentials(logits).log_probabilities().stored()
    chosen = logs.where(_one_hot(v)).sum(1) * (1 - v.label_smoothing)
    mean = logs.mean(1)
    mean = mean.result(mean.value, mean.error + logits.mean(1).error).stored() * v.label_smoothing
    y: Inexact = (chosen.stored() + mean.stored()).where(_kept(v) | ~np.isfinite(mean.error))
    return y.bound(v.y, certain=np.isnan(v.logits).any(1) & _kept(v)[:, 0])


def _labels_of(v: Values) -> Array:
    share = v.dy.dtype.type(getattr(v, "label_smoothing", 0))
    return _smoothed_labels(v.k, v.target, share, v.ignore_index)


def _logits_gradient(v: Values, logits: Array) -> Array:
    return np.where(_kept(v), (softmax(logits) - _labels_of(v)) * v.dy[:, None], 0)


def _smoothed_gradient_bound(v: Values) -> ErrorBound:
    return logits_gradient(exact(v, v.logits), _labels_of(v), v.dy[:, None]).bound(v.dlogits)


def _projected(v: Values) -> tuple[Inexact, Array]:
    """The logits of a linear layer as if exact, and how far the odds of each class may be off.

    The reference's graph would lose that an error in a logit hardly moves a probability near 1.
    """
    logits = (exact(v, v.x) @ exact(v, v.weight.T)).stored()
    errors = np.asarray(logits.error)
    return exact(v, logits.value), errors + errors.max(1, keepdims=True)


def _linear_bound(v: Values) -> ErrorBound:
    logits, slack = _projected(v)
    y = Exponentials(logits).logsumexp() - _picked(logits.value, v.target, v.ignore_index)[:, None]
    moved = _picked(slack, v.target, v.ignore_index)[:, None]
    return y.result(y.value, y.error + moved).where(_kept(v)).bound(v.y)


def _linear_gradient(v: Values) -> tuple[Array, Array]:
    dlogits = _logits_gradient(v, v.x @ v.weight.T)
    return dlogits @ v.weight, dlogits.T @ v.x


def _linear_gradient_bound(v: Values) -> tuple[ErrorBound, ErrorBound]:
    """A kernel may apply dy to the logits' gradient, or to the rows of x and dx."""
    (logits, slack), dy = _projected(v), v.dy[:, None]
    p, dlogits = softmax(logits.value), logits_gradient(logits, _labels_of(v), dy)
    moved = growth(np.minimum(p, 1 - p), slack) * np.abs(dy) * _kept(v)
    moved = np.where(np.isfinite(slack), moved, np.inf)  # A logit that overflows makes its row NaN.
    dlogits = dlogits.result(dlogits.value, dlogits.error + moved).stored()
    dx, dweight = dlogits @ exact(v, v.weight), dlogits.transposed() @ exact(v, v.x).stored()
    return dx.stored().bound(v.dx), dweight.bound(v.dweight)


def _head(draw: Draw) -> dict[str, Array]:
    """Logits of a few units. Under `spikes`, every other row points at its target's weights."""
    (m, h), target = draw.shapes["x"], _targets(draw)
    x, weight = draw.rng.standard_normal((m, h)), draw.rng.standard_normal(draw.shapes["weight"])
    weight *= 2 / max(h, 1) ** 0.5
    if draw.profile == "spikes":
        x[1::2] = weight[np.maximum(target[1::2], 0)] * draw.rng.uniform(2, 6, (m // 2, 1))
    return {"x": x, "weight": weight, "target": target}


def _length(x: Array) -> Array:
    length: Array = np.sqrt((x * x).sum(1, keepdims=True))
    return length


def _cosine(a: Array, b: Array, eps: float) -> Array:
    y: Array = ((a / np.maximum(_length(a), eps)) * (b / np.maximum(_length(b), eps))).sum(1)
    return y


def _cosine_gradient(v: Values) -> tuple[Array, ...]:
    def gradient_of(x: Array, other: Array) -> Array:
        length, dy = np.maximum(_length(x), v.eps), v.dy[:, None]
        along = np.where(length > v.eps, x / length * v.y[:, None], 0)
        dx: Array = dy * (other / np.maximum(_length(other), v.eps) - along) / length
        return dx

    return gradient_of(v.a, v.b), gradient_of(v.b, v.a)


def _direction(v: Values, x: Array) -> tuple[Inexact, Inexact]:
    """Returns the normalised rows of x, and their lengths clamped to eps."""
    root = inexact_squares(exact(v, x), 1).sqrt().stored()
    length = root.result(np.maximum(root.value, v.eps), root.error)
    return (exact(v, x) / length).stored(), length


def _inexact_cosine(a: Inexact, b: Inexact, length_a: Inexact, length_b: Inexact) -> Inexact:
    """The cosine of normalised rows. A kernel may divide last, after products that underflow."""
    y, k = (a * b).stored().sum(1), a.value.shape[1]
    return y.result(y.value, y.error + k * y.formats.compute.tiny / length_a.value / length_b.value)


def _cosine_bound(v: Values) -> ErrorBound:
    (a, length_a), (b, length_b) = _direction(v, v.a), _direction(v, v.b)
    has_nan = (np.isnan(v.a) | np.isnan(v.b)).any(1)
    return _inexact_cosine(a, b, length_a, length_b).bound(v.y, certain=has_nan)


def _cosine_gradient_bound(v: Values) -> tuple[ErrorBound, ErrorBound]:
    """Leaves rows shorter than eps unjudged: libraries differ on the gradient of the clamp."""
    (a, length_a), (b, length_b) = _direction(v, v.a), _direction(v, v.b)
    y = _inexact_cosine(a, b, length_a, length_b).stored()

    def gradient_of(x: Inexact, other: Inexact, length: Inexact) -> Inexact:
        dx = (other - (x * y).stored()) * (exact(v, v.dy[:, None]) / length).stored()
        return dx.unbounded(length.value - length.error <= v.eps)

    return gradient_of(a, b, length_a).bound(v.da), gradient_of(b, a, length_b).bound(v.db)


OPS = [
    Op(
        name="cross_entropy",
        signature="logits[*m,k], target[*m]:int64 -> y[*m]",
        summary="−log_softmax(logits)[target] for each row; 0 where target is ignore_index",
        attrs=IGNORE_INDEX,
        where=("k > 0",),
        domains={"target": Domain(make=_targets)},
        reference=lambda logits, target, ignore_index: (
            -_picked(log_softmax(logits), target, ignore_index)
        ),
        error=_cross_entropy_bound,
        bound=CANCELS,
        differentiable=("logits",),
        gradient=lambda v: _logits_gradient(v, v.logits),
        gradient_error=_cross_entropy_gradient_bound,
        own_profiles={"spikes": _spikes},
        extra_cases=long_rows("spikes") + split_rows("masked", "large"),
    ),
    Op(
        name="soft_cross_entropy",
        signature="logits[*m,k], target[*m,k] -> y[*m]",
        summary="−Σ target·log_softmax(logits) for each row; target holds probabilities",
        where=("k > 0",),
        domains={"target": Domain(low=0, high=1, nan=False, make=_shares)},
        reference=_soft_cross_entropy,
        error=_soft_bound,
        bound="k·y and a few ulp of the largest logit; a row with an infinity is not judged",
        differentiable=("logits",),
        gradient=lambda v: (
            (softmax(v.logits) * v.target.sum(1, keepdims=True) - v.target) * v.dy[:, None]
        ),
        gradient_error=_soft_gradient_bound,
        without=NO_MASKS,
        own_profiles={"spikes": _soft_spikes},
    ),
    Op(
        name="smoothed_cross_entropy",
        signature="logits[*m,k], target[*m]:int64 -> y[*m]",
        summary="cross_entropy with label_smoothing of the label spread over all k classes",
        attrs={"label_smoothing": Attr(0.1, others=(0.001,)), **IGNORE_INDEX},
        where=("k > 0", "0 <= label_smoothing <= 1"),
        domains={"target": Domain(make=_targets)},
        reference=_smoothed,
        error=_smoothed_bound,
        bound="that of cross_entropy, and k·label_smoothing·mean|logits|; "
        "a row with an infinity is not judged",
        differentiable=("logits",),
        gradient=lambda v: _logits_gradient(v, v.logits),
        gradient_error=_smoothed_gradient_bound,
        without=NO_MASKS,
        own_profiles={"spikes": _spikes},
        extra_cases=long_rows("spikes"),
    ),
    Op(
        name="linear_cross_entropy",
        signature="x[m,h], weight[k,h], target[m]:int64 -> y[m]",
        summary="cross_entropy of the logits x @ weightᵀ, which a kernel need not keep",
        attrs=IGNORE_INDEX,
        where=("k > 0",),
        domains={"target": Domain(make=_targets)},
        reference=lambda x, weight, target, ignore_index: (
            -_picked(log_softmax(x @ weight.T), target, ignore_index)
        ),
        error=_linear_bound,
        bound="that of cross_entropy, and h·Σ|x·weight| in each logit, which may have 16 bits",
        differentiable=("x", "weight"),
        gradient=_linear_gradient,
        gradient_error=_linear_gradient_bound,
        profiles=("normal", "spikes", "special", "whole", "positive", "small"),
        own_profiles={"normal": _head, "spikes": _head},
        shapes=[Shape((21, 19, 37)), Shape((16, 32, 64))],
        extra_cases=[
            *varied((3, 5, 7), (0, 1, 2, 8, 17, 33, 64, 129, 257, 1_025, 4_099)),
            *varied((4, 9, 7), (2_049, 32_771), ("normal", "spikes"), positions=(2,)),
            *varied((2, 2, 2), (66_001,), positions=(0, 2)),
        ],
        timed_sizes=(256, 256, 4_096),
        flops="2 * m * h * k",
    ),
    Op(
        name="nll_loss",
        signature="x[*m,k], target[*m]:int64 -> y[*m]",
        summary="−x[target] for each row of log-probabilities; 0 where target is ignore_index",
        attrs=IGNORE_INDEX,
        where=("k > 0",),
        domains={"target": Domain(make=_targets)},
        reference=lambda x, target, ignore_index: -_picked(x, target, ignore_index),
        profiles=("normal", "special", "wide", "masked"),
        differentiable=("x",),
        gradient=lambda v: np.where(_one_hot(v), -v.dy[:, None], 0),
    ),
    Op(
        name="cosine_similarity",
        signature="a[*m,k], b[*m,k] -> y[*m]",
        summary="Σ a·b / (max(‖a‖, eps)·max(‖b‖, eps)) for each row",
        attrs={"eps": Attr(1e-8, others=(0.5,))},
        reference=_cosine,
        error=_cosine_bound,
        bound="k·Σ|a·b| / (‖a‖·‖b‖); not judged where a sum of squares overflows",
        differentiable=("a", "b"),
        gradient=_cosine_gradient,
        gradient_error=_cosine_gradient_bound,
        without=NO_MASKS,
    ),
    derived(
        name="log_loss",
        signature="probs[*m,k], target[*m]:int32 -> y[*m]",
        summary="−log(probs[target]): cross entropy after a softmax",
        where=("k > 0",),
        domains={"probs": Domain(0, 1, nan=False), "target": indices("target", "k")},
        reference=lambda probs, target: -np.log(probs[np.arange(len(target)), target]),
        differentiable=("probs",),
        profiles=("normal", "wide", "small", "edges"),
        shapes=[Shape((24, 37))],
        extra_cases=[*varied((3, 5), (0, 1, 33, 66_001)), (Shape((2, 3, 5)), "normal")],
    ),
]
