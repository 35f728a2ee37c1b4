"""Input profiles and extra cases that ops add to the ones that every op gets."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from workers.model.case import Inputs, Scalar, Shape
from workers.model.dtypes import Array
from workers.ops.op import Domain, Draw, ProfileFunction

SPARSE_TERMS = 1000
BALANCED_FROM = 1000
NO_MASKS = ("masked",)
"""`Op.without` for ops of which a −inf in every row would test little."""

Rows = Callable[[Draw, int, int], Array]
"""Generates a matrix with the given numbers of rows and columns."""


def along_rows(make: Rows, name: str = "x") -> ProfileFunction:
    """Turns a matrix generator into a profile for `x[m,k]` or `x[m,k,n]`, with rows along k."""

    def profile(draw: Draw) -> Mapping[str, Array]:
        m, k, *inner = shape = draw.shapes[name]
        if 0 in shape:
            return {}
        rows = make(draw, m * int(np.prod(inner)), k)
        return {name: np.moveaxis(rows.reshape(m, *inner, k), -1, 1)}

    return profile


def spike_columns(draw: Draw, rows: int, k: int) -> Array:
    """Picks a column for each row: the last, the first, two at a power of two, then any."""
    edge = 1 << max(k - 1, 1).bit_length() - 1
    columns = draw.rng.integers(k, size=rows)
    usual = [k - 1, 0, min(edge, k - 1), edge - 1][:rows]
    columns[: len(usual)] = usual
    return columns


def _spikes(draw: Draw, rows: int, k: int) -> Array:
    """Rows in which one element outweighs the rest, so that dropping it shows at any length."""
    values = draw.rng.standard_normal((rows, k))
    values[np.arange(rows), spike_columns(draw, rows, k)] = 8 + k**0.5
    return values


def _sparse(draw: Draw, rows: int, k: int) -> Array:
    """Rows of mostly zeros, which add exactly, so that the bound of a long row stays tight."""
    values: Array = draw.rng.choice([-1.0, 1.0], (rows, k))
    values[draw.rng.random((rows, k)) >= SPARSE_TERMS / k] = 0
    values[np.arange(rows), spike_columns(draw, rows, k)] = 2
    return values


def cancelling_pairs(draw: Draw, k: int) -> tuple[Array, Array]:
    """Pairs up all but a few of k positions at random. A short row gets no pairs."""
    pairs = max(k // 2 - 2, 0) if k > BALANCED_FROM else 0
    order = draw.rng.permutation(k)
    return order[:pairs], order[pairs : 2 * pairs]


def whole_numbers(draw: Draw, shape: tuple[int, ...], name: str) -> Array:
    """Small whole numbers, which add exactly. None is zero, so every dropped term shows."""
    sizes = draw.rng.integers(1, 4, shape)
    if draw.dtypes[name].name.startswith("uint"):
        return sizes
    return sizes * (draw.rng.integers(0, 2, shape) * 2 - 1)


def _balanced(draw: Draw, rows: int, k: int) -> Array:
    """Long rows that cancel but for a few terms, so a dropped term shows in any output dtype."""
    values, (first, second) = whole_numbers(draw, (rows, k), "x"), cancelling_pairs(draw, k)
    values[::2, second] = -values[::2, first]
    return values


def _flat(draw: Draw, rows: int, k: int) -> Array:
    """Nearly constant rows: in a 16-bit type, the only ones whose mean dwarfs their spread."""
    levels = draw.rng.uniform(1, 2, (rows, 1)) * 2.0 ** draw.rng.integers(0, 10, (rows, 1))
    steps = draw.rng.random((rows, k)) < 2 / k
    return levels * (1 + steps * max(2 * draw.dtypes["x"].unit, 2.0**-11))


def _rising(draw: Draw, rows: int, k: int) -> Array:
    """Sorted rows, so that a running maximum (in odd rows, minimum) changes at every element."""
    values = np.sort(draw.rng.standard_normal((rows, k)) * 4, axis=1)
    values[1::2] *= -1
    return values


def _alike(draw: Draw) -> Mapping[str, Array]:
    """Rows that nearly repeat, upstream too, so that a sum over rows has terms of one sign."""
    rng, shape = draw.rng, draw.shapes["x"]
    return {
        name: rng.standard_normal(shape[-1]) * rng.uniform(0.9, 1.1, shape) for name in ("x", "dy")
    }


def confident_rows(draw: Draw, name: str) -> tuple[Array, tuple[Array, Array]]:
    """Logits with spikes, and the places of every other one, which the caller should label.

    The other classes of those rows share a probability of 10⁻¹ to 10⁻⁴, as in a trained model.
    """
    m, k = draw.shapes[name]
    if not m or not k:
        return np.zeros((m, k)), (np.zeros(0, int), np.zeros(0, int))
    logits, rows = _spikes(draw, m, k), np.arange(1, m, 2)
    at = rows, logits[rows].argmax(1)
    logits[at] = np.log(k) + draw.rng.uniform(3, 9, rows.size)
    return logits, at


def _signs(draw: Draw, rows: int, k: int) -> Array:
    """Factors that are ±1, but for a few ±2 in each row, so that their product is exact."""
    sizes = np.where(draw.rng.random((rows, k)) < 3 / k, 2.0, 1.0)
    return np.where(draw.rng.random((rows, k)) < 0.5, sizes, -sizes)


def _factors(draw: Draw, rows: int, k: int) -> Array:
    """Factors of either sign near 1, so that their product stays in range at any length."""
    if draw.dtypes["x"].kind != "float":
        return draw.rng.integers(-4, 4, (rows, k)) * 2 + 1  # Even factors would wrap to 0.
    sizes = np.exp(draw.rng.standard_normal((rows, k)) * min(0.5, 16 / k))
    return np.where(draw.rng.random((rows, k)) < 0.5, sizes, -sizes)


def among(**choices: tuple[float, ...]) -> ProfileFunction:
    """A profile that draws each named input from its list of values."""
    return lambda draw: {
        name: draw.rng.choice(np.array(values, float), draw.shapes[name])
        for name, values in choices.items()
    }


def draw_indices(draw: Draw, name: str, dim: str) -> Array:
    """Indices below `dim`, with both ends among them. Under `ties` and `ones` most are equal."""
    limit, shape = draw.dims[dim], draw.shapes[name]
    share = {"ties": 0.9, "ones": 1.0}.get(draw.profile, 0.25)
    ends = draw.rng.choice([0, limit - 1], shape)
    chosen = np.where(draw.rng.random(shape) < share, ends, draw.rng.integers(0, limit, shape))
    chosen.flat[-1:] = limit - 1
    return chosen


def indices(name: str, dim: str) -> Domain:
    return Domain(low=0, make=lambda draw: draw_indices(draw, name, dim))


SPIKES = {"spikes": along_rows(_spikes)}
SPARSE = {"sparse": along_rows(_sparse)}
BALANCED = {"whole": along_rows(_balanced)}
ZEROS = {"zeros": along_rows(lambda draw, rows, k: np.zeros((rows, k)))}
FLAT = {"flat": along_rows(_flat)}
ALIKE = {"alike": _alike}
RISING = {"rising": along_rows(_rising)}
FACTORS = {"normal": along_rows(_factors), "whole": along_rows(_signs)}


ExtraCases = list[tuple[Shape, Inputs]]


def long_rows(*profiles: str) -> ExtraCases:
    """Cases with long rows, where the worst-case bound is loose but for such profiles."""
    return [(Shape(sizes), profile) for sizes in ((6, 4_099), (4, 66_001)) for profile in profiles]


def split_rows(*profiles: str) -> ExtraCases:
    """Cases for the path that a kernel takes when a row outgrows its registers or scratch."""
    return [(Shape((6, 8_201)), profile) for profile in ("special", *profiles)]


def varied(
    base: Sequence[int],
    sizes: Sequence[int],
    profiles: Sequence[str] = ("normal",),
    positions: Sequence[int] | None = None,
    **attrs: Scalar,
) -> ExtraCases:
    """Cases in which each dim of `base`, or each of `positions`, takes each size in turn."""
    return [
        (Shape((*base[:position], size, *base[position + 1 :]), attrs=attrs), profile)
        for position in positions or range(len(base))
        for size in sizes
        for profile in profiles
    ]


MANY_ALIKE_ROWS: ExtraCases = [(Shape(sizes), "alike") for sizes in ((4_099, 8), (1_100, 37))]
SOFTMAX_CASES = long_rows("spikes") + split_rows("masked", "large", "negative")
SOFTMAX_CASES += [(Shape((1, 100_003)), "zeros")]
