"""The ways to fill an input: named profiles, and distributions such as `normal(1, 0.3)`.

Each profile aims at some kinds of fault. It fills a matrix whose rows are what the op works along,
such as the reduced axis.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Literal

import numpy as np

from workers.cases.edits import EDITS
from workers.model.case import DEFAULT_PROFILE, Variant
from workers.model.dtypes import DTYPES, Array, Dtype
from workers.ops.op import Domain, Op

Role = Literal["elements", "rows", "operand"]
"""Whether the op treats a tensor's elements independently, or its rows, or mixes them all."""

UPSTREAM_EXPONENTS: dict[str, Callable[[Dtype], int]] = {
    "tiny_dy": lambda dtype: max(dtype.min_exponent - 2, -40),
    "huge_dy": lambda dtype: min(math.frexp(dtype.largest)[1] // 2, 30),
}
"""Profiles that scale only the upstream gradients, as a batch mean or loss scaling does."""

_ELEMENTWISE = (DEFAULT_PROFILE, "special", "wide", "edges", "ties", "large", "small")

_FLOAT_ONLY = ("small", "masked", "shifted")

SMALL_INTEGER = 100
BEYOND_FLOATS = (2**24 + 1, 2**31, 2**32 + 1, 2**53 + 1, 2**62 + 1)
"""The first integers that passing through a float or a narrower integer would change."""

Sampler = Callable[[np.random.Generator, tuple[int, ...]], Array]

_DISTRIBUTIONS: dict[str, tuple[str, Callable[..., Array]]] = {
    "normal": ("mean, sd", lambda mean, sd, rng, shape: rng.normal(mean, sd, shape)),
    "uniform": ("low, high", lambda low, high, rng, shape: rng.uniform(low, high, shape)),
    "loguniform": (
        "low, high",
        lambda low, high, rng, shape: np.exp(rng.uniform(np.log(low), np.log(high), shape)),
    ),
    "lognormal": ("mean, sd", lambda mean, sd, rng, shape: rng.lognormal(mean, sd, shape)),
    "exponential": ("scale", lambda scale, rng, shape: rng.exponential(scale, shape)),
    "bernoulli": ("p", lambda p, rng, shape: rng.binomial(1, p, shape)),
    "integers": (
        "low, high",
        lambda low, high, rng, shape: rng.integers(low, high, shape, endpoint=True),
    ),
    "constant": ("value", lambda value, rng, shape: np.full(shape, value)),
}
_CALL = re.compile(r"\s*([A-Za-z]\w*)\s*\((.*)\)\s*")


@dataclass(slots=True)
class FillRequest:
    """The matrix that a profile is asked to fill."""

    rng: np.random.Generator
    shape: tuple[int, int]
    dtype: Dtype
    domain: Domain
    role: Role
    draw: int
    spares_a_row: bool = False
    """Earlier draws left nothing to judge, so special values keep out of the first row."""

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.dtype.largest)[1]

    def normal(self) -> Array:
        return self.rng.standard_normal(self.shape)

    def signs(self, shape: tuple[int, int]) -> Array:
        return self.rng.integers(0, 2, shape) * 2.0 - 1

    def spread(self, levels: list[float]) -> Array:
        """Gives each independent element or row one of the levels, all about equally often."""
        rows, columns = self.shape
        shape = {"elements": (rows, columns), "rows": (rows, 1), "operand": (1, 1)}[self.role]
        turns = np.arange(math.prod(shape)) + self.rng.integers(len(levels))
        chosen: Array = np.array(levels)[self.rng.permutation(turns % len(levels))].reshape(shape)
        return chosen


def _positive(request: FillRequest) -> Array:
    return request.rng.uniform(0.5, 1.5, request.shape)


def _negative(request: FillRequest) -> Array:
    """Negative values, with some rows below every usual substitute for minus infinity."""
    depths = [0.0, 0.0, 200.0, 2e4, 1e10, 1e31] if request.role == "rows" else [0.0]
    reachable = [depth for depth in depths if depth < request.dtype.largest]
    return -np.abs(request.normal()) - 0.01 - request.spread(reachable)


def _wide(request: FillRequest) -> Array:
    """Half from all binades and half near 1; narrower if elements are mixed, lest they overflow."""
    dtype, rng = request.dtype, request.rng
    low, high = dtype.min_exponent - dtype.digits + 1, request.max_exponent
    if request.role != "elements":
        low, high = max(low // 4, -40), min(high // 4, 40)
    exponents = np.where(
        rng.random(request.shape) < 0.5,
        rng.integers(low, high, request.shape),
        rng.integers(max(low, -12), min(high, 8), request.shape),
    )
    return np.ldexp(rng.uniform(1, 2, request.shape) * request.signs(request.shape), exponents)


def _special(request: FillRequest) -> Array:
    dtype, rng, values = request.dtype, request.rng, request.normal()
    finite = [0.0, dtype.largest, dtype.tiny, dtype.smallest_subnormal, dtype.tiny * 0.75, 1.0]
    non_finite = [np.nan, np.nan, np.inf, -np.inf]
    if request.role == "elements":
        pool = np.array([*non_finite * 2, *finite, *np.negative(finite), *request.domain.points])
        chosen = rng.random(request.shape) < 0.6
        chosen[:, [0, -1]] = True
        return np.where(chosen, rng.choice(pool, request.shape), values)
    rows, columns = request.shape
    pool = np.array([*non_finite * 4, *finite[:3], -dtype.largest])
    # One NaN hides every other fault in its row, so most rows get one special value or none.
    if request.role == "rows":
        chosen_rows = np.flatnonzero(rng.random(rows) < 0.85)
    else:
        chosen_rows = rng.choice([0, rows - 1, int(rng.integers(rows))], rng.integers(0, 3))
    if request.spares_a_row:
        chosen_rows = chosen_rows[chosen_rows > 0]
    for share in (1.0, 0.2):
        hit = chosen_rows[rng.random(chosen_rows.size) < share]
        place = rng.choice(4, hit.size)
        anywhere = rng.integers(columns, size=hit.size)
        column = np.where(place == 0, 0, np.where(place == 1, columns - 1, anywhere))
        values[hit, column] = rng.choice(pool, hit.size)
    if request.role == "rows" and rows > 3:
        filled = rng.choice(rows, min(rows // 4, 4), replace=False)
        values[filled] = rng.permutation([-np.inf, 0.0, np.inf, np.nan])[: filled.size, None]
    return values


def _edges(request: FillRequest) -> Array:
    """The domain's special points and ends, their nearest neighbours, and values around them."""
    domain, rng, shape = request.domain, request.rng, request.shape
    points = np.array([0.0, 1.0, -1.0, *domain.points * 2, *(domain.low, domain.high) * 2])
    centres = rng.choice(points[np.abs(points) <= request.dtype.largest], shape)
    neighbours = rng.integers(-3, 4, shape) * 2 * request.dtype.unit * centres
    reach = np.exp2(-rng.uniform(0, request.dtype.digits, shape) * rng.integers(0, 2, shape))
    around = rng.uniform(-1, 1, shape) * reach * np.maximum(np.abs(centres) / 16, 1)
    values: Array = centres + np.choose(
        rng.integers(0, 4, shape), [0.0, neighbours, around, around]
    )
    return values


def _shifted(request: FillRequest) -> Array:
    ratios = [2.0 ** (request.dtype.digits * share) for share in (0.3, 0.42, 0.55, 0.7)]
    return request.normal() + request.spread([*ratios, *np.negative(ratios)])


def _whole(request: FillRequest) -> Array:
    """Small whole numbers, whose sums are exact. None is zero, so that every lost term shows."""
    return request.rng.choice([-3.0, -2.0, -1.0, 1.0, 2.0, 3.0], request.shape)


def _ties(request: FillRequest) -> Array:
    if request.role == "elements":  # The same few in every input, with halves for rounding.
        return request.rng.integers(-5, 6, request.shape) / 2
    values = request.rng.choice([-1.5, 0.0, 0.7, 2.25], request.shape)
    if request.role == "rows" and request.shape[0] > 3:
        values[request.rng.integers(request.shape[0])] = 0.7
    return values


def _masked(request: FillRequest) -> Array:
    """Minus infinity at the start of a row, at its end, or scattered; never the whole row."""
    rng, (rows, columns) = request.rng, request.shape
    if request.role != "rows":
        return request.normal()
    column, spared = np.arange(columns), rng.integers(columns, size=(rows, 1))
    kind = np.arange(rows)[:, None] % 4
    masks = [
        column < spared,
        column < columns - 1,
        column > spared,
        rng.random((rows, columns)) < 0.5,
    ]
    hidden = np.choose(kind, masks) & ((column != spared) | (kind == 1))
    return np.where(hidden, -np.inf, request.normal())


def _large(request: FillRequest) -> Array:
    top = request.max_exponent
    exponents = [3.0, 5.0, 7.0, 10.0, top * 0.2, top * 0.45]
    if request.role != "operand":
        exponents += [top * 0.55, top - 3]
    return request.normal() * request.spread([2.0**e for e in exponents if e <= top - 3])


def _small(request: FillRequest) -> Array:
    """Magnitudes at which an epsilon matters, squares underflow, or values are subnormal."""
    bottom = request.dtype.min_exponent
    exponents = [-4.0, -8.0, -10.0, -13.0, bottom * 0.25]
    if request.role != "operand":
        exponents += [bottom * 0.55, bottom - 2]
    return request.normal() * request.spread([2.0**e for e in exponents if e >= bottom - 2])


def _every_value(request: FillRequest) -> Array:
    """Bit patterns in an order that visits each once, and spreads any run of them evenly."""
    count, bits = math.prod(request.shape), request.dtype.bits
    positions = np.arange(request.draw * count, (request.draw + 1) * count, dtype=np.uint64)
    golden_ratio = np.uint64((0x9E3779B97F4A7C15 >> (64 - 8 * bits.itemsize)) | 1)
    patterns = (positions * golden_ratio).astype(bits).reshape(request.shape)
    return patterns & 1 if request.dtype.kind == "bool" else patterns.view(request.dtype.numpy)


PROFILES: dict[str, Callable[[FillRequest], Array]] = {
    DEFAULT_PROFILE: FillRequest.normal,
    "special": _special,
    "wide": _wide,
    "edges": _edges,
    "ties": _ties,
    "large": _large,
    "small": _small,
    "whole": _whole,
    "ones": lambda request: np.ones(request.shape),
    "positive": _positive,
    "negative": _negative,
    "shifted": _shifted,
    "masked": _masked,
    "saturating": FillRequest.normal,
    "every": lambda request: _every_value(request).astype(np.float64),
    "tiny_dy": FillRequest.normal,
    "huge_dy": FillRequest.normal,
}

_STRUCTURED = tuple(
    name for name in PROFILES if name not in ("edges", "every", *UPSTREAM_EXPONENTS)
)


def profile_names(op: Op) -> list[str]:
    """Every profile that a suite may name for the op."""
    return [*PROFILES, *EDITS, *op.own_profiles]


def profiles_of(op: Op, variant: Variant) -> tuple[str, ...]:
    """The profiles that the op is tried with in this build."""
    profiles = op.profiles
    if profiles is None:
        generic = _ELEMENTWISE if op.parsed.form == "elementwise" else _STRUCTURED
        if op.parsed.form == "dims":
            generic = tuple(name for name in generic if name != "masked")
        generic = tuple(name for name in generic if name not in op.without)
        profiles = (*generic, *(name for name in op.own_profiles if name not in generic))
    kinds = (DTYPES[variant.dtypes[tensor.name]].kind for tensor in op.parsed.inputs)
    if "float" not in kinds and not variant.formats:
        return tuple(name for name in profiles if name not in _FLOAT_ONLY)
    return tuple(name for name in profiles if name != "saturating")


def draw_integers(profile: str, request: FillRequest) -> Array:
    """The integer form of a profile: int64 values inside the dtype's range."""
    rng, shape = request.rng, request.shape
    if profile == "every":
        return _every_value(request).astype(np.int64)
    if request.dtype.kind == "bool":
        return np.ones(shape, np.int64) if profile == "ones" else rng.integers(0, 2, shape)
    limits = np.iinfo(request.dtype.numpy)
    low, high = int(limits.min), int(limits.max)
    small = rng.integers(max(low, -SMALL_INTEGER), SMALL_INTEGER, shape, endpoint=True)
    match profile:
        case "wide":
            anywhere = rng.integers(low, high, shape, endpoint=True)
            return anywhere >> rng.integers(0, limits.bits, shape) * rng.integers(0, 2, shape)
        case "large":
            return rng.integers(low, high, shape, endpoint=True)
        case "saturating":  # Two products of int8's least value overflow 16 bits.
            return np.full(shape, low or high, np.int64)
        case "special" | "edges":
            points = [int(point) for point in request.domain.points if np.isfinite(point)]
            ends = [low, low + 1, high, high - 1, 0, 1, -1, 2, *points]
            ends += [sign * value for value in BEYOND_FLOATS for sign in (1, -1)]
            pool = np.array([value for value in ends if low <= value <= high])
            return np.where(rng.random(shape) < 0.6, rng.choice(pool, shape), small)
        case "positive":
            return rng.integers(1, min(high, 127), shape, endpoint=True)
        case "negative" if low < 0:
            return -np.abs(small) - 1
        case "whole" | "ones" | "ties":
            few = np.trunc(PROFILES[profile](request)).astype(np.int64)
            return few if low < 0 else np.abs(few)
    return small


@lru_cache(maxsize=256)
def parse_distribution(text: str) -> Sampler:
    """Parses a suite's distribution; a bare number is a constant. Raises `ValueError`."""
    found = _CALL.fullmatch(text)
    name, written = (found[1].lower(), found[2]) if found else ("constant", text)
    try:
        parameters, sample = _DISTRIBUTIONS[name]
        numbers = [_number(part) for part in written.split(",")]
    except (KeyError, ValueError):
        known = ", ".join(f"{each}({takes})" for each, (takes, _) in _DISTRIBUTIONS.items())
        raise ValueError(f"`{text}` is not a distribution; there are {known}") from None
    if len(numbers) != len(parameters.split(",")):
        raise ValueError(f"`{text}` should be {name}({parameters})")
    sampler = partial(sample, *numbers)
    try:
        with np.errstate(all="ignore"):
            sampler(np.random.default_rng(0), (1,))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"`{text}` cannot be drawn from: {error}") from None
    return sampler


def _number(text: str) -> int | float:
    """Parses a number. Integers stay integers, since a float cannot hold every int64."""
    if re.fullmatch(r"\s*[+-]?\d+\s*", text) and abs(int(text)) < 2**63:
        return int(text)
    return float(text)
