"""Shows a run on standard output: progress while it lasts, and a summary at its end."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice

from rich.console import Console
from rich.text import Text

from orchestrator.errors import ExitStatus
from orchestrator.events import (
    Event,
    Listener,
    Notice,
    ResultsArrived,
    RunEnded,
    RunStarted,
    TargetsAdded,
    Timed,
)
from orchestrator.reports import overview
from orchestrator.reports.console import is_live, open_console, print_lines, table_lines, wrapped
from orchestrator.reports.details import (
    LABEL_COLUMNS,
    Detail,
    FailureReport,
    command,
    failure_reports,
    headline,
)
from orchestrator.reports.statuses import STATUS_STYLES, VERDICTS, in_words
from orchestrator.reports.tally import Tally
from orchestrator.reports.text import counted, duration, listed, one_line, printable
from workers.ops.op import Op

Summary = Callable[[Console, Tally], None]

FIRST_INTERVAL = 5.0
LONGEST_INTERVAL = 60.0

IN_FULL_ON_SCREEN = 10
IN_FULL_IN_LOG = 200
"""A log can be searched, so it can hold more."""
INDEX_FROM = 3
MAX_INFERRED = 5
_STYLES = {"next": "bold cyan", "hint": "bold", "only on": "bold yellow", "build": "dim"}


def print_summary(
    console: Console, tally: Tally, everything: bool = False, name_run: bool = False
) -> None:
    """Prints each cause of failure, the totals, and what to type next."""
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


def print_inference(ops: Iterable[Op]) -> None:
    """Shows what was inferred from each `reference`, unless they are too many to read."""
    inferred = {op.spec.digest: op for op in ops if op.spec}
    if 0 < len(inferred) <= MAX_INFERRED:
        from orchestrator.reports.catalogue import inference

        print(*(printable(inference(op)) for op in inferred.values()), sep="\n\n")
        print("The keys `where`, `shapes` and `domain` correct this.\n", flush=True)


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
    verdict = overview.verdict(tally), VERDICTS[status][1]
    lines.append(Text.assemble(verdict, f"{causes}: {overview.totals(tally)}"))
    return lines


class PlainProgress:
    """Progress for a pipe or a CI log: a line for each new cause, and totals now and then."""

    def __init__(self, console: Console, tally: Tally) -> None:
        self._console, self._tally = console, tally
        self._began = time.monotonic()
        self._interval = self._due = FIRST_INTERVAL
        self._announced = 0

    def handle(self, event: Event) -> None:
        tally = self._tally
        tally.handle(event)
        match event:
            case Timed():
                self._progress()
            case ResultsArrived():
                self._new_failures()
                self._progress()
            case RunStarted():
                self._print(f"{event.command} {event.name}: {listed(event.suites)}")
            case TargetsAdded() if len(event.targets) == len(tally.targets):
                self._plan()
            case Notice(closing=False):
                self._print(event.text)

    def _plan(self) -> None:
        """Prints the number of cases, but not for `bench` and `tune`, which add them as they go."""
        tally = self._tally
        if tally.started and tally.started.command == "run":
            kernels = {target.kernel for target in tally.targets.values()}
            self._print(f"{counted(tally.planned, 'case')} of {counted(len(kernels), 'kernel')}")

    def _new_failures(self) -> None:
        groups = self._tally.groups
        if len(groups) > self._announced and not self._tally.is_search:
            for group in islice(groups.values(), self._announced, None):
                result = group.example.result
                self._print(f"{result.status.upper()} {result.id} {headline(result)}")
            self._announced = len(groups)

    def _progress(self) -> None:
        elapsed, tally = time.monotonic() - self._began, self._tally
        if elapsed < self._due:
            return
        self._interval = min(self._interval * 2, LONGEST_INTERVAL)
        self._due = elapsed + self._interval
        share = f"{tally.done:,} of {tally.planned:,}"
        timed = f"; {len(tally.timings):,} timed" if tally.timings else ""
        self._print(f"[{duration(elapsed)}] {share}: {in_words(tally.counts)}{timed}")

    def _print(self, text: str) -> None:
        print_lines(self._console, [Text(one_line(text))])


class _TerminalReport:
    def __init__(self, screen: ExitStack, summary: Summary) -> None:
        self._screen, self._summary = screen, summary
        self._console, self._tally = open_console(), Tally()
        self._progress: Listener = PlainProgress(self._console, self._tally)
        if is_live(self._console):
            from orchestrator.reports.dashboard import Dashboard

            self._progress = dashboard = Dashboard(self._console, self._tally)
            screen.enter_context(dashboard.shown())

    def handle(self, event: Event) -> None:
        self._progress.handle(event)
        if isinstance(event, RunEnded):
            self._screen.close()
            self._summary(self._console, self._tally)


@contextmanager
def open_terminal_report(summary: Summary = print_summary) -> Iterator[Listener]:
    with ExitStack() as screen:
        yield _TerminalReport(screen, summary)
