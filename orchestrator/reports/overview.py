"""Describes a run as a whole, for every report format: its outcome, totals and tables."""

from collections import Counter

from orchestrator.errors import ExitStatus
from orchestrator.events import RunEnded, RunStarted
from orchestrator.reports.details import FailureReport
from orchestrator.reports.statuses import Counts, failing, in_brief, in_words, verdict_of, worst
from orchestrator.reports.tally import NO_DEVICE, Tally, failing_models, labelled, sum_by
from orchestrator.reports.text import (
    Field,
    Row,
    Table,
    counted,
    duration,
    listed,
    local_time,
    one_line,
    without_emulated,
)
from orchestrator.reports.tiers import tiers_table
from orchestrator.reports.timings import search_in_words, timing_tables
from orchestrator.reports.ulps import ulps_table

MAX_ROWS = 30
MAX_REASONS_PER_STATUS = 8
COMMIT_DIGITS = 10


def exit_status(tally: Tally) -> ExitStatus:
    return ExitStatus(tally.ended.status) if tally.ended else ExitStatus.INCOMPLETE


def verdict(tally: Tally) -> str:
    return verdict_of(tally.ended or RunEnded(ExitStatus.INCOMPLETE, 0.0), tally.planned)


def totals(tally: Tally) -> str:
    missing = tally.planned - tally.done
    unfinished = f"; {missing:,} not run" if missing > 0 else ""
    took = f" in {duration(tally.ended.seconds)}" if tally.ended and tally.ended.seconds else ""
    outcome = search_in_words(tally) if tally.is_search else in_words(tally.counts)
    if tally.ended and tally.ended.unchanged:
        unfinished += f"; {counted(tally.ended.unchanged, 'build')} unchanged, and not run"
    return f"{outcome}{took}{unfinished}"


def identity(run: RunStarted | None) -> str:
    if run is None:
        return ""
    parts = [
        f"{run.command} {run.name}",
        listed(run.suites),
        local_time(run.started),
        f"seed {run.settings.seed}",
        f"effort {run.settings.effort}",
        f"commit {run.git_commit[:COMMIT_DIGITS]}" if run.git_commit else "",
    ]
    return one_line(", ".join(filter(None, parts)))


def warnings(tally: Tally) -> list[str]:
    """The run's notices, what it did not judge or launch, and why it is not complete."""
    notices = [
        text if times == 1 else f"{text} ({times:,} times)"
        for text, times in Counter(tally.notices).items()
    ]
    # `bench` and `tune` leave cases out on purpose, and `--build-only` leaves out all.
    is_run = (
        tally.started
        and tally.started.command == "run"
        and "--build-only" not in tally.started.argv
    )
    unlaunched = tally.unlaunched.lines() if is_run else []
    incomplete = [f"Incomplete: {why}" for why in tally.ended.incomplete] if tally.ended else []
    return [
        one_line(text) for text in (*notices, *tally.unjudged.lines(), *unlaunched, *incomplete)
    ]


def tables(tally: Tally) -> list[Table]:
    found = [] if tally.is_search else [_backends(tally), _kernels_by_model(tally)]
    found += [reasons_table(tally), ulps_table(tally), tiers_table(tally), tally.coverage.table()]
    return [table for table in (*found, *timing_tables(tally)) if table.rows]


def failure_index(found: list[FailureReport]) -> Table:
    digits = len(str(len(found)))
    rows: list[Row] = []
    for number, report in enumerate(found, 1):
        label = Field(f"{number:>{digits}}. {report.status}", report.status)
        place = f" only on {report.only_on.partition(';')[0]}" if report.only_on else ""
        what = f"{report.headline}{place}: {report.message}"
        rows.append([label, report.kernel, f"{report.group.count:,}", what])
    return Table("Failures", ["", "kernel", "cases", "what is wrong"], rows, one_line_each=True)


def _backends(tally: Tally) -> Table:
    sums = sum_by(tally.cells, lambda c: (labelled(c.target.backend, c.target), c.model))
    rows: list[Row] = [
        [backend, model, Field(in_words(counts), worst(counts))]
        for (backend, model), counts in sorted(sums.items())
    ]
    return Table("Back ends", ["back end", "device", "cases"], rows)


def _kernels_by_model(tally: Tally) -> Table:
    """Tabulates the kernels that ran on several models, with model-specific failures first."""
    kernels = tally.kernels
    sums = {kernel: sum_by(cells, lambda cell: cell.model) for kernel, cells in kernels.items()}
    shared = {
        kernel: found for kernel, found in sums.items() if len(found.keys() - {NO_DEVICE}) > 1
    }
    models = sorted({model for found in shared.values() for model in found} - {NO_DEVICE})
    rows = []
    for kernel, found in shared.items():
        fields = [
            Field(in_brief(found[model]), worst(found[model])) if model in found else Field("")
            for model in models
        ]
        only = failing_models(kernels[kernel])
        remark = Field(f"fails only on {listed(only)}" if only else "", "fail")
        passes = not any(map(failing, found.values()))
        rows.append(((not only, passes), [Field(kernel), *fields, remark]))
    rows.sort(key=lambda ranked: ranked[0])
    more = f"and {counted(len(rows) - MAX_ROWS, 'more kernel')}" if len(rows) > MAX_ROWS else ""
    header = ["kernel", *map(_heading, models), ""]
    more = "; ".join(filter(None, [more, "* emulated" * (header[1:-1] != models)]))
    return Table("Kernels by device model", header, [row for _, row in rows[:MAX_ROWS]], more)


def _heading(model: str) -> str:
    return model if (short := without_emulated(model)) == model else f"{short}*"


def reasons_table(tally: Tally, limit: int = MAX_REASONS_PER_STATUS) -> Table:
    rows: list[Row] = []
    seen: Counts = Counter()
    left_out = 0
    for reason in tally.reasons:
        seen[reason.status] += 1
        if seen[reason.status] > limit:
            left_out += reason.count
            continue
        text = f"{reason.text} [{listed(reason.kernels, 3)}]"
        rows.append([Field(reason.status, reason.status), f"{reason.count:,}", text])
    more = f"and {counted(left_out, 'case')} for other reasons" if left_out else ""
    return Table("Not run, or known to fail", ["status", "cases", "reason"], rows, more)
