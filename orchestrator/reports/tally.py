"""Sums up a run's events for the reports: counts, failures grouped by cause, and timings.

It keeps no passing result, and one whole failing result for each cause and target.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from orchestrator import events
from orchestrator.events import ResultsArrived, Target, Timed
from orchestrator.reports.coverage import LineCoverage
from orchestrator.reports.statuses import Counts, failing
from orchestrator.reports.unjudged import Unjudged
from orchestrator.reports.unlaunched import Unlaunched
from workers.model.case import Tier, variant_label
from workers.model.device import Device, NodeReport
from workers.model.result import FAILING, Diagnosis, Fault, Result, Status, Timing

SAMPLES_FOR_A_PATTERN = 3

NO_DEVICE = "no device"
ANY_SLOT = "any"
MAX_REASONS = 1000
"""A reason's text can include a size, so without a limit there could be one for each case."""

Key = TypeVar("Key", bound=Hashable)


def group_key(target: Target, result: Result) -> Hashable:
    """A key that is equal for results that one fix would probably mend, on any dtype and device."""
    failure = result.failure
    if failure is None:
        return target.kernel, result.status, result.reason
    if failure.check == "build":
        return target.kernel, result.status, failure.check, failure.cause
    return target.kernel, result.status, result.direction, failure.kind


def _likenesses(target: Target, case_id: str) -> tuple[str, str]:
    """An id without its build, and then without its shape too."""
    label = case_id.removeprefix(variant_label(target.kernel, target.variant))
    return label, "*/" + label[1:].partition("/")[2]


class Example(NamedTuple):
    """A failing result, and where it ran."""

    target: Target
    device: Device | None
    result: Result

    def rank(self) -> tuple[int, ...]:
        """Lower is a better example: it shows values and a map, and is small but not empty."""
        failure, size = self.result.failure, math.prod(self.result.shape)
        values, places = (failure.samples, failure.map) if failure else ((), ())
        has_few = len(values) < SAMPLES_FOR_A_PATTERN
        return not values, not places, has_few, size == 0, size, self.result.index


class FailureGroup:
    """The cases of a kernel that fail for one cause: all ids, and an example for each target."""

    def __init__(self) -> None:
        self.count = 0
        self.ids: dict[str, None] = {}
        self.examples: dict[int, Example] = {}
        self.devices: set[Device] = set()
        self.diagnosis: Diagnosis | None = None
        self._diagnosed: int | None = None
        self._members: dict[tuple[int, Device | None], list[str]] = defaultdict(list)
        self._faults: tuple[Fault, ...] = ()
        self._fault_of: dict[str, int] = {}
        self._parts: dict[int, FailureGroup] = {}

    def add(self, target: Target, device: Device | None, result: Result) -> None:
        self.count += 1
        self.ids[result.id] = None
        self._members[target.number, device].append(result.id)
        self._parts = {}
        if device is not None:
            self.devices.add(device)
        new, old = Example(target, device, result), self.examples.get(target.number)
        if old is None or new.rank() < old.rank():
            self.examples[target.number] = new

    def diagnosed(self, event: events.Diagnosed) -> None:
        self.diagnosis, self._diagnosed = event.diagnosis, event.target.number
        self._faults, self._parts = event.faults, {}
        self._fault_of = {
            key: number
            for number, fault in reversed(list(enumerate(event.faults)))
            for case_id in fault.ids
            for key in _likenesses(event.target, case_id)
        }

    def parts(self) -> list["FailureGroup"]:
        """One group for each fault that triage told apart, or else this one."""
        if self._faults and not self._parts:
            for (number, device), ids in self._members.items():
                for case_id in ids:
                    self._add_to_part(self.examples[number], device, case_id)
        return list(self._parts.values()) or [self]

    def part_of(self, target: Target, case_id: str) -> "FailureGroup":
        self.parts()
        return self._parts.get(self._fault_number(target, case_id), self)

    def _fault_number(self, target: Target, case_id: str) -> int:
        """Only one build was diagnosed. Another's case goes with the one that is most like it."""
        known = (key for key in _likenesses(target, case_id) if key in self._fault_of)
        return self._fault_of.get(next(known, ""), 0)

    def _add_to_part(self, example: Example, device: Device | None, case_id: str) -> None:
        target, number = example.target, self._fault_number(example.target, case_id)
        part, fault = self._parts.setdefault(number, FailureGroup()), self._faults[number]
        part.count += 1
        part.ids[case_id] = None
        part.devices.update(filter(None, [device]))
        part.diagnosis, part._diagnosed = fault.diagnosis, self._diagnosed
        is_diagnosed = target.number == self._diagnosed
        own = example._replace(result=fault.example) if is_diagnosed else example
        part.examples[target.number] = own

    @property
    def example(self) -> Example:
        """The example to show: from the build that was diagnosed, so that the two agree."""
        number = self._diagnosed if self._diagnosed in self.examples else min(self.examples)
        return self.examples[number]

    @property
    def targets(self) -> list[Target]:
        return [self.examples[number].target for number in sorted(self.examples)]

    def order(self) -> tuple[int, bool, int, str]:
        """A sort key that follows the suite, whichever worker answered first."""
        target, _, result = self.example
        return target.kernel_index, result.direction == "backward", -self.count, result.id


def combine(rounds: Sequence[Timing]) -> Timing:
    """Makes one timing of several rounds: the median of medians, in an interval that spans all.

    Launches within a round share the machine's state, so one round's interval alone is too narrow.
    """
    copies = [timing.copy_bandwidth for timing in rounds if timing.copy_bandwidth]
    return replace(
        rounds[0],
        median=median(timing.median for timing in rounds),
        low=min(timing.low for timing in rounds),
        high=max(timing.high for timing in rounds),
        repeats=sum(timing.repeats for timing in rounds),
        includes_host=any(timing.includes_host for timing in rounds),
        copy_bandwidth=median(copies) if copies else None,
    )


class Timings:
    """The timed rounds of each target and case."""

    def __init__(self) -> None:
        self._rounds: dict[tuple[int, str], list[Timed]] = {}

    def add(self, timed: Timed) -> None:
        self._rounds.setdefault((timed.target.number, timed.case_id), []).append(timed)

    def rounds(self, target: int, case_id: str) -> list[Timing]:
        return [timed.timing for timed in self._rounds.get((target, case_id), ())]

    def __len__(self) -> int:
        return len(self._rounds)

    def __iter__(self) -> Iterator[Timed]:
        """Yields one combined timing for each target and case."""
        for key, (first, *_) in self._rounds.items():
            yield replace(first, timing=combine(self.rounds(*key)))


@dataclass(slots=True)
class Cell:
    """The results of one target on one device model."""

    target: Target
    model: str
    counts: Counts = field(default_factory=Counter)
    bound_used: float | None = None
    """The largest share of its bound that a passing case used. `closest` is that case's id."""
    closest: str = ""
    ulps_used: float | None = None
    """The largest error of any case, if the kernel has `max_ulps`. `furthest` is that case's id."""
    furthest: str = ""
    tiers: Counter[tuple[Tier | None, Status]] = field(default_factory=Counter)
    first_failures: dict[Tier | None, Result] = field(default_factory=dict)

    @property
    def is_complete(self) -> bool:
        return self.counts.total() >= self.target.cases


@dataclass(slots=True)
class Reason:
    """The cases that are `skip`, `built` or `xfail` for one reason."""

    status: Status
    text: str
    count: int = 0
    kernels: dict[str, None] = field(default_factory=dict)


def model_of(event: ResultsArrived) -> str:
    return event.device.model if event.device else event.target.slot or NO_DEVICE


def labelled(name: str, target: Target) -> str:
    note = "sanitized" if target.sanitized else target.note
    return f"{name} ({note})" if note else name


def build_label(target: Target) -> str:
    """The dtype and mode, which tell a build from the kernel's others."""
    return " ".join(filter(None, (target.variant.dtype, target.variant.mode)))


def grid_dtype(target: Target) -> str:
    """The target's column in a grid. Mixed dtypes go under that of the first input."""
    variant = target.variant
    return next(iter(variant.dtypes.values())) if "=" in variant.dtype else variant.dtype


def sum_by(cells: Iterable[Cell], key: Callable[[Cell], Key]) -> dict[Key, Counts]:
    sums: dict[Key, Counts] = defaultdict(Counter)
    for cell in cells:
        sums[key(cell)].update(cell.counts)
    return dict(sums)


def failing_models(cells: Sequence[Cell]) -> list[str]:
    """The models that one kernel fails on, if on another model such a build passed in full."""
    failed = [cell for cell in cells if failing(cell.counts)]
    models = {cell.model for cell in failed}
    passed = {
        build_label(cell.target)
        for cell in cells
        if cell.model not in models and cell.counts["pass"] and cell.is_complete
    }
    return sorted(models) if any(build_label(cell.target) in passed for cell in failed) else []


class Tally:
    """A listener that holds the state of a run so far."""

    def __init__(self) -> None:
        self.started: events.RunStarted | None = None
        self.ended: events.RunEnded | None = None
        self.nodes: dict[str, NodeReport] = {}
        self.targets: dict[int, Target] = {}
        self.planned = 0
        self.counts: Counts = Counter()
        self.groups: dict[Hashable, FailureGroup] = {}
        """The causes of failure, in the order in which they first occurred."""
        self.notices: list[str] = []
        self.timings = Timings()
        self.searches: dict[tuple[str, str], events.Searched] = {}
        """The outcomes of tuning, by case id and device model."""
        self.unlaunched = Unlaunched()
        self.unjudged = Unjudged()
        self.coverage = LineCoverage()
        self._cells: dict[tuple[int, str], Cell] = {}
        self._reasons: dict[tuple[Status, str], Reason] = {}
        self._early: dict[tuple[int, str], events.Diagnosed] = {}

    def handle(self, event: events.Event) -> None:
        self.unlaunched.handle(event)
        self.unjudged.handle(event)
        self.coverage.handle(event)
        match event:
            case events.ResultsArrived():
                self._count(event)
            case events.TargetsAdded():
                for target in event.targets:
                    known = self.targets.get(target.number)
                    self.planned += target.cases - (known.cases if known else 0)
                    self.targets[target.number] = target
            case events.Diagnosed():
                self._diagnose(event)
            case events.Timed():
                self.timings.add(event)
            case events.Searched():
                self.searches[event.case_id, event.target.slot] = event
            case events.Notice():
                self.notices.append(event.text)
            case events.NodeJoined():
                self.nodes[event.report.node] = event.report
            case events.RunStarted():
                self.started = event
            case events.RunEnded():
                self.ended = event

    @property
    def is_search(self) -> bool:
        """Whether this is `tune`, where a failure rejects a configuration and not the kernel."""
        return self.started is not None and self.started.command == "tune"

    @property
    def done(self) -> int:
        return self.counts.total()

    @property
    def cells(self) -> list[Cell]:
        """The cells in the suite's order."""
        cells = self._cells.values()
        return sorted(cells, key=lambda c: (c.target.kernel_index, c.target.number, c.model))

    @property
    def kernels(self) -> dict[str, list[Cell]]:
        kernels = defaultdict(list)
        for cell in self.cells:
            kernels[cell.target.kernel].append(cell)
        return kernels

    @property
    def failures(self) -> list[FailureGroup]:
        return sorted((p for g in self.groups.values() for p in g.parts()), key=FailureGroup.order)

    def group_of(self, target: Target, result: Result) -> FailureGroup:
        """The one among `failures` that a failing result is in."""
        return self.groups[group_key(target, result)].part_of(target, result.id)

    @property
    def reasons(self) -> list[Reason]:
        return sorted(self._reasons.values(), key=lambda r: (r.status, -r.count, r.text))

    def _count(self, event: ResultsArrived) -> None:
        target, model = event.target, model_of(event)
        cell = self._cells.get((target.number, model))
        if cell is None:
            cell = self._cells[target.number, model] = Cell(target, model)
        passed = 0
        for result in event.results:
            status = result.status
            cell.tiers[result.tier, status] += 1
            ulps = result.ulps_used
            if ulps is not None and (cell.ulps_used is None or ulps > cell.ulps_used):
                cell.ulps_used, cell.furthest = ulps, result.id
            if status == "pass":
                passed += 1
                used = result.bound_used
                if used is not None and (cell.bound_used is None or used > cell.bound_used):
                    cell.bound_used, cell.closest = used, result.id
                continue
            cell.counts[result.status] += 1
            self.counts[result.status] += 1
            if result.status not in FAILING:
                self._explain(target, result.status, result.reason or "no reason given")
                continue
            cell.first_failures.setdefault(result.tier, result)
            key = group_key(target, result)
            if key not in self.groups:
                self.groups[key] = FailureGroup()
            self.groups[key].add(target, event.device, result)
            if early := self._early.pop((target.number, result.id), None):
                self.groups[key].diagnosed(early)
        cell.counts["pass"] += passed
        self.counts["pass"] += passed

    def _explain(self, target: Target, status: Status, text: str) -> None:
        if (status, text) not in self._reasons:
            if len(self._reasons) >= MAX_REASONS:
                text = "other reasons"
            self._reasons.setdefault((status, text), Reason(status, text))
        reason = self._reasons[status, text]
        reason.count += 1
        reason.kernels[target.kernel] = None

    def _diagnose(self, event: events.Diagnosed) -> None:
        for group in self.groups.values():
            if event.target.number in group.examples and event.case_id in group.ids:
                group.diagnosed(event)
                return
        # A stored run may replay a diagnosis before the result that it is about.
        self._early[event.target.number, event.case_id] = event
