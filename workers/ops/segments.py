"""Inputs that cut rows into segments: sequences of a batch, or the tokens of each expert."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from workers.model.dtypes import Array
from workers.ops.op import Domain, Draw


def cuts(rng: np.random.Generator, rows: int, segments: int) -> Array:
    """Offsets of segments of unequal lengths, some of them empty."""
    count = segments - 1
    inner = rng.integers(0, rows + 1, count)
    inner = np.where(rng.random(count) < 0.3, rng.choice([0, rows, *inner[:1]], count), inner)
    return np.sort(np.concatenate([[0, rows], inner]))


def offsets_of(rows: str, segments: str) -> Domain:
    """The domain of offsets that cut one dim into as many segments as another says."""
    return Domain(
        low=0, make=lambda draw: cuts(draw.rng, draw.dims[rows], draw.dims[segments]), ordered=True
    )


def segment_of_row(offsets: Array) -> Array:
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def restarted(draw: Draw) -> Draw:
    """A draw that gives the same numbers whenever it is taken within one case."""
    stream = draw.rng.bit_generator.state["state"]["inc"]  # Seeded, and never advanced.
    return replace(draw, rng=np.random.default_rng(stream))


def made_together(make: Callable[[Draw], Mapping[str, Array]], *names: str) -> dict[str, Domain]:
    """The domains of inputs that must agree with each other, as a page table and its lengths."""

    def one(name: str, draw: Draw) -> Array:
        return make(restarted(draw))[name]

    return {name: Domain(low=0, make=partial(one, name), ordered=True) for name in names}
