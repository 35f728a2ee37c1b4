"""A worker's handle on one server."""

import os
import socket
import subprocess
import threading
from contextlib import suppress
from typing import NamedTuple

from msgspec import msgpack

from workers.backends import find_backend
from workers.environment import KEEP_FREED_MEMORY, heap_checks, visible_gpus, without_secrets
from workers.process import linux
from workers.process.messages import (
    Answer,
    Build,
    Channel,
    Death,
    Done,
    Hello,
    Order,
    Task,
    frames,
)
from workers.process.spawning import python_command
from workers.process.traces import OUTPUT_TAIL_BYTES, MemoryFile, as_text
from workers.results import Result

CLOSE_SECONDS = 5.0
FORK_SAFE = {"OPENBLAS_NUM_THREADS": "1"}
"""OpenBLAS would start its threads when NumPy is imported."""

_decode_result = msgpack.Decoder(Result).decode


class WorkerLost(Exception):
    """The worker was closed, or its server has ended. No kernel is to blame."""


class Outcome(NamedTuple):
    results: list[Result]
    done: Done
    death: Death | None


class Host:
    def __init__(self, hello: Hello, shelf: int) -> None:
        """Returns at once, while the server imports."""
        backend = find_backend(hello.backend)
        own = backend.environment(hello.device) | visible_gpus(hello.device)
        own |= heap_checks() if backend.checks_heap else {}
        ours, theirs = socket.socketpair()
        self._log = MemoryFile()
        self._channel: Channel[Answer] = Channel(ours, Answer)
        self._build: Build | None = None
        self._closing = threading.Lock()
        with theirs:
            self._server = subprocess.Popen(
                python_command("workers.process.server", theirs.fileno(), os.getpid()),
                env=KEEP_FREED_MEMORY | without_secrets() | own | FORK_SAFE,
                stdin=subprocess.DEVNULL,
                stdout=self._log.descriptor,
                stderr=self._log.descriptor,
                pass_fds=[theirs.fileno(), shelf],
                # Out of reach of what kills the driver's group, since it must tidy up afterwards.
                start_new_session=True,
            )
        self._last_words: str | None = None
        with suppress(EOFError):
            self._channel.send(hello)

    def perform(self, build: Build, task: Task, fresh: bool = False) -> Outcome:
        """Raises `WorkerLost`."""
        try:
            if build is not self._build:
                self._build = build
                self._channel.send(build)
            self._channel.send(Order(task, fresh))
            answer = self._channel.receive()
        except EOFError:
            self.close()
            status = self._server.returncode
            message = f"its server ended with status {status}. {self._last_words}"
            raise WorkerLost(message.strip()) from None
        results = [_decode_result(body) for body in frames(answer.journal)]
        return Outcome(results, answer.done or Done(), answer.death)

    def close(self) -> None:
        """Returns when the server and all below it have ended. Any thread may call it."""
        with self._closing:
            if self._last_words is not None:
                return
            self._channel.socket.shutdown(socket.SHUT_RDWR)
            if self._build is None:
                self._server.kill()  # It has no child, and may be busy importing.
            # `wait` would poll ever more slowly if it had the timeout.
            timer = threading.Timer(CLOSE_SECONDS, self._server.kill)
            timer.daemon = True
            timer.start()
            if self._server.wait() and self._build:
                linux.end_session(self._server.pid)
            timer.cancel()
            self._last_words = as_text(self._log.take(OUTPUT_TAIL_BYTES))
            self._log.close()
            self._channel.socket.close()
