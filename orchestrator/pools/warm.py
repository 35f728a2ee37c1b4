"""The pool of `--watch`: local workers that outlive a run, with their frameworks imported."""

from orchestrator.pools import base
from orchestrator.pools.local import LocalPool
from workers.model.device import Device
from workers.model.job import Job

WAIT_SECONDS = 0.1


class WarmPool(LocalPool):
    """It may be started again, with other kernels."""

    def __init__(self) -> None:
        super().__init__()
        self._found: dict[tuple[str, ...], base.NodeFound] = {}
        self._awaited: set[Device] = set()
        self._gone: set[Device] = set()
        self._is_discovering = False

    def start(self, setup: base.PoolSetup) -> None:
        while self._awaited or self._is_discovering:  # A run that stopped early left these.
            self.poll(WAIT_SECONDS)
        self._setup, self._is_discovering = setup, True
        if found := self._found.get(tuple(setup.backends)):
            self._inbox.put(found)
            self._inbox.put(base.DiscoveryDone())
        else:
            super().start(setup)

    def poll(self, seconds: float) -> list[base.PoolEvent]:
        arrived = super().poll(seconds)
        for event in arrived:
            match event:
                case base.NodeFound():
                    self._found[tuple(self._setup.backends)] = event
                case base.DiscoveryDone() | base.PoolLost():
                    self._is_discovering = False
                case base.WorkerGone(device):
                    self._awaited.discard(device)
                    self._gone.add(device)
                case base.WorkerReady(d) | base.WorkerReplaced(d) | base.JobAnswered(d):
                    self._awaited.discard(d)
        return arrived

    def start_worker(self, device: Device) -> None:
        self._awaited.add(device)
        if device in self._workers and device not in self._gone:
            self._workers[device].take(self._setup.kernels, self._setup.settings)
            self._inbox.put(base.WorkerReady(device))
        else:
            self._gone.discard(device)
            super().start_worker(device)

    def submit(self, device: Device, job: Job) -> None:
        self._awaited.add(device)
        super().submit(device, job)
