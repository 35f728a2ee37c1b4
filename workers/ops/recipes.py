"""Input profiles for structured ops, beyond those that every op gets."""

from collections.abc import Callable, Mapping

import numpy as np

from workers.model.dtypes import Array
from workers.ops.op import Domain, Draw

SPARSE_TERMS = 1000
BALANCED_FROM = 1000
NO_MASKS = ("masked",)
"""For ops that a −inf in every row would leave with nothing to show."""

Recipe = Callable[[Draw], Mapping[str, Array]]
Rows = Callable[[Draw, int, int], Array]
"""Makes a matrix of this many rows and columns."""


def along_rows(make: Rows, name: str = "x") -> Recipe:
    """A recipe for `x[m,k]` or `x[m,k,n]`, whose rows run along k."""

    def recipe(draw: Draw) -> Mapping[str, Array]:
        m, k, *inner = shape = draw.shapes[name]
        if 0 in shape:
            return {}
        rows = make(draw, m * int(np.prod(inner)), k)
        return {name: np.moveaxis(rows.reshape(m, *inner, k), -1, 1)}

    return recipe


def spike_columns(draw: Draw, rows: int, k: int) -> Array:
    """One column for each row: the last, the first, those beside a power of two, then any."""
    edge = 1 << max(k - 1, 1).bit_length() - 1
    columns = draw.rng.integers(k, size=rows)
    usual = [k - 1, 0, min(edge, k - 1), edge - 1][:rows]
    columns[: len(usual)] = usual
    return columns


def _spikes(draw: Draw, rows: int, k: int) -> Array:
    """One element outweighs the rest of its row, so that losing it shows at any length."""
    values = draw.rng.standard_normal((rows, k))
    values[np.arange(rows), spike_columns(draw, rows, k)] = 8 + k**0.5
    return values


def _sparse(draw: Draw, rows: int, k: int) -> Array:
    """Mostly zeros, which add exactly, so that the bound of a long row stays tight."""
    values: Array = draw.rng.choice([-1.0, 1.0], (rows, k))
    values[draw.rng.random((rows, k)) >= SPARSE_TERMS / k] = 0
    values[np.arange(rows), spike_columns(draw, rows, k)] = 2
    return values


def cancelling_pairs(draw: Draw, k: int) -> tuple[Array, Array]:
    """Two sets of positions that together leave out only a few of the k."""
    pairs = max(k // 2 - 2, 0) if k > BALANCED_FROM else 0
    order = draw.rng.permutation(k)
    return order[:pairs], order[pairs : 2 * pairs]


def whole_numbers(draw: Draw, shape: tuple[int, ...], name: str) -> Array:
    """None is zero, so that every lost term shows."""
    sizes = draw.rng.integers(1, 4, shape)
    return (
        sizes
        if draw.dtypes[name].name == "uint8"
        else sizes * (draw.rng.integers(0, 2, shape) * 2 - 1)
    )


def _balanced(draw: Draw, rows: int, k: int) -> Array:
    """Long rows cancel but for a few terms, so that one lost term shows in any output dtype."""
    values, (first, second) = whole_numbers(draw, (rows, k), "x"), cancelling_pairs(draw, k)
    values[::2, second] = -values[::2, first]
    return values


def _flat(draw: Draw, rows: int, k: int) -> Array:
    """All but constant: the only rows whose mean dwarfs their spread in a 16-bit type."""
    levels = draw.rng.uniform(1, 2, (rows, 1)) * 2.0 ** draw.rng.integers(0, 10, (rows, 1))
    steps = draw.rng.random((rows, k)) < 2 / k
    values: Array = levels * (1 + steps * max(2 * draw.dtypes["x"].unit, 2.0**-11))
    return values


def _rising(draw: Draw, rows: int, k: int) -> Array:
    """Every element is a new maximum, or in odd rows a new minimum."""
    values = np.sort(draw.rng.standard_normal((rows, k)) * 4, axis=1)
    values[1::2] *= -1
    return values


def _alike(draw: Draw) -> Mapping[str, Array]:
    """Rows that nearly repeat, upstream too, so that a sum over rows has terms of one sign."""
    rng, shape = draw.rng, draw.shapes["x"]
    return {
        name: rng.standard_normal(shape[-1]) * rng.uniform(0.9, 1.1, shape) for name in ("x", "dy")
    }


def spikes(name: str) -> dict[str, Recipe]:
    return {"spikes": along_rows(_spikes, name)}


def _near_one(draw: Draw, rows: int, k: int) -> Array:
    """Factors of either sign whose product stays in range at any length."""
    sizes = np.exp(draw.rng.standard_normal((rows, k)) * min(0.5, 16 / k))
    return np.where(draw.rng.random((rows, k)) < 0.5, sizes, -sizes)


def _signs(draw: Draw, rows: int, k: int) -> Array:
    """Whole factors, of which only a few in a row are not ±1."""
    sizes = np.where(draw.rng.random((rows, k)) < 3 / k, 2.0, 1.0)
    return np.where(draw.rng.random((rows, k)) < 0.5, sizes, -sizes)


def _factors(draw: Draw, rows: int, k: int) -> Array:
    if draw.dtypes["x"].kind == "float":
        return _near_one(draw, rows, k)
    return draw.rng.integers(-4, 4, (rows, k)) * 2 + 1  # Even factors would wrap to 0.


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


SPIKES = spikes("x")
SPARSE = {"sparse": along_rows(_sparse)}
BALANCED = {"whole": along_rows(_balanced)}
ZEROS = {"zeros": along_rows(lambda draw, rows, k: np.zeros((rows, k)))}
FLAT = {"flat": along_rows(_flat)}
ALIKE = {"alike": _alike}
RISING = {"rising": along_rows(_rising)}
FACTORS = {"normal": along_rows(_factors), "whole": along_rows(_signs)}
