"""The one stream of events that the store, the dashboard and every report read.

A stored run replays as the same stream, less the events that matter only while it runs. The tags
and field names are on disk, so they must not change.
"""

from typing import Literal, Protocol

from msgspec import Struct

from orchestrator.errors import ExitStatus
from workers.model.case import Direction, Variant, variant_label
from workers.model.device import Device, NodeReport
from workers.model.job import LineState, Settings
from workers.model.result import Diagnosis, Fault, Result, Timing


class Target(Struct, frozen=True):
    """One build of a kernel in one slot. Each of its cases ends with exactly one result."""

    number: int
    """Unique in the run. With a case's index, it is the key of a result."""
    kernel_index: int
    kernel: str
    op: str
    backend: str
    variant: Variant
    slot: str
    """The device model, the one device (`--spread each`), or `any`; empty if none can run it."""
    cases: int
    """How many cases were selected."""
    note: str | None = None
    """How it runs without its hardware: `emulated`, `interpreted` or `built only`."""
    family: str = ""
    """The op's family in the catalogue. Empty for a user's op."""
    has_example: bool = False
    """Whether the op is a `reference` with an example."""
    sanitized: bool = False
    """Whether `sanitize` was asked for, and applies to it."""

    @property
    def label(self) -> str:
        return variant_label(self.kernel, self.variant)


class RunStarted(Struct, frozen=True, tag="RunStarted"):
    name: str
    command: Literal["run", "bench", "tune"]
    started: float
    """Seconds since the epoch."""
    suites: tuple[str, ...]
    settings: Settings
    store: str
    """The store's folder, as the user gave it."""
    argv: tuple[str, ...] = ()
    git_commit: str | None = None
    version: str = ""
    suite_files: tuple[str, ...] = ()
    """The real paths of `suites`."""


class NodeJoined(Struct, frozen=True, tag="NodeJoined"):
    report: NodeReport


class TargetsAdded(Struct, frozen=True, tag="TargetsAdded"):
    """Precedes the targets' results, and comes again when a new kind of hardware joins."""

    targets: tuple[Target, ...]


class WorkerChanged(Struct, frozen=True, tag="WorkerChanged"):
    """What a worker is doing, for the dashboard. It is not stored."""

    device: Device
    state: Literal["starting", "idle", "busy", "lost"]
    doing: str = ""
    target: Target | None = None
    """What a busy worker's job belongs to."""


class ResultsArrived(Struct, frozen=True, tag="ResultsArrived"):
    """Final results: retries are done, and `xfail` rules and the baseline are applied."""

    target: Target
    device: Device | None
    """None for cases that no device ran."""
    results: list[Result]


class Diagnosed(Struct, frozen=True, tag="Diagnosed"):
    """What shrinking found for the group of failures that `case_id` is in."""

    target: Target
    case_id: str
    diagnosis: Diagnosis
    faults: tuple[Fault, ...] = ()
    """Set if the group comes from several faults, each of which is then reported by itself."""


class Timed(Struct, frozen=True, tag="Timed"):
    target: Target
    device: Device
    case_id: str
    shape: tuple[int, ...]
    timing: Timing


class Searched(Struct, frozen=True, tag="Searched"):
    """How a search for tuning parameters ended, for one case on one device model."""

    target: Target
    """The winning build. With no winner, the one with the default configuration."""
    case_id: str
    shape: tuple[int, ...]
    direction: Direction
    tried: int
    best: Timing | None
    """None if no configuration passed."""
    default: Timing | None
    """Of the default configuration, if that passed."""
    file: str = ""
    """Where the winner was written."""


class LinesCovered(Struct, frozen=True, tag="LinesCovered"):
    """What is newly known of a kernel's lines in one file. It precedes the cases' results."""

    kernel: str
    path: str
    """As the kernel has it."""
    real_path: str
    lines: dict[int, LineState]
    source: str = ""
    """The file's text, the first time that it is named."""


class Notice(Struct, frozen=True, tag="Notice"):
    """Something about the run itself, such as a lost node."""

    text: str
    closing: bool = False
    """It comes just before the summary, which shows it, so it is not shown as it comes too."""


class RunEnded(Struct, frozen=True, tag="RunEnded"):
    """The last event. A run that was killed replays with one too, as incomplete."""

    status: ExitStatus
    seconds: float
    incomplete: tuple[str, ...] = ()
    """Each reason why not everything ran."""
    unchanged: int = 0
    """How many builds `--changed` left out."""


Event = (
    RunStarted
    | NodeJoined
    | TargetsAdded
    | WorkerChanged
    | ResultsArrived
    | Diagnosed
    | Timed
    | Searched
    | LinesCovered
    | Notice
    | RunEnded
)


class Listener(Protocol):
    def handle(self, event: Event) -> None: ...
