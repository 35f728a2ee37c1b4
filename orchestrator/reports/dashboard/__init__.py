"""The live dashboard: progress, an op by dtype grid per back end, the workers and the failures."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.segment import Segment

from orchestrator.events import Event, ResultsArrived, TargetsAdded, WorkerChanged
from orchestrator.reports.dashboard import panels
from orchestrator.reports.dashboard.drawing import Glyphs, Line, beside, fit
from orchestrator.reports.dashboard.grid import Grid
from orchestrator.reports.tally import Tally
from workers.model.device import Device

FRAMES_PER_SECOND = 4
GRID_SHARE = 0.02
"""The share of one core that drawing the grid may take. A large grid is drawn less often."""
RATE_WINDOW_SECONDS = 20
SIDE_BY_SIDE_FROM = 130
"""The screen width from which the workers and the failures are drawn side by side."""
LOWER_SHARE = 0.4
"""The most that those two panels take of the rows under the progress bar."""


class Dashboard:
    """A listener that draws itself. Events come on the run's thread, and frames on rich's."""

    def __init__(self, console: Console, tally: Tally) -> None:
        self._console, self._tally = console, tally
        self._glyphs = Glyphs(unicode=console.encoding.startswith("utf"))
        self._grid = Grid(self._glyphs)
        self._grid_lines: list[Line] = []
        self._grid_size, self._grid_due = (0, 0), 0.0
        self._workers: dict[Device, WorkerChanged] = {}
        self._lock = threading.Lock()
        self._began = time.monotonic()
        self._progress: deque[tuple[float, int]] = deque(
            maxlen=RATE_WINDOW_SECONDS * FRAMES_PER_SECOND
        )

    def handle(self, event: Event) -> None:
        with self._lock:
            self._tally.handle(event)
            match event:
                case ResultsArrived():
                    self._grid.count(event.target, event.results)
                case WorkerChanged():
                    self._workers[event.device] = event
                case TargetsAdded():
                    self._grid.plan(event.targets)

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Shows it on the alternate screen, where each frame repairs a resize or a stray line."""
        with Live(
            self,
            console=self._console,
            screen=True,
            refresh_per_second=FRAMES_PER_SECOND,
            redirect_stdout=False,
            redirect_stderr=False,
        ):
            yield

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width, height = options.max_width, options.size.height
        with self._lock:
            lines = self._frame(width, height)
        for line in lines[:height]:
            yield from Segment.simplify(fit(line, width))
            yield Segment.line()

    def _frame(self, width: int, height: int) -> list[Line]:
        glyphs, tally = self._glyphs, self._tally
        now = time.monotonic()
        top = panels.progress(glyphs, tally, width, now - self._began, self._rate(now))
        rows = height - len(top)
        grid = self._draw_grid((width, rows - self._rows_below(width, rows)), now)
        return [*top, *grid, *self._below(width, rows - len(grid))]

    def _draw_grid(self, size: tuple[int, int], now: float) -> list[Line]:
        if size != self._grid_size or now >= self._grid_due:
            began = time.thread_time()
            self._grid_lines, self._grid_size = self._grid.draw(*size), size
            self._grid_due = now + (time.thread_time() - began) / GRID_SHARE
        return self._grid_lines

    def _rate(self, now: float) -> float | None:
        if not self._tally.done:
            return None
        self._progress.append((now, self._tally.done))
        since, before = self._progress[0]
        return (self._tally.done - before) / (now - since) if now - since > 0.5 else None

    def _rows_below(self, width: int, rows: int) -> int:
        """The rows under the grid. Failures do not count, so the grid does not jump at one."""
        workers = min(len(self._workers), panels.WORKER_ROWS) + 1
        failures = panels.FAILURE_ROWS + 1
        wanted = max(workers, failures) if width >= SIDE_BY_SIDE_FROM else workers + failures
        return min(wanted, int(rows * LOWER_SHARE))

    def _below(self, width: int, rows: int) -> list[Line]:
        glyphs, workers = self._glyphs, list(self._workers.values())
        if width >= SIDE_BY_SIDE_FROM:
            left = width * 2 // 5
            failures = panels.failures(glyphs, self._tally, width - left, rows)
            return beside([panels.workers(glyphs, workers, left - 2, rows), failures], left)
        upper = panels.workers(glyphs, workers, width, rows // 2)
        return upper + panels.failures(glyphs, self._tally, width, rows - len(upper))
