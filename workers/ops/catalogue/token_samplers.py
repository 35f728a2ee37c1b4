"""Random ops that draw one index from each row: the last step of a language model."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from workers.model.case import DEFAULT_PROFILE, Inputs, Shape
from workers.model.dtypes import Array
from workers.ops.bounds import storage
from workers.ops.distributions.categorical import (
    CASES,
    LONG_TAIL,
    WEIGHTS,
    Categorical,
    Cut,
    draw_weights,
    heaviest,
    rounding_error,
)
from workers.ops.op import Attr, Domain, Draw, Op, OutputDistribution, Values

VOCABULARY = 128_256
MAX_EXCESS = 2.0**-7
"""A row of `probs` whose sum is further from 1 than this and its rounding is not judged."""
UNDERFLOW = 200.0
"""A logit that is this far below its row's largest, after the temperature, is never drawn."""
_CASES: list[tuple[Shape, Inputs]] = [
    (Shape((2**15, 12)), DEFAULT_PROFILE),
    (Shape((2**12, 5)), "ties"),
    (Shape((2**12, 7)), "holes"),
    (Shape((2**9, 1_100)), DEFAULT_PROFILE),
    (Shape((4, VOCABULARY)), DEFAULT_PROFILE),
]


def _excess(v: Values) -> Array:
    """How far a row's sum is from 1. A kernel may take it as 1, or divide by it."""
    excess: Array = np.abs(v.probs.sum(1) - 1).astype(np.float64)
    return excess


def _of_probs(cut: Callable[[Values, Array], Cut] | None, v: Values) -> list[OutputDistribution]:
    probs, excess = v.probs.astype(np.float64), _excess(v)
    probs[~(excess < MAX_EXCESS + 2 * storage(v).unit)] = math.nan
    found = cut(v, probs) if cut else None
    return [Categorical(v, probs, rounding_error(v), "probs", found, np.nan_to_num(excess))]


def _of_weights(v: Values) -> list[OutputDistribution]:
    return [Categorical(v, v.weights.astype(np.float64), rounding_error(v), "weights")]


def _of_logits(v: Values) -> list[OutputDistribution]:
    scaled = v.logits.astype(np.float64) / v.temperature
    top = scaled.max(1, keepdims=True)
    # Logits may be divided, and rounded, before the largest is subtracted.
    error = rounding_error(v) * (1 + np.abs(top))
    depth = top - scaled
    weights = np.where(depth > UNDERFLOW + 2 * error, 0, np.exp(-np.minimum(depth, UNDERFLOW)))
    weights[~(np.abs(top[:, 0]) < storage(v).largest / 2)] = math.nan
    return [Categorical(v, weights, np.expm1(np.minimum(error, 1)), "logits")]


def _top_k(v: Values, probs: Array) -> Cut:
    return heaviest(probs, v.top_k, v.top_k, "one of the top_k likeliest")


def _top_p(v: Values, probs: Array, least: Array | float = 1.0, most: Array | float = 1.0) -> Cut:
    """Keeps an index if those ahead of it hold less than top_p of a total in that range."""
    ordered = -np.sort(-probs, axis=1)
    ahead = ordered.cumsum(1) - ordered
    # Either end of the row may be summed, in any order, and the sums may be stored.
    slack = 2 * (v.k * v.compute.unit + rounding_error(v) + _excess(v))
    low, high = (v.top_p * total + side * slack for total, side in ((least, -1), (most, 1)))
    surely = np.maximum((ahead < low[:, None]).sum(1), 1)
    possibly = (ahead <= high[:, None]).sum(1)
    return heaviest(probs, surely, possibly, "among the fewest likeliest that add up to top_p")


def _top_k_top_p(v: Values, probs: Array) -> Cut:
    first = _top_k(v, probs)
    cutoff = np.where(first.possibly, probs, math.inf).min(1)
    tied = np.minimum(v.top_k, v.k) - first.surely.sum(1)
    least = (probs * first.surely).sum(1) + tied * cutoff
    second = _top_p(v, probs, least, (probs * first.possibly).sum(1))
    words = "among the fewest of the top_k likeliest that add up to top_p of them"
    return Cut(first.surely & second.surely, first.possibly & second.possibly, words)


def _min_p(v: Values, probs: Array) -> Cut:
    top = probs.max(1, keepdims=True)
    threshold = v.min_p[:, None].astype(np.float64) * top
    slack = 2 * rounding_error(v) * threshold + storage(v).smallest_subnormal
    surely = (probs > threshold + slack) | (probs == top)
    return Cut(
        surely, probs >= threshold - slack, "at least min_p times as likely as the likeliest"
    )


def _each_row(name: str, levels: Callable[[int], list[float]], low: float, high: float) -> Domain:
    """A cut-off for each row, among the levels for rows of that length; under `single`, one."""

    def make(draw: Draw) -> Array:
        pool = np.array(levels(draw.dims["k"])).clip(low, high)
        return draw.rng.choice(pool[:1] if draw.profile == "single" else pool, draw.shapes[name])

    return Domain(low, high, make=make, nan=False)


_CUTOFFS = {
    "top_k": _each_row(
        "top_k", lambda k: [5, 1, 2, 3, 40, 50, k // 2, k - 1, k, k + 1], 1, math.inf
    ),
    "top_p": _each_row("top_p", lambda k: [0.8, 1e-4, 0.1, 0.5, 0.75, 0.9, 0.95, 1], 0, 1),
    "min_p": _each_row("min_p", lambda k: [0.2, 0, 0.01, 0.05, 0.1, 0.25, 0.5, 1], 0, 1),
}


def _probs(draw: Draw, weights: Array) -> Array:
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def _weights(draw: Draw, weights: Array) -> Array:
    scales = [1] if draw.profile in (LONG_TAIL, "single") else [2.0**-7, 0.3, 1, 100]
    return np.asarray(weights * draw.rng.choice(scales, (len(weights), 1)))


def _logits(draw: Draw, weights: Array) -> Array:
    """Rows lie at heights where exp overflows or underflows, and masks are −inf or finite."""
    rng, rows = draw.rng, (len(weights), 1)
    heights = [0] if draw.profile in (LONG_TAIL, "single") else [0, 0, 0, 3, 20, 120, -120]
    mask = rng.choice([-math.inf, -math.inf, -1e4], rows)
    with np.errstate(divide="ignore"):
        return np.where(weights > 0, np.log(weights) + rng.choice(heights, rows), mask)


def _profile(
    source: str, convert: Callable[[Draw, Array], Array], draw: Draw
) -> Mapping[str, Array]:
    if draw.profile == LONG_TAIL and source == "probs":
        # Just below 1, a float32 sum loses weights of half the size.
        weights = draw_weights(draw, source, WEIGHTS[LONG_TAIL])
        return {source: _probs(draw, np.where(weights < 1, weights / 2, 1))}
    if draw.profile != "special":
        return {source: convert(draw, draw_weights(draw, source, WEIGHTS[draw.profile]))}
    values = convert(draw, draw_weights(draw, source, WEIGHTS[DEFAULT_PROFILE]))
    rng, (rows, k) = draw.rng, values.shape
    for row in np.flatnonzero(rng.random(rows) < 0.5)[1:][:64]:
        # No chance anywhere, or one value that is none. Such a row must not harm the others.
        place = slice(None) if rng.random() < 0.3 else rng.integers(k)
        values[row, place] = rng.choice(
            [math.nan, math.inf, -math.inf if source == "logits" else 0]
        )
    return {source: values}


def _sampler(
    name: str,
    summary: str,
    distribution: Callable[[Values], list[OutputDistribution]],
    source: str = "probs",
    cutoffs: tuple[str, ...] = (),
    **more: Any,
) -> Op:
    convert = {"probs": _probs, "weights": _weights, "logits": _logits}[source]
    profiles = dict.fromkeys((*WEIGHTS, "special"), partial(_profile, source, convert))
    types = {"top_k": ":int32", "top_p": ":float32", "min_p": ":float32"}
    inputs = [f"{source}[*m,k]", *(f"{cutoff}[*m]{types[cutoff]}" for cutoff in cutoffs)]
    domains = {cutoff: _CUTOFFS[cutoff] for cutoff in cutoffs}
    ends = {"probs": (0, 1), "weights": (0, math.inf), "logits": (-math.inf, math.inf)}[source]
    open_ends = "; a tie or a rounding at the cut-off may go either way" if cutoffs else ""
    return Op(
        name=name,
        signature=f"{', '.join(inputs)} -> y[*m]:int64",
        summary=summary,
        reference=None,
        bound=f"the draws are possible, fit the distribution, and are independent{open_ends}",
        distribution=distribution,
        where=("k > 0", *more.pop("where", ())),
        domains={source: Domain(*ends), **domains},
        profiles=tuple(profiles),
        own_profiles=profiles,
        ordinary_profiles=(DEFAULT_PROFILE, "single", "ties", "ones"),
        refusable=("special",),
        extra_cases=[*_CASES, *(CASES[:1] if cutoffs else CASES)],
        searched=() if cutoffs else (LONG_TAIL,),
        **more,
    )


OPS = (
    _sampler(
        "categorical",
        "index j with the chance probs[j]; each row adds up to 1",
        partial(_of_probs, None),
    ),
    _sampler(
        "multinomial", "index j with the chance weights[j] / Σ weights", _of_weights, "weights"
    ),
    _sampler(
        "categorical_logits",
        "index j with the chance softmax(logits / temperature)[j]",
        _of_logits,
        "logits",
        attrs={"temperature": Attr(1.0, (0.7, 0.05, 2.0))},
        where=("temperature > 0",),
    ),
    _sampler(
        "top_k_sample",
        "categorical among the top_k likeliest",
        partial(_of_probs, _top_k),
        cutoffs=("top_k",),
    ),
    _sampler(
        "top_p_sample",
        "categorical among the fewest likeliest that add up to top_p or more",
        partial(_of_probs, _top_p),
        cutoffs=("top_p",),
    ),
    _sampler(
        "top_k_top_p_sample",
        "top_p_sample of the top_k likeliest, after they are scaled to add up to 1",
        partial(_of_probs, _top_k_top_p),
        cutoffs=("top_k", "top_p"),
    ),
    _sampler(
        "min_p_sample",
        "categorical among those with probs ≥ min_p · max(probs)",
        partial(_of_probs, _min_p),
        cutoffs=("min_p",),
    ),
)
