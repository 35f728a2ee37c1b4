"""What comes back from a case. Failures are values: nothing is classified by its message."""

from typing import Literal

from msgspec import Struct

from workers.model.case import Case, Direction

Status = Literal[
    "pass", "fail", "crash", "timeout", "error", "flaky", "xfail", "xpass", "built", "skip"
]
Check = Literal[
    "build", "launch", "value", "memory", "gradient", "distribution", "golden", "custom"
]

FAILING: frozenset[Status] = frozenset({"fail", "crash", "timeout", "error", "flaky", "xpass"})
"""The statuses that fail a run."""


class Sample(Struct, frozen=True):
    """One wrong element. Numbers are text, since JSON has neither NaN nor infinity."""

    index: tuple[int, ...]
    got: str
    expected: str
    allowed: str
    inputs: dict[str, str] = {}
    """For an elementwise op, the inputs of this element."""


class Failure(Struct, frozen=True, omit_defaults=True):
    check: Check | None
    cause: str
    """A stable key such as `mismatch`, `unwritten` or `SIGSEGV`. Groups and shrinking keep it."""
    message: str
    """One sentence that stands alone."""
    tensor: str | None = None
    samples: tuple[Sample, ...] = ()
    pattern: str | None = None
    map: tuple[str, ...] = ()
    """Lines of text that draw where the wrong elements are."""
    output: str = ""
    """The end of what the kernel printed, or the compiler's log, or a traceback."""
    build_dir: str | None = None
    """The worker's folder with the source, the command and the log."""


class Result(Struct, array_like=True, gc=False):
    index: int
    """The case's position in its `Matrix`."""
    id: str
    direction: Direction
    shape: tuple[int, ...]
    status: Status
    seconds: float
    bound_used: float | None = None
    """The largest error beyond the final rounding, as a share of what was allowed there."""
    unjudged: int = 0
    """Elements whose value the op leaves open."""
    failure: Failure | None = None
    reason: str | None = None
    """Why it is a skip, `built`, `xfail` or `xpass`; or what a repeat showed."""
    attempts: int = 1


class Diagnosis(Struct, frozen=True, omit_defaults=True):
    """What shrinking found out about a group of failures."""

    case: Case
    """The smallest case that fails in the same way."""
    label: str
    """That case in words, with its values if they are few."""
    failure: Failure
    pattern: str | None = None
    """What the group's failures have in common."""
    hint: str | None = None
    """The suite key that would explain every failure."""


class Timing(Struct, frozen=True):
    """Seconds per launch: the median, and its 95% confidence interval."""

    median: float
    low: float
    high: float
    repeats: int
    bytes_moved: int
    flops: int


class CaseEnded(Exception):
    """Ends a case early. Whoever runs the case turns it into a result."""


class Skipped(CaseEnded):
    """The case cannot run here. Its text is the reason."""


class Failed(CaseEnded):
    def __init__(self, failure: Failure, status: Status = "fail") -> None:
        super().__init__(failure.message)
        self.failure = failure
        self.status = status


class DeviceLost(Failed):
    """The kernel broke its device context, so this process must run no further case."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure, "crash")
