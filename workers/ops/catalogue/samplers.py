"""Random ops with a closed form. Each takes its parameters element by element."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from workers.model.bound import EXACT, ErrorBound
from workers.model.case import DEFAULT_PROFILE, Shape
from workers.model.dtypes import Array
from workers.ops.op import Attr, Distribution, Domain, Draw, Op, Values, Violation
from workers.ops.pointwise import FEW, storage
from workers.ops.ranks import Ranks
from workers.ops.summation import finite_size

NORMAL_REACH = 10.0
"""Standard deviations. A draw is further out with a chance below exp(−50)."""
_HOSTILE = (math.nan, math.inf, -math.inf, 0, 1, -1, 1e-42, 1e38)

Recipe = Callable[[Draw], Mapping[str, Array]]


def _among(**choices: tuple[float, ...]) -> Recipe:
    return lambda draw: {
        name: draw.rng.choice(np.array(values, float), draw.shapes[name])
        for name, values in choices.items()
    }


def _rounding(v: Values, size: Array) -> Array:
    """What a draw may lose to arithmetic on numbers of this size, and to its own rounding."""
    output = v.dtypes["y"]
    lost: Array = (2 * output.unit + 4 * v.compute.unit) * size
    return lost + output.smallest_subnormal + v.compute.tiny


def _has_interval(v: Values) -> Array:
    fits: Array = (v.low <= v.high) & (np.abs(v.low) + np.abs(v.high) < storage(v).largest)
    return fits


def _uniform_rounding(v: Values) -> Array:
    return _rounding(v, np.maximum(np.abs(v.low), np.abs(v.high)))


def _uniform_demands(v: Values, y: Array) -> Iterator[Violation]:
    slack = _uniform_rounding(v)
    inside = (y >= v.low - slack) & (y <= v.high + slack)
    yield "impossible", _has_interval(v) & ~inside, "from low to high"


def _uniform_ranks(v: Values, y: Array) -> Ranks:
    width, slack = v.high - v.low, _uniform_rounding(v)
    below, upto = (np.clip((y - v.low + side * slack) / width, 0, 1) for side in (-1, 1))
    return Ranks(below, upto, rounded=True).leaving_open(~_has_interval(v) | (width == 0))


def _has_bell(v: Values) -> Array:
    fits: Array = (v.std >= 0) & (np.abs(v.mean) + NORMAL_REACH * v.std < storage(v).largest)
    return fits


def _normal_rounding(v: Values, y: Array) -> Array:
    return _rounding(v, np.abs(v.mean) + np.abs(y - v.mean))


def _normal_demands(v: Values, y: Array) -> Iterator[Violation]:
    near = np.abs(y - v.mean) <= NORMAL_REACH * v.std + _normal_rounding(v, y)
    yield "impossible", _has_bell(v) & ~(near & np.isfinite(y)), "within 10·std of the mean"


def _normal_ranks(v: Values, y: Array) -> Ranks:
    from scipy.special import ndtr  # Slow to import, and most runs do without it.

    slack = _normal_rounding(v, y)
    below, upto = (ndtr((y - v.mean + side * slack) / v.std) for side in (-1, 1))
    return Ranks(below, upto, rounded=True).leaving_open(~_has_bell(v) | (v.std == 0))


def _coin_ranks(heads: Array, chance: Array | float) -> Ranks:
    return Ranks(np.where(heads, 1 - chance, 0), np.where(heads, 1, 1 - chance))


def _is_probability(v: Values) -> Array:
    inside: Array = (v.probs >= 0) & (v.probs <= 1)
    return inside


def _bernoulli_demands(v: Values, y: Array) -> Iterator[Violation]:
    yield "impossible", _is_probability(v) & (y != 0) & (y != 1), "0 or 1"
    yield "impossible", ((v.probs == 0) | (v.probs == 1)) & (y != v.probs), "equal to probs"


def _bernoulli_ranks(v: Values, y: Array) -> Ranks:
    return _coin_ranks(y == 1, v.probs).leaving_open(~_is_probability(v))


def _gain(v: Values) -> float:
    return 1 / (1 - float(v.p)) if v.p < 1 else 0.0


def _shows_mask(v: Values) -> Array:
    """Where x is such that a kept element can be told from a dropped one."""
    kept_in = storage(v)
    size = np.abs(v.x)
    shows: Array = (size >= kept_in.tiny) & (size * max(_gain(v), 1) < kept_in.largest / 2)
    return shows


def _dropout_demands(v: Values, y: Array) -> Iterator[Violation]:
    kept = v.x * _gain(v)
    slack = _rounding(v, np.abs(kept)) + v.compute.unit * _gain(v) * np.abs(kept)
    right = (y == 0) | (np.abs(y - kept) <= slack)
    in_range = np.abs(v.x) * max(_gain(v), 1) < storage(v).largest / 2
    yield "impossible", in_range & ~right, "0 or x / (1 − p)"
    yield "impossible", _shows_mask(v) & (y == 0) & (v.p == 0), "x, as p is 0"


def _dropout_ranks(v: Values, y: Array) -> Ranks:
    return _coin_ranks(y != 0, 1 - v.p).leaving_open(~_shows_mask(v))


def _dropout_gradient_loss(v: Values) -> ErrorBound:
    kept, shown = v.dy * _gain(v), _shows_mask(v)
    size = finite_size(kept) * (~shown | (v.y != 0))
    low, high = (np.where(shown, v.dx, end(kept, 0)) for end in (np.minimum, np.maximum))
    return ErrorBound((FEW + _gain(v)) * size, stored=size, between=(low, high))


def _sampler(
    name: str, summary: str, distribution: Distribution, recipes: Mapping[str, Recipe], **more: Any
) -> Op:
    fields: dict[str, Any] = {
        "profiles": tuple(recipes),
        "extra_cases": [(Shape((2**20,)), DEFAULT_PROFILE)],
    }
    return Op(
        name=name,
        signature=f"{', '.join(distribution.inputs)} -> y",
        summary=summary,
        reference=None,
        error=lambda v: EXACT,
        bound="the draws fit the distribution, tails included, and are independent",
        distribution=distribution,
        refusable=("special",),
        recipes=recipes,
        **fields | more,
    )


OPS = (
    _sampler(
        "uniform",
        "y ~ Uniform(low, high); rounding may reach either end",
        Distribution(("low", "high"), _uniform_demands, _uniform_ranks),
        {
            DEFAULT_PROFILE: _among(low=(0, 0, -1, -7.5), high=(1, 1, 0.25, 3, 100)),
            "single": _among(low=(0,), high=(1,)),
            "shifted": _among(low=(-300, -40), high=(-40, -32)),
            "special": _among(low=_HOSTILE, high=_HOSTILE),
        },
    ),
    _sampler(
        "normal",
        "y ~ Normal(mean, std)",
        Distribution(("mean", "std"), _normal_demands, _normal_ranks),
        {
            DEFAULT_PROFILE: _among(mean=(0, 0, 0.5, -1), std=(1, 1, 0.5, 3, 100)),
            "single": _among(mean=(0,), std=(1,)),
            "shifted": _among(mean=(-300, 40), std=(0, 1e-3, 1, 20)),
            "special": _among(mean=_HOSTILE, std=_HOSTILE),
        },
        domains={"std": Domain(low=0)},
    ),
    _sampler(
        "bernoulli",
        "1 with the chance probs, else 0",
        Distribution(("probs",), _bernoulli_demands, _bernoulli_ranks),
        {
            DEFAULT_PROFILE: _among(
                probs=(0, 2e-4, 2e-3, 0.02, 0.1, 0.3, 0.5, 0.7, 0.95, 0.999, 1)
            ),
            "single": _among(probs=(0.3,)),
            "edges": _among(probs=(0, 0, 1e-42, 1e-9, 0.5, 1, 1)),
            "wide": lambda draw: {"probs": draw.rng.random(draw.shapes["probs"])},
        },
        domains={"probs": Domain(0, 1, nan=False)},
    ),
    _sampler(
        "dropout",
        "0 with the chance p, else x / (1 − p); the gradient follows the same mask",
        Distribution(("x",), _dropout_demands, _dropout_ranks),
        {},
        profiles=(DEFAULT_PROFILE, "special", "wide"),
        attrs={"p": Attr(0.1, (0.0, 0.5, 0.9, 1.0))},
        where=("0 <= p <= 1",),
        differentiable=("x",),
        gradient=lambda v: np.where(v.y != 0, v.dy * _gain(v), 0),
        gradient_error=_dropout_gradient_loss,
    ),
)
