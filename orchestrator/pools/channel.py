"""The commands that the driver sends to its relay process, and how messages cross the pipes."""

import struct
from collections.abc import Iterator
from typing import IO

from msgspec import Raw, Struct, msgpack

from orchestrator.pools.base import PoolSetup
from workers.model.device import Device

_LENGTH = struct.Struct("<Q")


class StartWorker(Struct, frozen=True, tag=True):
    device: Device


class Submit(Struct, frozen=True, tag=True):
    device: Device
    job: Raw
    """The relay passes jobs and replies on without reading them."""


PoolCommand = PoolSetup | StartWorker | Submit


def send(pipe: IO[bytes], message: object) -> None:
    body = msgpack.encode(message)
    pipe.write(_LENGTH.pack(len(body)) + body)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Iterator[bytes]:
    """Each whole message, until the other side closes the pipe or dies."""
    while len(header := pipe.read(_LENGTH.size)) == _LENGTH.size:
        (length,) = _LENGTH.unpack(header)
        if len(body := pipe.read(length)) < length:
            return
        yield body
