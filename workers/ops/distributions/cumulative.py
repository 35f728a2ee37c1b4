"""An output whose distribution is given by its CDF."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workers.model.dtypes import Array
from workers.ops.distributions.user_output import UserOutput
from workers.ops.op import RESOLUTION, Ranks, Series, Violation

EXACT_COUNTS = 2.0**24
"""Beyond this, the CDFs of neighbouring integers may round to the same number."""


@dataclass
class Cumulative(UserOutput):
    cdf: Callable[[Array], Array]
    """Maps a flat output to P(Y ≤ y) of each element."""

    @cached_property
    def _is_valid(self) -> Array:
        """Marks the elements whose parameters are numbers, and whose draws fit their dtype."""
        dtype, size = self.values.dtypes[self.output], math.prod(self.shape)
        low, high = -1.0, 1.0
        if dtype.kind == "int":
            low, high = np.iinfo(dtype.numpy).min - 1.0, float(np.iinfo(dtype.numpy).max)
        elif dtype.kind == "float":
            high = min(dtype.largest, self.values.compute.largest) / 2
            low = -high
        inside = self.cdf(np.full(size, high)) - self.cdf(np.full(size, low))
        valid: Array = np.abs(inside - 1) < RESOLUTION**2
        for each in self.inputs.values() if self.is_elementwise else ():
            valid &= np.abs(each) < self.values.compute.largest / 2
        return valid

    @property
    def is_defined(self) -> bool:
        return bool(self._is_valid.all())

    def judged(self, size: int) -> int:
        return int(self._is_valid.sum())

    def violations(self, y: Array) -> Iterator[Violation]:
        valid = self._is_valid
        yield "impossible", valid & ~np.isfinite(y), "finite"
        if self.values.dtypes[self.output].kind == "float":
            below, upto = self._around(y, self.rounding(np.abs(y) + self.input_size + 1))
            outside = (upto <= 0) | (below >= 1)
        else:
            below, upto = self.cdf(y - 1), self.cdf(y)
            outside = (upto <= 0) | (below >= 1) | ((upto == below) & (np.abs(y) < EXACT_COUNTS))
        yield "impossible", valid & outside, "a value that the distribution has"

    def series(self, y: Array) -> Iterator[Series]:
        if self.values.dtypes[self.output].kind == "float":
            slack = self.rounding(y)
            (below, upto), (far_below, far_upto) = (self._around(y, slack * n) for n in (1, 2))
            # A step of the CDF is a value with a chance of its own, whose rank is uniform in it.
            rounded = (far_below != below) | (far_upto != upto)
            if self.is_elementwise:  # Cancellation can move a draw off a step that it belongs to.
                wide_below, wide_upto = self._around(y, slack + self.rounding(self.input_size))
                missed = upto == below
                below, upto = np.where(missed, wide_below, below), np.where(missed, wide_upto, upto)
        else:
            rounded = np.abs(y) * self.values.compute.unit >= 1
            slack = np.where(rounded, 4 * self.values.compute.unit * np.abs(y), 0)
            below, upto = self.cdf(y - slack - 1), self.cdf(y + slack)
        at = self.tested
        ranks = Ranks(below[at], upto[at], rounded[at])
        is_open = ~self._is_valid[at] | np.isnan(ranks.below + ranks.upto)
        yield Series(ranks.unjudged_at(is_open), *self.parameter, places=at)

    def _around(self, y: Array, slack: Array) -> tuple[Array, Array]:
        return self.cdf(y - slack), self.cdf(y + slack)
