"""A run on standard output: progress while it lasts, and then the summary."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console

from orchestrator.events import Event, Listener, RunEnded
from orchestrator.reports.console import is_watched, open_console
from orchestrator.reports.plain import PlainProgress
from orchestrator.reports.summary import print_summary
from orchestrator.reports.tally import Tally

Summary = Callable[[Console, Tally], None]


class _TerminalReport:
    def __init__(self, screen: ExitStack, summary: Summary) -> None:
        self._screen, self._summary = screen, summary
        self._console, self._tally = open_console(), Tally()
        self._progress: Listener = PlainProgress(self._console, self._tally)
        if is_watched(self._console):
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
