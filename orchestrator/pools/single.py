"""The pool of `check()`: one worker on one device, driven from the calling thread."""

from orchestrator.pools import base
from workers import __version__
from workers.model.device import Device, NodeReport
from workers.model.job import Job
from workers.worker import Worker, WorkerLost


class SingleWorkerPool(base.Pool):
    """`submit` does the job before it returns.

    A function under test thus runs on the thread that called `check()`, where a debugger and the
    test's thread-local state, such as `torch.no_grad`, apply.
    """

    def __init__(self, device: Device, in_process: bool) -> None:
        super().__init__()
        self._device, self._in_process = device, in_process
        self._worker: Worker | None = None

    def start(self, setup: base.PoolSetup) -> None:
        self._setup = setup
        self._inbox.put(base.NodeFound(NodeReport(self._device.node, __version__, (self._device,))))
        self._inbox.put(base.DiscoveryDone())

    def start_worker(self, device: Device) -> None:
        self._inbox.put(base.WorkerReady(device))

    def submit(self, device: Device, job: Job) -> None:
        setup = self._setup
        self._worker = self._worker or Worker(
            device, setup.kernels, setup.settings, self._in_process
        )
        try:
            self._inbox.put(base.JobAnswered(device, self._worker.run(job)))
        except WorkerLost as error:
            self.close()
            self._inbox.put(base.WorkerReplaced(device, str(error)))

    def close(self) -> None:
        if worker := self._worker:
            self._worker = None
            worker.close()
