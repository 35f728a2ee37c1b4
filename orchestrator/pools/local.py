"""The pool of `--no-ray`: this machine's workers, each waited on by one thread."""

import socket
import threading
from queue import SimpleQueue

from orchestrator.pools import base
from workers.model.device import Device
from workers.model.job import Job
from workers.node import describe_node
from workers.worker import Worker

CLOSE_SECONDS = 10.0


class LocalPool(base.Pool):
    def __init__(self, report: base.Report | None = None) -> None:
        super().__init__(report)
        self._jobs: dict[Device, SimpleQueue[Job | None]] = {}
        self._workers: dict[Device, Worker] = {}
        self._threads: list[threading.Thread] = []
        self._closed = False

    def start(self, setup: base.PoolSetup) -> None:
        self._setup = setup
        threading.Thread(target=self._discover, daemon=True).start()

    def start_worker(self, device: Device) -> None:
        self._jobs[device] = SimpleQueue()
        thread = threading.Thread(target=self._serve, args=(device,), daemon=True)
        self._threads.append(thread)
        thread.start()

    def submit(self, device: Device, job: Job) -> None:
        self._jobs[device].put(job)

    def stop_worker(self, device: Device) -> None:
        """Ends a worker that has no job, without waiting."""
        self._jobs[device].put(None)

    def close(self) -> None:
        self._closed = True
        for jobs in self._jobs.values():
            jobs.put(None)
        for worker in list(self._workers.values()):
            worker.close()
        for thread in self._threads:
            thread.join(CLOSE_SECONDS)

    def _discover(self) -> None:
        try:
            self._report(base.NodeFound(describe_node(socket.gethostname(), self._setup.backends)))
            self._report(base.DiscoveryDone())
        except Exception as error:
            self._report(base.PoolLost(f"this machine's devices cannot be listed: {error!r}"))

    def _serve(self, device: Device) -> None:
        """Feeds jobs to the device's worker, and replaces it if it dies, until the pool closes."""
        ready: base.WorkerReady | base.WorkerReplaced = base.WorkerReady(device)
        while not self._closed:
            try:
                worker = Worker(device, self._setup.kernels, self._setup.settings)
                self._workers[device] = worker
                if not self._closed:
                    worker.wait_until_up()
            except Exception as error:
                self._report(base.WorkerGone(device, f"its worker does not start: {error!r}"))
                return
            self._report(ready)
            try:
                while (job := self._jobs[device].get()) is not None:
                    self._report(base.JobAnswered(device, worker.run(job)))
                return
            except Exception as error:
                ready = base.WorkerReplaced(device, repr(error))
            finally:
                worker.close()
