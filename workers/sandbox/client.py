"""The worker's end of the connection to a fork server."""

import socket
from contextlib import suppress
from io import BytesIO
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from workers.backends import find_backend, kernel_environment
from workers.model.result import Result
from workers.model.watchdog import Watchdog
from workers.sandbox.executor import TaskExecutor
from workers.sandbox.messages import (
    ChildExit,
    LoadBuild,
    ServerConfig,
    ServerReply,
    Task,
    TaskDone,
    TaskRequest,
)
from workers.sandbox.spawning import start_server
from workers.system.environment import heap_checks, preloading
from workers.system.files import cache_dir
from workers.system.framing import Channel, frames

_decode_result = msgpack.Decoder(Result).decode


class WorkerLost(Exception):
    """The worker was closed, or its server has ended. No kernel is to blame."""


class TaskOutcome(NamedTuple):
    results: list[Result]
    done: TaskDone
    ending: ChildExit | None


class ServerClient:
    def __init__(self, config: ServerConfig, references: int) -> None:
        """Returns at once, while the server imports."""
        backend = find_backend(config.backend)
        cache_dir()  # Raises here what in a new child would look like the kernel's fault.
        variables = kernel_environment(backend, config.device)
        allocator = preloading(config.preloads) or (heap_checks() if backend.checks_heap else {})
        self._server = start_server(variables | allocator)
        self._channel: Channel[ServerReply] = Channel(self._server.socket, ServerReply)
        self._build: LoadBuild | None = None
        self._is_up = False
        with suppress(OSError, EOFError):  # It has ended, which the first answer will show.
            socket.send_fds(self._server.socket, [b"."], [references])
            self._channel.send(config)

    def wait_until_up(self) -> None:
        """Raises `WorkerLost`."""
        if not self._is_up:
            self._exchange()
            self._is_up = True

    def perform(self, build: LoadBuild, task: Task, fresh: bool = False) -> TaskOutcome:
        """Raises `WorkerLost`."""
        self.wait_until_up()
        new_build = () if build is self._build else (build,)
        self._build = build
        reply = self._exchange(*new_build, TaskRequest(task, fresh))
        results = [_decode_result(body) for body in frames(BytesIO(reply.journal).read)]
        return TaskOutcome(results, reply.done or TaskDone(), reply.ending)

    def close(self) -> None:
        self._server.close(has_children=self._build is not None)

    def _exchange(self, *messages: LoadBuild | TaskRequest) -> ServerReply:
        try:
            for message in messages:
                self._channel.send(message)
            return self._channel.receive()
        except EOFError:
            self.close()
            raise WorkerLost(f"its server ended with {self._server.ending}") from None


class InProcessClient:
    """Stands in for a server when the kernel is a function that only this process has.

    Nothing contains a crash or a hang here.
    """

    def __init__(self, config: ServerConfig, references: int) -> None:
        self._executor = TaskExecutor(replace(config, references=references), Watchdog())

    def perform(self, build: LoadBuild, task: Task, fresh: bool = False) -> TaskOutcome:
        done = self._executor.execute(task, build)
        results, self._executor.results = self._executor.results, []
        return TaskOutcome(results, done, None)

    def wait_until_up(self) -> None: ...

    def close(self) -> None: ...


Client = ServerClient | InProcessClient
