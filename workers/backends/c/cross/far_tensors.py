"""Tensors in the `far` layout, whose parts are copied to the same offsets of a shared mapping.

An older QEMU keeps a record for every page that was ever mapped, so the mappings are reused.
"""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from workers.backends.base import NativeCall, Region
from workers.backends.c.cross.shared_memory import SharedMemory

CANARY_BYTES = 4096
"""Each part has at least this many on both sides."""
SIZE_STEP = 2**32


class FarCopies:
    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory
        self._mappings: dict[int, mmap.mmap] = {}

    def regions(self, call: NativeCall) -> list[Region]:
        """The distinct arguments that lie outside the shared memory."""
        regions = {each.address: each for each in call.args if isinstance(each, Region)}
        return [each for address, each in regions.items() if not self._memory.holds(address)]

    @contextmanager
    def copied(self, call: NativeCall, regions: list[Region]) -> Iterator[dict[int, int]]:
        """Yields the address of each region's copy, by its own."""
        addresses, pairs = {}, []
        for number, region in enumerate(regions):
            copy = np.frombuffer(self._mapping(number, region.image.size), np.uint8)
            addresses[region.address] = copy.ctypes.data + region.start
            for span in call.tensors:
                if 0 <= (start := span.address - region.address + region.start) < region.image.size:
                    end = start + span.nbytes + call.overread
                    part = slice(start - CANARY_BYTES, end + CANARY_BYTES)
                    pairs.append((region.image[part], copy[part]))
        for ours, theirs in pairs:
            theirs[:] = ours
        try:
            yield addresses
            for ours, theirs in pairs:
                ours[:] = theirs
        finally:
            for mapping in self._mappings.values():
                mapping.madvise(mmap.MADV_REMOVE)  # All reads as zero again.

    def _mapping(self, number: int, size: int) -> mmap.mmap:
        if len(self._mappings.get(number, b"")) < size:
            try:
                self._mappings[number] = self._memory.allocate(-(-size // SIZE_STEP) * SIZE_STEP, 0)
            except OSError as error:
                raise MemoryError(str(error)) from None
        return self._mappings[number]
