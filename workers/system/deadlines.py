"""Deadlines for our own helper processes, on whose pipes and sockets a caller blocks."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from workers.system.files import memory_file

TICK_SECONDS = 1.0
STOPPED_TICKS = 12
IDLE_TICKS = 600
"""A helper may wait this long on a process that imports a framework, and do nothing itself."""
KILL_SECONDS = 5.0


def kill_if_frozen(process: subprocess.Popen[Any]) -> None:
    """Kills the process once it is stopped or blocked for good, so its callers see end of file.

    A sound helper wakes at least every second. Time is counted in ticks, so that a machine which
    was suspended loses nobody.
    """

    def watch() -> None:
        stopped, idle, before = 0, 0, None
        while stopped < STOPPED_TICKS and idle < IDLE_TICKS:
            time.sleep(TICK_SECONDS)
            if process.returncode is not None or not (now := _activity(process.pid)):
                return
            stopped = stopped + 1 if now[0] == b"T" else 0
            idle, before = idle + 1 if now == before else 0, now
        process.kill()

    threading.Thread(target=watch, daemon=True).start()


def wait_or_kill(process: subprocess.Popen[Any], seconds: float) -> int | None:
    """The exit status. None if even SIGKILL does not end it, as inside a hung device driver."""
    waiter = threading.Thread(target=process.wait, daemon=True)  # `wait(timeout)` would poll.
    waiter.start()
    waiter.join(seconds)
    if waiter.is_alive():
        process.kill()
        waiter.join(KILL_SECONDS)
    return process.returncode


def run_until(
    command: Sequence[str], seconds: float, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[bytes]:
    """Runs a command for its output. Raises `TimeoutExpired`.

    `subprocess.run` waits without limit for a process that it has killed, and until its deadline
    for pipes that a daemon has inherited.
    """
    with os.fdopen(memory_file("out"), "rb") as out, os.fdopen(memory_file("err"), "rb") as err:
        process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )
        started = time.monotonic()
        status = wait_or_kill(process, seconds)
        if status is None or (status == -signal.SIGKILL and time.monotonic() - started >= seconds):
            raise subprocess.TimeoutExpired(command, seconds)
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(command, status, out.read(), err.read())


def _activity(pid: int) -> list[bytes]:
    """The process's state, and counters that change whenever it runs. Empty if it has gone."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        switches = Path(f"/proc/{pid}/status").read_bytes().partition(b"voluntary_ctxt")[2]
    except OSError:
        return []
    return [fields[0], *fields[11:13], switches]
