"""The builds that a session has been asked to check, turned into backlogs as hardware allows."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import NamedTuple

from orchestrator.events import Event, Target, TargetsAdded
from orchestrator.run.backlog import Backlog
from orchestrator.run.placement import Hardware, Place
from orchestrator.run.plan import NOWHERE, Plan, Planned, Split
from orchestrator.run.progress import LastTime, Progress
from orchestrator.run.selection import Build


class Check(NamedTuple):
    builds: Sequence[Build]
    purpose: int
    only: Place | None
    last_time: LastTime
    repeats: bool


class Agenda:
    def __init__(
        self,
        hardware: Hardware,
        stored: Iterable[Target],
        split: Split | None,
        emit: Callable[[Event], None],
    ) -> None:
        self.planned: dict[int, Planned] = {}
        self.progress = Progress()
        self.checks: list[Check] = []
        """Those under way, of which hardware that joins gets its share."""
        self._hardware, self._emit = hardware, emit
        self._announced = {target.number: target for target in stored}
        self._plan = Plan(hardware, self._announced.values(), split)
        self._purposes = count(1)
        self._queued: set[int] = set()

    def purpose(self, again: bool) -> int:
        return next(self._purposes) if again else 0

    def place(self, builds: Sequence[Build], purpose: int, only: Place | None) -> list[Planned]:
        """Their targets. Those that are new or have changed are announced."""
        found = [each for build in builds for each in self._plan.place(build, purpose)]
        found = [each for each in found if only in (None, each.place)]
        self.planned.update((each.target.number, each) for each in found)
        targets = (each.target for each in found)
        if news := tuple(t for t in targets if self._announced.get(t.number) != t):
            self._announced.update((target.number, target) for target in news)
            self._emit(TargetsAdded(news))
        return [each for each in found if each.target.cases or not each.build.indices]

    def backlogs(self, check: Check) -> list[Backlog]:
        """The work that is not queued yet, with the cases that failed last time in front."""
        early, rest = [], []
        for planned in self._unqueued(check, nowhere=False):
            resumed = planned.target.number in self.progress.done
            first = [] if resumed else check.last_time.early_cases(planned.build)
            early += [Backlog(planned, first)] if first else []
            rest.append(self.progress.backlog(planned, left_out=first))
        for backlog in (*early, *rest):
            backlog.repeats = check.repeats
        return early + rest

    def close(self) -> list[Backlog]:
        """The skips, for what has found no device. They come last because one might have joined."""
        checks, self.checks = self.checks, []
        skips = []
        for check in checks:
            for planned in self._unqueued(check, nowhere=True):
                skips.append(self.progress.backlog(planned))
                skips[-1].skip_reason = self._hardware.why_not(planned.place.need)
        return skips

    def _unqueued(self, check: Check, nowhere: bool) -> list[Planned]:
        found = [
            each
            for each in self.place(check.builds, check.purpose, check.only)
            if (each.target.slot == NOWHERE) == nowhere and each.target.number not in self._queued
        ]
        self._queued.update(each.target.number for each in found)
        return found
