"""Starts launcher.c under QEMU, and has it load libraries, map memory and call functions.

A saved case gets a copy of this file, so it imports only the standard library.
"""

import ctypes
import os
import signal
import socket
import struct
import subprocess
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

LOAD, FIND, MAP, UNMAP, CALL = range(5)
DONE, REFUSED, SIGNAL, FRAME = range(4)
MESSAGE_BYTES = 2**16
REPORT_SECONDS = 5.0
"""How long the launcher may take to trace its calls after a signal."""
_REQUEST, _REPLY, _FACTS = struct.Struct("<QQQ8x"), struct.Struct("<QQ"), struct.Struct("<5Q")
_PROCESSES_OWN = ("LD_PRELOAD", "QEMU_CPU")


class Signal(NamedTuple):
    """What the launcher's handler saw."""

    number: int
    is_fault: bool = False
    """Whether the processor raised it, so that `address` and `instruction` mean something."""
    address: int = 0
    stack_pointer: int = 0
    stack_top: int = 0
    instruction: int = 0
    frames: Sequence[tuple[str, int]] = ()
    """A library and an offset in it for each call, the innermost first."""


class Ended(Exception):
    """The launcher has ended: by a signal, or else with `status`."""

    def __init__(self, status: int, seen: Signal | None, said: str = "") -> None:
        self.status, self.signal = status, seen
        how = f"was killed by {_name(seen.number)}" if seen else f"called exit({status})"
        super().__init__(said or f"it {how}")
        self.how, self.cause = how, _name(seen.number) if seen else "exit"


class QemuProcess:
    """Any method raises `Ended` if the launcher ends meanwhile."""

    def __init__(self, command: Sequence[str], vector_bits: int, quietly: bool = False) -> None:
        """With `quietly`, what QEMU prints goes into `Ended`. Raises `OSError`."""
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        variables = {name: text for name, text in os.environ.items() if name not in _PROCESSES_OWN}
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(vector_bits)],
                env=variables | {"MALLOC_CHECK_": "3"},
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE if quietly else None,
                pass_fds=[theirs.fileno()],
            )
        self.pid = self._process.pid
        self.close = weakref.finalize(self, _close, self._process, self._socket)
        if (found := self._answer()[0]) != vector_bits:
            self.close()
            raise Ended(1, None, f"its vectors have {found} bits, and not {vector_bits}")

    def load(self, path: str, mode: int = 0) -> int:
        """The library's handle. Raises `OSError`."""
        return self._ask(LOAD, mode, 0, os.fsencode(path) + b"\0")[0]

    def find(self, library: int, name: str) -> tuple[int, str]:
        """A function's address or 0, and the path of the library that has it."""
        address, owner = self._ask(FIND, library, 0, name.encode() + b"\0")
        return address, os.fsdecode(owner)

    def map(self, descriptor: int, size: int, guard: int) -> int:
        """Maps a file, all but `guard` bytes at each end, and returns where. Raises `OSError`."""
        with suppress(ConnectionError):
            socket.send_fds(self._socket, [_REQUEST.pack(MAP, size, guard)], [descriptor])
        return self._answer()[0]

    def unmap(self, address: int, size: int) -> None:
        self._ask(UNMAP, address, size)

    def call(self, caller: int, entry: int, arguments: bytes) -> tuple[int, int]:
        """Has `caller` pass the arguments to `entry`. The floating-point modes before and after."""
        modes = self._ask(CALL, caller, entry, arguments)[0]
        return modes & 3, modes >> 2

    def interrupt(self, seconds: float) -> Signal | None:
        """Ends the launcher, which first says where it is."""
        self._process.send_signal(signal.SIGXCPU)
        self._socket.settimeout(seconds)
        what, number, facts = self._receive()
        seen = self._read_signal(number, facts, seconds) if what == SIGNAL else None
        self._process.kill()
        return seen

    def _ask(self, what: int, first: int, second: int, data: bytes = b"") -> tuple[int, bytes]:
        try:  # noqa: SIM105 - on the path of every launch.
            self._socket.send(_REQUEST.pack(what, first, second) + data)
        except ConnectionError:
            pass
        return self._answer()

    def _answer(self) -> tuple[int, bytes]:
        what, value, data = self._receive()
        if what == DONE:
            return value, data
        if what == REFUSED:
            raise OSError(data.decode(errors="replace"))
        seen = self._read_signal(value, data, REPORT_SECONDS) if what == SIGNAL else None
        if seen:
            self._process.kill()
        said = (self._process.communicate()[1] or b"").decode(errors="replace")
        status = self._process.returncode
        self.close()
        raise Ended(status, seen or (Signal(-status) if status < 0 else None), said.strip())

    def _receive(self) -> tuple[int | None, int, bytes]:
        try:
            message = self._socket.recv(MESSAGE_BYTES)
        except (ConnectionError, TimeoutError):
            message = b""
        if len(message) < _REPLY.size:
            return None, 0, b""
        what, value = _REPLY.unpack_from(message)
        return what, value, message[_REPLY.size :]

    def _read_signal(self, number: int, facts: bytes, seconds: float) -> Signal:
        self._socket.settimeout(seconds)
        frames = []
        while (frame := self._receive())[0] == FRAME:
            frames.append((os.fsdecode(frame[2]), frame[1]))
        is_fault, address, stack_pointer, top, instruction = _FACTS.unpack(facts)
        return Signal(number, bool(is_fault), address, stack_pointer, top, instruction, frames)


def pack(kinds: Sequence[str], values: Sequence[Any]) -> bytes:
    """Eight bytes for each argument. A kind is `pointer`, or a NumPy name such as `int32`."""
    slots = []
    for kind, value in zip(kinds, values, strict=True):
        if kind == "float32":
            slots.append(bytes(ctypes.c_float(value)) + bytes(4))
        elif kind == "float64":
            slots.append(bytes(ctypes.c_double(value)))
        else:
            slots.append((int(value or 0) % 2**64).to_bytes(8, "little"))
    return b"".join(slots)


def _close(process: "subprocess.Popen[bytes]", channel: socket.socket) -> None:
    channel.close()
    process.kill()
    process.wait()
    if process.stderr:
        process.stderr.close()


def _name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
