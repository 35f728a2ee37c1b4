"""The process that loads a kernel and runs its cases. It may die at any instruction."""

import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module

from msgspec.structs import replace

from workers.backends import find_backend
from workers.backends.base import NativeProgram
from workers.cases.matrix import Matrix
from workers.model.case import Case
from workers.model.result import Result
from workers.model.watchdog import REFERENCE_SECONDS, Code, Phase, TensorSpan, Trap, Watchdog
from workers.runner.runner import Drawn, Runner
from workers.sandbox import signal_handler
from workers.sandbox.executor import TaskExecutor
from workers.sandbox.messages import (
    LoadBuild,
    ServerConfig,
    Task,
    TryCase,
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
from workers.system.framing import Channel, frame

SAFE_BEFORE_FORK = ("numpy", "scipy", "ml_dtypes")
"""Packages whose import starts no thread, so that the server may import them for later children."""

# A case changes its phase six times, and looking up an enum's member costs more than the store.
_PHASE, _DEADLINE, _LIMIT = map(int, (StateField.PHASE, StateField.DEADLINE, StateField.LIMIT))
_LAUNCH, _REFERENCE = Phase.LAUNCH, Phase.REFERENCE


class SharedWatchdog(Watchdog):
    """Publishes the phase and its deadline in shared memory, where the server enforces them."""

    def __init__(self, state: SharedState, at_fault: Callable[[int], None] | None = None) -> None:
        """`at_fault` is the last thing that the handler of a fatal signal does."""
        self._state, self._slots = state, state.slots
        self._process, self._phase = os.getpid(), Phase.IDLE
        self._inherited = self._modules = len(sys.modules)
        self.tensors: Sequence[TensorSpan] = ()
        self.launch_seconds = math.inf
        self.reporter = signal_handler.FaultReporter(
            lambda: self.tensors, lambda fault: state.write(StateNote.FAULT, fault), at_fault
        )

    def enter(self, phase: Phase, seconds: float) -> None:
        # No kernel runs in that phase, and asking for the process's id is a system call.
        if self._phase is not _REFERENCE and os.getpid() != self._process:
            os._exit(0)  # The kernel forked, and this is the copy.
        slots, self._phase = self._slots, phase
        if phase is _LAUNCH:
            seconds = min(seconds, self.launch_seconds)
            slots[StateField.LAUNCHES] += 1
        if len(sys.modules) != self._modules:
            self._note_imports()
        slots[_DEADLINE] = time.monotonic() + seconds
        slots[_LIMIT] = seconds
        slots[_PHASE] = phase

    def extend(self, seconds: float) -> None:
        self._slots[StateField.DEADLINE] += seconds
        self._slots[StateField.LIMIT] += seconds

    def placed(self, tensors: Sequence[TensorSpan]) -> None:
        self.tensors = tensors

    def delegated(self, process: int, locate: Callable[[], Code | None]) -> None:
        self._slots[StateField.DELEGATE], self.reporter.locate = process, locate

    def ended(self, status: int, trap: Trap | None) -> None:
        if trap:  # The server goes by the signal in this note.
            self._state.write(StateNote.FAULT, self.reporter.explain(trap))
        os._exit(status & 0xFF)

    def _note_imports(self) -> None:
        self._modules = len(sys.modules)
        new = (name.split(".") for name in list(sys.modules)[self._inherited :])
        public = (parts for parts in new if len(parts) <= 2 and not parts[-1].startswith("_"))
        names = [".".join(parts) for parts in public if parts[0] in SAFE_BEFORE_FORK]
        self._state.write(StateNote.IMPORTS, sorted(names))


class Child(TaskExecutor):
    """Executes tasks, and leaves each result where the server finds it even after a crash."""

    may_fork = True

    def __init__(
        self, config: ServerConfig, state: SharedState, journal: MemoryFile, output: MemoryFile
    ) -> None:
        self._state, self._journal, self._output = state, journal, output
        self._backend = find_backend(config.backend)
        self._shared = SharedWatchdog(state, self._save_coverage)
        super().__init__(config, self._shared)

    def serve(
        self, channel: Channel[LoadBuild | Task], build: LoadBuild, matrix: Matrix | None
    ) -> None:
        """`matrix` holds the cases of `build`, if the server has expanded them before the fork."""
        self._set_up()
        with suppress(EOFError):
            while True:
                message = channel.receive()
                if isinstance(message, LoadBuild):
                    build, matrix = message, None
                    continue
                shortened = message.launch_seconds if isinstance(message, TryCase) else None
                self._shared.launch_seconds = shortened or math.inf
                done = self.execute(message, build, matrix)
                self._shared.enter(Phase.IDLE, REFERENCE_SECONDS)
                channel.send(replace(done, spent=self.device_lost))

    def _set_up(self) -> None:
        linux.volunteer_for_oom_killer()
        for descriptor in (1, 2):
            os.dup2(self._output.descriptor, descriptor)
        linux.unbuffer_stdout()
        self._shared.reporter.install(in_python=self._backend.convention == "array")
        for name in self._backend.preload:
            with suppress(Exception):  # The build hits the same error, and reports it.
                import_module(name)

    def _save_coverage(self, _: int) -> None:
        if self._loaded and isinstance(program := self._loaded[1].program, NativeProgram):
            program.save_coverage()

    def _on_built(self, runner: Runner) -> None:
        signal_handler.reclaim_handlers()
        self._state.write(StateNote.BUILD_DIR, runner.program.build_dir or "")

    def _begin_case(self) -> None:
        self._output.take(1)  # Drops what earlier cases printed.
        self._state.slots[StateField.CASE_STARTED] = time.monotonic()
        self._state.slots[StateField.LAUNCHES] = 0
        self._shared.tensors = ()
        self._shared.enter(Phase.REFERENCE, REFERENCE_SECONDS)

    def _run_case(
        self, runner: Runner, case: Case, index: int = -1, drawn: Drawn | None = None
    ) -> Result:
        try:
            return super()._run_case(runner, case, index, drawn)
        except SystemExit:
            # Unwinding has left the launch phase, but it is the kernel that called `exit`.
            if self._state.slots[StateField.LAUNCHES]:
                self._state.slots[StateField.PHASE] = Phase.LAUNCH
            raise
        except BaseException as error:  # Such as from `pytest.fail`, which is no `Exception`.
            return self._verdict(error).result(case, index, runner.matrix.id(case), 0.0)

    def _record(self, result: Result) -> None:
        if result.failure and (printed := self._output.take(OUTPUT_TAIL_BYTES)):
            output = as_text(printed) + result.failure.output
            result.failure = replace(result.failure, output=output)
        os.write(self._journal.descriptor, frame(result))
        self._state.slots[StateField.FINISHED] += 1
