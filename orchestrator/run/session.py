"""A pool, a scheduler and a journal at work together: what `run`, `bench` and `tune` are made of.

A command queues work with `check` and `ask`, and calls `finish`. If the run has to stop, `finish`
leaves the `with` block early, and `ended` says why.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import count
from typing import NamedTuple

from orchestrator.errors import ExitStatus
from orchestrator.events import Event, Listener, ResultsArrived, RunEnded, Target, TargetsAdded
from orchestrator.pools.base import Pool, Setup
from orchestrator.run.backlog import Backlog
from orchestrator.run.crew import Errand
from orchestrator.run.driver import Driver
from orchestrator.run.journal import Journal
from orchestrator.run.placement import Hardware, Place
from orchestrator.run.plan import NOWHERE, Plan, Planned, Split
from orchestrator.run.progress import LastTime, Progress
from orchestrator.run.record import Record
from orchestrator.run.request import Resources
from orchestrator.run.scheduler import Scheduler
from orchestrator.run.selection import Build
from workers.results import FAILING

STEP_SECONDS = 0.1


class Stopped(Exception):
    """The run ends here. Its text is why."""


class _Checking(NamedTuple):
    """One call of `check`, kept so that hardware that joins gets its share."""

    builds: Sequence[Build]
    purpose: int
    only: Place | None
    last_time: LastTime
    repeats: bool


class Session:
    def __init__(
        self,
        pool: Pool,
        resources: Resources,
        record: Record,
        listeners: Sequence[Listener],
        interrupted: Callable[[], bool],
        build_only: bool,
        split: Split | None,
    ) -> None:
        self.hardware = Hardware(resources.spread or "model")
        self.journal = Journal(record, listeners)
        self.planned: dict[int, Planned] = {}
        self.revise: Callable[[ResultsArrived], None] = lambda event: None
        """May change results in place before anyone hears of them."""
        self.failed: bool | None = None
        """None leaves it to the results."""
        self.incomplete: list[str] = []
        self.ended = RunEnded(ExitStatus.INCOMPLETE, 0.0)
        self._pool, self._resources, self._record = pool, resources, record
        self._interrupted = interrupted
        self._began = time.monotonic()
        self._scheduler = Scheduler(self.hardware, resources.workers, build_only)
        self._driver = Driver(pool, self.hardware, self._scheduler, self.emit)
        self._targets = dict(record.earlier.targets) if record.earlier else {}
        self._plan = Plan(self.hardware, self._targets.values(), split)
        self._progress = Progress()
        self._purposes = count(1)
        self._checking: list[_Checking] = []
        self._queued: set[int] = set()
        self._unmet = list(resources.require)

    def emit(self, event: Event) -> None:
        if isinstance(event, ResultsArrived):
            self.revise(event)
        self.journal.emit(event)

    def place(self, builds: Sequence[Build], again: bool = False) -> list[Planned]:
        """Their targets. `again` makes new ones even for a build that has some."""
        self.survey()
        return self._place(builds, next(self._purposes) if again else 0, None)

    def check(
        self,
        builds: Sequence[Build],
        again: bool = False,
        only: Place | None = None,
        last_time: LastTime | None = None,
        repeats: bool = True,
    ) -> None:
        """Queue all their cases: in every slot, or `only` in one."""
        self.survey()
        last_time = last_time or LastTime()
        purpose = next(self._purposes) if again else 0
        ordered = list(last_time.ordered(builds))
        self._checking.append(_Checking(ordered, purpose, only, last_time, repeats))
        self._queue(self._checking[-1])

    def ask(self, errand: Errand) -> None:
        self._scheduler.ask(errand)

    def why_not(self, planned: Planned) -> str:
        """Why no device can run a target whose slot is empty."""
        return self.hardware.why_not(planned.place.need)

    def finish(self, until: Callable[[], bool] = lambda: False) -> None:
        """Do all that is queued. Or, as soon as `until` holds, drop what is left."""
        self._work(until)
        if not until():
            self._skip_what_is_nowhere()
            self._work(until)
        self._scheduler.abandon()
        self._checking.clear()
        self._publish()

    def _work(self, until: Callable[[], bool]) -> None:
        stranded_since, patience = None, max(self._pool.patience, self._resources.wait)
        self._step(0.0)
        while not (self._scheduler.finished or until()):
            if self._driver.lost:
                raise Stopped(self._driver.lost)
            self._step(0.0 if self._scheduler.has_chores else STEP_SECONDS)
            stranded = self._scheduler.stranded()
            stranded_since = (stranded_since or time.monotonic()) if stranded else None
            if stranded_since and time.monotonic() - stranded_since >= patience:
                self.incomplete.append(_no_device_left(stranded))
                self._scheduler.abandon()

    def _step(self, seconds: float) -> None:
        self._stop_if_due()
        arrived = self._pool.news(seconds)
        if self._interrupted():  # The signal may have reached workers too: their news is void.
            raise Stopped("the run was interrupted")
        for news in arrived:
            self._driver.hear(news)
        if self._driver.grown:
            self._driver.grown = False
            self._unmet = [each for each in self._unmet if each.shortfall(self.hardware)]
            for checking in self._checking:
                self._queue(checking)
        self._driver.act()
        self._publish()
        self.journal.flush_if_due(self._provisional)

    def _stop_if_due(self) -> None:
        limit = self._resources.max_time
        if limit is not None and time.monotonic() - self._began >= limit:
            raise Stopped(f"--max-time ran out after {limit:g} s")
        if self.journal.error:
            raise Stopped(self.journal.error)

    def _publish(self) -> None:
        for event in self._scheduler.events():
            self.emit(event)

    def _provisional(self) -> Iterator[ResultsArrived]:
        for event in self._scheduler.overdue():
            early = ResultsArrived(event.target, event.device, list(map(copy, event.results)))
            self.revise(early)
            yield early

    def _place(self, builds: Sequence[Build], purpose: int, only: Place | None) -> list[Planned]:
        found = [each for build in builds for each in self._plan.place(build, purpose)]
        found = [each for each in found if only in (None, each.place)]
        self.planned.update((each.target.number, each) for each in found)
        news = tuple(p.target for p in found if self._targets.get(p.target.number) != p.target)
        if news:
            self._targets.update((target.number, target) for target in news)
            self.emit(TargetsAdded(news))
        return [each for each in found if each.target.cases or not each.build.indices]

    def _queue(self, checking: _Checking) -> None:
        early, rest = [], []
        for planned in self._place(checking.builds, checking.purpose, checking.only):
            number = planned.target.number
            if planned.target.slot != NOWHERE and number not in self._queued:
                self._queued.add(number)
                resumed = number in self._progress.done
                first = [] if resumed else checking.last_time.early_cases(planned.build)
                early += [Backlog(planned, first)] if first else []
                rest.append(self._progress.backlog(planned, left_out=first))
        for backlog in (*early, *rest):
            backlog.repeats = checking.repeats
            self._scheduler.add(backlog)

    def _skip_what_is_nowhere(self) -> None:
        """Last of all, because a device for it might have joined."""
        checked, self._checking = self._checking, []
        broken = {name for node in self.hardware.nodes.values() for name in node.broken}
        for checking in checked:
            for planned in self._place(checking.builds, checking.purpose, checking.only):
                if planned.target.slot == NOWHERE and planned.target.number not in self._queued:
                    self._queued.add(planned.target.number)
                    backlog = self._progress.backlog(planned)
                    backlog.skip_reason = self.why_not(planned)
                    self._scheduler.add(backlog)
                    if planned.target.backend in broken:
                        self.incomplete.append(backlog.skip_reason)

    def _open(self) -> None:
        record = self._record
        backends = {kernel.backend for kernel in record.kernels}
        backends.update(requirement.backend for requirement in self._unmet)
        self._pool.start(Setup(record.kernels, record.started.settings, sorted(backends)))
        self.journal.listeners.append(self._progress)
        self.journal.replay()
        self.journal.listeners.remove(self._progress)

    def survey(self) -> None:
        """Wait until the hardware is known, and for required devices as long as is allowed."""
        if self._driver.surveyed:
            return
        while not self._driver.surveyed and not self._driver.lost:
            self._step(STEP_SECONDS)
        deadline = time.monotonic() + self._resources.wait
        while not self._driver.lost and time.monotonic() < deadline:
            if self.hardware.nodes and not self._unmet:
                break
            self._step(STEP_SECONDS)
        if self._driver.lost or not self.hardware.nodes:
            raise Stopped(self._driver.lost or "no node of the cluster can be used")

    def _close(self, stopped: str | None) -> None:
        self._scheduler.abandon()
        self._publish()
        self.journal.flush()
        unmet = [requirement.shortfall(self.hardware) for requirement in self._unmet]
        reasons = [*self.incomplete, *unmet, stopped, self.journal.error]
        incomplete = tuple(dict.fromkeys(filter(None, reasons)))
        failed = self.has_failures if self.failed is None else self.failed
        status = ExitStatus.INCOMPLETE if incomplete else ExitStatus.OK
        status = ExitStatus.FAILED if failed else status
        status = ExitStatus.INTERRUPTED if stopped and self._interrupted() else status
        self.ended = RunEnded(status, time.monotonic() - self._began, incomplete)
        self.emit(self.ended)

    @property
    def has_failures(self) -> bool:
        return any(self.journal.counts[status] for status in FAILING)


@contextmanager
def open_session(
    pool: Pool,
    resources: Resources,
    record: Record,
    listeners: Sequence[Listener],
    interrupted: Callable[[], bool] = lambda: False,
    build_only: bool = False,
    split: Split | None = None,
) -> Iterator[Session]:
    session = Session(pool, resources, record, listeners, interrupted, build_only, split)
    try:
        session._open()
        stopped = None
        try:
            yield session
        except Stopped as stop:
            stopped = str(stop)
        session._close(stopped)
    finally:
        session.journal.flush()
        record.writer.close()


def _no_device_left(stranded: list[Target]) -> str:
    places = sorted({f"{target.backend} on {target.slot}" for target in stranded})
    return f"no device is left to run {', '.join(places)}"
