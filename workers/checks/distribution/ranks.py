"""Turns the draws of any distribution into uniform ones, so that one set of tests serves all."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workers.dtypes import Array

RESOLUTION = 2.0**-20
"""By how much any probability may be off: samplers start from uniform numbers of about 24 bits."""
SCORE_LIMIT = 5.0
"""Ranks further out than this many standard deviations are below the resolution."""


@dataclass
class Ranks:
    """Where each draw stands in its own element's distribution."""

    below: Array
    """The chance of a smaller draw."""
    upto: Array
    """The chance of a draw that is no larger."""
    rounded: Array | bool = False
    """The draw was rounded, so its rank lies somewhere between the two, but not at random."""

    def leaving_open(self, is_open: Array) -> "Ranks":
        """An element with no distribution gets a random rank, which favours no verdict."""
        if not is_open.any():
            return self
        below, upto = np.where(is_open, 0, self.below), np.where(is_open, 1, self.upto)
        return Ranks(below, upto, self.rounded & ~is_open)

    @cached_property
    def chance(self) -> Array:
        """At most this is the chance that a fresh draw is the same."""
        chance: Array = np.minimum(self.upto - self.below + RESOLUTION, 1)
        return chance


@dataclass
class Scores:
    """Ranks as standard normal numbers. For a right sampler they are independent."""

    low: Array
    high: Array
    """The same array as `low`, unless some draws were rounded."""

    @classmethod
    def of(cls, ranks: Ranks, rng: np.random.Generator) -> "Scores":
        # A random point within each step of a discrete distribution makes it exactly uniform.
        point = ranks.below + rng.random(ranks.below.size) * (ranks.upto - ranks.below)
        if not np.any(ranks.rounded):
            scores = to_score(point)
            return cls(scores, scores)
        ends = (np.where(ranks.rounded, end, point) for end in (ranks.below, ranks.upto))
        return cls(*map(to_score, ends))


def to_score(ranks: Array) -> Array:
    from scipy.special import ndtri  # Slow to import, and most runs do without it.

    scores: Array = np.clip(ndtri(np.clip(ranks, 0, 1)), -SCORE_LIMIT, SCORE_LIMIT)
    return scores
