"""How a running case tells whoever supervises it what it is doing, and by when it will be done."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

BUILD_SECONDS = 600.0
REFERENCE_SECONDS = 600.0


class Phase(IntEnum):
    IDLE = 0
    BUILD = 1
    REFERENCE = 2
    """Making inputs and expected values, and judging: none of it the kernel's code."""
    LAUNCH = 3


class TensorSpan(NamedTuple):
    """Where a tensor lies during a launch, so that a faulting address can be explained."""

    name: str
    address: int
    nbytes: int
    itemsize: int


class Watchdog:
    """Does nothing, which suits a case that runs in the caller's own process."""

    def enter(self, phase: Phase, seconds: float) -> None:
        """A phase begins that must end within `seconds`."""

    def extend(self, seconds: float) -> None:
        """The current phase gets longer, as when a launch has to compile first."""

    def placed(self, tensors: Sequence[TensorSpan]) -> None:
        """The tensors of the launch that follows."""
