"""The interface between the driver and a pool of workers, and the events that a pool reports."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from msgspec import Raw, Struct

from workers.model.device import Device, NodeReport
from workers.model.job import Job, Reply, Settings
from workers.model.kernel import Kernel


class PoolSetup(Struct, frozen=True, tag=True):
    """What every node and worker of a run needs to know."""

    kernels: list[Kernel]
    settings: Settings
    backends: list[str]
    """The back ends to probe on each node."""
    early_server: bool = False
    """Whether a Ray worker on a core starts a fork server before its own imports."""
    node: NodeReport | None = None
    """For a private Ray: this machine, if the driver has probed it."""
    folder: str = ""
    """For a private Ray: where its files go."""


class NodeFound(Struct, frozen=True, tag=True):
    report: NodeReport


class NodeLost(Struct, frozen=True, tag=True):
    """A node is gone, with its workers and their jobs. It may be found again."""

    node: str
    why: str


class DiscoveryDone(Struct, frozen=True, tag=True):
    """The nodes that were there at the start have been found, or left out."""


class WorkerReady(Struct, frozen=True, tag=True):
    device: Device


class WorkerDelayed(Struct, frozen=True, tag=True):
    """Another Ray job holds the device. Its worker may still become ready."""

    device: Device


class WorkerReplaced(Struct, frozen=True, tag=True):
    """The worker died with its job while its node lived on. A new one is ready."""

    device: Device
    why: str


class WorkerGone(Struct, frozen=True, tag=True):
    """No worker can be had for this device."""

    device: Device
    why: str


class JobAnswered(Struct, frozen=True, tag=True):
    device: Device
    reply: Reply


class PoolNotice(Struct, frozen=True, tag=True):
    """A warning for the user."""

    text: str


class PoolLost(Struct, frozen=True, tag=True):
    """The pool has failed as a whole, and nothing more will run."""

    why: str


PoolEvent = (
    NodeFound
    | NodeLost
    | DiscoveryDone
    | WorkerReady
    | WorkerDelayed
    | WorkerReplaced
    | WorkerGone
    | JobAnswered
    | PoolNotice
    | PoolLost
)


Report = Callable[[PoolEvent], None]


class StartWorker(Struct, frozen=True, tag=True):
    device: Device


class Submit(Struct, frozen=True, tag=True):
    device: Device
    job: Raw
    """The relay passes jobs and replies on without reading them."""


PoolCommand = PoolSetup | StartWorker | Submit


class Pool(ABC):
    """Runs jobs on workers without blocking. Each job ends in exactly one event."""

    rejoin_seconds: float = 0.0
    """Seconds to wait for a node to come, or come back, when no worker can do what is left."""

    def __init__(self, report: Report | None = None) -> None:
        """With `report`, events go there in place of `poll`, from any thread."""
        self._inbox: SimpleQueue[PoolEvent] = SimpleQueue()
        self._report = report or self._inbox.put

    def poll(self, seconds: float) -> list[PoolEvent]:
        """The events so far. If there is none, waits this long for the first."""
        arrived = []
        with suppress(Empty):
            arrived.append(self._inbox.get(timeout=seconds))
            arrived.extend(self._inbox.get_nowait() for _ in range(self._inbox.qsize()))
        return arrived

    @abstractmethod
    def start(self, setup: PoolSetup) -> None:
        """Begin to look for nodes."""

    @abstractmethod
    def start_worker(self, device: Device) -> None:
        """Start a worker for a device of a node that was found."""

    @abstractmethod
    def submit(self, device: Device, job: Job) -> None:
        """Give a job to a worker that is ready and has none."""

    @abstractmethod
    def close(self) -> None:
        """Returns when every process that the pool started has ended."""
