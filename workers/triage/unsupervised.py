"""Watches a kernel that runs in the command's own process, where a debugger can see it."""

import ctypes
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from workers.model.result import Verdict
from workers.model.watchdog import Code, Phase, TensorSpan, Trap, Watchdog
from workers.sandbox import signal_handler
from workers.sandbox.exits import verdict_on
from workers.sandbox.messages import ChildExit, ExitReason, Fault
from workers.sandbox.sanitizer_reports import find_report
from workers.sandbox.shared_state import MemoryFile
from workers.system.linux import LIBC

SOON_SECONDS = 1e-3
_AtExit = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p)


def is_debugged() -> bool:
    """Whether something wants a crash as it is: a debugger, valgrind, or a core dump."""
    with suppress(OSError):
        if b"TracerPid:\t0\n" not in Path("/proc/self/status").read_bytes():
            return True
    wants_core = resource.getrlimit(resource.RLIMIT_CORE)[0] != 0
    return wants_core or "vgpreload" in os.environ.get("LD_PRELOAD", "")


class InProcessWatchdog(Watchdog):
    """Reports a crash, an `exit` or a hang as a worker would, and then ends the process."""

    def __init__(self, report: Callable[[Verdict], None], status: int, deadlines: bool) -> None:
        self._errors: MemoryFile | None = None
        """Takes the place of standard error, so that a sanitizer's report can be read."""
        self._standard_error = -1
        self._report, self._status, self._deadlines = report, status, deadlines
        self._tensors: Sequence[TensorSpan] = ()
        self._phase, self._limit, self._deadline = Phase.IDLE, 0.0, 0.0
        self._built = self._launched = self._armed = False
        self._fault: Fault | None = None
        self._reporter = signal_handler.FaultReporter(
            lambda: self._tensors, self._note, self._signalled
        )
        self._at_exit = _AtExit(self._exited)
        self._on_abort = signal_handler.Handler(self._aborted)

    def enter(self, phase: Phase, seconds: float) -> None:
        if self._phase == Phase.BUILD:
            signal_handler.reclaim_handlers()
        self._phase, self._limit, self._deadline = phase, seconds, time.monotonic() + seconds
        self._built |= phase != Phase.BUILD
        self._launched |= phase == Phase.LAUNCH
        self._set_alarm()

    def extend(self, seconds: float) -> None:
        self._limit += seconds
        self._deadline += seconds
        self._set_alarm()

    def placed(self, tensors: Sequence[TensorSpan]) -> None:
        self._tensors = tensors

    def delegated(self, process: int, locate: Callable[[], Code | None]) -> None:
        self._reporter.locate = locate

    def ended(self, status: int, trap: Trap | None) -> None:
        self._fault = trap and self._reporter.explain(trap)
        self._end("signal" if trap else "exit", trap.signal if trap else status)

    @contextmanager
    def watching(self, in_python: bool, is_sanitized: bool = False) -> Iterator[None]:
        """The process must end by `os._exit` afterwards: `exit` would call into a dead Python."""
        if not is_debugged():
            signal_handler.warm_up()
            self._reporter.install(in_python, also=[signal.SIGALRM])
            signal_handler.handle(signal.SIGABRT, self._on_abort)
            self._armed = self._deadlines
            if is_sanitized:
                self._errors, self._standard_error = MemoryFile(), os.dup(2)
                os.dup2(self._errors.descriptor, 2)
        if hasattr(LIBC, "on_exit"):
            LIBC.on_exit(self._at_exit, None)
        try:
            yield
        except SystemExit as error:
            self._phase = Phase.LAUNCH if self._launched else self._phase
            self._end("exit", error.code if isinstance(error.code, int) else int(bool(error.code)))
        finally:
            self._armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            self._release_errors()

    def _release_errors(self) -> str:
        """Restores standard error, and prints what came meanwhile. A report is returned instead."""
        errors, self._errors = self._errors, None
        if errors is None:
            return ""
        os.dup2(self._standard_error, 2)
        report = find_report(printed := errors.take())
        text = printed.decode(errors="replace")
        sys.stderr.write(text.partition(report)[0].rstrip("=\n") if report else text)
        return report

    def _set_alarm(self) -> None:
        if self._armed:
            left = max(self._deadline - time.monotonic(), SOON_SECONDS)
            signal.setitimer(signal.ITIMER_REAL, left if self._phase == Phase.LAUNCH else 0)

    def _note(self, fault: Fault) -> None:
        self._fault = fault

    def _signalled(self, number: int) -> None:
        self._end("timeout" if number == signal.SIGALRM else "signal", number)

    def _aborted(self, *_: object) -> None:
        """Allocates nothing unless a sanitizer aborted: `free` does so with the heap locked."""
        if self._errors and self._errors.size():
            self._fault = Fault(signal.SIGABRT, tensors=tuple(self._tensors))
            self._end("signal", signal.SIGABRT)
        os.write(1, b"\nCRASH: the kernel was killed by SIGABRT\n")
        os._exit(self._status)

    def _exited(self, status: int, _: object) -> None:
        self._end("exit", status)

    def _end(self, why: ExitReason, number: int) -> NoReturn:
        signal.setitimer(signal.ITIMER_REAL, 0)
        about = self._phase, self._limit, self._built, self._launched, self._fault
        seen = ChildExit(why, number, *about, report=self._release_errors())
        try:
            if hasattr(LIBC, "__asan_init"):  # Its `vfork` crashes on a signal handler's stack.
                reporting = threading.Thread(target=lambda: self._report(verdict_on(seen)))
                reporting.start()
                reporting.join()
            else:
                self._report(verdict_on(seen))
            sys.stdout.flush()
        finally:
            os._exit(self._status)
