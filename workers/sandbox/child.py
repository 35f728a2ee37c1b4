"""The process that loads a kernel and runs its cases. It may die at any instruction."""

import math
import os
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from msgspec.structs import replace

from workers.backends import find_backend
from workers.cases.matrix import Matrix
from workers.model.case import Case
from workers.model.result import CaseEnded, DeviceLost, Failed, Failure, Result, Skipped
from workers.model.watchdog import BUILD_SECONDS, REFERENCE_SECONDS, Phase, TensorSpan, Watchdog
from workers.oracle.generator import ReferenceCache
from workers.runner.runner import Runner
from workers.runner.timing import time_case
from workers.sandbox import signal_handler
from workers.sandbox.messages import (
    Channel,
    FetchInputs,
    LoadBuild,
    RunIndices,
    ServerConfig,
    Task,
    TaskDone,
    TimeLaunch,
    TryCase,
    Verdict,
    frame,
)
from workers.sandbox.shared_state import (
    OUTPUT_TAIL_BYTES,
    MemoryFile,
    SharedState,
    StateField,
    StateNote,
    as_text,
)
from workers.system import linux

SAFE_BEFORE_FORK = ("numpy", "scipy", "ml_dtypes")
"""Packages whose import starts no thread. A server imports what of them its children needed."""


class SharedWatchdog(Watchdog):
    def __init__(self, state: SharedState) -> None:
        self._state, self._slots = state, state.slots
        self._process = os.getpid()
        self._inherited = self._modules = len(sys.modules)
        self.tensors: Sequence[TensorSpan] = ()
        self.launch_seconds = math.inf

    def enter(self, phase: Phase, seconds: float) -> None:
        if os.getpid() != self._process:
            os._exit(0)  # The kernel forked, and its twin has returned too.
        slots = self._slots
        if phase is Phase.LAUNCH:
            seconds = min(seconds, self.launch_seconds)
            slots[StateField.LAUNCHES] += 1
        if len(sys.modules) != self._modules:
            self._note_imports()
        slots[StateField.DEADLINE] = time.monotonic() + seconds
        slots[StateField.LIMIT] = seconds
        slots[StateField.PHASE] = phase

    def extend(self, seconds: float) -> None:
        self._slots[StateField.DEADLINE] += seconds
        self._slots[StateField.LIMIT] += seconds

    def placed(self, tensors: Sequence[TensorSpan]) -> None:
        self.tensors = tensors

    def _note_imports(self) -> None:
        self._modules = len(sys.modules)
        new = (name.split(".") for name in list(sys.modules)[self._inherited :])
        public = (parts for parts in new if len(parts) <= 2 and not parts[-1].startswith("_"))
        names = [".".join(parts) for parts in public if parts[0] in SAFE_BEFORE_FORK]
        self._state.write(StateNote.IMPORTS, sorted(names))


class Child:
    def __init__(
        self, config: ServerConfig, state: SharedState, journal: MemoryFile, output: MemoryFile
    ) -> None:
        self._config, self._state, self._journal, self._output = config, state, journal, output
        self._backend = find_backend(config.backend)
        self._watch = SharedWatchdog(state)
        self._reporter = signal_handler.FaultReporter(
            lambda: self._watch.tensors, lambda fault: state.write(StateNote.FAULT, fault)
        )
        self._runner: Runner | None = None
        self._spent = False

    def serve(
        self, channel: Channel[LoadBuild | Task], build: LoadBuild, matrix: Matrix | None
    ) -> None:
        """`matrix` is that of `build`, if the server has expanded it."""
        self._settle_in()
        with suppress(EOFError):
            while True:
                message = channel.receive()
                if isinstance(message, LoadBuild):
                    build, matrix, self._runner = message, None, None
                    continue
                done = self._perform(message, build, matrix)
                self._watch.enter(Phase.IDLE, REFERENCE_SECONDS)
                channel.send(replace(done, spent=self._spent))

    def _settle_in(self) -> None:
        linux.volunteer_for_oom_killer()
        for descriptor in (1, 2):
            os.dup2(self._output.descriptor, descriptor)
        linux.unbuffer_stdout()
        self._reporter.install(in_python=self._backend.convention == "array")
        for name in self._backend.preload:
            with suppress(Exception):  # The build runs into it again, and says so.
                import_module(name)

    def _perform(self, task: Task, build: LoadBuild, matrix: Matrix | None) -> TaskDone:
        if self._runner is None and (unbuilt := self._build(build, matrix)):
            return TaskDone(unbuilt=unbuilt)
        assert self._runner
        runner = self._runner
        self._watch.launch_seconds = math.inf
        match task:
            case RunIndices(indices, seconds):
                end = time.monotonic() + seconds
                for index in indices:
                    self._record(self._judge(runner, runner.matrix[index], index))
                    if self._spent or time.monotonic() > end:
                        break
            case TryCase(case, numerics, memory, launch_seconds):
                self._watch.launch_seconds = launch_seconds or math.inf
                if numerics and memory:
                    kernel = replace(build.kernel, numerics=numerics, memory=memory)
                    runner = runner.with_contract(kernel)
                self._record(self._judge(runner, case))
            case FetchInputs(case):
                self._begin_case()
                with suppress(CaseEnded):
                    inputs = runner.case_data(case).inputs
                    return TaskDone(
                        inputs={name: array.tobytes() for name, array in inputs.items()}
                    )
            case TimeLaunch(case, seconds):
                return self._time(runner, case, seconds)
        return TaskDone()

    def _build(self, build: LoadBuild, matrix: Matrix | None) -> Verdict | None:
        self._watch.enter(Phase.BUILD, BUILD_SECONDS)
        device, settings = self._config.device, self._config.settings
        references = ReferenceCache(self._config.references) if build.shares_references else None
        try:
            self._runner = Runner(
                build.kernel, build.variant, device, settings, self._watch, matrix, references
            )
        except Exception as error:
            return self._verdict(error, Phase.BUILD)
        signal_handler.reclaim_handlers()
        self._state.write(StateNote.BUILD_DIR, self._runner.program.build_dir or "")
        return None

    def _begin_case(self) -> None:
        self._output.take(1)
        self._state.slots[StateField.CASE_STARTED] = time.monotonic()
        self._state.slots[StateField.LAUNCHES] = 0
        self._watch.tensors = ()
        self._watch.enter(Phase.REFERENCE, REFERENCE_SECONDS)

    def _judge(self, runner: Runner, case: Case, index: int = -1) -> Result:
        self._begin_case()
        try:
            return runner.run(case, index)
        except SystemExit:
            if self._state.slots[StateField.LAUNCHES]:  # On its way here it ended the launch phase.
                self._state.slots[StateField.PHASE] = Phase.LAUNCH
            raise
        except Exception as error:
            return self._ended(runner, case, index, error)

    def _time(self, runner: Runner, case: Case, seconds: float) -> TaskDone:
        result, timing = self._judge(runner, case), None
        if result.status == "pass":
            try:
                timing = time_case(runner, case, seconds, result.seconds, self._watch)
            except Exception as error:
                result = self._ended(runner, case, -1, error)
        self._record(result)
        return TaskDone(timing=timing)

    def _ended(self, runner: Runner, case: Case, index: int, error: Exception) -> Result:
        verdict = self._verdict(error, Phase.LAUNCH)
        seconds = time.monotonic() - self._state.slots[StateField.CASE_STARTED]
        described = (index, runner.matrix.id(case), case.direction, case.shape.sizes)
        return Result(
            *described, verdict.status, seconds, failure=verdict.failure, reason=verdict.reason
        )

    def _verdict(self, error: Exception, phase: Phase) -> Verdict:
        self._spent |= isinstance(error, DeviceLost)
        if isinstance(error, Skipped):
            return Verdict("skip", reason=str(error))
        if isinstance(error, Failed):
            return Verdict(error.status, error.failure)
        building = phase is Phase.BUILD
        words = traceback.format_exception_only(error)[-1].strip()
        message = f"{'the build' if building else 'the case'} ended with {words}"
        log = "".join(traceback.format_exception(error))
        failure = Failure("build" if building else None, type(error).__name__, message, output=log)
        return Verdict("error", failure)

    def _record(self, result: Result) -> None:
        if result.failure and (printed := self._output.take(OUTPUT_TAIL_BYTES)):
            output = as_text(printed) + result.failure.output
            result.failure = replace(result.failure, output=output)
        os.write(self._journal.descriptor, frame(result))
        self._state.slots[StateField.FINISHED] += 1
