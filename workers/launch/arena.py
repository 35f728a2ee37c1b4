"""Guarded memory: each tensor lies in an arena of its own, between unreadable pages.

    guard_side   unreadable |                    arena                    | unreadable
    "padded"     ########## | canaries  TENSOR  canaries                  | ##########
    "end"        ########## |                            canaries  TENSOR | ##########
    "start"      ########## | TENSOR  canaries                            | ##########

A canary is a known byte, which shows a stray write after the launch. An unreadable page stops a
stray read too, but can touch only one end of a tensor, so a case is launched with several sides.
At the "end", canaries fill what `align` and the kernel's declared `overread` leave before the page.
The gaps of a strided tensor hold canaries as well.
"""

import ctypes
import mmap
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from workers.backends.base import GuardSide, private_memory
from workers.cases.layouts import MemoryLayout
from workers.model.dtypes import Array, Dtype
from workers.model.result import Failed, Failure
from workers.model.watchdog import TensorSpan

GUARD = 2**24
"""Unreadable bytes on each side: enough for an access many rows off, and only address space."""
PAD = 4096
"""Canary bytes on each side. A write that skips past them, inside the arena, goes unseen."""
KEPT_BYTES = 2**26
"""An arena above this size is replaced once a tensor needs less than half of it."""
COMPARED_AT_ONCE = 2**20
_PROT_NONE = 0

MapMemory = Callable[[int, int], mmap.mmap]


@lru_cache(maxsize=64)
def _canaries(byte: int, count: int) -> bytes:
    return bytes([byte]) * count


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return libc


class Arena:
    """Whole pages of writable memory between two unreadable regions."""

    def __init__(self, capacity: int, map_memory: MapMemory = private_memory) -> None:
        self.capacity = -(-capacity // mmap.PAGESIZE) * mmap.PAGESIZE
        try:
            mapping = map_memory(self.capacity + 2 * GUARD, GUARD)
        except OSError as error:
            raise MemoryError(str(error)) from None
        self.bytes = np.frombuffer(mapping, np.uint8)[GUARD:-GUARD]
        self.address = self.bytes.ctypes.data
        for guard in (self.address - GUARD, self.address + self.capacity):
            if _libc().mprotect(guard, GUARD, _PROT_NONE):
                raise MemoryError(f"cannot guard {capacity:,} bytes")


class Arenas:
    """An arena for each tensor name, reused because a new mapping costs more than a small case."""

    def __init__(self, map_memory: MapMemory = private_memory) -> None:
        self._map_memory = map_memory
        self._arenas: dict[str, Arena] = {}

    def get(self, name: str, capacity: int) -> Arena:
        arena = self._arenas.get(name)
        if arena is None or not capacity <= arena.capacity <= max(2 * capacity, KEPT_BYTES):
            self._arenas.pop(name, None)
            capacity *= 2 if capacity < KEPT_BYTES // 2 else 1
            arena = self._arenas[name] = Arena(capacity, self._map_memory)
        return arena


class GuardedTensor:
    """A tensor placed in an arena. `image` is its bytes with the canaries; `bits` its elements.

    The arena is reused, so every launch must call `surround` and then `write` or `fill`.
    """

    _canary = -1

    def __init__(
        self,
        arenas: Arenas,
        name: str,
        dtype: Dtype,
        layout: MemoryLayout,
        guard_side: GuardSide,
        align: int = 1,
        overread: int = 0,
    ) -> None:
        size, align = dtype.size, max(align, dtype.size)
        span, origin = layout.span * size, layout.origin * size
        shift = align if layout.is_offset else 0
        # Room for a pad on each side, and for rounding to `align` and to whole pads.
        arena = arenas.get(name, span + overread + 3 * PAD + 3 * align)
        if guard_side == "end":
            pointer = (arena.capacity - overread - span + origin) // align * align
        else:
            pointer = -(-(origin + (PAD + shift if guard_side == "padded" else 0)) // align) * align
        begin = pointer - origin
        low = max(begin - PAD, 0) // PAD * PAD
        self.name, self.dtype, self.layout = name, dtype, layout
        self.image = image = arena.bytes[low : begin + span + PAD + overread]
        self.start, self.address = pointer - low, arena.address + pointer
        """Where the first element is: as an offset into `image`, and as an address."""
        self.span = TensorSpan(name, arena.address + begin, span, size)
        self.parts = [self.span]
        strides = layout.strides and tuple(stride * size for stride in layout.strides)
        self.bits: Array = np.ndarray(layout.shape, dtype.bits, image, self.start, strides)
        self._before: Any = image[: begin - low]
        self._after: Any = image[begin - low + span :]

    @property
    def array(self) -> Array:
        return self.bits.view(self.dtype.numpy)

    def surround(self, canary: int) -> None:
        if canary != self._canary:
            self._canary = canary
            # Most tensors then share one string, which stays in the cache.
            longest = max(self._before.size, self._after.size, 2 * PAD)
            self._intact = _canaries(canary, longest)
        if self.layout.strides is None:
            self._before.fill(canary)
            self._after.fill(canary)
        else:
            self._with_gaps().fill(canary)

    def _with_gaps(self) -> Array:
        return self.image

    def write(self, array: Array) -> None:
        self.bits[...] = array.view(self.dtype.bits).reshape(self.layout.shape)

    def fill(self, byte: int) -> None:
        self.bits.fill(repeated(byte, self.dtype.size))

    def read(self) -> Array:
        return self.bits.copy().view(self.dtype.numpy)

    def check_canaries(self) -> None:
        """Raises `Failed` on a stray write. It wipes a strided tensor, so `read` that first."""
        if not (self._intact.startswith(self._before) and self._intact.startswith(self._after)):
            raise self._out_of_bounds()
        if self.layout.strides is not None:
            self.fill(self._canary)
            if (self._with_gaps() != self._canary).any():
                message = f"the kernel wrote between the elements of {self.name}, whose strides are"
                raise self._failed("stray_write", f"{message} {list(self.layout.strides)}")

    def _out_of_bounds(self) -> Failed:
        cause, place, side = "overrun", "past the end", self._after
        if (side == self._canary).all():
            cause, place, side = "underrun", "before the start", self._before[::-1]
        count = int(np.flatnonzero(side != self._canary)[-1]) // self.dtype.size + 1
        reach = "1 element" if count == 1 else f"up to {count:,} elements"
        return self._failed(cause, f"the kernel wrote {reach} {place} of {self.name}")

    def _failed(self, cause: str, message: str) -> Failed:
        return Failed(Failure("memory", cause, message, self.name))


class FarTensor(GuardedTensor):
    """A tensor whose parts lie gigabytes apart, in a mapping of its own that takes no memory.

    Only the parts, with their canaries, can be written. All else reads as zero, as far before the
    start as a signed 32-bit offset reaches, so an offset that wraps cannot damage other memory.
    Nothing may go through the whole of `image`.
    """

    def __init__(self, name: str, dtype: Dtype, layout: MemoryLayout, overread: int) -> None:
        assert layout.strides and layout.far_axis is not None
        size, count = dtype.size, layout.shape[layout.far_axis]
        strides = tuple(stride * size for stride in layout.strides)
        step, lead = strides[layout.far_axis], 2**31 * size + GUARD
        part = layout.span * size - step * (count - 1)
        window = -(-(part + overread + 2 * PAD) // mmap.PAGESIZE) * mmap.PAGESIZE
        self.name, self.dtype, self.layout = name, dtype, layout
        self.image = _reserve(lead + step * (count - 1) + window + GUARD)
        self.windows: Array = np.ndarray((count, window), np.uint8, self.image, lead, (step, 1))
        """Each part, between its canaries."""
        self.start = lead + PAD
        self.address = self.image.ctypes.data + self.start
        self.span = TensorSpan(name, self.address, layout.span * size, size)
        self.parts = [TensorSpan(name, self.address + at * step, part, size) for at in range(count)]
        self.bits = np.ndarray(layout.shape, dtype.bits, self.image, self.start, strides)
        for each in self.parts:
            first = (each.address - PAD) // mmap.PAGESIZE * mmap.PAGESIZE
            length = each.address - PAD + window - first
            if _libc().mprotect(first, length, mmap.PROT_READ | mmap.PROT_WRITE):
                raise MemoryError(f"cannot map {count:,} parts of {name}")
        self._before, self._after = self.windows[0, :PAD], self.windows[-1, PAD + part :]

    def _with_gaps(self) -> Array:
        return self.windows


def _reserve(size: int) -> Array:
    """Address space that reads as zero. Being read-only, it counts against no limit on memory."""
    try:
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, mmap.PROT_READ)
    except OSError as error:
        raise MemoryError(str(error)) from None
    # NumPy would refuse to write to the mapping itself.
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    memory: Any = (ctypes.c_uint8 * size).from_address(address)
    memory.owner = mapping
    image: Array = np.frombuffer(memory, np.uint8)
    return image


def place(
    arenas: Arenas,
    name: str,
    dtype: Dtype,
    layout: MemoryLayout,
    guard_side: GuardSide,
    align: int,
    overread: int,
) -> GuardedTensor:
    if layout.far_axis is not None:
        return FarTensor(name, dtype, layout, overread)
    return GuardedTensor(arenas, name, dtype, layout, guard_side, align, overread)


def repeated(byte: int, size: int) -> int:
    """The bits of an element whose bytes are all the same."""
    return byte * 0x0101010101010101 >> 8 * (8 - size)


def same_bits(first: Array, second: Array) -> bool:
    """Compares arrays of one size and item size bitwise: NaN equals itself, and -0 is not 0."""
    if first.nbytes <= COMPARED_AT_ONCE:
        return first.tobytes() == second.tobytes()
    first, second = first.reshape(-1), second.reshape(-1)
    step = COMPARED_AT_ONCE // first.itemsize
    parts = (slice(start, start + step) for start in range(0, first.size, step))
    return all(first[part].tobytes() == second[part].tobytes() for part in parts)
