"""The stored runs in order, and for each current failure the run in which it began."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from orchestrator.errors import ExitStatus
from orchestrator.reports.changes import RIGHT, WRONG
from orchestrator.reports.details import headline, message
from orchestrator.reports.overview import COMMIT_DIGITS
from orchestrator.reports.statuses import VERDICTS, in_words
from orchestrator.reports.tally import ANY_SLOT, FailureGroup, group_key
from orchestrator.reports.text import Field, Table, counted, listed, one_line
from orchestrator.store import StoredRun
from workers.model.result import Status

_COLOURS: dict[ExitStatus, Status] = {ExitStatus.OK: "pass", ExitStatus.FAILED: "fail"}


@dataclass
class Streak:
    """A cause of failure, followed back through the runs that tried its cases."""

    group: FailureGroup
    began: StoredRun
    runs: int = 1
    last_passed: StoredRun | None = None

    def on_its_hardware(self, slot: str) -> bool:
        slots = {target.slot for target in self.group.targets}
        return slot in slots or ANY_SLOT in (slot, *slots)


def runs_table(runs: Sequence[StoredRun], limit: int) -> Table:
    """`runs` are oldest first."""
    rows = []
    for run in runs[-limit:]:
        status = ExitStatus(run.ending().status)
        what = " ".join(filter(None, (run.command, listed(run.start.suites, 2))))
        rows.append(
            [
                Field(run.name),
                Field(one_line(what)),
                Field(_commit(run)),
                Field(VERDICTS[status][0], _COLOURS.get(status, "xfail")),
                Field(in_words(run.counts())),
            ]
        )
    hidden = len(runs) - limit
    more = f"and {counted(hidden, 'older run')}: -n shows more" if hidden > 0 else ""
    return Table("Runs, oldest first", ["run", "command", "commit", "", "cases"], rows, more)


def streaks_table(runs: Sequence[StoredRun]) -> Table:
    rows = []
    for streak in find_streaks(runs):
        target, _, result = streak.group.example
        before = streak.last_passed
        since = f"{_named(streak.began)}, {counted(streak.runs, 'run')}; " + (
            f"last passed in {_named(before)}" if before else "no stored run passed it"
        )
        what = Field(headline(result), result.status)
        rows.append([Field(one_line(target.kernel)), what, Field(since)])
    return Table("Current failures", ["kernel", "what is wrong", "failing since"], rows)


def case_table(runs: Sequence[StoredRun], case_id: str) -> Table:
    rows = [
        [
            Field(run.name),
            Field(_commit(run)),
            Field(result.status, result.status),
            Field(one_line(device.model if device else "")),
            Field("" if result.status == "pass" else one_line(message(result))),
        ]
        for run in runs
        for _, device, result in run.find(case_id)
    ]
    return Table(one_line(case_id), ["run", "commit", "status", "device", ""], rows)


def find_streaks(runs: Sequence[StoredRun]) -> list[Streak]:
    """For what failed in the latest run of each suite. A search's failures are not the kernel's."""
    runs = [run for run in runs if run.command != "tune"]
    latest = {frozenset(run.start.suites): number for number, run in enumerate(runs)}
    streaks: list[Streak] = []
    for number in sorted(latest.values()):
        found = [Streak(group, runs[number]) for group in _causes(runs[number])]
        streaks += found
        for older in reversed(runs[:number]):
            if found := [streak for streak in found if streak.last_passed is None]:
                _step_back(found, older)
    return streaks


def _causes(run: StoredRun) -> list[FailureGroup]:
    groups: dict[Hashable, FailureGroup] = {}
    for target, device, result in run.failures():
        groups.setdefault(group_key(target, result), FailureGroup()).add(target, device, result)
    return sorted(groups.values(), key=FailureGroup.order)


def _step_back(streaks: list[Streak], run: StoredRun) -> None:
    """A run that did not try the cases neither extends a streak nor ends it."""
    wanted = {case_id for streak in streaks for case_id in streak.group.ids}
    outcomes: dict[str, list[tuple[str, Status]]] = {}
    for target, case_id, status in run.statuses(wanted):
        outcomes.setdefault(case_id, []).append((target.slot, status))
    for streak in streaks:
        statuses = set(_statuses(streak, outcomes))
        unexpected = streak.group.example.result.status == "xpass"
        if statuses & ({"xpass"} if unexpected else WRONG):
            streak.began, streak.runs = run, streak.runs + 1
        elif statuses & (RIGHT | WRONG):
            streak.last_passed = run


def _statuses(streak: Streak, outcomes: dict[str, list[tuple[str, Status]]]) -> Iterator[Status]:
    for case_id in streak.group.ids:
        for slot, status in outcomes.get(case_id, ()):
            if streak.on_its_hardware(slot):
                yield status


def _commit(run: StoredRun) -> str:
    return one_line((run.start.git_commit or "")[:COMMIT_DIGITS])


def _named(run: StoredRun) -> str:
    return f"{run.name} (commit {_commit(run)})" if _commit(run) else run.name
