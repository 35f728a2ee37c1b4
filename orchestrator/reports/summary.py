"""The summary that ends a run: each cause of failure, the totals, and what to type next."""

from rich.console import Console
from rich.text import Text

from orchestrator.errors import ExitStatus
from orchestrator.reports import overview
from orchestrator.reports.console import is_live, print_lines, table_lines, wrapped
from orchestrator.reports.details import (
    LABEL_COLUMNS,
    Detail,
    FailureReport,
    command,
    failure_reports,
)
from orchestrator.reports.statuses import STATUS_STYLES, VERDICTS
from orchestrator.reports.tally import Tally
from orchestrator.reports.text import counted

IN_FULL_ON_SCREEN = 10
IN_FULL_IN_LOG = 200
"""A log can be searched, so it can hold more."""
INDEX_FROM = 3
_STYLES = {"next": "bold cyan", "hint": "bold", "only on": "bold yellow", "build": "dim"}


def print_summary(
    console: Console, tally: Tally, everything: bool = False, name_run: bool = False
) -> None:
    found = failure_reports(tally, name_run)
    limit = IN_FULL_ON_SCREEN if is_live(console) else IN_FULL_IN_LOG
    in_full = found if everything else found[:limit]
    lines = failure_lines(console, in_full)
    for table in overview.tables(tally):
        lines += table_lines(console, table)
    if len(found) >= INDEX_FROM:
        lines += table_lines(console, overview.failure_index(found))
    lines.append(Text())
    for warning in overview.warnings(tally):
        lines += [Text(line, "yellow") for line in wrapped(console, warning, 0)]
    lines += _closing(tally, found, cut_short=len(in_full) < len(found))
    print_lines(console, lines)


def failure_lines(console: Console, found: list[FailureReport]) -> list[Text]:
    lines = []
    outputs: dict[str, int] = {}
    for number, entry in enumerate(found, 1):
        style = STATUS_STYLES[entry.status].style
        title = (f"{number}. {entry.status.upper()} ", style), (entry.kernel, "bold")
        lines += [Text(), Text.assemble(*title, f" {entry.headline}: {entry.extent}")]
        lines += [Text(f"  {line}") for line in wrapped(console, entry.message, 2)]
        for detail in entry.details:
            # Kernels that share a source share its compile error.
            if detail.label == "output" and outputs.setdefault(detail.text, number) != number:
                detail = Detail("output", f"the same as under {outputs[detail.text]}.")
            lines += _detail_lines(console, detail)
    return lines


def _detail_lines(console: Console, detail: Detail) -> list[Text]:
    body = (
        detail.text.split("\n") if detail.verbatim else wrapped(console, detail.text, LABEL_COLUMNS)
    )
    style = _STYLES.get(detail.label, "")
    labels = [f"  {detail.label}", *[""] * (len(body) - 1)]
    return [
        Text.assemble((label.ljust(LABEL_COLUMNS), "dim"), (line, style))
        for label, line in zip(labels, body, strict=True)
    ]


def _closing(tally: Tally, found: list[FailureReport], cut_short: bool) -> list[Text]:
    status, run = overview.exit_status(tally), tally.started
    lines = [Text(overview.identity(tally.started), "dim")]
    steps = []
    if run and cut_short:
        steps.append(("Every failure in full:", command(run, "report", run.name, "--all")))
    if run and run.command == "run" and found:
        steps.append(("After a fix:", command(run, "run", *run.suites, "--failed", run.name)))
    if run and (won := next((each for each in tally.searches.values() if each.best), None)):
        steps.append(("To use them:", command(run, "bench", *run.suites, "--tuned", won.file)))
    unfinished = not tally.searches if tally.is_search else tally.done < tally.planned
    if run and run.command != "bench" and unfinished and status != ExitStatus.OK:
        resume = command(run, run.command, *run.suites, "--resume", run.name)
        steps.append(("To finish it:", resume))
    lines += [Text.assemble(f"{label} ", (typed, "cyan")) for label, typed in steps]
    causes = f" ({counted(len(found), 'cause')})" if found else ""
    lines.append(Text.assemble(VERDICTS[status], f"{causes}: {overview.totals(tally)}"))
    return lines
