"""What Linux tells about a process, and how it ties processes' lives together."""

import ctypes
import mmap
import os
import signal
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

LIBC = ctypes.CDLL(None)
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
UNBUFFERED = 2


def die_with_parent(parent: int) -> None:
    LIBC.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # It went before the request took effect.
        os._exit(1)


def adopt_orphans() -> None:
    """Makes this process the reaper of its descendants, so none escapes by forking or `setsid`."""
    LIBC.prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def unbuffer_stdout() -> None:
    """Unbuffers C's stdout, so that what a kernel printed just before a crash is not lost."""
    LIBC.setvbuf(ctypes.c_void_p.in_dll(LIBC, "stdout"), None, UNBUFFERED, 0)


def volunteer_for_oom_killer() -> None:
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def await_one_thread(seconds: float) -> None:
    """A thread that Python has joined may still be ending, and a fork would copy its locks."""
    deadline = time.monotonic() + seconds
    while len(os.listdir("/proc/self/task")) > 1 and time.monotonic() < deadline:  # noqa: PTH208
        time.sleep(0.0005)


def end_descendants(keep: Collection[int] = ()) -> None:
    """Kills and reaps every descendant. After `adopt_orphans`, orphans turn up as children."""
    while doomed := [pid for pid in _children() if pid not in keep]:
        for pid in doomed:
            with suppress(ProcessLookupError):
                if os.getpgid(pid) != os.getpgrp():
                    os.killpg(os.getpgid(pid), signal.SIGKILL)
                os.kill(pid, signal.SIGKILL)
        for pid in doomed:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _children() -> list[int]:
    try:
        return list(map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()))
    except FileNotFoundError:  # An option of the kernel's build.
        import psutil

        return [child.pid for child in psutil.Process().children()]


def end_session(session: int) -> None:
    """Kills the processes of a server that died before it could end them."""
    for name in os.listdir("/proc"):  # noqa: PTH208
        with suppress(ValueError, OSError):
            if os.getsid(int(name)) == session:
                os.kill(int(name), signal.SIGKILL)


def resident_bytes(pid: int) -> int:
    return _field(f"/proc/{pid}/statm", 1) * mmap.PAGESIZE


def private_bytes(pid: int) -> int:
    """Its resident memory, less what it shares with other processes."""
    return max(resident_bytes(pid) - _field(f"/proc/{pid}/statm", 2) * mmap.PAGESIZE, 0)


def starved_seconds(pid: int) -> float:
    """How long the process has been ready to run while others had the processors."""
    return _field(f"/proc/{pid}/schedstat", 1) / 1e9


def blocked_signals(pid: int) -> list[set[int]]:
    """The blocked signals of each of the process's threads. A signal is blocked in its handler."""
    masks: list[int] = []
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            _, _, rest = (thread / "status").read_bytes().partition(b"SigBlk:")
            masks += (int(word, 16) for word in rest.split()[:1])
    return [{number for number in range(1, 32) if mask >> (number - 1) & 1} for mask in masks]


def _field(path: str, position: int) -> int:
    try:
        return int(Path(path).read_bytes().split()[position])
    except (OSError, IndexError):
        return 0
