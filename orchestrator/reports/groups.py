"""Failures grouped by cause: a kernel that fails 900 cases in one way is one entry."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from orchestrator.events import Target
from workers.model.device import Device
from workers.model.result import Diagnosis, Result

SAMPLES_FOR_A_PATTERN = 3


def group_key(target: Target, result: Result) -> Hashable:
    """Equal for results that one fix would probably mend, whatever their dtype and device."""
    failure = result.failure
    if failure is None:
        return target.kernel, result.status, result.reason
    if failure.check == "build":
        return target.kernel, result.status, failure.check, failure.cause
    cause = failure.check, failure.cause, failure.tensor
    return target.kernel, result.status, result.direction, *cause


class Example(NamedTuple):
    target: Target
    device: Device | None
    result: Result

    def rank(self) -> tuple[int, ...]:
        """The lowest says most: it shows values and where they lie, and is small but not empty."""
        failure, size = self.result.failure, math.prod(self.result.shape)
        values, places = (failure.samples, failure.map) if failure else ((), ())
        return (
            not values,
            not places,
            len(values) < SAMPLES_FOR_A_PATTERN,
            size == 0,
            size,
            self.result.index,
        )


class Group:
    """Keeps the ids of its cases, and one whole result for each target."""

    def __init__(self) -> None:
        self.count = 0
        self.ids: dict[str, None] = {}
        self.examples: dict[int, Example] = {}
        self.devices: set[Device] = set()
        self.diagnosis: Diagnosis | None = None
        self._diagnosed: int | None = None

    def add(self, target: Target, device: Device | None, result: Result) -> None:
        self.count += 1
        self.ids[result.id] = None
        if device is not None:
            self.devices.add(device)
        new, old = Example(target, device, result), self.examples.get(target.number)
        if old is None or new.rank() < old.rank():
            self.examples[target.number] = new

    def diagnosed(self, target: Target, diagnosis: Diagnosis) -> None:
        self.diagnosis, self._diagnosed = diagnosis, target.number

    @property
    def example(self) -> Example:
        """From the build that was diagnosed, so that the two tell one story."""
        number = self._diagnosed if self._diagnosed in self.examples else min(self.examples)
        return self.examples[number]

    @property
    def targets(self) -> list[Target]:
        return [self.examples[number].target for number in sorted(self.examples)]

    def order(self) -> tuple[int, bool, int, str]:
        """The suite's order, whichever worker answered first."""
        target, _, result = self.example
        return target.kernel_index, result.direction == "backward", -self.count, result.id
