"""A worker without children, for a function that exists only in the caller's own process."""

from msgspec.structs import replace

from workers.devices import Device
from workers.jobs import Settings
from workers.judging.runner import Runner
from workers.process.host import ServerClient, TaskOutcome
from workers.process.messages import (
    FetchInputs,
    LoadBuild,
    RunIndices,
    Task,
    TaskDone,
    TryCase,
    Verdict,
)
from workers.results import Failed, Skipped
from workers.worker import Worker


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
