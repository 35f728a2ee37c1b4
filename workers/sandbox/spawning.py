"""Starting a server, or any module of this package, in a new interpreter. Imports no NumPy."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from workers.sandbox.shared_state import OUTPUT_TAIL_BYTES, MemoryFile, as_text
from workers.system import linux
from workers.system.deadlines import kill_if_frozen, wait_or_kill
from workers.system.environment import (
    ASSERTS,
    KEEP_FREED_MEMORY,
    NO_GPU,
    ONE_BLAS_THREAD,
    heap_checks,
    sanitizer_options,
    without_secrets,
)

CLOSE_SECONDS = 5.0

# The folder is added only if the package is not installed, as when it runs from a checkout.
# Collections would take a sixth of the imports' time, and find next to nothing.
_BOOT = """\
import gc, importlib, sys
root, module, *arguments = sys.argv[1:]
if root not in sys.path:
    sys.path.insert(0, root)
gc.disable()
main = importlib.import_module(module).main
gc.freeze()
gc.enable()
main(*arguments)
"""


def python_command(module: str, *arguments: object) -> list[str]:
    """Calls the module's `main`. With -P, a user's `workers.py` or `triton.py` shadows nothing."""
    root = Path(__file__).parents[2]
    return [sys.executable, "-P", "-u", "-c", _BOOT, str(root), module, *map(str, arguments)]


class ServerProcess:
    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.socket, theirs = socket.socketpair()
        self._log = MemoryFile()
        self._closing = threading.Lock()
        self.ending: str | None = None
        """The exit status and the end of the server's output, once it is closed."""
        with theirs:
            self._process = subprocess.Popen(
                python_command("workers.sandbox.fork_server", theirs.fileno(), os.getpid()),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._log.descriptor,
                stderr=self._log.descriptor,
                pass_fds=[theirs.fileno()],
                # Out of reach of what kills the driver's group, since it must tidy up afterwards.
                start_new_session=True,
            )
        kill_if_frozen(self._process)

    def close(self, has_children: bool) -> None:
        """Returns when the server and its descendants have ended. Any thread may call it."""
        with self._closing:
            if self.ending is not None:
                return
            self.socket.shutdown(socket.SHUT_RDWR)
            if not has_children:
                self._process.kill()  # It may be busy importing.
            if (status := wait_or_kill(self._process, CLOSE_SECONDS)) and has_children:
                linux.end_session(self._process.pid)
            self.ending = f"status {status}. {as_text(self._log.take(OUTPUT_TAIL_BYTES))}".strip()
            self._log.close()
            self.socket.close()


_early: list[ServerProcess] = []
_early_lock = threading.Lock()


def start_server(variables: Mapping[str, str]) -> ServerProcess:
    """A server with these variables added to its environment; an early one, if that matches."""
    environment = _environment(variables)
    with _early_lock:
        if _early and _early[-1].environment == environment:
            return _early.pop()
    return ServerProcess(environment)


@contextmanager
def early_server() -> Iterator[None]:
    """Lets a server for C kernels import while the caller does, before any suite is read."""
    server = ServerProcess(_environment(NO_GPU | heap_checks()))
    _early.append(server)
    try:
        yield
    finally:
        with _early_lock:
            if server in _early:
                _early.remove(server)
                server.close(has_children=False)


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    fixed = ONE_BLAS_THREAD | ASSERTS | sanitizer_options()
    return {**KEEP_FREED_MEMORY, **without_secrets(), **variables, **fixed}
