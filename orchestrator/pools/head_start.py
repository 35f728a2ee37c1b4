"""The private Ray of a run, with local workers that stand in for its own until those are up.

Ray takes seconds to start. Meanwhile each core's jobs go to a local worker, and once the core's
actor is ready, its next job goes there. A job is never moved, so each still ends in one event.
"""

from contextlib import suppress
from queue import Empty, SimpleQueue

from msgspec.structs import replace

from orchestrator.pools import base
from orchestrator.pools.relay import RelayPool
from workers.model.device import Device
from workers.model.job import Job


class HeadStartPool(base.Pool):
    """All its state changes in the driver's thread; the two pools only queue their events."""

    def __init__(self) -> None:
        super().__init__()
        self._arrivals: SimpleQueue[tuple[bool, base.PoolEvent]] = SimpleQueue()
        self._ray = RelayPool(None, lambda event: self._arrivals.put((True, event)))
        from orchestrator.pools.local import (
            LocalPool,
        )  # The relay loads Ray while this loads NumPy.

        self._local = LocalPool(lambda event: self._arrivals.put((False, event)))
        self._is_ray_up = self._is_ray_lost = self._stands_in = False
        self._wanted: list[Device] = []
        self.on_ray: set[Device] = set()
        """The devices whose actors are ready."""
        self._on_local: set[Device] = set()
        self._busy: set[Device] = set()
        """The devices whose local workers have a job."""

    def start(self, setup: base.PoolSetup) -> None:
        from workers.backends import find_backend

        self._setup = setup
        backends = {find_backend(k.backend) for k in setup.kernels if _is_probed(k.backend, setup)}
        # Importing a framework a second time would cost more than Ray's start does.
        self._stands_in = not any(each.convention == "array" and each.preload for each in backends)
        (self._local if self._stands_in else self._ray).start(setup)

    def start_worker(self, device: Device) -> None:
        if self._is_ray_lost or (self._stands_in and device.kind == "cpu"):
            self._start_local(device)
        if self._is_ray_up:
            self._ray.start_worker(device)
        else:
            self._wanted.append(device)

    def submit(self, device: Device, job: Job) -> None:
        if device in self._on_local:
            self._busy.add(device)
            self._local.submit(device, job)
        else:
            self._ray.submit(device, job)

    def poll(self, seconds: float) -> list[base.PoolEvent]:
        with suppress(Empty):
            self._route(*self._arrivals.get(timeout=seconds))
            for _ in range(self._arrivals.qsize()):
                self._route(*self._arrivals.get_nowait())
        return super().poll(0)

    def close(self) -> None:
        try:
            self._ray.close()
        finally:
            self._local.close()

    def _route(self, is_rays: bool, event: base.PoolEvent) -> None:
        if passed := self._from_ray(event) if is_rays else self._from_local(event):
            self._inbox.put(passed)

    def _from_ray(self, event: base.PoolEvent) -> base.PoolEvent | None:
        match event:
            case base.NodeFound() if self._stands_in:
                return None
            case base.DiscoveryDone():
                self._is_ray_up = True
                for device in self._wanted:
                    self._ray.start_worker(device)
                return None if self._stands_in else event
            case base.WorkerReady(device):
                self.on_ray.add(device)
                self._hand_over(device)
            case base.WorkerDelayed(device) if device in self._on_local:
                return None
            case base.WorkerGone(device, why) if device in self._on_local:
                return base.PoolNotice(f"{device.name} keeps a local worker. On Ray, {why}")
            case base.PoolLost() if self._is_ray_lost:
                return None
            case base.PoolLost(why) if self._stands_in and not self._is_ray_up:
                self._is_ray_lost = True
                for device in self._wanted:
                    self._start_local(device)
                return base.PoolNotice(f"the run goes on with local workers: {why}")
        return event

    def _from_local(self, event: base.PoolEvent) -> base.PoolEvent | None:
        match event:
            case base.NodeFound(report):
                self._ray.start(replace(self._setup, node=report))
            case base.WorkerReady(d) | base.WorkerGone(d) if d not in self._on_local:
                return None  # It was still starting when its actor took over.
            case base.JobAnswered(d) | base.WorkerReplaced(d):
                self._busy.discard(d)
                self._hand_over(d)
            case base.WorkerGone(d, why) if d in self.on_ray:
                return self._from_local(base.WorkerReplaced(d, why))
        return event

    def _start_local(self, device: Device) -> None:
        if device not in self._on_local:
            self._on_local.add(device)
            self._local.start_worker(device)

    def _hand_over(self, device: Device) -> None:
        if device in self.on_ray and device in self._on_local and device not in self._busy:
            self._on_local.remove(device)
            self._local.stop_worker(device)


def _is_probed(backend: str, setup: base.PoolSetup) -> bool:
    """Whether the run has selected any kernel of that back end."""
    return any(probe.partition(":")[0] == backend for probe in setup.backends)
