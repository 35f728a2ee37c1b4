"""An output whose distribution is known only from a reference that draws.

A right kernel's draw and the reference's draws for the same inputs are exchangeable, so its rank
among them is uniform, however few they are. That holds for any number computed from a draw, too.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workers.model.dtypes import Array
from workers.ops.distributions.user_output import UserOutput
from workers.ops.op import Ranks, Series, Violation

SURE_FROM = 2**12
"""So many finite draws of the reference, none of them vast, rule out NaN and infinity."""
PROBES = 64
"""The draws that must all avoid an index before its chance is taken to be 0."""
LIGHTEST = {0.0: 2.0**-100, -math.inf: -70.0}
"""What a row of weights, and one of logits, holds for no chance and for a minute one."""


@dataclass
class Drawn(UserOutput):
    draws: Array
    """The reference's draws: a flat output in each row."""
    is_valid: Array
    """Marks the flat elements whose inputs the reference was given unchanged."""
    redraw: Callable[[Mapping[str, Array], int], Array]
    """One more flat draw, with some inputs replaced and by a seed."""
    source: str | None
    """The input whose last axis the output may be an index of, by the signature."""

    @property
    def is_defined(self) -> bool:
        return bool(self.is_valid.all()) and not (self._no_chance and not self._live.all())

    def judged(self, size: int) -> int:
        return int(self.is_valid.sum())

    def violations(self, y: Array) -> Iterator[Violation]:
        limit = self.values.dtypes[self.output].largest ** 0.25
        if limit and self.draws.size >= SURE_FROM and np.abs(self.draws).max() < limit:
            yield "impossible", self.is_valid & ~np.isfinite(y), "finite"
        if self._no_chance:
            valid, count = self.is_valid & self._live, self._rows.shape[1]
            yield "not_an_index", valid & ((y < 0) | (y >= count)), f"an index below {count}"
            (nothing,) = self._no_chance
            required = f"an index where {self.source} is not {nothing:g}"
            yield "impossible", valid & (self._chosen(y) == nothing), required

    def series(self, y: Array) -> Iterator[Series]:
        at, draws = self.tested, self.draws
        is_open = ~self.is_valid[at]
        if self._no_chance:
            is_open |= ~self._live[at]
        of = f"draws of {self.output}"
        slack = self.rounding(y)
        if self.is_elementwise and all((x == x[0]).all() for x in self.inputs.values()):
            ranks = _pooled(y, draws, slack, slack + self.rounding(self.input_size))
        else:
            wide = slack + self.rounding(self.input_size)
            ranks = _ranks(y[at], draws[:, at], slack[at], wide[at])
        yield Series(ranks.unjudged_at(is_open), *self.parameter, of, at)
        if self.source and self._rows.size:
            chosen = self._chosen(y)[at], np.stack([self._chosen(each)[at] for each in draws])
            ranks = _ranks(*chosen).unjudged_at(is_open)
            yield Series(ranks, *self.parameter, f"{of}, ranked by {self.source},")
        if y.size > self.rows:
            ranks = _ranks(self._likeness(y), np.stack([self._likeness(e) for e in draws[1:]]))
            what = f"rows of {self.output}, ranked by how alike neighbours are,"
            yield Series(ranks.unjudged_at(is_open), *self.parameter, what)

    def _likeness(self, y: Array) -> Array:
        """How often a row's neighbours differ alike from one more draw of the reference.

        They do so in sign, in size, or in differing at all, so that no sign of an input hides it.
        """
        pivot = self.draws[0]
        slack = self.rounding(np.abs(pivot) + self.input_size)
        by_value, by_size = (
            np.where(np.abs(gap) > slack, np.sign(gap), 0).reshape(self.rows, -1)
            for gap in (y - pivot, np.abs(y) - np.abs(pivot))
        )
        sides = (by_value, by_size, 2 * np.abs(by_value) - 1)
        return np.asarray(sum((each[:, 1:] * each[:, :-1]).sum(1) for each in sides))

    def parameters(self, at: int, drawn: float) -> dict[str, float]:
        if not self._no_chance or drawn not in range(self._rows.shape[1]):
            return super().parameters(at, drawn)
        row = at * len(self._rows) // self.is_valid.size
        return {f"{self.source}[{row}, {int(drawn)}]": self._rows[row, int(drawn)]}

    @cached_property
    def _rows(self) -> Array:
        array = self.inputs[self.source or ""]
        return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])

    def _chosen(self, y: Array) -> Array:
        index = y.clip(0, self._rows.shape[1] - 1).astype(np.intp).reshape(len(self._rows), -1)
        return np.take_along_axis(self._rows, index, 1).reshape(-1).astype(np.float64)

    @cached_property
    def _live(self) -> Array:
        """Marks the flat elements whose row has an index with a chance."""
        live = (self._rows > self._no_chance[0]).any(1)
        return np.repeat(live, self.is_valid.size // live.size)

    @cached_property
    def _no_chance(self) -> tuple[float, ...]:
        """The value, if any, that rules an index out: even a minute weight always beats it.

        No number of draws could tell a chance of 0 from one in a million, and this probe does.
        """
        if not self.source or self._rows.size == 0:
            return ()
        rows, count = self._rows.shape
        least = float(np.fmin.reduce(self._rows, None))
        if least not in LIGHTEST:
            return ()
        rng = np.random.default_rng(0)
        for seed in range(-(-PROBES // rows)):
            spared = rng.integers(count, size=(rows, 1))
            probe = np.where(np.arange(count) == spared, LIGHTEST[least], least)
            drawn = self.redraw({self.source: probe.reshape(self.inputs[self.source].shape)}, seed)
            if (drawn.reshape(rows, -1) != spared).any():
                return ()
        return (least,)


def _ordered(values: Array) -> Array:
    """NaN counts as the largest number, and so as equal to itself."""
    return np.where(np.isnan(values), math.inf, values)


def _ranks(y: Array, draws: Array, slack: Array | float = 0.0, wide: Array | float = 0.0) -> Ranks:
    """Ranks each of `y` in its column. `wide` is the slack where single values have a chance."""
    y, draws = _ordered(y), np.sort(_ordered(draws), axis=0)
    has_steps = (draws[1:] == draws[:-1]).any(0)
    slack = np.where(has_steps, wide, slack)
    less, upto = (draws < y - slack).sum(0), (draws <= y + slack).sum(0)
    column = np.arange(y.size)
    is_tie = has_steps & (draws[less.clip(max=len(draws) - 1), column] == draws[upto - 1, column])
    return _among(less, upto - less, len(draws) + 1, is_tie | (slack == 0))


def _pooled(y: Array, draws: Array, slack: Array, wide: Array) -> Ranks:
    """Where all elements have the same inputs, each is ranked among all, which shows the tails."""
    y, reference = _ordered(y), np.sort(_ordered(draws), axis=None)
    has_steps = (reference[1:] == reference[:-1]).mean() > 0.5
    slack = wide if has_steps else slack
    (less, upto), (own_less, own_upto) = (
        (np.searchsorted(pool, y - slack), np.searchsorted(pool, y + slack, "right"))
        for pool in (reference, np.sort(y))
    )
    is_tie = has_steps & (reference[less.clip(max=reference.size - 1)] == reference[upto - 1])
    near = upto - less + own_upto - own_less - 1
    return _among(less + own_less, near, reference.size + y.size, is_tie | (slack == 0))


def _among(less: Array, near: Array, count: int, is_tie: Array) -> Ranks:
    """A draw is anywhere among those that it ties with. Its place among near ones is open."""
    blur = np.where(is_tie, 0, near / 2)
    return Ranks((less + blur) / count, (less + near + 1 - blur) / count, blur=blur / count)
