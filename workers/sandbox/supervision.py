"""A child as its server sees it: forked, given tasks, watched, and killed."""

import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from workers.backends import find_backend
from workers.cases.matrix import Matrix
from workers.model.watchdog import BUILD_SECONDS, Phase
from workers.sandbox.child import Child
from workers.sandbox.messages import (
    ChildExit,
    ExitReason,
    Fault,
    LoadBuild,
    ServerConfig,
    ServerReply,
    Task,
    TaskDone,
)
from workers.sandbox.sanitizer_reports import MAX_REPORT_BYTES, find_report
from workers.sandbox.shared_state import (
    MAX_OUTPUT_BYTES,
    MemoryFile,
    SharedState,
    StateField,
    StateNote,
    as_text,
)
from workers.sandbox.signal_handler import FATAL, REPORT_SIGNAL
from workers.system import linux
from workers.system.framing import Channel
from workers.system.tracebacks import own_traceback

GIB = 2**30
MIN_MEMORY_LIMIT = 4 * GIB
HEADROOM = 1.2
"""A child may exceed its share of memory by this factor, since cases are admitted by an estimate.
"""
LAUNCH_ALLOWANCE = {"native": GIB, "array": 4 * GIB}
"""What one launch may allocate whatever its size. Array code makes temporaries, and compiles."""
LAUNCH_FACTOR = 4
"""A launch may also allocate this multiple of what its process held before, tensors included."""
STUCK_POLLS = 3
"""How many polls apart a signal must be seen blocked, for its handler to count as hung."""
FROZEN_SECONDS = 1.0
"""A gap this long between two polls means that the whole machine was suspended."""


class ChildLimits:
    """Decides when a child has taken too long or too much memory.

    Time in which the child could not run, because the machine was busy or suspended, does not
    count: load must not turn a pass into a timeout. A phase is identified by its deadline, and its
    allowances start at the first poll that sees it.
    """

    def __init__(self, pid: int, config: ServerConfig) -> None:
        self._pid = pid
        self.delegate = 0
        """The process that runs the kernel for the child, and whose use counts as the child's."""
        self._most = max(HEADROOM * config.device.host_share, MIN_MEMORY_LIMIT)
        self._allowance = LAUNCH_ALLOWANCE[find_backend(config.backend).convention]
        self._time_phase, self._starved_before, self._frozen = 0.0, 0.0, 0.0
        self._memory_phase, self._held_before = 0.0, 0
        self._polls = self._handling = 0
        self._polled = time.monotonic()

    def time_exceeded(self, deadline: float) -> bool:
        now, starved = time.monotonic(), linux.starved_seconds(self._pid)
        starved += linux.starved_seconds(self.delegate) if self.delegate else 0.0
        gap, self._polled = now - self._polled, now
        if deadline != self._time_phase:
            self._time_phase, self._starved_before, self._frozen = deadline, starved, 0.0
            return False
        if gap > FROZEN_SECONDS:
            self._frozen += gap
        return now > deadline + self._frozen + starved - self._starved_before

    def stuck_handling(self, deadline: float) -> int:
        """The fatal signal whose handler hangs, as on a lock that the kernel held; else 0."""
        self._polls = self._polls + 1 if deadline == self._time_phase else 0
        if not self._polls or self._polls % STUCK_POLLS:
            return 0
        # Libraries' own threads block many signals at once.
        fatal = (blocked & set(FATAL) for blocked in linux.blocked_signals(self._pid))
        before, self._handling = self._handling, next((min(s) for s in fatal if len(s) == 1), 0)
        return before if before == self._handling else 0

    def memory_exceeded(self, deadline: float, phase: float) -> tuple[ExitReason, int] | None:
        """The reason to stop the child, if there is one, and the bytes that it holds."""
        held = linux.resident_bytes(self._pid)
        held += linux.private_bytes(self.delegate) if self.delegate else 0
        if deadline != self._memory_phase:
            self._memory_phase, self._held_before = deadline, held
        growth = held - self._held_before
        allowed = self._allowance + LAUNCH_FACTOR * self._held_before
        if held > self._most:
            allowed = self._held_before
        if phase == Phase.LAUNCH and growth > allowed:
            return "runaway", held
        return ("size", held) if held > self._most else None


POLL_SECONDS = 0.05
EXIT_POLL_SECONDS = 0.0005
"""The poll interval once a child's socket has closed, as it does just before the child ends."""
REPORT_SECONDS = 0.3
"""How long a child that is about to be killed gets to report where it is."""


class ChildProcess:
    def __init__(
        self,
        config: ServerConfig,
        build: LoadBuild,
        matrix: Matrix | None,
        to_worker: socket.socket,
    ) -> None:
        """Forks. `to_worker` is polled too, so that no child outlives its worker."""
        self.build = build
        self.used = False
        self._config, self._to_worker = config, to_worker
        self._shared = False
        self._status: int | None = None
        self._state, self._journal, self._output = SharedState(), MemoryFile(), MemoryFile()
        self._dropped, self._dropped_tail, self._dropped_case = 0, b"", 0.0
        ours, theirs = socket.socketpair()
        server = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            ours.close()
            self._become_child(server, theirs, matrix)
        theirs.close()
        self._channel: Channel[TaskDone] = Channel(ours, TaskDone)

    def _become_child(self, server: int, end: socket.socket, matrix: Matrix | None) -> NoReturn:
        status = 1
        try:
            self._to_worker.close()
            os.setpgid(0, 0)
            linux.die_with_parent(server)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            child = Child(self._config, self._state, self._journal, self._output)
            child.serve(Channel(end, LoadBuild | Task), self.build, matrix)
            status = 0
        except SystemExit as error:
            if not isinstance(error.code, int | None):
                print(error.code, file=sys.stderr)
            status = error.code if isinstance(error.code, int) else int(error.code is not None)
        except BaseException as error:
            print(own_traceback(error), file=sys.stderr)
        finally:
            os._exit(status & 0xFF)

    def perform(
        self, build: LoadBuild, task: Task, check_worker: Callable[[bool], None]
    ) -> ServerReply:
        slots = self._state.slots
        slots[StateField.CASE_STARTED] = time.monotonic()
        slots[StateField.DEADLINE], slots[StateField.LIMIT] = (
            time.monotonic() + BUILD_SECONDS,
            BUILD_SECONDS,
        )
        slots[StateField.LAUNCHES] = 0
        with suppress(EOFError):  # It has died, as the first poll will show.
            if build is not self.build:
                self.build, self._shared = build, self.used
                self._state.write(StateNote.BUILD_DIR, None)
                self._channel.send(build)
            self._channel.send(task)
        self.used = True
        outcome = self._wait(check_worker)
        if isinstance(outcome, TaskDone):
            return ServerReply(self._journal.take(), done=outcome)
        return ServerReply(self._journal.take(), ending=outcome)

    def imports(self) -> list[str]:
        return self._state.read(StateNote.IMPORTS, list[str]) or []

    def has_ended(self) -> bool:
        if self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status is not None

    def close(self) -> None:
        self._kill()
        self._channel.socket.close()
        self._journal.close()
        self._output.close()

    def _wait(self, check_worker: Callable[[bool], None]) -> TaskDone | ChildExit:
        limits = ChildLimits(self.pid, self._config)
        poller = select.poll()
        for end in (self._to_worker, self._channel.socket):
            poller.register(end, select.POLLIN)
        pause = POLL_SECONDS
        while True:
            ready = dict(poller.poll(pause * 1000))
            check_worker(self._to_worker.fileno() in ready)
            if self._channel.socket.fileno() in ready:
                try:
                    return self._channel.receive()
                except EOFError:
                    poller.unregister(self._channel.socket)
                    pause = EXIT_POLL_SECONDS
            if self.has_ended():
                status = self._status or 0
                return self._ending("signal" if status < 0 else "exit", abs(status))
            self._drop_output()
            deadline = self._state.slots[StateField.DEADLINE]
            limits.delegate = int(self._state.slots[StateField.DELEGATE])
            if excess := limits.memory_exceeded(deadline, self._state.slots[StateField.PHASE]):
                return self._stop(*excess)
            if number := limits.stuck_handling(deadline):
                self._kill()
                return self._ending("signal", number)
            if limits.time_exceeded(deadline):
                return self._stop("timeout", 0)

    def _stop(self, why: ExitReason, number: int) -> ChildExit:
        os.kill(self.pid, REPORT_SIGNAL)
        end = time.monotonic() + REPORT_SECONDS
        while not self.has_ended() and time.monotonic() < end:
            time.sleep(EXIT_POLL_SECONDS)
        self._kill()
        return self._ending(why, number)

    def _kill(self) -> None:
        if self._status is None:
            os.kill(self.pid, signal.SIGKILL)
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def _drop_output(self) -> None:
        """Keeps only the end of a kernel's output, if that has grown large."""
        if self._dropped_case != (case := self._state.slots[StateField.CASE_STARTED]):
            self._dropped, self._dropped_tail, self._dropped_case = 0, b"", case
        if (size := self._output.size()) > MAX_OUTPUT_BYTES:
            self._dropped += size
            self._dropped_tail = self._output.take(MAX_REPORT_BYTES)

    def _ending(self, why: ExitReason, number: int) -> ChildExit:
        slots = self._state.slots
        self._drop_output()
        printed = self._dropped + self._output.size()
        output = self._dropped_tail + self._output.take()
        fault: Fault | None = self._state.read(StateNote.FAULT, Fault)
        if fault and why not in ("runaway", "size") and fault.signal != REPORT_SIGNAL:
            why, number = "signal", fault.signal  # Its handler may have crashed or hung since.
        build_dir = self._state.read(StateNote.BUILD_DIR, str)
        return ChildExit(
            why,
            number,
            phase=Phase(int(slots[StateField.PHASE])),
            limit=slots[StateField.LIMIT],
            seconds=time.monotonic() - slots[StateField.CASE_STARTED],
            built=build_dir is not None,
            launched=slots[StateField.LAUNCHES] > 0,
            earlier=int(slots[StateField.FINISHED]),
            shared=self._shared,
            printed=printed,
            output=as_text(output),
            fault=fault,
            build_dir=build_dir or None,
            report=find_report(output),
        )
