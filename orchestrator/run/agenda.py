"""The builds that a session has been asked to check, turned into backlogs as hardware allows."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import NamedTuple

from orchestrator.events import Event, Target, TargetsAdded
from orchestrator.run.backlog import CaseQueue
from orchestrator.run.placement import DeviceGroup, Hardware
from orchestrator.run.plan import NOWHERE, PlannedTarget, Split, TargetTable
from orchestrator.run.progress import ResumeState, RunOrder
from orchestrator.run.selection import Build


class CheckRequest(NamedTuple):
    builds: Sequence[Build]
    purpose: int
    only: DeviceGroup | None
    last_time: RunOrder
    repeats: bool


class Planner:
    def __init__(
        self,
        hardware: Hardware,
        stored: Iterable[Target],
        split: Split | None,
        emit: Callable[[Event], None],
    ) -> None:
        self.planned: dict[int, PlannedTarget] = {}
        self.progress = ResumeState()
        self.checks: list[CheckRequest] = []
        """Those under way, of which hardware that joins gets its share."""
        self._hardware, self._emit = hardware, emit
        self._announced = {target.number: target for target in stored}
        self._plan = TargetTable(hardware, self._announced.values(), split)
        self._purposes = count(1)
        self._queued: set[int] = set()

    def purpose(self, again: bool) -> int:
        return next(self._purposes) if again else 0

    def place(
        self, builds: Sequence[Build], purpose: int, only: DeviceGroup | None
    ) -> list[PlannedTarget]:
        """Their targets. Those that are new or have changed are announced."""
        found = [each for build in builds for each in self._plan.place(build, purpose)]
        found = [each for each in found if only in (None, each.place)]
        self.planned.update((each.target.number, each) for each in found)
        targets = (each.target for each in found)
        if news := tuple(t for t in targets if self._announced.get(t.number) != t):
            self._announced.update((target.number, target) for target in news)
            self._emit(TargetsAdded(news))
        return [each for each in found if each.target.cases or not each.build.indices]

    def queues(self, check: CheckRequest) -> list[CaseQueue]:
        """The work that is not queued yet, with the cases that failed last time in front."""
        early, rest = [], []
        for planned in self._unqueued(check, nowhere=False):
            resumed = planned.target.number in self.progress.done
            first = [] if resumed else check.last_time.early_cases(planned.build)
            early += [CaseQueue(planned, first)] if first else []
            rest.append(self.progress.queue(planned, left_out=first))
        for queue in (*early, *rest):
            queue.repeats = check.repeats
        return early + rest

    def close(self) -> list[CaseQueue]:
        """The skips, for what has found no device. They come last because one might have joined."""
        checks, self.checks = self.checks, []
        skips = []
        for check in checks:
            for planned in self._unqueued(check, nowhere=True):
                skips.append(self.progress.queue(planned))
                skips[-1].skip_reason = self._hardware.why_not(planned.place.need)
        return skips

    def _unqueued(self, check: CheckRequest, nowhere: bool) -> list[PlannedTarget]:
        found = [
            each
            for each in self.place(check.builds, check.purpose, check.only)
            if (each.target.slot == NOWHERE) == nowhere and each.target.number not in self._queued
        ]
        self._queued.update(each.target.number for each in found)
        return found
