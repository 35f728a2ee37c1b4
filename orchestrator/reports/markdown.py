"""A summary in Markdown, short enough for a CI job's page."""

import re
from collections.abc import Iterator

from orchestrator.reports import changes, overview
from orchestrator.reports.changes import PageReport, RunDiff
from orchestrator.reports.details import FailureReport, failure_reports, in_plain_text
from orchestrator.reports.text import Table, counted, one_line

MAX_IN_FULL = 25
MAX_ROWS = 100
"""These two limits keep the file far below the 1 MiB that GitHub takes for a job's summary."""

# Markup, and what a forge would turn into a link, an emoji or a formula.
_SPECIAL = re.compile(r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//|[\w+-]+:)|(?<=www)\.")


class Markdown(PageReport):
    def _page(self, comparison: RunDiff | None) -> str:
        return "\n\n".join(self._blocks(comparison)) + "\n"

    def _blocks(self, comparison: RunDiff | None) -> Iterator[str]:
        tally = self._tally
        yield f"## {overview.verdict(tally)}: {overview.totals(tally)}"
        yield _text(overview.identity(tally.started))
        yield from (f"> **Warning:** {_text(warning)}" for warning in overview.warnings(tally))
        if comparison and self._previous:
            yield f"### Since {self._previous.name}: {changes.change_in_words(comparison)}"
            yield from map(_text, changes.change_remarks(comparison))
            yield from (_table(table, "####") for table in changes.change_tables(comparison))
        if found := failure_reports(tally, name_run=True):
            yield _table(overview.failure_index(found), "###")
            yield from (_failure(*numbered) for numbered in enumerate(found[:MAX_IN_FULL], 1))
        if len(found) > MAX_IN_FULL:
            more = counted(len(found) - MAX_IN_FULL, "more cause")
            yield f"And {more}: `orchestrate report --all` shows each in full."
        yield from (_table(table, "###") for table in overview.tables(tally))


def _text(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", one_line(text))


def _table(table: Table, level: str) -> str:
    rows = [table.header, ["---"] * len(table.header)]
    rows += [[field.text.strip() for field in row] for row in table.rows[:MAX_ROWS]]
    lines = ["| " + " | ".join(map(_text, row)) + " |" for row in rows]
    extra = len(table.rows) - MAX_ROWS
    notes = [f"And {counted(extra, 'more row')}." if extra > 0 else "", _text(table.footnote)]
    return "\n\n".join(filter(None, [f"{level} {_text(table.title)}", "\n".join(lines), *notes]))


def _failure(number: int, entry: FailureReport) -> str:
    body = f"{entry.message}\n{in_plain_text(entry.details)}"
    fence = "`" * max(3, *(len(ticks) + 1 for ticks in re.findall("`*", body)))
    title = f"{number}. {entry.status.upper()} {entry.kernel} {entry.headline}: {entry.extent}"
    return f"#### {_text(title)}\n\n{fence}text\n{body}\n{fence}"
