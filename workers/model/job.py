"""What the driver asks of a worker, and what the worker answers."""

from enum import IntEnum
from typing import Literal

from msgspec import Struct

from workers.model.case import Case, Effort, Variant
from workers.model.device import Emulator
from workers.model.result import Diagnosis, Failure, Fault, Result, Timing

CacheState = Literal["warm", "cold"]


class Settings(Struct, frozen=True):
    """What all cases of a run have in common."""

    seed: int = 0
    effort: Effort = "standard"
    run: str = ""
    """The run's name in the store."""
    false_alarm: float = 1e-10
    """The chance that one statistical case fails a right sampler."""


class RunCases(Struct, frozen=True, tag=True):
    """Run cases of one build in order, and answer after about `seconds` with those that ended.

    The answer has at least one result, and covers a prefix of `indices`.
    """

    kernel: int
    """An index into the run's kernels."""
    variant: Variant
    indices: list[int]
    seconds: float = 0.5
    build_only: bool = False
    fresh: bool = False
    """Start a new child process first, so that no earlier case can affect these."""
    emulator: Emulator | None = None


class Diagnose(Struct, frozen=True, tag=True):
    """Shrink the first of these failed cases, and look for what explains them all."""

    kernel: int
    variant: Variant
    indices: list[int]
    seconds: float = 3.0
    hangs: bool = False
    """The failures are timeouts, so even the first case gets only a short deadline."""
    places: list[str] = []
    """For crashes, the source line of each."""
    is_alone: bool = True
    """Whether the kernel has no other group of failures."""
    emulator: Emulator | None = None


class TimeCase(Struct, frozen=True, tag=True):
    """Judge one case, and time it if it passes."""

    kernel: int
    variant: Variant
    case: Case
    seconds: float = 1.0
    emulator: Emulator | None = None
    cache: CacheState | None = None
    """None is cold on a card, and warm on a CPU."""


Job = RunCases | Diagnose | TimeCase


class FileState(Struct, frozen=True, array_like=True):
    version: tuple[int, ...] | None
    """Its size and times, which are quick to check. None if there is no such file."""
    content: str
    """Text that changes with its contents."""


class BuildReport(Struct, frozen=True):
    """What a build read or looked for, besides the kernel's files."""

    kernel: str
    tools: str
    """Text that changes with the compiler."""
    outside: dict[str, FileState]
    """By absolute path. A worker leaves out those that it has reported."""
    missed: list[str]
    """Paths from the kernel's root, which the driver must not have either."""
    processor: str = ""
    """The emulated processor that it was built for, with other tools than the node's own."""


class LineState(IntEnum):
    """What became of a source line that has code. Of two reports the greater holds."""

    UNRELATED = 0
    """The kernel's entries cannot lead to its function."""
    MISSED = 1
    REACHED = 2


Coverage = dict[str, dict[int, LineState]]
"""By a path of `Kernel.files`, and by line."""


class CoverageReport(Struct, frozen=True):
    """All that a worker knows of one build. It is sent when that has changed."""

    kernel: str
    files: Coverage


class Reply(Struct, frozen=True):
    results: list[Result] = []
    diagnosis: Diagnosis | None = None
    """None if the failure did not repeat."""
    timing: Timing | None = None
    failure: Failure | None = None
    """Set if the op does not load on this node. Every case of the job then has this error."""
    faults: tuple[Fault, ...] = ()
    """Set if the diagnosed failures come from several faults."""
    trouble: str | None = None
    """The text of a `MachineError`. The job was not done, and the worker gets no more."""
    build: BuildReport | None = None
    coverage: CoverageReport | None = None
