"""Random ops with a closed form. Each takes its parameters element by element."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import DEFAULT_PROFILE, Shape
from workers.model.dtypes import Array
from workers.ops.bounds import finite_abs, storage
from workers.ops.distributions.elementwise import Ranking, Violations, elementwise
from workers.ops.inputs import among
from workers.ops.op import Attr, Domain, Op, ProfileFunction, Ranks, Values, Violation
from workers.ops.pointwise import FEW

MAX_DEVIATIONS = 10.0
"""A normal draw is more standard deviations out with a probability below exp(−50)."""
_SPECIAL = (math.nan, math.inf, -math.inf, 0, 1, -1, 1e-42, 1e38)


def _rounding(v: Values, size: Array) -> Array:
    """The error of a draw from arithmetic on numbers of this size, and from its own rounding."""
    output = v.dtypes["y"]
    error: Array = (2 * output.unit + 4 * v.compute.unit) * size
    return error + output.smallest_subnormal + v.compute.tiny


def _is_valid_interval(v: Values) -> Array:
    fits: Array = (v.low <= v.high) & (np.abs(v.low) + np.abs(v.high) < storage(v).largest)
    return fits


def _uniform_rounding(v: Values) -> Array:
    return _rounding(v, np.maximum(np.abs(v.low), np.abs(v.high)))


def _uniform_violations(v: Values, y: Array) -> Iterator[Violation]:
    slack = _uniform_rounding(v)
    inside = (y >= v.low - slack) & (y <= v.high + slack)
    yield "impossible", _is_valid_interval(v) & ~inside, "from low to high"


def _uniform_ranks(v: Values, y: Array) -> Ranks:
    width, slack = v.high - v.low, _uniform_rounding(v)
    below, upto = (np.clip((y - v.low + side * slack) / width, 0, 1) for side in (-1, 1))
    return Ranks(below, upto, rounded=True).unjudged_at(~_is_valid_interval(v) | (width == 0))


def _is_valid_normal(v: Values) -> Array:
    fits: Array = (v.std >= 0) & (np.abs(v.mean) + MAX_DEVIATIONS * v.std < storage(v).largest)
    return fits


def _normal_rounding(v: Values, y: Array) -> Array:
    return _rounding(v, np.abs(v.mean) + np.abs(y - v.mean))


def _normal_violations(v: Values, y: Array) -> Iterator[Violation]:
    near = np.abs(y - v.mean) <= MAX_DEVIATIONS * v.std + _normal_rounding(v, y)
    yield "impossible", _is_valid_normal(v) & ~(near & np.isfinite(y)), "within 10·std of the mean"


def _normal_ranks(v: Values, y: Array) -> Ranks:
    from scipy.special import ndtr  # Slow to import, and most runs do without it.

    slack = _normal_rounding(v, y)
    below, upto = (ndtr((y - v.mean + side * slack) / v.std) for side in (-1, 1))
    return Ranks(below, upto, rounded=True).unjudged_at(~_is_valid_normal(v) | (v.std == 0))


def _coin_ranks(heads: Array, chance: Array | float) -> Ranks:
    return Ranks(np.where(heads, 1 - chance, 0), np.where(heads, 1, 1 - chance))


def _is_probability(v: Values) -> Array:
    inside: Array = (v.probs >= 0) & (v.probs <= 1)
    return inside


def _bernoulli_violations(v: Values, y: Array) -> Iterator[Violation]:
    yield "impossible", _is_probability(v) & (y != 0) & (y != 1), "0 or 1"
    yield "impossible", ((v.probs == 0) | (v.probs == 1)) & (y != v.probs), "equal to probs"


def _bernoulli_ranks(v: Values, y: Array) -> Ranks:
    return _coin_ranks(y == 1, v.probs).unjudged_at(~_is_probability(v))


def _gain(v: Values) -> float:
    return 1 / (1 - float(v.p)) if v.p < 1 else 0.0


def _reveals_mask(v: Values) -> Array:
    """Marks where x is such that a kept element can be told from a dropped one."""
    narrowest = storage(v)
    size = np.abs(v.x)
    shows: Array = (size >= narrowest.tiny) & (size * max(_gain(v), 1) < narrowest.largest / 2)
    return shows


def _dropout_violations(v: Values, y: Array) -> Iterator[Violation]:
    kept = v.x * _gain(v)
    slack = _rounding(v, np.abs(kept)) + v.compute.unit * _gain(v) * np.abs(kept)
    right = (y == 0) | (np.abs(y - kept) <= slack)
    in_range = np.abs(v.x) * max(_gain(v), 1) < storage(v).largest / 2
    yield "impossible", in_range & ~right, "0 or x / (1 − p)"
    yield "impossible", _reveals_mask(v) & (y == 0) & (v.p == 0), "x, as p is 0"


def _dropout_ranks(v: Values, y: Array) -> Ranks:
    return _coin_ranks(y != 0, 1 - v.p).unjudged_at(~_reveals_mask(v))


def _dropout_gradient_bound(v: Values) -> ErrorBound:
    kept, shown = v.dy * _gain(v), _reveals_mask(v)
    size = finite_abs(kept) * (~shown | (v.y != 0))
    low, high = (np.where(shown, v.dx, end(kept, 0)) for end in (np.minimum, np.maximum))
    return ErrorBound((FEW + _gain(v)) * size, stored=size, between=(low, high))


def _sampler(
    name: str,
    summary: str,
    parts: tuple[tuple[str, ...], Violations, Ranking],
    own_profiles: Mapping[str, ProfileFunction],
    **more: Any,
) -> Op:
    more = {"profiles": tuple(own_profiles)} | more
    return Op(
        name=name,
        signature=f"{', '.join(parts[0])} -> y",
        summary=summary,
        reference=None,
        bound="the draws fit the distribution, tails included, and are independent",
        distribution=elementwise(*parts),
        refusable=("special",),
        own_profiles=own_profiles,
        extra_cases=[(Shape((2**20,)), DEFAULT_PROFILE)],
        **more,
    )


OPS = (
    _sampler(
        "uniform",
        "y ~ Uniform(low, high); rounding may reach either end",
        (("low", "high"), _uniform_violations, _uniform_ranks),
        {
            DEFAULT_PROFILE: among(low=(0, 0, -1, -7.5), high=(1, 1, 0.25, 3, 100)),
            "single": among(low=(0,), high=(1,)),
            "shifted": among(low=(-300, -40), high=(-40, -32)),
            "special": among(low=_SPECIAL, high=_SPECIAL),
        },
    ),
    _sampler(
        "normal",
        "y ~ Normal(mean, std)",
        (("mean", "std"), _normal_violations, _normal_ranks),
        {
            DEFAULT_PROFILE: among(mean=(0, 0, 0.5, -1), std=(1, 1, 0.5, 3, 100)),
            "single": among(mean=(0,), std=(1,)),
            "shifted": among(mean=(-300, 40), std=(0, 1e-3, 1, 20)),
            "special": among(mean=_SPECIAL, std=_SPECIAL),
        },
        domains={"std": Domain(low=0)},
    ),
    _sampler(
        "bernoulli",
        "1 with the chance probs, else 0",
        (("probs",), _bernoulli_violations, _bernoulli_ranks),
        {
            DEFAULT_PROFILE: among(probs=(0, 2e-4, 2e-3, 0.02, 0.1, 0.3, 0.5, 0.7, 0.95, 0.999, 1)),
            "single": among(probs=(0.3,)),
            "edges": among(probs=(0, 0, 1e-42, 1e-9, 0.5, 1, 1)),
            "wide": lambda draw: {"probs": draw.rng.random(draw.shapes["probs"])},
        },
        domains={"probs": Domain(0, 1, nan=False)},
    ),
    _sampler(
        "dropout",
        "0 with the chance p, else x / (1 − p); the gradient follows the same mask",
        (("x",), _dropout_violations, _dropout_ranks),
        {},
        profiles=(DEFAULT_PROFILE, "special", "wide"),
        attrs={"p": Attr(0.1, (0.0, 0.5, 0.9, 1.0))},
        where=("0 <= p <= 1",),
        differentiable=("x",),
        gradient=lambda v: np.where(v.y != 0, v.dy * _gain(v), 0),
        gradient_error=_dropout_gradient_bound,
    ),
)
