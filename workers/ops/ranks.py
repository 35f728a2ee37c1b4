"""The probability integral transform, which lets one set of tests serve every sampler."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workers.model.dtypes import Array

RESOLUTION = 2.0**-20
"""By how much any probability may be off: samplers start from uniform numbers of about 24 bits."""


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
