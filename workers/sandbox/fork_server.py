"""The process that children are forked from, and that supervises them.

Starting Python and importing NumPy or a framework takes from 0.1 s to several seconds, and a fork a
few milliseconds, so a kernel can crash on every case and still be run quickly. That rests on three
invariants:

- The server never loads a kernel or a user's op. Merely loading a library built with -ffast-math
  sets flush-to-zero, which every later child, and its reference, would inherit.
- The server has one thread. A fork copies locks without the threads that hold them, so it must not
  follow the start of gRPC, CUDA, OpenMP or a framework's pools. A back end whose import starts
  threads is not `forkable`: its children import it themselves, and a spare does so ahead of time.
- The server adopts orphans, and kills all its descendants when a child ends or the worker goes, so
  nothing that a kernel forks outlives its run.
"""

import gc
import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

from msgspec.structs import replace

from workers.backends import find_backend
from workers.cases.matrix import Matrix
from workers.model.watchdog import BUILD_SECONDS
from workers.ops import all_ops
from workers.ops.functions import modules_for
from workers.sandbox.messages import LoadBuild, ServerConfig, ServerReply, TaskRequest
from workers.sandbox.signal_handler import warm_up
from workers.sandbox.supervision import ChildProcess
from workers.system import linux
from workers.system.environment import forget_preloads
from workers.system.framing import Channel

IDLE_POLL_MILLISECONDS = 500
THREAD_END_SECONDS = 0.05


class ForkServer:
    def __init__(
        self, channel: Channel[LoadBuild | TaskRequest], config: ServerConfig, worker: int
    ) -> None:
        self._channel, self._config, self._worker = channel, config, worker
        self._backend = backend = find_backend(config.backend)
        # A native kernel can damage its process unseen, so each build gets its own. Only a
        # framework's warm-up is worth the risk that one kernel is blamed for another.
        self._shares_child = backend.convention == "array" and bool(backend.preload)
        self._build: LoadBuild | None = None
        self._matrix: Matrix | None = None
        self._child: ChildProcess | None = None
        self._spare: ChildProcess | None = None
        self._modules: set[tuple[str, bytes]] = set()
        """The files that the child may have imported, each with its last name."""
        self._forks = 0
        self._imports: list[str] = []
        """The modules that the last child imported for itself, which the next one can inherit."""

    def serve(self) -> None:
        """Raises `EOFError` when the worker has gone."""
        self._channel.send(ServerReply(b""))  # Tells the worker that the server is up.
        poller = select.poll()
        poller.register(self._channel.socket, select.POLLIN)
        while True:
            while not poller.poll(IDLE_POLL_MILLISECONDS):
                self._check_worker(False)
            message = self._channel.receive()
            if isinstance(message, LoadBuild):
                self._change_build(message)
            else:
                self._channel.send(self._perform(message))

    def _check_worker(self, is_readable: bool) -> None:
        """Raises `EOFError` if the worker has gone. It sends nothing while it waits for a reply, so
        a readable socket is a closed one. The parent is checked too, since a fork of the worker may
        hold the socket open.
        """
        if is_readable or os.getppid() != self._worker:
            raise EOFError

    def _change_build(self, build: LoadBuild) -> None:
        modules = {(_module_name(path), text) for path, text in build.kernel.files.items()}
        names = {name for name, _ in self._modules}
        # Compilers such as Dynamo, and the loader of extensions, remember modules by name.
        clashes = any(name in names for name, _ in modules - self._modules)
        # A candidate may tamper with its process, and its reference needs one that none has.
        is_candidate = any(each and each.kernel.function for each in (self._build, build))
        if clashes or is_candidate or not self._shares_child:
            self._end_child()
            self._modules = set()
        self._modules |= modules
        self._build, self._matrix = build, None
        with _deadline(), suppress(Exception):  # The child hits the same error, and reports it.
            if emulator := self._config.device.emulator:
                self._backend.prepare_emulated(build.kernel, emulator)
            else:
                self._backend.prepare(build.kernel)
            if build.kernel.function and self._backend.forkable:
                _import(modules_for(build.kernel.function))
            if ":" not in build.kernel.op:
                self._matrix = Matrix(build.kernel, build.variant, self._config.settings.effort)

    def _perform(self, request: TaskRequest) -> ServerReply:
        assert self._build
        if request.fresh and self._child and self._child.used:
            self._end_child()
        self._child = self._child or self._next_child()
        reply = self._child.perform(self._build, request.task, self._check_worker)
        if reply.done is None or reply.done.spent:
            self._end_child()
        return reply

    def _next_child(self) -> ChildProcess:
        child, self._spare = self._spare, None
        if child and child.has_ended():
            child.close()
            child = None
        child = child or self._fork()
        # After a first crash, more are likely: let the next child start its slow imports now.
        if not self._backend.forkable and self._forks > 1:
            self._spare = self._fork()
        return child

    def _fork(self) -> ChildProcess:
        assert self._build
        self._forks += 1
        _import(
            [*self._backend.preload, *self._imports] if self._backend.forkable else self._imports
        )
        linux.await_one_thread(THREAD_END_SECONDS)
        gc.freeze()  # A child's collections would otherwise copy every page that it inherits.
        return ChildProcess(self._config, self._build, self._matrix, self._channel.socket)

    def _end_child(self) -> None:
        if child := self._child:
            self._child = None
            child.close()
            linux.end_descendants(keep=[self._spare.pid] if self._spare else [])
            self._imports = child.imports()


def _module_name(path: str) -> str:
    return path.removesuffix("/__init__.py").rpartition("/")[2].removesuffix(".py")


def _import(names: Iterable[str]) -> None:
    for name in names:
        with _deadline(), suppress(Exception):
            import_module(name)


@contextmanager
def _deadline() -> Iterator[None]:
    """SIGALRM ends a server whose import never returns, since nobody supervises the server."""
    signal.alarm(int(BUILD_SECONDS))
    gc.disable()  # Collections take a sixth of torch's import, and find next to nothing.
    yield
    gc.freeze()
    gc.enable()
    signal.alarm(0)


def _receive_config(end: socket.socket) -> ServerConfig:
    _, descriptors, _, _ = socket.recv_fds(end, 1, 1)
    config = Channel[ServerConfig](end, ServerConfig).receive()
    os.set_inheritable(descriptors[0], False)
    return replace(config, references=descriptors[0])


def main(descriptor: str, worker: str) -> None:
    forget_preloads()
    linux.adopt_orphans()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    warm_up()
    with _deadline():
        all_ops()
        import_module("numpy.random")
    end = socket.socket(fileno=int(descriptor))
    end.set_inheritable(False)
    try:
        with suppress(EOFError):
            config = _receive_config(end)
            ForkServer(Channel(end, LoadBuild | TaskRequest), config, int(worker)).serve()
    finally:
        linux.end_descendants()
    os._exit(0)  # Unloading a framework in good order takes a second.
