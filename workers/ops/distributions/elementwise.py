"""An output whose elements each have a distribution in closed form, by their own parameters."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from workers.model.dtypes import Array
from workers.ops.op import Distribution, OutputDistribution, Ranks, Series, Values, Violation

Violations = Callable[[Values, Array], Iterable[Violation]]
Ranking = Callable[[Values, Array], Ranks]


def elementwise(inputs: tuple[str, ...], violations: Violations, ranks: Ranking) -> Distribution:
    """The last of `inputs` is the one by which implementations choose their algorithm."""

    def given(v: Values) -> list[OutputDistribution]:
        narrowed = {name: getattr(v, name).astype(np.float64) for name in inputs}
        return [_Elementwise(Values(**(vars(v) | narrowed)), inputs, violations, ranks)]

    return given


@dataclass
class _Elementwise(OutputDistribution):
    values: Values
    inputs: tuple[str, ...]
    find_violations: Violations
    rank: Ranking
    output: str = "y"

    def violations(self, y: Array) -> Iterable[Violation]:
        return self.find_violations(self.values, y)

    def series(self, y: Array) -> Iterable[Series]:
        name = self.inputs[-1]
        return [Series(self.rank(self.values, y), name, getattr(self.values, name))]

    def parameters(self, at: int, drawn: float) -> dict[str, float]:
        return {name: getattr(self.values, name)[at] for name in self.inputs}
