"""What comes back from a case, and the one function that turns it into a status.

A `Result` keeps apart what was observed, whether a repeat disagreed, and what the suite or the
baseline expected. Each of those has one writer, and nothing assigns a status.
"""

from collections.abc import Hashable
from typing import Literal

from msgspec import Struct
from msgspec.structs import force_setattr

from workers.model.case import Case, Direction, Tier
from workers.model.text import encodable

Observed = Literal["pass", "fail", "crash", "timeout", "error", "built", "skip"]
Status = Literal[
    "pass", "fail", "crash", "timeout", "error", "flaky", "xfail", "xpass", "built", "skip"
]
Check = Literal[
    "build", "launch", "value", "memory", "race", "gradient", "distribution", "golden", "custom"
]

FAILING: frozenset[Status] = frozenset({"fail", "crash", "timeout", "error", "flaky", "xpass"})
"""The statuses that fail a run."""
ESTIMATED = "the bound is estimated by perturbation for"
"""Starts the note of a passing result whose reference has a step without a rule."""


class Sample(Struct, frozen=True):
    """One wrong element. Numbers are text, since JSON has neither NaN nor infinity."""

    index: tuple[int, ...]
    got: str
    expected: str
    allowed: str
    inputs: dict[str, str] = {}
    """For an elementwise op, the inputs of this element."""


class Failure(Struct, frozen=True, omit_defaults=True):
    """Why a case did not pass. Code classifies it by `check` and `cause`, never by `message`."""

    check: Check | None
    cause: str
    """A stable key such as `mismatch` or `SIGSEGV`, by which failures are grouped and shrunk."""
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
    place: str | None = None
    """The kernel's source line at which it crashed or raised, such as `relu6.c:22`."""

    @property
    def kind(self) -> Hashable:
        """What failures have in common if one fix may mend them all.

        An unrolled loop passes the end of a tensor at several lines, so triage decides on those.
        """
        return self.check, self.cause, self.tensor, None if self.tensor else self.place

    def __post_init__(self) -> None:
        for name in ("cause", "message", "output", "build_dir"):
            if text := getattr(self, name):
                force_setattr(self, name, encodable(text))


class Expectation(Struct, frozen=True):
    """A statement that a case is known to fail: an `xfail` rule, or a line of the baseline."""

    source: Literal["rule", "baseline"]
    reason: str


def derive_status(observed: Observed, intermittent: bool, expected: Expectation | None) -> Status:
    """The only place where a status is decided."""
    if expected is None or observed in ("built", "skip"):
        return "flaky" if intermittent else observed
    return "xpass" if observed == "pass" else "xfail"


class Result(Struct, array_like=True, gc=False):
    """The outcome of one case on one device."""

    index: int
    """The case's position in its `Matrix`."""
    id: str
    direction: Direction
    shape: tuple[int, ...]
    observed: Observed
    """What the worker saw. It never changes."""
    seconds: float
    bound_used: float | None = None
    """The largest error beyond the final rounding, as a share of what was allowed there."""
    unjudged: int = 0
    """How many elements show nothing: the op leaves them open, or their bound is too wide."""
    failure: Failure | None = None
    note: str | None = None
    """Why the case was skipped or only built, what a repeat showed, or `ESTIMATED`."""
    attempts: int = 1
    intermittent: bool = False
    """Whether the case also passed, on a repeat."""
    expected: Expectation | None = None
    """Set only if it covers this failure, or demands one that did not come."""
    launches: int | None = None
    """How many of its own device kernels one call of the candidate launched, if that is seen."""
    judged: int | None = None
    """How many elements were judged. Set only if some were not."""
    too_wide: int = 0
    """How many of the unjudged have a bound so wide that meeting it says nothing."""
    tier: Tier | None = None
    """None in a run that was stored in format 1."""
    ulps_used: float | None = None
    """The largest error in units in the last place. Set only for a kernel with `max_ulps`."""

    @property
    def held(self) -> bool:
        """Whether it was launched and no check failed, even if there was nothing to judge."""
        return self.status == "pass" or (self.observed == "skip" and self.judged == 0)

    @property
    def status(self) -> Status:
        return derive_status(self.observed, self.intermittent, self.expected)

    @property
    def status_without_baseline(self) -> Status:
        rule = self.expected if self.expected and self.expected.source == "rule" else None
        return derive_status(self.observed, self.intermittent, rule)

    @property
    def reason(self) -> str | None:
        """The sentence that reports print beside the status."""
        if self.expected is None:
            return self.note
        if self.expected.source == "rule":
            return self.expected.reason
        if self.observed == "pass":
            return "the baseline lists it, and it passes now: take it out of the baseline"
        why = self.expected.reason or "no reason given"
        return f"in the baseline as `{self.status_without_baseline}`: {why}"


class Verdict(Struct, frozen=True):
    """How a case ended, before it is tied to that case. One verdict may serve a whole build."""

    observed: Observed
    failure: Failure | None = None
    note: str | None = None
    intermittent: bool = False

    def result(self, case: Case, index: int, case_id: str, seconds: float = 0.0) -> Result:
        about = index, case_id, case.direction, case.shape.sizes, self.observed, seconds
        return Result(
            *about, None, 0, self.failure, self.note, 1, self.intermittent, tier=case.tier
        )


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


class Fault(Struct, frozen=True):
    """One of several faults whose failures look alike."""

    ids: tuple[str, ...]
    example: Result
    diagnosis: Diagnosis


class Timing(Struct, frozen=True):
    """Seconds per launch: the median, and its 95% confidence interval."""

    median: float
    low: float
    high: float
    repeats: int
    bytes_moved: int
    flops: int
    includes_host: bool = False
    """A GPU's launch could be timed only by the host's clock, with the time to queue it."""
    cold_cache: bool = False
    copy_bandwidth: float | None = None
    """Bytes a second, read and written, of a plain copy of as many bytes that was timed alike."""
    after_setup: bool = False
    """A `setup` came before each launch, and was not timed."""

    @property
    def share_of_copy(self) -> float | None:
        """Its bandwidth as a fraction of the copy's."""
        if not (self.copy_bandwidth and self.median > 0):
            return None
        return self.bytes_moved / self.median / self.copy_bandwidth


class MachineError(Exception):
    """The machine cannot do its part, as when the cache's disk is full. No kernel is to blame.

    The case gets no result, so that another worker or `--resume` runs it. The text names the cause.
    """

    def __init__(self, text: str) -> None:
        super().__init__(encodable(text))


class CaseEnded(Exception):
    """Ends a case early. Whoever runs the case turns `verdict` into a result."""

    @property
    def verdict(self) -> Verdict:
        return Verdict("skip", note=encodable(str(self)))


class Skipped(CaseEnded):
    """The case cannot run here. The exception's text is the reason."""


class Failed(CaseEnded):
    def __init__(self, failure: Failure, status: Observed = "fail") -> None:
        super().__init__(failure.message)
        self.failure = failure
        self.status = status

    @property
    def verdict(self) -> Verdict:
        return Verdict(self.status, self.failure)


class DeviceLost(Failed):
    """The kernel broke its device context, so this process must run no further case."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure, "crash")


class DeviceAsserted(DeviceLost):
    """An assertion failed on the device. It is how a kernel there refuses its inputs."""

    refusal: str | None = None
    """Set if the op lets it refuse them, which makes the case a skip."""

    @property
    def verdict(self) -> Verdict:
        return Verdict("skip", note=self.refusal) if self.refusal else super().verdict
