"""How each status is named and marked. Every mark differs in shape, so colour is never needed."""

from collections import Counter
from typing import NamedTuple

from orchestrator.errors import ExitStatus
from orchestrator.events import RunEnded
from workers.model.result import FAILING, Status

Counts = Counter[Status]

VERDICTS = {
    ExitStatus.OK: ("OK", "bold green"),
    ExitStatus.FAILED: ("FAILED", "bold red"),
    ExitStatus.USAGE: ("NOT RUN", "bold red"),
    ExitStatus.INCOMPLETE: ("INCOMPLETE", "bold yellow"),
    ExitStatus.INTERRUPTED: ("INTERRUPTED", "bold yellow"),
}


class StatusStyle(NamedTuple):
    words: str
    """The words after a number of cases."""
    mark: str
    ascii_mark: str
    style: str


STATUS_STYLES: dict[Status, StatusStyle] = {
    "crash": StatusStyle("crashed", "!", "!", "bold red"),
    "timeout": StatusStyle("timed out", "T", "T", "bold red"),
    "error": StatusStyle("did not build or launch", "E", "E", "bold red"),
    "fail": StatusStyle("failed", "✗", "X", "bold red"),
    "flaky": StatusStyle("flaky", "~", "~", "bold magenta"),
    "xpass": StatusStyle("passed unexpectedly", "U", "U", "bold magenta"),
    "xfail": StatusStyle("failed as known", "k", "k", "yellow"),
    "pass": StatusStyle("passed", "✓", "+", "green"),
    "built": StatusStyle("built but not run", "b", "b", "blue"),
    "skip": StatusStyle("skipped", "-", "-", "dim"),
}
"""Ordered worst first: a set of cases is shown as the first status that it has."""


def worst(counts: Counts) -> Status | None:
    return next((status for status in STATUS_STYLES if counts[status]), None)


def failing(counts: Counts) -> int:
    return sum(counts[status] for status in FAILING)


def present(counts: Counts) -> list[Status]:
    """The statuses that occur, passes first."""
    return sorted((status for status in STATUS_STYLES if counts[status]), key=lambda s: s != "pass")


def verdict_of(ended: RunEnded, cases: int) -> str:
    is_unchanged = ended.unchanged and not cases and ended.status == ExitStatus.OK
    return "UNCHANGED" if is_unchanged else VERDICTS[ExitStatus(ended.status)][0]


def in_words(counts: Counts) -> str:
    parts = [f"{counts[status]:,} {STATUS_STYLES[status].words}" for status in present(counts)]
    return ", ".join(parts) or "no results"


def in_brief(counts: Counts) -> str:
    """The worst status and how many of the cases have it, short enough for a table's cell."""
    status = worst(counts)
    if status is None:
        return "not run"
    total = counts.total()
    share = f"{counts[status]:,}" + (f"/{total:,}" if counts[status] < total else "")
    return f"{status.upper() if status in FAILING else status} {share}"
