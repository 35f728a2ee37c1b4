"""How a running case tells its supervisor what it is doing, and by when it will be done."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

BUILD_SECONDS = 600.0
REFERENCE_SECONDS = 600.0


class Phase(IntEnum):
    IDLE = 0
    BUILD = 1
    REFERENCE = 2
    """Making inputs and expected values, and comparing. None of it is the kernel's code."""
    LAUNCH = 3


class TensorSpan(NamedTuple):
    """A tensor's addresses during a launch, so that a faulting address can be explained."""

    name: str
    address: int
    nbytes: int
    itemsize: int


class Watchdog:
    """The interface. It enforces nothing, which suits a case in the caller's own process."""

    def enter(self, phase: Phase, seconds: float) -> None:
        """Starts a phase that must end within `seconds`."""

    def extend(self, seconds: float) -> None:
        """Gives the current phase more time, as when a launch has to compile first."""

    def placed(self, tensors: Sequence[TensorSpan]) -> None:
        """Announces the tensors of the next launch."""
