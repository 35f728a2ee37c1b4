"""The pool that Ray provides, as the driver sees it: a relay process, and two pipes.

A Ray client prints to standard output, takes over SIGTERM, blocks while its head is away and in
the end exits. In a process of its own it does none of that to the dashboard or the store, and it
loads while the driver reads the suites.
"""

import os
import shutil
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from msgspec import Raw, msgpack
from msgspec.structs import replace

from orchestrator.errors import UsageError
from orchestrator.pools.addresses import make_socket_folder, ray_environment
from orchestrator.pools.base import (
    DiscoveryDone,
    Pool,
    PoolCommand,
    PoolEvent,
    PoolLost,
    PoolSetup,
    Report,
    StartWorker,
    Submit,
)
from workers.model.device import Device
from workers.model.job import Job
from workers.sandbox.spawning import python_command
from workers.system.deadlines import kill_if_frozen, wait_or_kill
from workers.system.framing import frame, frames
from workers.system.linux import end_session

LOG_VARIABLE = "ORCHESTRATE_RAY_LOG"
REJOIN_SECONDS = 10.0
CLOSE_SECONDS = 15.0


class RelayPool(Pool):
    def __init__(self, address: str | None, report: Report | None = None) -> None:
        """Starts the relay. With no address, it will run a private Ray on loopback."""
        super().__init__(report)
        self.rejoin_seconds = REJOIN_SECONDS if address else 0.0
        environment = ray_environment(address)
        try:
            log = Path(os.environ.get(LOG_VARIABLE) or os.devnull).open("ab")  # noqa: SIM115
        except OSError as error:
            raise UsageError(f"{LOG_VARIABLE} cannot be written: {error.strerror}") from None
        with log:
            self._relay = subprocess.Popen(
                python_command("orchestrator.pools.ray_pool", address or ""),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the driver, which then closes the pipe.
            )
        assert self._relay.stdin and self._relay.stdout
        self._commands, self._events = self._relay.stdin, self._relay.stdout
        self._is_private, self._folder = address is None, ""
        self._started = self._is_up = False
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def start(self, setup: PoolSetup) -> None:
        from workers.backends import find_backend  # It imports NumPy; the relay must start first.

        try:
            self._folder = make_socket_folder() if self._is_private else ""
        except OSError as error:
            self._report(
                PoolLost(f"a local Ray does not start: {error}. --no-ray works without it")
            )
            return
        self._started = True
        kill_if_frozen(self._relay)
        # An early server has heap checks, so it is of use only to back ends that ask for them.
        early = any(find_backend(kernel.backend).checks_heap for kernel in setup.kernels)
        self._send(replace(setup, early_server=early, folder=self._folder))

    def start_worker(self, device: Device) -> None:
        self._send(StartWorker(device))

    def submit(self, device: Device, job: Job) -> None:
        self._send(Submit(device, Raw(msgpack.encode(job))))

    def close(self) -> None:
        if self._is_private and not self._is_up:
            self._cut_short()
        with suppress(OSError):
            self._commands.close()
        wait_or_kill(self._relay, CLOSE_SECONDS if self._started else 0)
        self._listener.join(CLOSE_SECONDS)

    def _cut_short(self) -> None:
        """Kills a private Ray that is still starting. It has no job, and is slow to notice."""
        if self._relay.poll() is None:
            os.killpg(self._relay.pid, signal.SIGKILL)
        end_session(self._relay.pid)
        self._relay.wait()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _send(self, command: PoolCommand) -> None:
        with suppress(BrokenPipeError):  # `_listen` reports it.
            self._commands.write(frame(command))
            self._commands.flush()

    def _listen(self) -> None:
        decode = msgpack.Decoder(PoolEvent).decode
        try:
            with self._events:
                for message in frames(self._events.read):
                    event = decode(message)
                    self._is_up |= isinstance(event, DiscoveryDone)
                    self._report(event)
        finally:
            why = f"the connection to Ray ended. Set {LOG_VARIABLE}=FILE to keep Ray's messages"
            self._report(PoolLost(why))
