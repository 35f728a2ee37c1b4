"""The interface for launching a kernel, and what its two implementations share.

`native.py` passes pointers and numbers; `arrays.py` passes a framework's arrays.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from workers.backends.base import GuardSide, Launches, Timer
from workers.launch.arena import Arenas, GuardedTensor, same_bits
from workers.launch.stopwatch import Stopwatch
from workers.model.case import Direction
from workers.model.dtypes import Array
from workers.model.kernel import Kernel
from workers.model.result import CaseEnded, Failed, Failure
from workers.model.watchdog import REFERENCE_SECONDS, Phase, TensorSpan, Watchdog
from workers.oracle.case_data import CaseData
from workers.oracle.mismatch import element_text, number_text, unravel

SECONDS_PER_OPERATION = 2e-6

Tensors = dict[str, Array]
Judge = Callable[[int, Tensors], None]
"""Takes a request's position and a timed launch's outputs. Raises `CaseEnded`."""


class LaunchConditions(NamedTuple):
    """The state of memory for one launch. A right kernel's answer does not depend on it."""

    guard_side: GuardSide
    poison: int
    """The byte that fills the outputs beforehand, so that an unwritten element shows."""
    around: int
    """The canary byte around the inputs, so that a stray read changes the answer."""
    turn: int = 0
    """Varies the strides. When odd, every other tensor is dense, which exposes mixed-up strides."""
    prefill: Mapping[str, Array] | None = None
    """What accumulated outputs hold beforehand, in place of zeros."""


class LaunchRequest(NamedTuple):
    """Everything that one launch needs."""

    case_data: CaseData
    conditions: LaunchConditions
    direction: Direction
    """Forward for the launch that prepares a backward case; otherwise the case's own."""
    given: Tensors
    """The tensors that the kernel reads."""
    random: dict[str, int]
    """A sampler's `seed` and `offset`."""


class Caller(ABC):
    """Launches the cases of one build."""

    usual_seconds: float
    """The deadline of a small launch, if the suite gives none."""
    is_native: bool
    """Whether the outputs lie in arenas too. Such launches are also cheap."""
    slowdown = 1.0

    def __init__(self, kernel: Kernel, watchdog: Watchdog) -> None:
        self.kernel, self.watchdog = kernel, watchdog
        self.arenas = Arenas()
        self.launches: Launches | None = None
        """What was seen of the case's own kernels, in the latest call that used them if any did."""
        self.stop_at_first = False

    @abstractmethod
    def launch(self, request: LaunchRequest) -> Tensors:
        """Returns copies of the outputs, in the case's shapes. Raises `CaseEnded`."""

    @abstractmethod
    def timer(self, requests: Sequence[LaunchRequest], judge: Judge, stopwatch: Stopwatch) -> Timer:
        """Times launches on each request in turn, so that a remembered answer is a wrong one."""

    @abstractmethod
    def saved_for_backward(self) -> set[str]:
        """Names the outputs and buffers of the forward launch that the backward launch takes."""

    def _begin(self, case_data: CaseData, spans: Sequence[TensorSpan]) -> None:
        self.watchdog.placed(spans)
        seconds = self.slowdown * (self.kernel.timeout or SECONDS_PER_OPERATION * case_data.work)
        if not self.kernel.timeout:
            seconds += self.usual_seconds
        self.watchdog.enter(Phase.LAUNCH, seconds)

    @contextmanager
    def _in_setup(self, case_data: CaseData, spans: Sequence[TensorSpan]) -> Iterator[None]:
        """Gives the setup a launch's deadline, and says of a failure that it is not the entry's."""
        self._begin(case_data, spans)
        try:
            yield
        except CaseEnded as ended:
            self._end()
            if isinstance(ended, Failed):
                ended.failure = replace(ended.failure, message=f"in `setup`, {ended}")
            raise

    def _end(self) -> None:
        self.watchdog.enter(Phase.REFERENCE, REFERENCE_SECONDS)


def check_unchanged(guarded: GuardedTensor, before: Array, after: Array) -> None:
    """Raises `Failed` if the kernel wrote to an input."""
    if same_bits(before, after):
        return
    old, new = (each.reshape(-1).view(guarded.dtype.numpy) for each in (before, after))
    changed = np.flatnonzero(old.view(guarded.dtype.bits) != new.view(guarded.dtype.bits))
    at = int(changed[0])
    was, now = (number_text(each[at], guarded.dtype) for each in (old, new))
    message = (
        f"the kernel changed its input: {element_text(guarded.name, unravel(at, before.shape))} "
        f"was {was} and is {now} ({changed.size:,} of {old.size:,} elements)"
    )
    raise Failed(Failure("memory", "input_changed", message, guarded.name))
