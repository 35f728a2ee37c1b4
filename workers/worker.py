"""A worker: the jobs of one device, done in supervised child processes."""

import os
import tempfile
import threading
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from workers.backends import BUILT_IN, all_backends, emulators_of, find_backend
from workers.backends.build.cache import read_stamp
from workers.model.case import Variant
from workers.model.device import CPU, Device, Emulator
from workers.model.job import BuildReport, Diagnose, Job, Reply, RunCases, Settings, TimeCase
from workers.model.kernel import Kernel
from workers.model.result import MachineError
from workers.oracle.generator import create_reference_cache, reference_key
from workers.sandbox.client import Client, InProcessClient, ServerClient, WorkerLost
from workers.sandbox.messages import LoadBuild, ServerConfig
from workers.sandbox.supervised_runner import OpUnavailable, SupervisedRunner

__all__ = ["Worker", "WorkerLost"]

KEPT_RUNNERS = 64
"""How many builds' failures to build, and known faults, a worker remembers."""


class Worker:
    """Does one job at a time. With `in_process` it has no children to contain a crash."""

    def __init__(
        self,
        device: Device,
        kernels: Sequence[Kernel],
        settings: Settings,
        in_process: bool = False,
    ) -> None:
        self._new_client = InProcessClient if in_process else ServerClient
        self._device, self._settings = device, settings
        self._clients: dict[tuple[str, Emulator | None, tuple[str, ...]], Client] = {}
        self._runners: dict[tuple[int, str, Emulator | None], SupervisedRunner] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._reported: set[tuple[str, str]] = set()
        self._references = create_reference_cache(device)
        self.take(kernels, settings)

    def take(self, kernels: Sequence[Kernel], settings: Settings) -> None:
        """Begins a run, between jobs. The servers of an earlier one stay if they suit it."""
        if replace(settings, run=self._settings.run) != self._settings:  # No server uses the name.
            while self._clients:
                self._clients.popitem()[1].close()
        self._kernels, self._settings = kernels, settings
        self._runners.clear()
        self._reported.clear()
        installed = list(filter(_has_backend, kernels))
        self._builds_by_references = Counter(
            reference_key(k, v) for k in installed for v in k.variants for _ in _slots(k)
        )
        for kernel in installed:
            if not kernel.emulate and self._device.kind in find_backend(kernel.backend).runs_on:
                self._client(kernel)  # It starts up while the driver plans.
                break

    def wait_until_up(self) -> None:
        """Waits until a job would start at once, so none waits for a start. Raises `WorkerLost`."""
        for client in list(self._clients.values()):
            client.wait_until_up()

    def run(self, job: Job) -> Reply:
        """Raises `WorkerLost`."""
        try:
            runner = self._runner(job.kernel, job.variant, job.emulator)
            return replace(_perform(runner, job), build=self._report(runner, job.emulator))
        except OpUnavailable as error:
            return Reply(failure=error.failure)
        except MachineError as error:
            return Reply(trouble=str(error))

    def close(self) -> None:
        """Returns when the worker's processes have ended. Another thread may be inside `run`."""
        with self._lock:
            if not self._closed:
                os.close(self._references)
            self._closed = True
        for client in self._clients.values():
            client.close()
        if self._scratch:
            self._scratch.cleanup()

    def _folder(self, kernel: Kernel) -> str:
        """A new folder for a build's coverage, if that is measured."""
        if not kernel.coverage:
            return ""
        try:
            if self._scratch is None:
                self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            return tempfile.mkdtemp(dir=self._scratch.name)
        except OSError as error:
            raise MachineError(f"coverage has no temporary folder: {error}") from None

    def _report(self, runner: SupervisedRunner, emulator: Emulator | None) -> BuildReport | None:
        if not runner.build_dir or not (stamp := read_stamp(Path(runner.build_dir))):
            return None
        new = {p: s for p, s in stamp.outside.items() if (p, s.content) not in self._reported}
        new = {p: s for p, s in new.items() if p.isprintable()}  # A message holds only UTF-8.
        self._reported.update((path, state.content) for path, state in new.items())
        processor = emulator.name if emulator and emulator.kind == CPU.name else ""
        return BuildReport(runner.kernel.name, stamp.tools, new, stamp.missed, processor)

    def _client(self, kernel: Kernel, emulator: Emulator | None = None) -> Client:
        backend = kernel.backend
        preloads = () if emulator else find_backend(backend).preloads(kernel)
        with self._lock:
            if self._closed:
                raise WorkerLost("the worker is closed")
            if (key := (backend, emulator, preloads)) not in self._clients:
                device = self._device.emulating(emulator)
                config = ServerConfig(backend, device, self._settings, preloads=preloads)
                self._clients[key] = self._new_client(config, self._references)
            return self._clients[key]

    def _runner(self, index: int, variant: Variant, emulator: Emulator | None) -> SupervisedRunner:
        key, kernel = (index, repr(variant), emulator), self._kernels[index]
        runner = self._runners.pop(key, None)
        if runner is None:
            builds = self._builds_by_references[reference_key(kernel, variant)]
            build = LoadBuild(
                kernel, variant, bool(kernel.tune or builds > 1), self._folder(kernel)
            )
            client, device = self._client(kernel, emulator), self._device.emulating(emulator)
            runner = SupervisedRunner(client, build, device, self._settings)
        self._runners[key] = runner
        if len(self._runners) > KEPT_RUNNERS:
            del self._runners[next(iter(self._runners))]
        return runner


def _has_backend(kernel: Kernel) -> bool:
    """A plug-in may be on other nodes only, and its kernels then never come here."""
    return kernel.backend in BUILT_IN or kernel.backend in all_backends()


def _slots(kernel: Kernel) -> list[Emulator | None]:
    """A core runs the same cases as itself, and as each processor that it emulates."""
    return [None, *(each for each in emulators_of(kernel) if each.kind == CPU.name)]


def _perform(runner: SupervisedRunner, job: Job) -> Reply:
    match job:
        case RunCases():
            if job.build_only:
                results = runner.build_only(job.indices)
            else:
                results = runner.run(job.indices, job.seconds, job.fresh)
            if runner.kernel.xfail:
                for result in results:
                    runner.apply_xfail_rules(runner.matrix[result.index], result)
            return Reply(results, coverage=runner.new_coverage(results))
        case Diagnose():
            from workers.triage import diagnose

            return diagnose(runner, job)
        case TimeCase():
            result, timing = runner.time(job.case, job.seconds, job.cache)
            if runner.kernel.xfail and result.status != "pass":
                runner.apply_xfail_rules(job.case, result)
            return Reply([result], timing=timing)
