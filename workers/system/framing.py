"""MessagePack messages with a length in front, for pipes, sockets and files."""

import socket
import struct
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from msgspec import msgpack

_LENGTH = struct.Struct("<Q")
_encode = msgpack.Encoder().encode
Incoming = TypeVar("Incoming")


def frame(message: Any) -> bytes:
    body = _encode(message)
    return _LENGTH.pack(len(body)) + body


def frames(read: Callable[[int], bytes]) -> Iterator[bytes]:
    """Each whole message, until the input ends. A writer that died may have left half of one."""
    while len(header := read(_LENGTH.size)) == _LENGTH.size:
        (length,) = _LENGTH.unpack(header)
        if len(body := read(length)) < length:
            return
        yield body


class Channel(Generic[Incoming]):
    """One end of a socket. Both methods raise `EOFError` once the other end has gone.

    Nothing is read ahead, so `poll` on the socket tells whether a message waits.
    """

    def __init__(self, end: socket.socket, incoming: Any) -> None:
        end.settimeout(None)
        self.socket = end
        self._decode: Callable[[bytes], Incoming] = msgpack.Decoder(incoming).decode

    def send(self, message: Any) -> None:
        try:
            self.socket.sendall(frame(message), socket.MSG_NOSIGNAL)
        except OSError as error:
            raise EOFError from error

    def receive(self) -> Incoming:
        try:
            return self._decode(next(frames(self._read)))
        except (OSError, StopIteration) as error:
            raise EOFError from error

    def _read(self, size: int) -> bytes:
        parts = []
        while size and (part := self.socket.recv(size, socket.MSG_WAITALL)):
            parts.append(part)
            size -= len(part)
        return b"".join(parts)
