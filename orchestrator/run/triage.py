"""Asks workers to shrink and explain each group of failures, within a time budget."""

import heapq
import math
import time
from collections import deque
from collections.abc import Hashable
from functools import partial

from orchestrator.events import Diagnosed, Event, Notice, ResultsArrived, Target
from orchestrator.reports.tally import group_key
from orchestrator.reports.text import counted
from orchestrator.run.case_queue import is_costly
from orchestrator.run.placement import same_hardware
from orchestrator.run.session import Session
from orchestrator.run.worker_table import FollowUpJob
from workers.model.case import Effort
from workers.model.device import Device
from workers.model.job import Diagnose, Reply
from workers.model.result import Result

SECONDS_PER_GROUP: dict[Effort, float] = {"quick": 1.0, "standard": 3.0, "thorough": 10.0}
GROUPS_IN_BUDGET = 30
"""Triage takes at most as long as this many groups would, one after another."""
MANY_KERNELS, GROUPS_WITH_MANY = 200, 2
"""When more kernels than this fail, few causes are behind it and few reports will be read."""
CASES_PER_GROUP = 4096
SLOWER_WITH_A_REFERENCE = 4
"""Each trial then follows a graph, so a group gets this multiple of its time."""


class _FailedCases:
    """The smallest failures of a group, in its first target. Empty shapes come last."""

    def __init__(self, target: Target, device: Device, hangs: bool) -> None:
        self.target, self.device, self.hangs = target, device, hangs
        self._worst_first: list[tuple[float, int, str, str]] = []

    def add(self, result: Result) -> None:
        size = math.prod(result.shape) or math.inf
        place = (result.failure and result.failure.place) or ""
        heapq.heappush(self._worst_first, (-size, -result.index, result.id, place))
        if len(self._worst_first) > CASES_PER_GROUP:
            heapq.heappop(self._worst_first)

    def cases(self) -> list[tuple[int, str, str]]:
        """The index, id and source line of each."""
        best_first = sorted(self._worst_first, reverse=True)
        return [(-index, case_id, place) for _, index, case_id, place in best_first]


class TriageQueue:
    """A listener that collects the groups of failures, and diagnoses them at the end."""

    def __init__(self, effort: Effort) -> None:
        self._seconds = SECONDS_PER_GROUP[effort]
        self._groups: dict[Hashable, _FailedCases] = {}
        self._explained: set[tuple[int, str]] = set()
        self._unanswered = 0

    def handle(self, event: Event) -> None:
        if isinstance(event, Diagnosed):
            self._explained.add((event.target.number, event.case_id))
        elif isinstance(event, ResultsArrived) and event.device:
            for result in event.results:
                if result.failure and _can_shrink(result):
                    self._add(event.target, event.device, result)

    def run(self, session: Session) -> None:
        """Kernels take turns, so that one with many causes does not use up the budget."""
        by_kernel: dict[int, deque[_FailedCases]] = {}
        for group in sorted(self._groups.values(), key=lambda group: group.target.number):
            by_kernel.setdefault(group.target.kernel_index, deque()).append(group)
        alone = {kernel for kernel, groups in by_kernel.items() if len(groups) == 1}
        budget = self._seconds * GROUPS_IN_BUDGET
        if len(by_kernel) > MANY_KERNELS:
            budget = GROUPS_WITH_MANY * max(map(self._seconds_for, self._groups.values()))
        while by_kernel:
            for kernel, groups in by_kernel.items():
                self._ask(session, groups.popleft(), kernel in alone)
            by_kernel = {kernel: groups for kernel, groups in by_kernel.items() if groups}
        deadline = time.monotonic() + budget
        session.finish(until=lambda: time.monotonic() > deadline)
        if self._unanswered and time.monotonic() > deadline:
            left = (
                f"{counted(self._unanswered, 'group')} of failures went unshrunk after {budget:g} s"
            )
            session.emit(
                Notice(f"{left}: run fewer kernels, with -k, to shrink theirs", closing=True)
            )

    def _seconds_for(self, group: _FailedCases) -> float:
        return self._seconds * (SLOWER_WITH_A_REFERENCE if group.target.has_example else 1)

    def _add(self, target: Target, device: Device, result: Result) -> None:
        key = group_key(target, result)
        group = self._groups.get(key)
        if group is None or target.number < group.target.number:
            group = self._groups[key] = _FailedCases(target, device, result.status == "timeout")
        if target.number == group.target.number:
            group.add(result)

    def _ask(self, session: Session, group: _FailedCases, is_alone: bool) -> None:
        target, cases = group.target, group.cases()
        case_id = cases[0][1]
        devices = session.planned[target.number].group
        if (target.number, case_id) in self._explained or not session.hardware.at(devices):
            return
        indices, places = [index for index, _, _ in cases], [place for _, _, place in cases]
        job = Diagnose(
            target.kernel_index,
            target.variant,
            indices,
            self._seconds_for(group),
            group.hangs,
            places,
            is_alone,
        )
        node = session.hardware.nodes.get(group.device.node)
        alike = (d for d in (node.devices if node else ()) if same_hardware(d, group.device))
        prefer = [d for d in alike if d in session.hardware.able(devices.needs, d.model)]
        self._unanswered += 1
        then = partial(self._announce, session, target, case_id)
        session.ask(FollowUpJob(target, devices, job, then, prefer=prefer))

    def _announce(
        self, session: Session, target: Target, case_id: str, _: Device, reply: Reply
    ) -> None:
        self._unanswered -= 1
        if reply.diagnosis:
            session.emit(Diagnosed(target, case_id, reply.diagnosis, reply.faults))


def _can_shrink(result: Result) -> bool:
    if result.failure is None or result.failure.check == "build":
        return False
    if result.status == "crash":
        return not is_costly(result)
    return result.status in ("fail", "timeout", "error")
