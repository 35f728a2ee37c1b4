"""Shows a run on standard output: the dashboard or lines of progress, and then the summary."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice

from rich.console import Console
from rich.text import Text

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
from orchestrator.reports.console import is_live, open_console, print_lines
from orchestrator.reports.details import headline
from orchestrator.reports.statuses import in_words
from orchestrator.reports.summary import print_summary
from orchestrator.reports.tally import Tally
from orchestrator.reports.text import counted, duration, listed, one_line

Summary = Callable[[Console, Tally], None]

FIRST_INTERVAL = 5.0
LONGEST_INTERVAL = 60.0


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
            case Notice():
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
