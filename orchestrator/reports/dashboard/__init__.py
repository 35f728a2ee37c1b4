"""The live dashboard: from the top, progress, a grid of ops, the workers and the failures."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.segment import Segment

from orchestrator.events import Event, ResultsArrived, RunEnded, TargetsAdded, WorkerChanged
from orchestrator.reports.dashboard.drawing import Glyphs, Line, fit
from orchestrator.reports.dashboard.failures import Failures
from orchestrator.reports.dashboard.grid import Grid
from orchestrator.reports.dashboard.header import header
from orchestrator.reports.dashboard.progress import Progress
from orchestrator.reports.dashboard.workers import Workers
from orchestrator.reports.tally import Tally

FRAMES_PER_SECOND = 4
RATE_WINDOW_SECONDS = 20
MANY_WORKERS, DRAWING_SHARE = 1000, 0.02
"""With more workers, a frame is kept until drawing it has been only this share of the time."""
FAILURE_ROWS = 4
"""Rows that are kept free for failures, so that the first few move nothing."""
WORKERS_SHARE = 1 / 4
"""The most that the workers take of the screen's rows."""


class Dashboard:
    """A listener that draws itself. Events come on the run's thread, and frames on rich's."""

    def __init__(self, console: Console, tally: Tally) -> None:
        self._console, self._tally = console, tally
        self._glyphs = glyphs = Glyphs(unicode=console.encoding.startswith("utf"))
        self._progress = progress = Progress()
        self._grid, self._workers = Grid(glyphs, progress), Workers(glyphs, progress)
        self._failures = Failures(glyphs, progress, tally)
        self._lock = threading.Lock()
        self._live: Live | None = None
        self._latest: tuple[tuple[int, int], float, list[Line]] = (0, 0), 0.0, []
        self._began = time.monotonic()
        self._done: deque[tuple[float, int]] = deque(maxlen=RATE_WINDOW_SECONDS * FRAMES_PER_SECOND)

    def handle(self, event: Event) -> None:
        with self._lock:
            is_first_plan = isinstance(event, TargetsAdded) and not self._progress.revision
            self._tally.handle(event)
            match event:
                case ResultsArrived():
                    self._progress.count(event)
                    self._failures.count(event)
                case WorkerChanged():
                    self._workers.change(event)
                case TargetsAdded():
                    self._progress.plan(event.targets)
        # However short the run, these two are drawn. A frame takes the lock, so it is free by now.
        if self._live and (is_first_plan or isinstance(event, RunEnded)):
            self._live.refresh()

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
        ) as self._live:
            yield

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width, height = options.max_width, options.size.height
        size, stale_at, lines = self._latest
        if size != (width, height) or time.monotonic() >= stale_at or self._tally.ended:
            began = time.thread_time()
            with self._lock:
                lines = self._frame(width, height)
            cost = time.thread_time() - began
            kept = cost / DRAWING_SHARE if self._workers.count > MANY_WORKERS else 0.0
            self._latest = (width, height), time.monotonic() + kept, lines
        for line in lines[:height]:
            yield from Segment.simplify(fit(line, width))
            yield Segment.line()

    def _frame(self, width: int, height: int) -> list[Line]:
        now, failures = time.monotonic(), self._failures
        figures = now - self._began, self._rate(now)
        top = header(self._glyphs, self._tally, failures.verdict(), width, *figures)
        workers = self._workers.draw(width, int(height * WORKERS_SHARE))
        room = height - len(top) - len(workers)
        layout = self._grid.layout(width, room - FAILURE_ROWS)
        free = room - (layout.height if layout else 0)
        if failures.rows(lines_each=1) > free:
            # Failures only grow, so the grid gives way once and stays so.
            layout = self._grid.layout(width, room // 2) or layout
        grid = self._grid.draw(layout, self._workers.running(), width) if layout else []
        roomy = failures.rows(lines_each=2) <= free
        return [*top, *grid, *workers, *failures.draw(width, room - len(grid), roomy)]

    def _rate(self, now: float) -> float | None:
        if not self._tally.done:
            return None
        self._done.append((now, self._tally.done))
        since, before = self._done[0]
        return (self._tally.done - before) / (now - since) if now - since > 0.5 else None
