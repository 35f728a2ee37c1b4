"""How a running case tells its supervisor what it is doing, and by when it will be done."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, Literal, NamedTuple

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


Access = Literal["read", "wrote", "accessed"]
Code = tuple[str, int]
"""A library, and the offset of an instruction in it."""


class Trap(NamedTuple):
    """A fatal signal, with the access that raised it if one did."""

    signal: int
    address: int | None = None
    access: Access = "accessed"
    stack_overflow: bool = False
    code: Code | None = None


class Watchdog:
    """The interface. It enforces nothing, which suits a case in the caller's own process."""

    def enter(self, phase: Phase, seconds: float) -> None:
        """Starts a phase that must end within `seconds`."""

    def extend(self, seconds: float) -> None:
        """Gives the current phase more time, as when a launch has to compile first."""

    def placed(self, tensors: Sequence[TensorSpan]) -> None:
        """Announces the tensors of the next launch."""

    def delegated(self, process: int, locate: Callable[[], Code | None]) -> None:
        """Announces that the kernel runs in another process. `locate` ends it, and says where."""

    def ended(self, status: int, trap: Trap | None) -> None:
        """That process has exited, or met a signal. A watched process then ends as if it had."""


class CompileClock:
    """Stops a launch's deadline while the framework compiles, so that a hang still ends soon.

    `start` and `stop` take any arguments, to serve as a framework's hooks. They may nest.
    """

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._depth = 0
        self._started = 0.0

    def start(self, *_: Any, **__: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            self._started = time.monotonic()
            self._watchdog.extend(BUILD_SECONDS)

    def stop(self, *_: Any, **__: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._watchdog.extend(time.monotonic() - self._started - BUILD_SECONDS)

    def stop_all(self) -> None:
        """Ends any compilation whose `stop` never came, because it raised."""
        while self._depth:
            self.stop()

    @contextmanager
    def compiling(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self.stop()
