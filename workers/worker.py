"""A worker: the jobs of one device, done in supervised child processes."""

import os
import threading
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from workers.backends import find_backend
from workers.model.case import Case, Variant
from workers.model.device import Device
from workers.model.job import Diagnose, Job, Reply, RunCases, Settings, TimeCase
from workers.model.kernel import Kernel
from workers.model.result import FAILING, Failed, Result, Skipped
from workers.oracle.generator import create_reference_cache, reference_key
from workers.runner.runner import Runner
from workers.sandbox.client import ServerClient, TaskOutcome, WorkerLost
from workers.sandbox.messages import (
    FetchInputs,
    LoadBuild,
    RunIndices,
    ServerConfig,
    Task,
    TaskDone,
    TryCase,
    Verdict,
)
from workers.sandbox.supervised_runner import OpUnavailable, SupervisedRunner

__all__ = ["Worker", "WorkerLost"]

KEPT_SESSIONS = 64


class Worker:
    def __init__(self, device: Device, kernels: Sequence[Kernel], settings: Settings) -> None:
        self._device, self._kernels, self._settings = device, kernels, settings
        self._clients: dict[str, ServerClient] = {}
        self._sessions: dict[tuple[int, str], SupervisedRunner] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._references = create_reference_cache(device)
        self._builds_by_references = Counter(
            reference_key(k, v) for k in kernels for v in k.variants
        )
        backends = dict.fromkeys(kernel.backend for kernel in kernels)
        for name in backends:
            if device.kind in find_backend(name).runs_on:
                self._client(name)  # It starts up while the driver plans.
                break

    def wait_until_up(self) -> None:
        """Until a job would start at once, so that a short run need not wait for every worker.

        Raises `WorkerLost`.
        """
        for client in list(self._clients.values()):
            client.wait_until_up()

    def run(self, job: Job) -> Reply:
        """Raises `WorkerLost`."""
        session = self._session(job.kernel, job.variant)
        try:
            return _perform(session, job)
        except OpUnavailable as error:
            return Reply(failure=error.failure)

    def close(self) -> None:
        """Returns when its processes have ended. Another thread may be inside `run`."""
        with self._lock:
            if not self._closed:
                os.close(self._references)
            self._closed = True
        for client in self._clients.values():
            client.close()

    def _client(self, backend: str) -> ServerClient:
        with self._lock:
            if self._closed:
                raise WorkerLost("the worker is closed")
            if backend not in self._clients:
                config = ServerConfig(backend, self._device, self._settings)
                self._clients[backend] = ServerClient(config, self._references)
            return self._clients[backend]

    def _session(self, index: int, variant: Variant) -> SupervisedRunner:
        key, kernel = (index, repr(variant)), self._kernels[index]
        session = self._sessions.pop(key, None)
        if session is None:
            is_shared = (
                kernel.tune or self._builds_by_references[reference_key(kernel, variant)] > 1
            )
            build = LoadBuild(kernel, variant, bool(is_shared))
            session = SupervisedRunner(
                self._client(kernel.backend), build, self._device, self._settings
            )
        self._sessions[key] = session
        if len(self._sessions) > KEPT_SESSIONS:
            del self._sessions[next(iter(self._sessions))]
        return session


def _perform(session: SupervisedRunner, job: Job) -> Reply:
    match job:
        case RunCases():
            if job.build_only:
                results = session.build_only(job.indices)
            else:
                results = session.run(job.indices, job.seconds, job.fresh)
            if session.kernel.xfail:
                for result in results:
                    _apply_xfail(session, session.matrix[result.index], result)
            return Reply(results)
        case Diagnose():
            from workers.triage import diagnose

            return Reply(diagnosis=diagnose(session, job.indices, job.seconds, job.hangs))
        case TimeCase():
            result, timing = session.time(job.case, job.seconds)
            if session.kernel.xfail and result.status != "pass":
                _apply_xfail(session, job.case, result)
            return Reply([result], timing=timing)


def _apply_xfail(session: SupervisedRunner, case: Case, result: Result) -> None:
    """The child has applied the rules with `elements`, since only it sees the outputs."""
    if result.status != "pass" and result.status not in FAILING:
        return
    for rule, must_fail in session.xfail_rules(case):
        if result.status == "pass":
            if must_fail:
                result.status, result.reason = "xpass", rule.reason
            if rule.elements is None and case.example is None:
                return
        elif result.failure and not rule.elements and rule.expects(result.failure.check):
            result.status, result.reason = "xfail", rule.reason
            return


class _OwnProcess(ServerClient):
    def __init__(self, device: Device, settings: Settings) -> None:
        self._device, self._settings = device, settings
        self._build: LoadBuild | None = None
        self._runner: Runner | None = None

    def perform(self, build: LoadBuild, task: Task, fresh: bool = False) -> TaskOutcome:
        try:
            runner = self._built(build)
        except Skipped as skipped:
            return TaskOutcome([], TaskDone(unbuilt=Verdict("skip", reason=str(skipped))), None)
        except Failed as failed:
            return TaskOutcome([], TaskDone(unbuilt=Verdict(failed.status, failed.failure)), None)
        match task:
            case RunIndices(indices):
                return TaskOutcome(
                    [runner.run(runner.matrix[i], i) for i in indices], TaskDone(), None
                )
            case TryCase(case, numerics, memory):
                if numerics and memory:
                    kernel = replace(build.kernel, numerics=numerics, memory=memory)
                    runner = runner.with_contract(kernel)
                return TaskOutcome([runner.run(case)], TaskDone(), None)
            case FetchInputs(case):
                inputs = runner.case_data(case).inputs
                return TaskOutcome(
                    [], TaskDone(inputs={k: v.tobytes() for k, v in inputs.items()}), None
                )
        raise TypeError(f"{type(task).__name__} needs a child process")

    def _built(self, build: LoadBuild) -> Runner:
        if build is not self._build or self._runner is None:
            self._runner = Runner(build.kernel, build.variant, self._device, self._settings)
            self._build = build
        return self._runner

    def close(self) -> None:
        self._runner = None


class InProcessWorker(Worker):
    """Nothing contains a crash or a hang here."""

    def _client(self, backend: str) -> ServerClient:
        return _OwnProcess(self._device, self._settings)
