"""Rounding to one of the two neighbours in a narrower dtype, each as likely as it is near."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from workers.model.case import DEFAULT_PROFILE, Shape
from workers.model.dtypes import Array, Dtype
from workers.ops.distributions.elementwise import elementwise
from workers.ops.op import Draw, Op, ProfileFunction, Ranks, Values, Violation


def _neighbours(x: Array, dtype: Dtype) -> tuple[Array, Array]:
    """The nearest value of the dtype that is not above x, and the spacing from there on."""
    if dtype.kind != "float":
        return np.floor(x), np.ones(x.shape)
    exponent = np.maximum(np.frexp(x)[1] - 1, dtype.min_exponent)
    spacing = np.ldexp(1.0, exponent - dtype.digits + 1)
    return np.floor(x / spacing) * spacing, spacing


def _is_judged(v: Values) -> Array:
    dtype, size = v.dtypes["y"], np.abs(v.x)
    if dtype.kind != "float":
        limits = np.iinfo(dtype.numpy)
        return np.asarray((v.x >= limits.min) & (v.x <= limits.max) & (size < 2**53))
    return np.asarray((size <= dtype.largest) & ~(v.flushes & (size < dtype.tiny)))


def _violations(v: Values, y: Array) -> Iterator[Violation]:
    dtype, judged = v.dtypes["y"], _is_judged(v)
    below, spacing = _neighbours(v.x, dtype)
    yield "impossible", judged & (v.x == below) & (y != v.x), f"x itself, which {dtype} holds"
    is_neighbour = (y == below) | (y == below + spacing)
    yield "impossible", judged & ~is_neighbour, f"a neighbour of x in {dtype}"
    if dtype.kind == "float":
        yield "impossible", np.isnan(v.x) & ~np.isnan(y), "NaN"
        keeps_infinity = dtype.has_infinity and not v.saturates
        yield "impossible", keeps_infinity & np.isinf(v.x) & (y != v.x), "the same infinity"
        is_beyond = np.isfinite(v.x) & (np.abs(v.x) > dtype.largest)
        is_large = (y * np.sign(v.x) >= dtype.largest) | (np.isnan(y) & (not dtype.has_infinity))
        yield "impossible", is_beyond & ~is_large, f"the largest {dtype} or overflow, of its sign"


def _ranks(v: Values, y: Array) -> Ranks:
    below, spacing = _neighbours(v.x, v.dtypes["y"])
    # By size and not by value, so that a bias toward zero adds up over both signs.
    away = np.where(v.x < 0, below + spacing - v.x, v.x - below) / spacing
    went = np.abs(y) > np.abs(v.x)
    ranks = Ranks(np.where(went, 1 - away, 0), np.where(went, 1, 1 - away))
    return ranks.unjudged_at(~_is_judged(v) | (v.x == below))


def _between(shares: tuple[float, ...], subnormal: bool, draw: Draw) -> Mapping[str, Array]:
    """Values that lie these shares of the way from one value of y's dtype to the next."""
    rng, shape, dtype = draw.rng, draw.shapes["x"], draw.dtypes["y"]
    scale = dtype.tiny if subnormal and dtype.kind == "float" else 16.0
    below, spacing = _neighbours(rng.random(shape) * scale, dtype)
    return {"x": (below + rng.choice(shares, shape) * spacing) * rng.choice([-1, 1], shape)}


def _special(draw: Draw) -> Mapping[str, Array]:
    source, target = draw.dtypes["x"], draw.dtypes["y"]
    pool = [math.nan, math.inf, 0, 1, source.largest, source.tiny, source.smallest_subnormal]
    pool += [target.largest * share for share in (1, 1 - target.unit, 1 + target.unit, 2)]
    return {"x": draw.rng.choice([*pool, *np.negative(pool)], draw.shapes["x"])}


_PROFILES: dict[str, ProfileFunction] = {
    "single": partial(_between, (0.25,), False),
    "near": partial(_between, (2.0**-10,), False),
    "exact": partial(_between, (0, 0, 0.5, 1 - 2.0**-10), False),
    "small": partial(_between, (0, 0.125, 0.25, 0.5), True),
    "special": _special,
}

OPS = (
    Op(
        name="stochastic_round",
        signature="x -> y",
        summary="one of the two neighbours of x in the dtype of y, so that its mean is x",
        reference=None,
        bound="the draws are neighbours, as likely as they are near, and independent",
        distribution=elementwise(("x",), _violations, _ranks),
        kinds=("float", "int"),
        default_dtype={"x": "float32", "y": "bfloat16"},
        profiles=(DEFAULT_PROFILE, "wide", *_PROFILES),
        own_profiles=_PROFILES,
        extra_cases=[(Shape((2**18,)), name) for name in ("single", "near", "exact")],
    ),
)
