"""Keeps the problems that one kernel's child worked out for the next kernel of the same op.

It is a file in memory that a worker owns and its children inherit: an index, and a ring that
overwrites its oldest entries. It is never mapped, so a kernel's stray pointer cannot reach it.
"""

import hashlib
import os
import pickle
import struct
from typing import Any

from workers.devices import Device
from workers.files import memory_file

MAX_BYTES = 2**28
MEMORY_SHARE = 16
LARGEST_ENTRY_SHARE = 8
SLOTS = 2**16

_HEAD = struct.Struct("Q")
"""The bytes ever put in the ring."""
_SLOT = struct.Struct("16sQQ")
"""A key's digest, what the head was before its entry, and the entry's length."""
_RING_START = _HEAD.size + SLOTS * _SLOT.size


def create_reference_cache(device: Device) -> int:
    """Its descriptor. It takes memory only as it fills."""
    descriptor = memory_file("orchestrate-references")
    os.ftruncate(descriptor, _RING_START + min(MAX_BYTES, device.memory // MEMORY_SHARE))
    return descriptor


class ReferenceCache:
    """One process uses it at a time, and may be killed between any two writes."""

    def __init__(self, descriptor: int) -> None:
        self._file = descriptor
        self._capacity = os.fstat(descriptor).st_size - _RING_START

    def get(self, key: bytes) -> Any | None:
        digest, place = _locate(key)
        found, start, length = _SLOT.unpack(os.pread(self._file, _SLOT.size, place))
        if found != digest or self._head() > start + self._capacity:
            return None
        return pickle.loads(os.pread(self._file, length, _RING_START + start % self._capacity))

    def put(self, key: bytes, value: object) -> None:
        entry = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        if len(entry) > self._capacity // LARGEST_ENTRY_SHARE:
            return
        start = self._head()
        if start % self._capacity + len(entry) > self._capacity:
            start += -start % self._capacity
        digest, place = _locate(key)
        os.pwrite(self._file, _HEAD.pack(start + len(entry)), 0)
        os.pwrite(self._file, entry, _RING_START + start % self._capacity)
        os.pwrite(self._file, _SLOT.pack(digest, start, len(entry)), place)

    def _head(self) -> int:
        return int(_HEAD.unpack(os.pread(self._file, _HEAD.size, 0))[0])


def _locate(key: bytes) -> tuple[bytes, int]:
    digest = hashlib.blake2s(key, digest_size=16).digest()
    return digest, _HEAD.size + int.from_bytes(digest[:4]) % SLOTS * _SLOT.size
