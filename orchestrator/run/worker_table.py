"""The workers as the scheduler sees them, and which queue a free one takes its cases from."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, zip_longest
from typing import Any, Literal, NamedTuple

from orchestrator.events import Target
from orchestrator.run.case_queue import CaseQueue, Span
from orchestrator.run.placement import DeviceGroup, Hardware
from workers.backends import find_kind
from workers.model.device import Device
from workers.model.job import Job, Reply

MIN_WORKERS = 2
"""Started even for one case, so that a failure can be repeated on another device."""


@dataclass(eq=False)
class FollowUpJob:
    """A job that follows from earlier results: a retry, a diagnosis or a timing."""

    target: Target
    group: DeviceGroup
    job: Job
    then: Callable[[Device, Reply], None]
    give_up: Callable[[str], None] = lambda why: None
    """Called instead of `then` if the job keeps losing its worker."""
    prefer: Collection[Device] = ()
    """While one of these devices has a worker, no other device gets the job."""
    alone: bool = False
    """Nothing else may run on the job's card or, for a device that shares the CPU, on its node."""
    losses: int = 0


class SomeDevices(Collection[Device]):
    """The devices that meet a condition. A list for each retry would grow with the cluster."""

    def __init__(self, among: Collection[Device], holds: Callable[[Device], bool]) -> None:
        self._among, self._holds = among, holds

    def __contains__(self, device: Any) -> bool:
        return self._holds(device) and device in self._among

    def __iter__(self) -> Iterator[Device]:
        return filter(self._holds, self._among)

    def __bool__(self) -> bool:
        return any(True for _ in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class AssignedCases(NamedTuple):
    queue: CaseQueue
    span: Span


class ByUrgency:
    """Open queues, the most in need of another worker first.

    Urgency mostly falls, so an entry is corrected only when it comes to the top. A queue whose
    urgency may have risen must be offered again.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, CaseQueue]] = []
        self._listed: dict[CaseQueue, float] = {}
        self._ties = count()

    def offer(self, queue: CaseQueue) -> None:
        if (urgency := _urgency(queue)) > self._listed.get(queue, -1.0):
            self._listed[queue] = urgency
            heapq.heappush(self._heap, (-urgency, next(self._ties), queue))

    def first(self) -> CaseQueue | None:
        while self._heap:
            listed, _, queue = self._heap[0]
            is_latest = self._listed.get(queue) == -listed
            if is_latest and queue.is_open and _urgency(queue) >= -listed:
                return queue
            heapq.heappop(self._heap)
            if is_latest:
                del self._listed[queue]
                if queue.is_open:
                    self.offer(queue)
        return None


@dataclass(eq=False)
class GroupQueue:
    """The case queues of one `DeviceGroup`."""

    demand: int = 0
    """How many cases and jobs it was ever given, which caps the workers started for it."""
    unstarted: deque[tuple[int, CaseQueue]] = field(default_factory=deque)
    """Each with its rank in the whole run, ascending."""
    started: dict[CaseQueue, None] = field(default_factory=dict)
    by_urgency: ByUrgency = field(default_factory=ByUrgency)
    devices: set[Device] = field(default_factory=set)
    """The group's devices that have a worker."""
    sorts: dict[tuple[str, int], Device] = field(default_factory=dict)
    """One of those for each model and size of memory."""
    asleep: dict["WorkerState", None] = field(default_factory=dict)


@dataclass(eq=False)
class WorkerState:
    """What the scheduler knows of one worker."""

    device: Device
    state: Literal["starting", "delayed", "ready"] = "starting"
    task: AssignedCases | FollowUpJob | None = None
    queue: CaseQueue | None = None
    """The queue that it last took cases from, whose build it therefore has loaded."""
    claimed: deque[CaseQueue] = field(default_factory=deque)
    """The queues that it takes next, unless an idle worker gets to them first."""
    groups: list[GroupQueue] = field(default_factory=list)


class WorkerTable:
    """Which workers exist, which are idle, and which device groups each serves."""

    def __init__(self, hardware: Hardware, limit: int | None) -> None:
        self.hardware = hardware
        self.workers: dict[Device, WorkerState] = {}
        self.awake: dict[WorkerState, None] = {}
        """The idle workers that have yet to look for a job."""
        self._asleep: dict[str, dict[WorkerState, None]] = defaultdict(dict)
        """By node, the idle workers that found none. New work must go looking for them."""
        self.groups: dict[DeviceGroup, GroupQueue] = {}
        self.busy = 0
        self.awaited: set[WorkerState] = set()
        """The busy workers whose answer is still wanted."""
        self._limit = limit
        self._busy_on: Counter[str] = Counter()
        self._reserved: set[str] = set()

    def queue_of(self, group: DeviceGroup) -> GroupQueue:
        return self.groups.get(group) or self.groups.setdefault(group, GroupQueue())

    def assign_workers(self) -> list[Device]:
        """Returns the devices to start workers for. Even under `-j`, every group gets one."""
        wanted = [
            self.hardware.at(group)[: max(MIN_WORKERS, work.demand)]
            for group, work in self.groups.items()
        ]
        before = len(self.workers)
        for devices in wanted:
            if devices and not any(map(self.has_worker, devices)):
                self._add(next((d for d in devices if d not in self.workers), devices[0]))
        for rank in zip_longest(*wanted):
            for device in filter(None, rank):
                if self._limit is None or len(self.workers) < self._limit:
                    self._add(device)
        self._assign_groups()
        return list(self.workers)[before:]

    def has_worker(self, device: Device) -> bool:
        """Whether the device has a worker, or will in a moment."""
        return device in self.workers and self.workers[device].state != "delayed"

    def may_start(self, worker: WorkerState) -> bool:
        return not self.is_at_limit and worker.device.node not in self._reserved

    @property
    def is_at_limit(self) -> bool:
        return self._limit is not None and self.busy >= self._limit

    def put_to_sleep(self, worker: WorkerState) -> None:
        del self.awake[worker]
        for asleep in self._sleep_lists(worker):
            asleep[worker] = None

    def wake(self, workers: Iterable[WorkerState]) -> None:
        for worker in list(workers):
            self.take_off_idle(worker)
            self.awake[worker] = None

    def take_off_idle(self, worker: WorkerState) -> None:
        if worker in self.awake:
            del self.awake[worker]
        elif worker in self._asleep[worker.device.node]:
            for asleep in self._sleep_lists(worker):
                del asleep[worker]

    def preferred_node(self, follow_up: FollowUpJob) -> str | None:
        """The one node whose workers alone may take the job, if it names such."""
        if isinstance(follow_up.prefer, SomeDevices):
            return None
        nodes = {device.node for device in follow_up.prefer if self.has_worker(device)}
        return nodes.pop() if len(nodes) == 1 else None

    def sleeper_for(self, follow_up: FollowUpJob) -> WorkerState | None:
        candidates: Iterable[WorkerState] = self.queue_of(follow_up.group).asleep
        if (node := self.preferred_node(follow_up)) is not None:
            candidates = self._asleep[node]
        elif follow_up.prefer and self.hardware.spread == "each":  # It may be for another slot.
            candidates = self._all_asleep()
        return next((w for w in candidates if self.may_start(w) and self.suits(w, follow_up)), None)

    def suits(self, worker: WorkerState, follow_up: FollowUpJob) -> bool:
        device = worker.device
        if follow_up.alone and _shares_its_node(device) and self._busy_on[device.node]:
            return False
        if device in follow_up.prefer:
            return True
        in_group = device in self.queue_of(follow_up.group).devices
        return in_group and not any(map(self.has_worker, follow_up.prefer))

    def occupy(self, worker: WorkerState, task: AssignedCases | FollowUpJob) -> None:
        self.take_off_idle(worker)
        worker.task = task
        self.busy += 1
        self.awaited.add(worker)
        self._busy_on[worker.device.node] += 1
        if isinstance(task, FollowUpJob) and task.alone and _shares_its_node(worker.device):
            self._reserved.add(worker.device.node)

    def release(self, worker: WorkerState) -> AssignedCases | FollowUpJob | None:
        """Marks the worker as idle. Returns its task, unless that was abandoned meanwhile."""
        task, worker.task, worker.state = worker.task, None, "ready"
        self.wake([worker])
        if task is not None:
            self.busy -= 1
            self._busy_on[worker.device.node] -= 1
            self._reserved.discard(worker.device.node)
            if not self._busy_on[worker.device.node]:  # A job may have waited to be alone.
                self.wake(self._asleep[worker.device.node])
        if worker not in self.awaited:
            return None
        self.awaited.remove(worker)
        return task

    def forget_work(self) -> None:
        self.awaited.clear()
        for work in self.groups.values():
            work.unstarted.clear()
            work.started.clear()
            work.by_urgency = ByUrgency()
        for worker in self.workers.values():
            self.move(worker, None)
            worker.claimed.clear()

    def remove(self, worker: WorkerState) -> None:
        del self.workers[worker.device]
        self.take_off_idle(worker)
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

    def _sleep_lists(self, worker: WorkerState) -> list[dict[WorkerState, None]]:
        return [self._asleep[worker.device.node], *(work.asleep for work in worker.groups)]

    def _all_asleep(self) -> Iterator[WorkerState]:
        return (worker for asleep in self._asleep.values() for worker in asleep)

    def _assign_groups(self) -> None:
        self.wake(self._all_asleep())
        for worker in self.workers.values():
            worker.groups = []
        for group, work in self.groups.items():
            work.devices = {device for device in self.hardware.at(group) if device in self.workers}
            work.sorts = {(device.model, device.memory): device for device in work.devices}
            for device in work.devices:
                self.workers[device].groups.append(work)


def _shares_its_node(device: Device) -> bool:
    """Cores share caches and memory, and an OpenCL device may be those very cores."""
    return find_kind(device.kind).shares_cores


def choose_queue(worker: WorkerState, exhausted: set[GroupQueue]) -> CaseQueue | None:
    """The queue that a free worker takes its next cases from.

    Loading a build and computing references cost more than small cases, so the order is: the build
    that it has loaded; one that shares the references in its cache; the first that nobody has
    started; the one most in need of another worker. `exhausted` remembers the groups with nothing
    to give, since a thousand workers may be asking in one step.
    """
    if worker.queue and worker.queue.is_open:
        return worker.queue
    groups = [work for work in worker.groups if work not in exhausted]
    while True:
        while worker.claimed:
            queue = worker.claimed.popleft()
            if queue.is_open and not queue.workers:
                return queue
        if not _claim(worker, groups):
            break
    started = [first for work in groups if (first := work.by_urgency.first())]
    if not started:
        exhausted.update(groups)
    return max(started, key=_urgency, default=None)


def expected_workers(queue: CaseQueue, work: GroupQueue) -> int:
    """How many workers will share the rest of a queue. None joins while other builds wait."""
    return max(queue.workers, 1 if work.unstarted else len(work.devices) // len(work.started))


def _claim(worker: WorkerState, groups: list[GroupQueue]) -> bool:
    """Claims the first unstarted queue, and those right behind it that share its references."""
    while waiting := [work for work in groups if work.unstarted]:
        work = min(waiting, key=lambda work: work.unstarted[0][0])
        _, queue = work.unstarted[0]
        if worker.claimed and queue.reference_key != worker.claimed[0].reference_key:
            break
        work.unstarted.popleft()
        work.started[queue] = None
        work.by_urgency.offer(queue)
        worker.claimed.append(queue)
    return bool(worker.claimed)


def _urgency(queue: CaseQueue) -> float:
    """Long cases count for more, so that a run ends on short ones, which divide evenly."""
    seconds_left_each = queue.waiting * queue.seconds_per_case / (queue.workers + 1)
    return seconds_left_each * queue.seconds_per_case
