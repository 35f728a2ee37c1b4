"""A worker without children, for a function that exists only in the caller's own process."""

from msgspec.structs import replace

from workers.devices import Device
from workers.jobs import Settings
from workers.judging.runner import Runner
from workers.process.host import Host, Outcome
from workers.process.messages import Build, Done, Fetch, Run, Task, Try, Verdict
from workers.results import Failed, Skipped
from workers.worker import Worker


class _OwnProcess(Host):
    def __init__(self, device: Device, settings: Settings) -> None:
        self._device, self._settings = device, settings
        self._build: Build | None = None
        self._runner: Runner | None = None

    def perform(self, build: Build, task: Task, fresh: bool = False) -> Outcome:
        try:
            runner = self._built(build)
        except Skipped as skipped:
            return Outcome([], Done(unbuilt=Verdict("skip", reason=str(skipped))), None)
        except Failed as failed:
            return Outcome([], Done(unbuilt=Verdict(failed.status, failed.failure)), None)
        match task:
            case Run(indices):
                return Outcome([runner.run(runner.matrix[i], i) for i in indices], Done(), None)
            case Try(case, numerics, memory):
                if numerics and memory:
                    kernel = replace(build.kernel, numerics=numerics, memory=memory)
                    runner = runner.with_contract(kernel)
                return Outcome([runner.run(case)], Done(), None)
            case Fetch(case):
                inputs = runner.problem(case).inputs
                return Outcome([], Done(inputs={k: v.tobytes() for k, v in inputs.items()}), None)
        raise TypeError(f"{type(task).__name__} needs a child process")

    def _built(self, build: Build) -> Runner:
        if build is not self._build or self._runner is None:
            self._runner = Runner(build.kernel, build.variant, self._device, self._settings)
            self._build = build
        return self._runner

    def close(self) -> None:
        self._runner = None


class InProcessWorker(Worker):
    """Nothing contains a crash or a hang here."""

    def _host(self, backend: str) -> Host:
        return _OwnProcess(self._device, self._settings)
