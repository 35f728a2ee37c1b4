"""The workers as the scheduler sees them, and which queue a free one takes its cases from."""

from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Literal, NamedTuple

from orchestrator.events import Target
from orchestrator.run.case_queue import CaseQueue, Span
from orchestrator.run.placement import DeviceGroup, Hardware
from workers.backends import find_kind
from workers.model.device import Device
from workers.model.job import Job, Reply

MIN_WORKERS = 2
"""Even for one case, so that a failure can be repeated elsewhere."""


@dataclass(eq=False)
class FollowUpJob:
    """A follow-up job: a repeat, a diagnosis, a timing."""

    target: Target
    place: DeviceGroup
    job: Job
    then: Callable[[Device, Reply], None]
    give_up: Callable[[str], None] = lambda why: None
    """Called instead of `then` if the job keeps losing its worker."""
    prefer: Collection[Device] = ()
    """While one of these has a worker, no other device gets the job."""
    alone: bool = False
    """Nothing else may run on its card, or for any other device, on its node."""
    losses: int = 0


class AssignedCases(NamedTuple):
    queue: CaseQueue
    span: Span


@dataclass(eq=False)
class GroupQueue:
    """The work for one place."""

    demand: int = 0
    """Cases and errands that it was ever given. It never needs more workers than that."""
    untouched: deque[tuple[int, CaseQueue]] = field(default_factory=deque)
    """With their ranks, ascending."""
    begun: dict[CaseQueue, None] = field(default_factory=dict)
    devices: set[Device] = field(default_factory=set)
    """Those with a worker."""


@dataclass(eq=False)
class WorkerState:
    """One worker."""

    device: Device
    state: Literal["starting", "delayed", "ready"] = "starting"
    task: AssignedCases | FollowUpJob | None = None
    queue: CaseQueue | None = None
    """What it last took cases from, and so has built and loaded."""
    claimed: deque[CaseQueue] = field(default_factory=deque)
    """What it takes next, unless a worker with nothing else to do gets there first."""
    lanes: list[GroupQueue] = field(default_factory=list)


class WorkerTable:
    def __init__(self, hardware: Hardware, limit: int | None) -> None:
        self.hardware = hardware
        self.workers: dict[Device, WorkerState] = {}
        self.idle: dict[WorkerState, None] = {}
        self.lanes: dict[DeviceGroup, GroupQueue] = {}
        self.busy = 0
        self.awaited: set[WorkerState] = set()
        """The busy workers whose answer is still wanted."""
        self._limit = limit
        self._busy_on: Counter[str] = Counter()
        self._reserved: set[str] = set()

    def lane(self, place: DeviceGroup) -> GroupQueue:
        return self.lanes.get(place) or self.lanes.setdefault(place, GroupQueue())

    def assign_workers(self) -> list[Device]:
        """The devices to start workers for. Even under a limit, every place gets one."""
        wanted = [
            self.hardware.at(place)[: max(MIN_WORKERS, lane.demand)]
            for place, lane in self.lanes.items()
        ]
        before = len(self.workers)
        for devices in wanted:
            if devices and not any(map(self.is_coming, devices)):
                self._add(next((d for d in devices if d not in self.workers), devices[0]))
        for rank in zip_longest(*wanted):
            for device in filter(None, rank):
                if self._limit is None or len(self.workers) < self._limit:
                    self._add(device)
        self._assign_lanes()
        return list(self.workers)[before:]

    def is_coming(self, device: Device) -> bool:
        """Whether the device has a worker, or will in a moment."""
        return device in self.workers and self.workers[device].state != "delayed"

    def may_start(self, worker: WorkerState) -> bool:
        below_limit = self._limit is None or self.busy < self._limit
        return below_limit and worker.device.node not in self._reserved

    def suits(self, worker: WorkerState, follow_up: FollowUpJob) -> bool:
        device = worker.device
        if follow_up.alone and _shares_its_node(device) and self._busy_on[device.node]:
            return False
        if device in follow_up.prefer:
            return True
        in_place = device in self.lane(follow_up.place).devices
        return in_place and not any(map(self.is_coming, follow_up.prefer))

    def occupy(self, worker: WorkerState, task: AssignedCases | FollowUpJob) -> None:
        del self.idle[worker]
        worker.task = task
        self.busy += 1
        self.awaited.add(worker)
        self._busy_on[worker.device.node] += 1
        if isinstance(task, FollowUpJob) and task.alone and _shares_its_node(worker.device):
            self._reserved.add(worker.device.node)

    def relieve(self, worker: WorkerState) -> AssignedCases | FollowUpJob | None:
        """The worker is free. Returns what it was doing, if that still matters."""
        task, worker.task, worker.state = worker.task, None, "ready"
        self.idle[worker] = None
        if task is not None:
            self.busy -= 1
            self._busy_on[worker.device.node] -= 1
            self._reserved.discard(worker.device.node)
        if worker not in self.awaited:
            return None
        self.awaited.remove(worker)
        return task

    def forget_work(self) -> None:
        self.awaited.clear()
        for lane in self.lanes.values():
            lane.untouched.clear()
            lane.begun.clear()
        for worker in self.workers.values():
            self.move(worker, None)
            worker.claimed.clear()

    def dismiss(self, worker: WorkerState) -> None:
        del self.workers[worker.device], self.idle[worker]
        self.move(worker, None)

    def move(self, worker: WorkerState, queue: CaseQueue | None) -> None:
        if worker.queue:
            worker.queue.workers -= 1
        worker.queue = queue
        if queue:
            queue.workers += 1

    def _add(self, device: Device) -> None:
        if device not in self.workers:
            self.workers[device] = WorkerState(device)

    def _assign_lanes(self) -> None:
        for worker in self.workers.values():
            worker.lanes = []
        for place, lane in self.lanes.items():
            lane.devices = {device for device in self.hardware.at(place) if device in self.workers}
            for device in lane.devices:
                self.workers[device].lanes.append(lane)


def _shares_its_node(device: Device) -> bool:
    """Cores share caches and memory, and an OpenCL device may be those very cores."""
    return find_kind(device.kind).shares_cores


def choose_queue(worker: WorkerState, exhausted: set[GroupQueue]) -> CaseQueue | None:
    """`exhausted` remembers lanes with nothing to give, since a thousand workers may be asking."""
    if worker.queue and worker.queue.is_open:
        return worker.queue
    lanes = [lane for lane in worker.lanes if lane not in exhausted]
    while True:
        while worker.claimed:
            queue = worker.claimed.popleft()
            if queue.is_open and not queue.workers:
                return queue
        if not _claim(worker, lanes):
            break
    begun = [queue for lane in lanes for queue in lane.begun if queue.is_open]
    if not begun:
        exhausted.update(lanes)
    return max(begun, key=_need, default=None)


def expected_workers(queue: CaseQueue, lane: GroupQueue) -> int:
    """How many will share what is left of it. While other builds wait, nobody else comes."""
    return max(queue.workers, 1 if lane.untouched else len(lane.devices) // len(lane.begun))


def _claim(worker: WorkerState, lanes: list[GroupQueue]) -> bool:
    """Take the first untouched build, and those right behind it that share its references."""
    while waiting := [lane for lane in lanes if lane.untouched]:
        lane = min(waiting, key=lambda lane: lane.untouched[0][0])
        _, queue = lane.untouched[0]
        if worker.claimed and queue.reference_key != worker.claimed[0].reference_key:
            break
        lane.untouched.popleft()
        lane.begun[queue] = None
        worker.claimed.append(queue)
    return bool(worker.claimed)


def _need(queue: CaseQueue) -> float:
    """Long cases count for more, so that a run ends on short ones, which divide evenly."""
    seconds_left_each = queue.waiting * queue.seconds_per_case / (queue.workers + 1)
    return seconds_left_each * queue.seconds_per_case
