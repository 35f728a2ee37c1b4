"""The pool of `--no-ray`: this machine's workers, each waited on by one thread."""

import socket
import threading
from queue import SimpleQueue

from orchestrator.pools.base import (
    DiscoveryDone,
    JobAnswered,
    NodeFound,
    Pool,
    PoolLost,
    PoolSetup,
    WorkerGone,
    WorkerReady,
    WorkerReplaced,
)
from workers.model.device import Device
from workers.model.job import Job
from workers.node import describe_node
from workers.worker import Worker

CLOSE_SECONDS = 10.0


class LocalPool(Pool):
    def __init__(self) -> None:
        super().__init__()
        self._jobs: dict[Device, SimpleQueue[Job | None]] = {}
        self._workers: dict[Device, Worker] = {}
        self._threads: list[threading.Thread] = []
        self._closed = False

    def start(self, setup: PoolSetup) -> None:
        self._setup = setup
        threading.Thread(target=self._survey, daemon=True).start()

    def start_worker(self, device: Device) -> None:
        self._jobs[device] = SimpleQueue()
        self._threads.append(
            threading.Thread(target=self._keep_worker, args=(device,), daemon=True)
        )
        self._threads[-1].start()

    def submit(self, device: Device, job: Job) -> None:
        self._jobs[device].put(job)

    def close(self) -> None:
        self._closed = True
        for jobs in self._jobs.values():
            jobs.put(None)
        for worker in list(self._workers.values()):
            worker.close()
        for thread in self._threads:
            thread.join(CLOSE_SECONDS)

    def _survey(self) -> None:
        try:
            self._inbox.put(NodeFound(describe_node(socket.gethostname(), self._setup.backends)))
            self._inbox.put(DiscoveryDone())
        except Exception as error:
            self._inbox.put(PoolLost(f"this machine's devices cannot be listed: {error!r}"))

    def _keep_worker(self, device: Device) -> None:
        """Keep a worker on the device until the pool closes."""
        hello: WorkerReady | WorkerReplaced = WorkerReady(device)
        while not self._closed:
            try:
                worker = Worker(device, self._setup.kernels, self._setup.settings)
                self._workers[device] = worker
                if not self._closed:
                    worker.wait_until_up()
            except Exception as error:
                self._inbox.put(WorkerGone(device, f"its worker does not start: {error!r}"))
                return
            self._inbox.put(hello)
            try:
                while (job := self._jobs[device].get()) is not None:
                    self._inbox.put(JobAnswered(device, worker.run(job)))
            except Exception as error:
                hello = WorkerReplaced(device, repr(error))
            finally:
                worker.close()
