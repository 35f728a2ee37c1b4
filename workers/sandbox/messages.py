"""What a worker, its server and a child say to each other, and how it is framed."""

import socket
import struct
from collections.abc import Iterator
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct, msgpack

from workers.model.case import Case, Variant
from workers.model.device import Device
from workers.model.job import Settings
from workers.model.kernel import Kernel, MemoryContract, Numerics
from workers.model.result import Failure, Status, Timing
from workers.model.watchdog import Phase

_LENGTH = struct.Struct("Q")
_encode = msgpack.Encoder().encode
Incoming = TypeVar("Incoming")


class ServerConfig(Struct, frozen=True, tag=True):
    backend: str
    device: Device
    settings: Settings
    references: int = -1
    """The server's own descriptor of the worker's `Shelf`, once it has received that."""


class LoadBuild(Struct, frozen=True, tag=True):
    """The orders that follow are about this build. It has no answer."""

    kernel: Kernel
    variant: Variant
    shares_references: bool = False
    """Whether another build has the same ones, so that they belong on the worker's `Shelf`."""


class RunIndices(Struct, frozen=True, tag=True):
    """Build, then run these cases until `seconds` have passed."""

    indices: list[int]
    seconds: float = 0.0


class TryCase(Struct, frozen=True, tag=True):
    """Run a case that need not be in the matrix, perhaps under another contract."""

    case: Case
    numerics: Numerics | None = None
    memory: MemoryContract | None = None
    launch_seconds: float | None = None
    """Shortens the deadline."""


class FetchInputs(Struct, frozen=True, tag=True):
    """Make the inputs of a case, and launch nothing."""

    case: Case


class TimeLaunch(Struct, frozen=True, tag=True):
    case: Case
    seconds: float


Task = RunIndices | TryCase | FetchInputs | TimeLaunch


class TaskRequest(Struct, frozen=True, tag=True):
    task: Task
    fresh: bool = False


class Verdict(Struct, frozen=True):
    """A result without its case."""

    status: Status
    failure: Failure | None = None
    reason: str | None = None


class TaskDone(Struct, frozen=True):
    """The end of a task. Its results are in the journal."""

    unbuilt: Verdict | None = None
    timing: Timing | None = None
    inputs: dict[str, bytes] | None = None
    spent: bool = False
    """The child must not be used again."""


class Fault(Struct, frozen=True):
    """What a child saw when a signal came."""

    signal: int
    address: int | None = None
    access: Literal["read", "wrote", "accessed"] = "accessed"
    tensor: str | None = None
    """The tensor that the address is near."""
    distance: int = 0
    """Bytes from the tensor's end if not negative; else from its start."""
    itemsize: int = 1
    stack_overflow: bool = False
    code: tuple[str, int] | None = None
    """The kernel's library, and the offset in it of the innermost call."""


ExitReason = Literal["signal", "exit", "timeout", "runaway", "size"]
"""The last two are too much memory: taken by a launch, or needed by a large case."""


class ChildExit(Struct, frozen=True):
    """A child ended before its task did."""

    why: ExitReason
    number: int
    """The signal, the exit status, or the bytes that it held."""
    phase: Phase
    limit: float
    """The seconds that the phase was given."""
    built: bool
    launched: bool
    """Whether the case in flight had reached the kernel."""
    fault: Fault | None
    seconds: float = 0.0
    """Since that case began."""
    earlier: int = 0
    """How many cases this child had finished."""
    shared: bool = False
    """Whether it had run other builds."""
    output: str = ""
    printed: int = 0
    build_dir: str | None = None


class ServerReply(Struct, frozen=True):
    journal: bytes
    """A frame for each `Result`."""
    done: TaskDone | None = None
    death: ChildExit | None = None


def frame(message: Any) -> bytes:
    body = _encode(message)
    return _LENGTH.pack(len(body)) + body


def frames(data: bytes) -> Iterator[memoryview]:
    """Leaves out a last one that is not whole."""
    view, position = memoryview(data), 0
    while (start := position + _LENGTH.size) <= len(data):
        position = start + _LENGTH.unpack_from(data, position)[0]
        if position <= len(data):
            yield view[start:position]


class Channel(Generic[Incoming]):
    """One end of a socket. Both methods raise `EOFError` once the other end has gone."""

    def __init__(self, end: socket.socket, incoming: Any) -> None:
        end.settimeout(None)
        self.socket = end
        self._decode = msgpack.Decoder(incoming).decode

    def send(self, message: Any) -> None:
        try:
            self.socket.sendall(frame(message), socket.MSG_NOSIGNAL)
        except OSError as error:
            raise EOFError from error

    def receive(self) -> Incoming:
        message: Incoming = self._decode(self._read(_LENGTH.unpack(self._read(_LENGTH.size))[0]))
        return message

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            try:
                parts.append(self.socket.recv(size, socket.MSG_WAITALL))
            except OSError as error:
                raise EOFError from error
            if not parts[-1]:
                raise EOFError
            size -= len(parts[-1])
        return b"".join(parts)
