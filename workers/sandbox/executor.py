"""Carries out a task in the current process: a child's, or the one that called `check()`."""

import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from workers.cases.matrix import Matrix
from workers.model.case import Case
from workers.model.result import CaseEnded, DeviceLost, Failure, MachineError, Result, Verdict
from workers.model.watchdog import Watchdog
from workers.oracle.generator import ReferenceCache
from workers.runner.ahead import upcoming_cases
from workers.runner.runner import Drawn, Runner
from workers.runner.timing import time_case
from workers.sandbox import messages
from workers.sandbox.messages import LoadBuild, ServerConfig, Task, TaskDone
from workers.system.tracebacks import error_line, own_traceback


class TaskExecutor:
    """Keeps one build loaded. What is raised becomes a verdict, but for `MachineError`."""

    may_fork = False

    def __init__(self, config: ServerConfig, watchdog: Watchdog) -> None:
        self.results: list[Result] = []
        self.device_lost = False
        self._config, self._watchdog = config, watchdog
        self._loaded: tuple[LoadBuild, Runner] | None = None

    def execute(self, task: Task, build: LoadBuild, matrix: Matrix | None = None) -> TaskDone:
        try:
            done = self._execute(task, build, matrix)
        except MachineError as error:
            return TaskDone(trouble=str(error))
        return replace(done, build_dir=self._loaded[1].program.build_dir if self._loaded else None)

    def _execute(self, task: Task, build: LoadBuild, matrix: Matrix | None) -> TaskDone:
        try:
            runner = self._load(build, matrix)
        except Exception as error:
            return TaskDone(unbuilt=self._verdict(error, building=True))
        match task:
            case messages.RunIndices(indices, seconds):
                end = time.monotonic() + seconds
                for index, case, drawn in upcoming_cases(runner, indices, self._begin_case):
                    self._record(self._run_case(runner, case, index, drawn))
                    if self.device_lost or time.monotonic() > end:
                        break
            case messages.TryCase(case, numerics, memory):
                if numerics and memory:
                    kernel = replace(build.kernel, numerics=numerics, memory=memory)
                    runner = runner.with_contract(kernel)
                self._record(self._run_case(runner, case))
            case messages.FetchInputs(case):
                self._begin_case()
                with suppress(CaseEnded):
                    inputs = runner.case_data(case).inputs
                    return TaskDone(inputs={name: data.tobytes() for name, data in inputs.items()})
            case messages.TimeLaunch():
                return self._time(runner, task)
        return TaskDone()

    def _load(self, build: LoadBuild, matrix: Matrix | None) -> Runner:
        if self._loaded is None or self._loaded[0] is not build:
            self._loaded, config = None, self._config
            cache = ReferenceCache(config.references) if build.shares_references else None
            about = build.kernel, build.variant, config.device, config.settings
            coverage = Path(build.coverage) if build.coverage else None
            runner = Runner(*about, self._watchdog, matrix, cache, self.may_fork, coverage)
            self._loaded = build, runner
            self._on_built(runner)
        return self._loaded[1]

    def _run_case(
        self, runner: Runner, case: Case, index: int = -1, drawn: Drawn | None = None
    ) -> Result:
        self._begin_case()
        started = time.monotonic()
        try:
            return runner.run(case, index, drawn)
        except Exception as error:
            seconds = time.monotonic() - started
            return self._verdict(error).result(case, index, runner.matrix.id(case), seconds)

    def _time(self, runner: Runner, task: messages.TimeLaunch) -> TaskDone:
        case, watch = task.case, self._watchdog
        result, timing = self._run_case(runner, case), None
        if result.held:
            try:
                timing = time_case(runner, case, task.seconds, result.seconds, watch, task.cache)
            except Exception as error:
                result = self._verdict(error).result(case, -1, result.id, result.seconds)
        self._record(result)
        return TaskDone(timing=timing)

    def _verdict(self, error: BaseException, building: bool = False) -> Verdict:
        if isinstance(error, MachineError):
            raise error
        self.device_lost |= isinstance(error, DeviceLost)
        if isinstance(error, CaseEnded):
            return error.verdict
        message = f"{'the build' if building else 'the case'} ended with {error_line(error)}"
        log = own_traceback(error)
        failure = Failure("build" if building else None, type(error).__name__, message, output=log)
        return Verdict("error", failure)

    def _on_built(self, runner: Runner) -> None:
        """A hook for a supervised child."""

    def _begin_case(self) -> None:
        """A hook for a supervised child."""

    def _record(self, result: Result) -> None:
        self.results.append(result)
