"""Compares two runs by case and device model, and words what changed: status, coverage, speed."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import BinaryIO, NamedTuple, Self

from rich.console import Console
from rich.text import Text

from orchestrator.errors import ExitStatus, UsageError
from orchestrator.events import Event, ResultsArrived, RunEnded, RunStarted, Searched, Timed
from orchestrator.reports.console import print_lines, print_tables
from orchestrator.reports.details import message
from orchestrator.reports.overview import identity
from orchestrator.reports.statuses import STATUS_STYLES, VERDICTS
from orchestrator.reports.tally import ANY_SLOT, NO_DEVICE, Tally, Timings, model_of
from orchestrator.reports.text import Field, Row, Table, counted, launch_time, listed, one_line
from orchestrator.store import StoredRun
from workers.model.result import FAILING, Status, Timing

NOISE_FLOOR = 0.10
"""How much clocks and caches move times between runs, beyond each run's own interval."""

RIGHT: frozenset[Status] = frozenset({"pass", "xpass"})
WRONG: frozenset[Status] = FAILING - RIGHT | {"xfail"}
_RANK = {status: rank for rank, status in enumerate(STATUS_STYLES)}

Statuses = dict[str, Status]
"""Statuses by case id."""

_SELECTING_FLAGS = ("-k", "--op", "--backend", "--dtype", "--shard", "--shape", "--failed")


class ChangeKind(Enum):
    BROKE = "broke"
    NEW = "new failure"
    LOST = "coverage lost"
    FIXED = "fixed"
    KNOWN = "now known"
    STILL = "still failing"
    GAINED = "coverage gained"


@dataclass
class Change:
    """The cases of one kernel, on one device model, that changed in one way."""

    kind: ChangeKind
    kernel: str
    model: str
    why: str
    """The first case's failure message, or the reason that it did not run."""
    ids: list[str] = field(default_factory=list)


class SpeedChange(NamedTuple):
    case_id: str
    model: str
    before: Timing
    after: Timing

    @property
    def ratio(self) -> float:
        return self.after.median / self.before.median


class Outcomes:
    """A listener that keeps what a comparison needs: each case's worst status on each model."""

    def __init__(self) -> None:
        self.started: RunStarted | None = None
        self.kernels: dict[str, dict[str, Statuses]] = defaultdict(lambda: defaultdict(dict))
        self.messages: dict[tuple[str, Status], str] = {}
        self._timings = Timings()
        self._winners: dict[tuple[str, str], Timing] = {}

    @classmethod
    def of(cls, run: StoredRun) -> Self:
        outcomes = cls()
        for event in run.events():
            outcomes.handle(event)
        return outcomes

    def handle(self, event: Event) -> None:
        match event:
            case RunStarted():
                self.started = event
            case ResultsArrived():
                model = ANY_SLOT if event.target.slot == ANY_SLOT else model_of(event)
                statuses = self.kernels[event.target.kernel][model]
                for result in event.results:
                    _keep_worst(statuses, result.id, result.status)
                    if result.status != "pass":
                        self.messages[result.id, result.status] = message(result)
            case Timed():
                self._timings.add(event)
            case Searched() if event.best:
                self._winners[event.case_id, event.target.slot] = event.best

    @cached_property
    def timings(self) -> dict[tuple[str, str], Timing]:
        """Timings by case and model; for a search, the winners'. Read it after the run ends."""
        if self.started and self.started.command == "tune":
            return self._winners
        return {(timed.case_id, timed.device.model): timed.timing for timed in self._timings}


class RunDiff:
    """The changes from one run to another."""

    def __init__(self, before: Outcomes, after: Outcomes) -> None:
        self.before, self.after = before, after
        found: dict[tuple[ChangeKind, str, str], Change] = {}
        for kernel in {**after.kernels, **before.kernels}:
            sides = _line_up(before.kernels.get(kernel, {}), after.kernels.get(kernel, {}))
            for model, old, new in sides:
                for case_id in {**new, **old}:
                    if kind := _classify(old.get(case_id), new.get(case_id)):
                        if (key := (kind, kernel, model)) not in found:
                            why = self._why(kind, case_id, old.get(case_id), new.get(case_id))
                            found[key] = Change(*key, why)
                        found[key].ids.append(case_id)
        self.changes = list(found.values())
        lost = {change.model for change in self.of_kind(ChangeKind.LOST)}
        self.models_lost = sorted(lost - _models(after) - {ANY_SLOT, NO_DEVICE})
        self.timed = [
            SpeedChange(*key, before.timings[key], timing)
            for key, timing in after.timings.items()
            if key in before.timings and before.timings[key].median > 0 and timing.median > 0
        ]
        alike = [pair for pair in self.timed if pair.before.cold_cache == pair.after.cold_cache]
        self.other_cache, self.timed = len(self.timed) - len(alike), alike
        self.slower = [pair for pair in self.timed if _beyond_noise(pair.before, pair.after)]
        self.faster = [pair for pair in self.timed if _beyond_noise(pair.after, pair.before)]

    @property
    def status(self) -> ExitStatus:
        if self.count(ChangeKind.BROKE, ChangeKind.NEW) or self.slower:
            return ExitStatus.FAILED
        return ExitStatus.INCOMPLETE if self.count(ChangeKind.LOST) else ExitStatus.OK

    def of_kind(self, *kinds: ChangeKind) -> list[Change]:
        return [change for change in self.changes if change.kind in kinds]

    def count(self, *kinds: ChangeKind) -> int:
        return sum(len(change.ids) for change in self.of_kind(*kinds))

    def _why(self, kind: ChangeKind, case_id: str, old: Status | None, new: Status | None) -> str:
        if kind == ChangeKind.FIXED and old:
            return f"before, {self.before.messages[case_id, old]}"
        return self.after.messages.get((case_id, new), "") if new else "not in this run"


class PageReport:
    """Base of the HTML and Markdown reports, which are written when the run ends."""

    def __init__(self, file: BinaryIO, previous: StoredRun | None) -> None:
        self._file, self._previous = file, previous
        self._tally, self._outcomes = Tally(), Outcomes()

    def handle(self, event: Event) -> None:
        self._tally.handle(event)
        if self._previous:
            self._outcomes.handle(event)
        if isinstance(event, RunEnded):
            diff = None
            try:
                if self._previous:
                    diff = RunDiff(Outcomes.of(self._previous), self._outcomes)
            except UsageError as error:
                self._previous = None
                self._tally.notices.append(f"There is no comparison: {error}")
            self._file.write(self._page(diff).encode())

    def _page(self, comparison: RunDiff | None) -> str:
        raise NotImplementedError


def _keep_worst(statuses: Statuses, case_id: str, status: Status) -> None:
    known = statuses.setdefault(case_id, status)
    if _RANK[status] < _RANK[known]:
        statuses[case_id] = status


def _line_up(
    before: dict[str, Statuses], after: dict[str, Statuses]
) -> Iterator[tuple[str, Statuses, Statuses]]:
    """Pairs the runs' statuses by model. With `--spread any`, all models count as one."""
    if ANY_SLOT in before or ANY_SLOT in after:
        yield ANY_SLOT, _merged(before), _merged(after)
        return
    for model in {**after, **before}:
        # A case that no device could run says why it is missing from every model.
        new = {**after.get(NO_DEVICE, {}), **after.get(model, {})}
        if model != NO_DEVICE or WRONG.intersection(new.values()):
            yield model, before.get(model, {}), new


def _merged(models: dict[str, Statuses]) -> Statuses:
    merged: Statuses = {}
    for statuses in models.values():
        for case_id, status in statuses.items():
            _keep_worst(merged, case_id, status)
    return merged


def _classify(old: Status | None, new: Status | None) -> ChangeKind | None:
    if new in WRONG and new != "xfail":
        if old in WRONG:
            return ChangeKind.STILL
        return ChangeKind.BROKE if old in RIGHT or old == "built" else ChangeKind.NEW
    if old in WRONG and (new in RIGHT or (old, new) == ("error", "built")):
        return ChangeKind.FIXED
    if _depth(new) != _depth(old):
        return ChangeKind.LOST if _depth(new) < _depth(old) else ChangeKind.GAINED
    return ChangeKind.KNOWN if new == "xfail" and old != "xfail" else None


def _depth(status: Status | None) -> int:
    """How far a case was tested: not at all, compiled, or launched."""
    return 0 if status in (None, "skip") else 1 if status == "built" else 2


def _models(outcomes: Outcomes) -> set[str]:
    return {
        model
        for models in outcomes.kernels.values()
        for model, statuses in models.items()
        if any(map(_depth, statuses.values()))
    }


def _beyond_noise(faster: Timing, slower: Timing) -> bool:
    return slower.low > faster.high * (1 + NOISE_FLOOR)


_SECTIONS: dict[ChangeKind, tuple[str, Status | None]] = {
    ChangeKind.BROKE: ("Broke", "fail"),
    ChangeKind.NEW: ("New failures, in cases that did not run before", "fail"),
    ChangeKind.LOST: ("Coverage lost", "xfail"),
    ChangeKind.FIXED: ("Fixed", "pass"),
    ChangeKind.KNOWN: ("Now marked as known failures", "xfail"),
    ChangeKind.STILL: ("Still failing", None),
}


def print_comparison(console: Console, comparison: RunDiff) -> None:
    sides = {"before": comparison.before, "after": comparison.after}
    heads = [f"{label:<8}{identity(side.started)}" for label, side in sides.items()]
    print_lines(console, [Text(head, "dim") for head in heads])
    print_tables(console, change_tables(comparison))
    remarks = [Text(remark, "yellow") for remark in change_remarks(comparison)]
    words = change_in_words(comparison)
    closing = Text(words[0].upper() + words[1:], VERDICTS[comparison.status][1])
    print_lines(console, [Text(), *remarks, closing])


def change_in_words(comparison: RunDiff) -> str:
    parts = {
        "broke": comparison.count(ChangeKind.BROKE),
        "new and failing": comparison.count(ChangeKind.NEW),
        "slower": len(comparison.slower),
        "no longer run": comparison.count(ChangeKind.LOST),
        "fixed": comparison.count(ChangeKind.FIXED),
        "faster": len(comparison.faster),
        "now known to fail": comparison.count(ChangeKind.KNOWN),
        "newly run": comparison.count(ChangeKind.GAINED),
    }
    said = [f"{count:,} {words}" for words, count in parts.items() if count] or ["no change"]
    if still := comparison.count(ChangeKind.STILL):
        said.append(f"{still:,} still failing")
    if steady := len(comparison.timed) - len(comparison.slower) - len(comparison.faster):
        said.append(f"{counted(steady, 'timing')} within the noise")
    return ", ".join(said)


def change_remarks(comparison: RunDiff) -> list[str]:
    """Warns of what makes the runs hard to compare, such as another seed."""
    remarks = []
    if comparison.models_lost:
        remarks.append(f"Device models that ran then and not now: {listed(comparison.models_lost)}")
    before, after = comparison.before.started, comparison.after.started
    if before and after:
        for name in ("seed", "effort"):
            old, new = getattr(before.settings, name), getattr(after.settings, name)
            if old != new:
                remarks.append(f"The {name} changed from {old} to {new}, and the inputs with it.")
        flags = [word for word in after.argv if word.partition("=")[0] in _SELECTING_FLAGS]
        if flags and comparison.count(ChangeKind.LOST):
            remarks.append(f"The later run chose its cases with {listed(flags)}.")
    if count := comparison.other_cache:
        remarks.append(f"Not compared: {counted(count, 'case')} timed with another --cache.")
    elif comparison.before.timings and comparison.after.timings and not comparison.timed:
        remarks.append("No case was timed on the same device model in both runs.")
    return [one_line(remark) for remark in remarks]


def change_tables(comparison: RunDiff) -> list[Table]:
    tables = [_cases(comparison, kind) for kind in _SECTIONS]
    tables.insert(2, _speeds("Slower", comparison.slower, "fail"))
    tables.append(_speeds("Faster", comparison.faster, "pass"))
    return [table for table in tables if table.rows]


def _cases(comparison: RunDiff, kind: ChangeKind) -> Table:
    title, status = _SECTIONS[kind]
    rows: list[Row] = [
        [Field(each.kernel, status), each.model, f"{len(each.ids):,}", f"{each.ids[0]}: {each.why}"]
        for each in comparison.of_kind(kind)
    ]
    return Table(title, ["kernel", "device", "cases", "such as"], rows)


def _speeds(title: str, pairs: list[SpeedChange], status: Status) -> Table:
    rows: list[Row] = []
    for pair in sorted(pairs, key=lambda pair: min(pair.ratio, 1 / pair.ratio)):
        before, after = launch_time(pair.before.median), launch_time(pair.after.median)
        change = Field(f"{max(pair.ratio, 1 / pair.ratio):.2f}x {title.lower()}", status)
        rows.append([pair.case_id, before, after, change, pair.model])
    return Table(title, ["case", "before", "after", "change", "device"], rows)
