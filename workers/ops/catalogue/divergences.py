"""Divergences between the rows of two distributions, unreduced, as distillation uses them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops.bounds.exponentials import log_softmax
from workers.ops.derived import derived, stored
from workers.ops.inputs import spike_columns, varied
from workers.ops.op import Attr, Domain, Draw

SPREADS = {"normal": 1.0, "peaked": 8.0, "vanishing": 60.0, "close": 2.0}
"""The logits' standard deviation in each profile. At 60, most probabilities underflow float32."""
CLOSE = 0.05


def _kl_div(x: Any, target: Any, log_target: bool) -> Any:
    """As two sums, which is the least accurate of the usual forms."""
    p = stored(np.exp(target)) if log_target else target
    log_p = target if log_target else stored(np.log(np.where(p > 0, p, 1)))
    return stored(p * log_p).sum(1) - stored(p * x).sum(1)


def _js_div(x: Any, target: Any, beta: float) -> Any:
    weights = np.log(np.ones_like(x, shape=()) * beta), np.log1p(np.ones_like(x, shape=()) * -beta)
    log_mixture = np.logaddexp(target + weights[0], x + weights[1])
    of_target, of_x = (np.exp(log_p) * (log_p - log_mixture) for log_p in (target, x))
    return (beta * of_target + (1 - beta) * of_x).sum(1)


def _distributions(draw: Draw) -> Mapping[str, Array]:
    """Rows with one class that weighs much at any length, so that dropping it shows."""
    m, k = shape = draw.shapes["x"]
    if not m:
        return {}
    x, target = draw.rng.standard_normal((2, *shape)) * SPREADS[draw.profile]
    target[np.arange(m), spike_columns(draw, m, k)] += np.log(k)
    if draw.profile == "close":
        x = target + CLOSE * x
    target = log_softmax(target)
    if not draw.attrs.get("log_target", True):
        is_kept = (draw.rng.random(shape) < 0.8) | (target == target.max(1, keepdims=True))
        target = np.exp(log_softmax(np.where(is_kept, target, -np.inf)))
    return {"x": log_softmax(x), "target": target}


_divergence = partial(
    derived,
    signature="x[*m,k], target[*m,k] -> y[*m]",
    differentiable=("x",),
    rounds_steps=False,
    domains={"x": Domain(high=0, nan=False)},
    profiles=tuple(SPREADS),
    own_profiles=dict.fromkeys(SPREADS, _distributions),
    ordinary_profiles=tuple(SPREADS),
    shapes=[Shape((12, 37)), Shape((4, 128))],
    extra_cases=[
        *varied((3, 5), (0, 1, 2, 8, 17, 33, 257, 1_025)),
        *[(Shape(sizes), "normal") for sizes in ((2, 3, 5), (4, 4_099), (1, 66_001), (66_001, 2))],
    ],
    timed_sizes=(64, 32_000),
)

OPS = [
    _divergence(
        name="kl_div",
        summary="Σ p·(ln p − x) for each row of log-probabilities x, where 0·ln 0 is 0; "
        "target is p, or with log_target ln p",
        attrs={"log_target": Attr(False, others=(True,))},
        where=("k > 0",),
        reference=_kl_div,
    ),
    _divergence(
        name="js_div",
        summary="beta·KL(p ‖ mix) + (1 − beta)·KL(q ‖ mix) for each row, where p = exp(target), "
        "q = exp(x) and mix = beta·p + (1 − beta)·q",
        attrs={"beta": Attr(0.5, others=(0.1,))},
        where=("k > 0", "0 < beta < 1"),
        reference=_js_div,
    ),
]
