"""What the distributions of users' ops share: which draws are judged, and how finely."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workers.model.dtypes import Array
from workers.ops.bounds import finite_abs, storage
from workers.ops.op import Op, OutputDistribution, Values

ROUNDINGS = 16
"""The error of a float draw in unit roundoffs of the compute type, besides its own rounding."""
BLOCK = 256
"""So many rows in a run are tested at the same column, so that a shared draw shows."""


@dataclass
class UserOutput(OutputDistribution):
    """An output of which only elements, or only rows, are known to be independent."""

    op: Op
    values: Values
    output: str
    shape: Sequence[int]

    @property
    def is_elementwise(self) -> bool:
        return self.op.parsed.form == "elementwise"

    @cached_property
    def inputs(self) -> dict[str, Array]:
        return {t.name: getattr(self.values, t.name) for t in self.op.parsed.inputs}

    @cached_property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @cached_property
    def tested(self) -> Array:
        """The flat place of one element of each row: its last, its first, or any."""
        width = math.prod(self.shape[1:])
        rng = np.random.default_rng([self.values.seed, BLOCK])
        columns = rng.integers(-width, width, self.rows // BLOCK + 1)
        columns = np.where(columns < 0, columns % 2 * (width - 1), columns)
        row = np.arange(self.rows)
        places: Array = row * width + columns[row // BLOCK]
        return places

    @cached_property
    def parameter(self) -> tuple[str, Array]:
        """The name and values of what the tested draws are grouped by."""
        if self.is_elementwise and self.inputs:
            name, array = list(self.inputs.items())[-1]
            return name, array.astype(np.float64)
        return "", np.zeros(self.rows)

    def parameters(self, at: int, drawn: float) -> dict[str, float]:
        return {name: x[at] for name, x in self.inputs.items()} if self.is_elementwise else {}

    def rounding(self, size: Array) -> Array:
        """How far arithmetic on numbers of this size, and its own rounding, may move a draw."""
        dtype, compute = self.values.dtypes[self.output], self.values.compute
        if dtype.kind != "float":
            return np.zeros(size.shape)
        relative = 2 * storage(self.values).unit + ROUNDINGS * compute.unit
        error: Array = relative * finite_abs(size) + dtype.smallest_subnormal + compute.tiny
        return error

    @cached_property
    def input_size(self) -> Array:
        """For each flat element, the size of the inputs that may have cancelled in it."""
        floats = (finite_abs(x) for x in self.inputs.values() if x.dtype.kind == "f")
        sizes = (x if self.is_elementwise else x.max(initial=0) for x in floats)
        return np.asarray(sum(sizes, np.zeros(math.prod(self.shape))), np.float64)
