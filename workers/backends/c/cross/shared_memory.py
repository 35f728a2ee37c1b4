"""Memory that the worker and the launcher both map, each between unreadable pages of its own."""

import mmap
import os
import weakref
from dataclasses import dataclass

import numpy as np

from workers.backends.c.cross.qemu_process import QemuProcess
from workers.system.files import memory_file


@dataclass(slots=True, eq=False)
class _Mapping:
    descriptor: int
    start: int
    size: int
    guard: int
    theirs: int = 0
    """Its start in the launcher, once it is mapped there."""


class SharedMemory:
    """Translates addresses. The launcher maps an arena when it is first passed a pointer to it."""

    def __init__(self) -> None:
        self._live: tuple[_Mapping, ...] = ()
        self._freed: list[_Mapping] = []

    def allocate(self, size: int, guard: int) -> mmap.mmap:
        """Raises `OSError`."""
        descriptor = memory_file("arena")
        try:
            os.ftruncate(descriptor, size)
            memory = mmap.mmap(descriptor, size)
        except OSError:
            os.close(descriptor)
            raise
        mapping = _Mapping(descriptor, np.frombuffer(memory, np.uint8).ctypes.data, size, guard)
        self._live += (mapping,)
        weakref.finalize(memory, self._free, mapping)
        return memory

    def holds(self, address: int) -> bool:
        return any(0 <= address - mapping.start < mapping.size for mapping in self._live)

    def their_address(self, process: QemuProcess, address: int) -> int:
        for mapping in self._live:
            if 0 <= address - mapping.start < mapping.size:
                return (mapping.theirs or self._map(process, mapping)) + address - mapping.start
        raise AssertionError("a tensor lies outside the shared memory")

    def our_address(self, address: int) -> int | None:
        found = (m for m in self._live if m.theirs and 0 <= address - m.theirs < m.size)
        return next((mapping.start + address - mapping.theirs for mapping in found), None)

    def forget_launcher(self) -> None:
        self._freed.clear()
        for mapping in self._live:
            mapping.theirs = 0

    def _map(self, process: QemuProcess, mapping: _Mapping) -> int:
        while self._freed:
            freed = self._freed.pop()
            process.unmap(freed.theirs, freed.size)
        try:
            mapping.theirs = process.map(mapping.descriptor, mapping.size, mapping.guard)
        except OSError as error:
            raise MemoryError(str(error)) from None
        return mapping.theirs

    def _free(self, mapping: _Mapping) -> None:
        """May run at any allocation, and so sends nothing."""
        self._live = tuple(each for each in self._live if each is not mapping)
        os.close(mapping.descriptor)
        if mapping.theirs:
            self._freed.append(mapping)
