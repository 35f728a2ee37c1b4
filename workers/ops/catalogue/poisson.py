"""The Poisson sampler: its exact distribution at any rate, and the rates that expose faults."""

import math
from collections.abc import Iterator

import numpy as np

from workers.model.case import DEFAULT_PROFILE, Shape
from workers.model.dtypes import Array
from workers.ops.distributions.elementwise import elementwise
from workers.ops.inputs import among
from workers.ops.op import Draw, Op, Ranks, Values, Violation

SWITCHING_RATES = (
    *(0.05, 0.5, 1, 2.5, 5, 9.5, 10, 11.5, 12.5, 15.5, 17, 21, 29, 33, 45, 63, 65),
    *(86, 90, 105, 130, 260, 510, 700, 750, 1050, 3900, 4200, 10_500),
)
"""Rates on both sides of where libraries change method, and where exp(rate) overflows."""
LARGE_RATES = (4e4, 2e5, 1.5e6, 1e7, 3e7, 1e9, 3e9, 1e10, 1e12, 1e14, 1e15, 1e16, 1e17)
SPECIAL_RATES = (math.nan, math.inf, -math.inf, -1, -1e-3, -50, -1e30, 0, -0.0, 1e-42, 1e20, 1e38)
SINGLE_RATE = 9.5
"""A rate below the usual switch at 10, at which 2^20 draws still show a bias of 0.3%."""
SKEWED_RATE = 1050
"""A rate at which samplers may use a normal approximation, yet 2^20 draws show the skew."""
LARGEST_JUDGED_RATE = 1e18
"""Counts must fit an int64."""
NEARLY_NORMAL_FROM = 2000.0
"""From this rate on, the cube root of Wilson and Hilferty is right to 3e-6."""


def poisson_cdf(count: Array, rate: Array) -> Array:
    from scipy.special import ndtr  # Slow to import, and most runs do without it.

    chances = np.zeros(count.shape)
    large, possible = rate >= NEARLY_NORMAL_FROM, count >= 0
    if (index := np.flatnonzero(possible & large)).size:
        shape = count[index] + 1
        root = np.cbrt(rate[index] / shape)
        chances[index] = ndtr(3 * np.sqrt(shape) * (1 - root - 1 / (9 * shape)))
    if (index := np.flatnonzero(possible & ~large)).size:
        chances[index] = _exact_cdf(count[index].astype(np.int64), rate[index])
    return chances


def _exact_cdf(count: Array, rate: Array) -> Array:
    """The Poisson CDF. Where rates repeat it uses a table, which takes a tenth of the time."""
    from scipy.special import pdtr

    rates, width = np.unique(rate), int(count.max()) + 1
    if rates.size * width >= count.size:
        return np.asarray(pdtr(count, rate))
    return np.asarray(pdtr(np.arange(width), rates[:, None])[np.searchsorted(rates, rate), count])


def _max_deviation(rate: Array) -> Array:
    """A distance from the rate that a draw exceeds with probability under exp(−50) (Bernstein)."""
    reach: Array = 10 * np.sqrt(rate) + 34
    return reach


def _is_judged(v: Values) -> Array:
    output = v.dtypes["y"]
    largest = output.largest if output.kind == "float" else np.iinfo(output.numpy).max
    fits: Array = (v.rate <= LARGEST_JUDGED_RATE) & (v.rate + _max_deviation(v.rate) < largest)
    return fits


def _rounding(v: Values, y: Array) -> Array:
    """The slack of a draw: two ulp for a count too large to be held exactly, else 0."""
    unit = max(v.dtypes["y"].unit, v.compute.unit)
    return np.where(y * unit >= 1, 4 * unit * y, 0)


def _violations(v: Values, y: Array) -> Iterator[Violation]:
    judged = _is_judged(v)
    yield "negative", y < 0, "0 or more"
    yield "not_a_count", judged & ~(np.isfinite(y) & (y == np.floor(y))), "a whole number"
    yield "impossible", (v.rate == 0) & (y != 0), "0"
    reach = _max_deviation(v.rate) + _rounding(v, y)
    yield "impossible", judged & (np.abs(y - v.rate) > reach), "within 10·√rate + 34 of the rate"


def _ranks(v: Values, y: Array) -> Ranks:
    judged = _is_judged(v)
    rate, y = np.where(judged, v.rate, 0), np.where(judged, y, 0)
    slack = _rounding(v, y)
    ranks = Ranks(poisson_cdf(y - slack - 1, rate), poisson_cdf(y + slack, rate), slack > 0)
    return ranks.unjudged_at(~judged)


def _wide_rates(draw: Draw) -> dict[str, Array]:
    return {"rate": np.exp(draw.rng.uniform(math.log(1e-3), math.log(1e5), draw.shapes["rate"]))}


_PROFILES = {
    DEFAULT_PROFILE: among(rate=SWITCHING_RATES),
    "special": among(rate=(*SPECIAL_RATES, 0.5, 5, 50)),
    "small": among(rate=(0, 1e-9, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 0.9)),
    "large": among(rate=LARGE_RATES),
    # Not part of `special`, whose negative rates make a library raise before it meets these.
    "overflowing": among(rate=(1e19, 1e20, 1e38, math.inf)),
    "wide": _wide_rates,
    "single": among(rate=(SINGLE_RATE,)),
    "skewed": among(rate=(SKEWED_RATE,)),
}

OPS = (
    Op(
        name="poisson",
        signature="rate -> y",
        summary="y ~ Poisson(rate); never negative, whatever the rate",
        reference=None,
        bound="the draws fit the distribution at rates from 0 to 1e18, and are independent",
        distribution=elementwise(("rate",), _violations, _ranks),
        differentiable=("rate",),
        gradient=lambda v: np.zeros_like(v.rate),
        profiles=tuple(_PROFILES),
        own_profiles=_PROFILES,
        refusable=("special", "overflowing"),
        extra_cases=[
            (Shape((2**20,)), "single"),
            (Shape((2**20,)), "skewed"),
            (Shape((2**19,)), DEFAULT_PROFILE),
            (Shape((2**17,)), "small"),
            (Shape((2**17,)), "large"),
        ],
    ),
)
