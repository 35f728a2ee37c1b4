"""The workers as the scheduler sees them: who is hired, who is free, and who serves which place."""

from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Literal, NamedTuple

from orchestrator.events import Target
from orchestrator.run.backlog import Backlog, Span
from orchestrator.run.placement import Hardware, Place
from workers.devices import Device
from workers.jobs import Job, Reply

MIN_WORKERS = 2
"""Even for one case, so that a failure can be repeated elsewhere."""


@dataclass(eq=False)
class Errand:
    """A follow-up job: a repeat, a diagnosis, a timing."""

    target: Target
    place: Place
    job: Job
    then: Callable[[Device, Reply], None]
    give_up: Callable[[str], None] = lambda why: None
    """Called instead of `then` if the job keeps losing its worker."""
    prefer: Collection[Device] = ()
    """While one of these has a worker, no other device gets the job."""
    alone: bool = False
    """Nothing else may run on its card, or for any other device, on its node."""
    losses: int = 0


class Cases(NamedTuple):
    backlog: Backlog
    span: Span


@dataclass(eq=False)
class Lane:
    """The work for one place."""

    demand: int = 0
    """Cases and errands that it was ever given. It never needs more workers than that."""
    untouched: deque[tuple[int, Backlog]] = field(default_factory=deque)
    """With their ranks, ascending."""
    begun: dict[Backlog, None] = field(default_factory=dict)
    devices: set[Device] = field(default_factory=set)
    """Those with a worker."""


@dataclass(eq=False)
class Hand:
    """One worker."""

    device: Device
    state: Literal["starting", "delayed", "ready"] = "starting"
    task: Cases | Errand | None = None
    backlog: Backlog | None = None
    """What it last took cases from, and so has built and loaded."""
    claimed: deque[Backlog] = field(default_factory=deque)
    """What it takes next, unless a worker with nothing else to do gets there first."""
    lanes: list[Lane] = field(default_factory=list)


class Crew:
    def __init__(self, hardware: Hardware, limit: int | None) -> None:
        self.hardware = hardware
        self.hands: dict[Device, Hand] = {}
        self.idle: dict[Hand, None] = {}
        self.lanes: dict[Place, Lane] = {}
        self.busy = 0
        self.awaited: set[Hand] = set()
        """The busy workers whose answer is still wanted."""
        self._limit = limit
        self._busy_on: Counter[str] = Counter()
        self._reserved: set[str] = set()

    def lane(self, place: Place) -> Lane:
        return self.lanes.get(place) or self.lanes.setdefault(place, Lane())

    def restaff(self) -> list[Device]:
        """The devices to start workers for. Even under a limit, every place gets one."""
        wanted = [
            self.hardware.at(place)[: max(MIN_WORKERS, lane.demand)]
            for place, lane in self.lanes.items()
        ]
        before = len(self.hands)
        for devices in wanted:
            if devices and not any(map(self.is_coming, devices)):
                self._hire(next((d for d in devices if d not in self.hands), devices[0]))
        for rank in zip_longest(*wanted):
            for device in filter(None, rank):
                if self._limit is None or len(self.hands) < self._limit:
                    self._hire(device)
        self._assign_lanes()
        return list(self.hands)[before:]

    def is_coming(self, device: Device) -> bool:
        """Whether the device has a worker, or will in a moment."""
        return device in self.hands and self.hands[device].state != "delayed"

    def may_start(self, hand: Hand) -> bool:
        below_limit = self._limit is None or self.busy < self._limit
        return below_limit and hand.device.node not in self._reserved

    def suits(self, hand: Hand, errand: Errand) -> bool:
        device = hand.device
        if errand.alone and _shares_its_node(device) and self._busy_on[device.node]:
            return False
        if device in errand.prefer:
            return True
        in_place = device in self.lane(errand.place).devices
        return in_place and not any(map(self.is_coming, errand.prefer))

    def occupy(self, hand: Hand, task: Cases | Errand) -> None:
        del self.idle[hand]
        hand.task = task
        self.busy += 1
        self.awaited.add(hand)
        self._busy_on[hand.device.node] += 1
        if isinstance(task, Errand) and task.alone and _shares_its_node(hand.device):
            self._reserved.add(hand.device.node)

    def relieve(self, hand: Hand) -> Cases | Errand | None:
        """The worker is free. Returns what it was doing, if that still matters."""
        task, hand.task, hand.state = hand.task, None, "ready"
        self.idle[hand] = None
        if task is not None:
            self.busy -= 1
            self._busy_on[hand.device.node] -= 1
            self._reserved.discard(hand.device.node)
        if hand not in self.awaited:
            return None
        self.awaited.remove(hand)
        return task

    def forget_work(self) -> None:
        self.awaited.clear()
        for lane in self.lanes.values():
            lane.untouched.clear()
            lane.begun.clear()
        for hand in self.hands.values():
            self.move(hand, None)
            hand.claimed.clear()

    def dismiss(self, hand: Hand) -> None:
        del self.hands[hand.device], self.idle[hand]
        self.move(hand, None)

    def move(self, hand: Hand, backlog: Backlog | None) -> None:
        if hand.backlog:
            hand.backlog.workers -= 1
        hand.backlog = backlog
        if backlog:
            backlog.workers += 1

    def _hire(self, device: Device) -> None:
        if device not in self.hands:
            self.hands[device] = Hand(device)

    def _assign_lanes(self) -> None:
        for hand in self.hands.values():
            hand.lanes = []
        for place, lane in self.lanes.items():
            lane.devices = {device for device in self.hardware.at(place) if device in self.hands}
            for device in lane.devices:
                self.hands[device].lanes.append(lane)


def _shares_its_node(device: Device) -> bool:
    """Cores share caches and memory, and an OpenCL device may be those very cores."""
    return device.kind != "cuda"
