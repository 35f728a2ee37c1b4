"""The stored runs in order, and for each current failure the run in which it began."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.errors import ExitStatus
from orchestrator.events import ResultsArrived
from orchestrator.reports.changes import RIGHT, WRONG
from orchestrator.reports.details import headline, message
from orchestrator.reports.overview import COMMIT_DIGITS
from orchestrator.reports.statuses import in_words, verdict_of
from orchestrator.reports.tally import ANY_SLOT, FailureGroup, Tally
from orchestrator.reports.text import Field, Row, Table, counted, listed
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


def runs_table(runs: Sequence[StoredRun], limit: int) -> Table:
    """Lists the latest `limit` of `runs`, which are oldest first."""
    rows: list[Row] = []
    for run in runs[-limit:]:
        ended, counts = run.ending(), run.counts()
        status = ExitStatus(ended.status)
        what = " ".join(filter(None, (run.command, listed(run.start.suites, 2))))
        outcome = Field(verdict_of(ended, counts.total()), _COLOURS.get(status, "xfail"))
        rows.append([run.name, what, _commit(run), outcome, in_words(counts)])
    hidden = len(runs) - limit
    more = f"and {counted(hidden, 'older run')}: -n shows more" if hidden > 0 else ""
    return Table("Runs, oldest first", ["run", "command", "commit", "", "cases"], rows, more)


def streaks_table(runs: Sequence[StoredRun]) -> Table:
    rows: list[Row] = []
    for streak in find_streaks(runs):
        target, _, result = streak.group.example
        before = streak.last_passed
        since = f"{_named(streak.began)}, {counted(streak.runs, 'run')}; " + (
            f"last passed in {_named(before)}" if before else "no stored run passed it"
        )
        diagnosis, failure = streak.group.diagnosis, result.failure
        about = (diagnosis.pattern if diagnosis else None) or (failure.place if failure else None)
        what = Field(", ".join(filter(None, (headline(result), about))), result.status)
        rows.append([target.kernel, what, since])
    return Table("Current failures", ["kernel", "what is wrong", "failing since"], rows)


def case_table(runs: Sequence[StoredRun], case_id: str) -> Table:
    rows: list[Row] = []
    for run in runs:
        for _, device, result in run.find(case_id):
            status, model = Field(result.status, result.status), device.model if device else ""
            why = "" if result.status == "pass" else message(result)
            rows.append([run.name, _commit(run), status, model, why])
    return Table(case_id, ["run", "commit", "status", "device", ""], rows)


def find_streaks(runs: Sequence[StoredRun]) -> list[Streak]:
    """Follows back each failure in the latest run of each suite. Searches do not count."""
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
    tally = Tally()
    for target, device, result in run.failures():
        tally.handle(ResultsArrived(target, device, [result]))
    for event in run.diagnoses():
        tally.handle(event)
    return tally.failures


def _step_back(streaks: list[Streak], run: StoredRun) -> None:
    """Extends or ends streaks with an older run. One that did not try the cases does neither."""
    wanted = {case_id for streak in streaks for case_id in streak.group.ids}
    outcomes: dict[str, list[tuple[str, Status]]] = {}
    for target, case_id, status in run.statuses(wanted):
        outcomes.setdefault(case_id, []).append((target.slot, status))
    for streak in streaks:
        slots = {target.slot for target in streak.group.targets}
        found = (outcome for case_id in streak.group.ids for outcome in outcomes.get(case_id, ()))
        statuses = {status for slot, status in found if slot in slots or ANY_SLOT in (slot, *slots)}
        unexpected = streak.group.example.result.status == "xpass"
        if statuses & ({"xpass"} if unexpected else WRONG):
            streak.began, streak.runs = run, streak.runs + 1
        elif statuses & (RIGHT | WRONG):
            streak.last_passed = run


def _commit(run: StoredRun) -> str:
    return (run.start.git_commit or "")[:COMMIT_DIGITS]


def _named(run: StoredRun) -> str:
    return f"{run.name} (commit {_commit(run)})" if _commit(run) else run.name
