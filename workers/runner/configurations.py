"""Judges every configuration of a kernel that tunes itself, since a card may choose any.

Each costs a compilation for each kind of shape, so only a few cases get them all, and the others
the first. The build's whole matrix decides which, whatever a run selects.
"""

import math
from collections.abc import Callable
from functools import cached_property

from msgspec.structs import replace

from workers.backends.base import Configurations
from workers.cases.matrix import Matrix
from workers.model.case import Case
from workers.model.result import Failed, Skipped
from workers.oracle.outputs import Accuracy

MOST_ELEMENTS = 2**17
PLAIN_INPUTS = ("normal", "example")


class ConfigurationSweep:
    def __init__(
        self, matrix: Matrix, state: Configurations, is_supported: Callable[[Case], bool]
    ) -> None:
        self._matrix, self._state, self._is_supported = matrix, state, is_supported
        self._suspect: int | None = None
        """The configuration of the latest failure, which is the one to shrink."""

    def judge(self, index: int, run: Callable[[], Accuracy]) -> Accuracy:
        """Raises `CaseEnded`. `index` is negative for a case that is shrunk or replayed."""
        if index < 0 and self._suspect is not None:
            return self._with(self._suspect, run)
        self._state.count = 1
        accuracy, skipped = self._with(0, run), None
        if self._state.count > 1 and (index < 0 or index in self._chosen):
            for other in range(1, self._state.count):
                try:
                    self._with(other, run)
                except Skipped as error:  # A later one may still fail.
                    skipped = error
        if skipped:
            raise skipped
        return accuracy

    def _with(self, configuration: int, run: Callable[[], Accuracy]) -> Accuracy:
        state = self._state
        state.index, state.used = configuration, {}
        try:
            return run()
        except Failed as failed:
            if state.used:
                self._suspect = configuration
                used = "; ".join(f"{name} with {text}" for name, text in state.used.items())
                failed.failure = replace(failed.failure, message=f"{failed} (autotuned: {used})")
            raise
        finally:
            state.index = 0

    @cached_property
    def _chosen(self) -> set[int]:
        """For each direction: the case that is widest on every axis, most ragged, and largest."""
        by_direction: dict[str, dict[tuple[int, ...], tuple[int, int]]] = {}
        cases = sorted(enumerate(self._matrix), key=lambda each: _oddness(each[1]))
        for index, case in cases:
            shapes = by_direction.setdefault(case.direction, {})
            sizes = case.shape.sizes
            if sizes not in shapes and 0 not in sizes and self._is_supported(case):
                shapes[sizes] = index, self._matrix.op.geometry(case.shape, case.attrs).largest
        chosen = set()
        for shapes in filter(None, by_direction.values()):
            most = max(MOST_ELEMENTS, min(elements for _, elements in shapes.values()))
            fitting = [sizes for sizes, (_, elements) in shapes.items() if elements <= most]
            for key in (_narrowest, _raggedness, math.prod):
                chosen.add(shapes[max(fitting, key=key)][0])
        return chosen


def _oddness(case: Case) -> tuple[bool, bool]:
    return case.layout != "contiguous", case.inputs not in PLAIN_INPUTS


def _narrowest(sizes: tuple[int, ...]) -> int:
    return min(sizes, default=1)


def _raggedness(sizes: tuple[int, ...]) -> int:
    return math.prod(min(size, 512) for size in sizes if size % 2)
