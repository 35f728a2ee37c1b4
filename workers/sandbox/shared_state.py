"""Memory and files that a child writes, and that its server can read however suddenly it ends."""

import ctypes
import fcntl
import mmap
import os
from enum import IntEnum
from io import BytesIO
from typing import Any

from msgspec import DecodeError, msgpack

from workers.system.files import memory_file
from workers.system.framing import frame, frames
from workers.system.linux import LIBC

NOTE_BYTES = 16384
OUTPUT_TAIL_BYTES = 4000
MAX_OUTPUT_BYTES = 2**20
"""When a kernel has printed more than this, the server keeps only the end."""


class StateField(IntEnum):
    PHASE = 0
    DEADLINE = 1
    """On the clock of `time.monotonic`, which all processes share."""
    LIMIT = 2
    CASE_STARTED = 3
    LAUNCHES = 4
    """How often the case in flight has been launched."""
    FINISHED = 5
    DELEGATE = 6
    """The id of the process that runs the kernel, if that is not the child."""


class StateNote(IntEnum):
    FAULT = 1
    BUILD_DIR = 2
    """Written once the build has loaded."""
    IMPORTS = 3


class SharedState:
    """Shared memory: numbers that change with each phase, and notes that are seldom written."""

    def __init__(self) -> None:
        size = NOTE_BYTES * (len(StateNote) + 1)
        self._memory = mmap.mmap(-1, size + 2 * mmap.PAGESIZE)
        # An unreadable page at each end keeps a kernel's overrun from moving its own deadline.
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        for fence in (start, start + mmap.PAGESIZE + size):
            LIBC.mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(mmap.PAGESIZE), 0)
        self._bytes = memoryview(self._memory)[mmap.PAGESIZE : -mmap.PAGESIZE]
        self.slots = self._bytes[: 8 * len(StateField)].cast("d")

    def write(self, note: StateNote, value: Any) -> None:
        if len(data := frame(value)) <= NOTE_BYTES:
            self._bytes[note * NOTE_BYTES :][: len(data)] = data

    def read(self, note: StateNote, kind: Any) -> Any:
        """None if nothing is there."""
        try:
            body = next(frames(BytesIO(self._bytes[note * NOTE_BYTES :][:NOTE_BYTES]).read), b"")
            return msgpack.decode(body, type=kind)
        except (DecodeError, OverflowError):  # A kernel may have written over it.
            return None


class MemoryFile:
    """A file in memory. Unlike a pipe it never blocks its writer, and never wakes its reader."""

    def __init__(self) -> None:
        self.descriptor = memory_file("orchestrate")
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_APPEND)

    def size(self) -> int:
        return os.lseek(self.descriptor, 0, os.SEEK_END)

    def take(self, most: int | None = None) -> bytes:
        """Returns the last `most` bytes, or all of them, and empties the file."""
        if not (size := self.size()):
            return b""
        wanted = min(size, most or size)
        data = os.pread(self.descriptor, wanted, size - wanted)
        os.ftruncate(self.descriptor, 0)
        return data

    def close(self) -> None:
        os.close(self.descriptor)


def as_text(output: bytes) -> str:
    return output[-OUTPUT_TAIL_BYTES:].decode(errors="replace")
