"""An index drawn from each row of weights, of which a cut-off may keep only the heaviest.

Ties and rounding leave some indices at a cut-off open. A draw of one is possible and counts for
nothing. The other draws follow the weights that are surely kept, whatever became of the open ones.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workers.model.case import Inputs, Shape
from workers.model.dtypes import Array
from workers.ops.bounds import storage
from workers.ops.op import Draw, OutputDistribution, Ranks, Series, Values, Violation

ROUNDINGS = 8
"""How often a right kernel may round a chance before it sums them."""
LONG_TAIL = "long_tail"
LOST_WEIGHT = 2.0**-24 * (1 - 2.0**-8)
"""Nearly the most that a float32 sum at 1 can lose whole, which makes a short sum likeliest."""

CASES: list[tuple[Shape, Inputs]] = [
    (Shape((2**15, 11)), "single"),
    (Shape((2**10, 2**10)), LONG_TAIL),
]
"""Rows enough for the tests of fit, and the case that is searched for a rare impossible draw."""


@dataclass(frozen=True)
class Cut:
    """Which indices of each row a cut-off keeps."""

    surely: Array
    possibly: Array
    words: str


@dataclass
class Categorical(OutputDistribution):
    """Each row of `weights` has one draw in the output, or several that are independent."""

    values: Values
    weights: Array
    """A matrix, whose rows need not add up to 1."""
    error: Array | float
    """The relative error that rounding may give a row's chances."""
    source: str | None = None
    """The input with a number for each weight, which messages show."""
    cut: Cut | None = None
    stray: Array | float = 0.0
    """The share of a row's draws that may go to any index with a weight."""
    output: str = "y"

    @cached_property
    def _is_valid(self) -> Array:
        total, compute = self.weights.sum(1), self.values.compute
        in_range = (total >= compute.tiny / compute.unit) & (total < compute.largest / 2)
        valid: Array = in_range & (self.weights >= 0).all(1)
        return valid

    @property
    def is_defined(self) -> bool:
        return bool(self._is_valid.all())

    def judged(self, size: int) -> int:
        return size * int(self._is_valid.sum()) // self._is_valid.size

    def violations(self, y: Array) -> Iterator[Violation]:
        count, valid = self.weights.shape[1], self._is_valid[:, None]
        drawn = y.reshape(valid.size, -1)
        is_index = (drawn >= 0) & (drawn < count) & (drawn == np.floor(drawn))
        yield "not_an_index", valid & ~is_index, f"an index from 0 to {count - 1}"
        if count:
            weight = self._chosen(self.weights, y)
            yield "impossible", valid & (weight == 0), "an index whose chance is not 0"
        if count and self.cut:
            yield "cut_off", valid & ~self._chosen(self.cut.possibly, y), self.cut.words

    def series(self, y: Array) -> Iterator[Series]:
        if not self._is_valid.any():
            return
        kept = np.where(self.cut.surely, self.weights, 0) if self.cut else self.weights
        chances = kept / kept.sum(1, keepdims=True)
        own = self._chosen(chances, y)
        is_open = ~(self._is_valid[:, None] & (own > 0))
        top = np.broadcast_to(np.nan_to_num(chances.max(1, keepdims=True)), own.shape).reshape(-1)
        error = np.minimum(np.reshape(self.error, (-1, 1)), 1)
        lost = self.weights.shape[1] * self.values.compute.unit + np.reshape(self.stray, (-1, 1))
        summing = lost * self.weights.sum(1, keepdims=True) / kept.sum(1, keepdims=True)

        def ranked(below: Array, upto: Array, order: str) -> Series:
            blur = np.where(is_open, 0, 2 * error * np.minimum(upto, 1 - below) + summing)
            below, upto = np.where(is_open, 0, below), np.where(is_open, 1, upto)
            ranks = Ranks(below.reshape(-1), upto.reshape(-1), blur=blur.reshape(-1))
            return Series(ranks, "the row's top chance", top, f"draws, {order},")

        upto = self._chosen(chances.cumsum(1), y)
        yield ranked(upto - own, upto, "ranked by index")
        # A wrong temperature or cut-off leaves the indices of shuffled weights as they were.
        rows, level = chances[:, None, :], own[:, :, None]
        below, upto = ((rows * compare(rows, level)).sum(2) for compare in (np.less, np.less_equal))
        yield ranked(below, upto, "ranked by chance")

    def parameters(self, at: int, drawn: float) -> dict[str, float]:
        rows, count = self.weights.shape
        known = vars(self.values)
        if not self.source or drawn not in range(count):
            return {}
        source = known[self.source]
        row = at * rows // math.prod(self.values.shapes[self.output])
        place = ", ".join(map(str, np.unravel_index(row * count + int(drawn), source.shape)))
        own = {
            name: known[name][row]
            for name in self.values.dtypes
            if name in known and known[name].shape == (rows,) == source.shape[:1]
        }
        return {f"{self.source}[{place}]": source.reshape(rows, count)[row, int(drawn)]} | own

    def _chosen(self, matrix: Array, y: Array) -> Array:
        """The drawn element of each row. What is no index takes the nearest one."""
        index = np.nan_to_num(y).clip(0, matrix.shape[1] - 1).astype(np.intp)
        return np.take_along_axis(matrix, index.reshape(matrix.shape[0], -1), 1)


def rounding_error(v: Values) -> float:
    """The relative error of a chance that is rescaled, and perhaps stored once."""
    return storage(v).unit + ROUNDINGS * v.compute.unit


def heaviest(weights: Array, least: Array, most: Array, words: str) -> Cut:
    """Keeps from `least` to `most` of each row's heaviest. Any or all of a tie may stay."""
    ordered = np.pad(-np.sort(-weights, axis=1), ((0, 0), (0, 1)))

    def at(place: Array) -> Array:
        return np.take_along_axis(ordered, place.clip(0, weights.shape[1])[:, None], 1)

    return Cut(weights > at(least), weights >= at(most - 1), words)


Weights = Callable[[Draw, int, int], Array]
"""Generates rows of weights, each with one above 0, for a number of rows and of columns."""


def _smooth(draw: Draw, rows: int, k: int) -> Array:
    """The softmax of normal logits, from nearly flat to nearly certain."""
    logits = draw.rng.standard_normal((rows, k)) * draw.rng.choice([0.3, 1, 1, 2, 4], (rows, 1))
    weights: Array = np.exp(logits - logits.max(1, keepdims=True))
    return weights


def _holes(draw: Draw, rows: int, k: int) -> Array:
    """Zeros at the start of a row, at its end, scattered, or everywhere but in one place."""
    column, spared = np.arange(k), draw.rng.integers(k, size=(rows, 1))
    masks = [column < spared, column > spared, draw.rng.random((rows, k)) < 0.5, column >= 0]
    hidden = np.choose(draw.rng.integers(4, size=(rows, 1)), masks) & (column != spared)
    return np.where(hidden, 0, draw.rng.uniform(0.1, 1, (rows, k)))


def _long_tail(draw: Draw, rows: int, k: int) -> Array:
    """One heavy weight and many that a running sum loses, between zeros that a fallback takes."""
    weights = np.full((rows, k), LOST_WEIGHT)
    weights[:, [0, -1]] = 0
    weights[:, int(k > 2)] = 1
    return weights


WEIGHTS: Mapping[str, Weights] = {
    "normal": _smooth,
    "single": lambda draw, rows, k: np.tile(draw.rng.uniform(0.2, 1, k) ** 3, (rows, 1)),
    "ties": lambda draw, rows, k: draw.rng.choice([0.125, 0.25, 0.5, 1], (rows, k)),
    "ones": lambda draw, rows, k: np.ones((rows, k)),
    "holes": _holes,
    LONG_TAIL: _long_tail,
}


def draw_weights(draw: Draw, name: str, make: Weights) -> Array:
    """Fills the input `name`, whose last axis has the weights."""
    *leading, k = shape = draw.shapes[name]
    return make(draw, math.prod(leading), k).reshape(shape) if 0 not in shape else np.ones(shape)
