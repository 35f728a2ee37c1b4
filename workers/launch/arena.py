"""Memory between unreadable pages, and a tensor laid in it with canaries all around."""

import ctypes
import math
import mmap
from functools import cache, lru_cache
from typing import Literal, NamedTuple

import numpy as np

from workers.cases.scope import dense_strides
from workers.model.case import Layout
from workers.model.dtypes import Array, Dtype
from workers.model.result import Failed, Failure
from workers.model.watchdog import TensorSpan
from workers.ops.signature import Sizes


class MemoryLayout(NamedTuple):
    """How a tensor lies in memory, counted in elements."""

    shape: Sizes
    span: int
    """From its lowest element to its highest."""
    strides: Sizes | None = None
    """None is dense and row-major."""
    origin: int = 0
    """How far into the span its first element is."""
    is_offset: bool = False


def dense(shape: Sizes, is_offset: bool = False) -> MemoryLayout:
    return MemoryLayout(shape, math.prod(shape), None, 0, is_offset)


def arrange(
    shape: Sizes, layout: Layout, free: int, gap: int, data: Array | None = None
) -> MemoryLayout:
    """Only the strides of the first `free` axes may differ from those of a dense tensor.

    `gap` is the padding between rows. `data`, for a tensor that is only read, shows where it
    repeats itself and so can have a stride of 0.
    """
    if layout in ("contiguous", "offset") or not free or 0 in shape:
        return dense(shape, layout == "offset")
    strides = list(dense_strides(shape))
    step = strides[free - 1]
    if layout == "broadcast":
        for axis in range(free):
            if data is not None and _is_constant_along(data.reshape(shape), axis):
                strides[axis] = 0
    elif layout == "reversed":
        # With every axis reversed, a kernel that ignores the order would pass as well.
        strides[free - 1] *= -1
        strides[0] *= -1 if free > 1 and gap % 2 else 1
    elif layout == "transposed" and free > 1:
        for axis in range(free):
            strides[axis], step = step, step * shape[axis]
    else:
        step = step + gap if free < len(shape) else step * (2 + gap % 2)
        for axis in reversed(range(free)):
            strides[axis], step = step, step * shape[axis] + gap
    reaches = [stride * (size - 1) for stride, size in zip(strides, shape, strict=True)]
    origin = -sum(reach for reach in reaches if reach < 0)
    return MemoryLayout(shape, sum(map(abs, reaches)) + 1, tuple(strides), origin)


def _is_constant_along(data: Array, axis: int) -> bool:
    bits = data.view(f"u{data.itemsize}")
    return bits.shape[axis] > 1 and bool((bits == bits.take([0], axis)).all())


GuardSide = Literal["padded", "end", "start"]
"""Canaries on both sides; or the tensor's end, or its start, against an unreadable page."""

GUARD = 2**24
"""Wide enough to catch an access that is many rows off. It costs addresses, not memory."""
PAD = 4096
KEPT_BYTES = 2**26
"""A larger arena is given back once a smaller one would do."""
COMPARED_AT_ONCE = 2**20
_PROT_NONE = 0


@lru_cache(maxsize=64)
def _canaries(byte: int, count: int) -> bytes:
    return bytes([byte]) * count


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return libc


class Arena:
    def __init__(self, capacity: int) -> None:
        self.capacity = -(-capacity // mmap.PAGESIZE) * mmap.PAGESIZE
        size, flags = self.capacity + 2 * GUARD, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        try:
            mapping = mmap.mmap(-1, size, flags)
        except OSError as error:
            raise MemoryError(str(error)) from None
        self.bytes = np.frombuffer(mapping, np.uint8)[GUARD:-GUARD]
        self.address = self.bytes.ctypes.data
        for guard in (self.address - GUARD, self.address + self.capacity):
            if _libc().mprotect(guard, GUARD, _PROT_NONE):
                raise MemoryError(f"cannot guard {capacity:,} bytes")


class Arenas:
    """One for each tensor, reused from case to case: fresh mappings cost more than a small case."""

    def __init__(self) -> None:
        self._arenas: dict[str, Arena] = {}

    def get(self, name: str, capacity: int) -> Arena:
        arena = self._arenas.get(name)
        if arena is None or not capacity <= arena.capacity <= max(2 * capacity, KEPT_BYTES):
            self._arenas.pop(name, None)
            arena = self._arenas[name] = Arena(capacity * (2 if capacity < KEPT_BYTES // 2 else 1))
        return arena


class GuardedTensor:
    """A tensor in an arena. `image` holds it with its canaries, which fill its gaps as well."""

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
        """Of its first element: in `image`, and in memory."""
        self.span = TensorSpan(name, arena.address + begin, span, size)
        strides = layout.strides and tuple(stride * size for stride in layout.strides)
        self.bits: Array = np.ndarray(layout.shape, dtype.bits, image, self.start, strides)
        self._before, self._after = image.data[: begin - low], image.data[begin - low + span :]
        self._canary = 0

    def surround(self, canary: int) -> None:
        self._canary = canary
        if self.layout.strides is None:
            self._before[:] = _canaries(canary, len(self._before))
            self._after[:] = _canaries(canary, len(self._after))
        else:
            self.image.fill(canary)

    def write(self, array: Array) -> None:
        self.bits[...] = array.view(self.dtype.bits).reshape(self.layout.shape)

    def fill(self, byte: int) -> None:
        self.bits.fill(repeated(byte, self.dtype.size))

    def read(self) -> Array:
        return self.bits.copy().view(self.dtype.numpy)

    def check_canaries(self) -> None:
        """Raises `Failed`. The gaps of a strided tensor are checked by wiping its elements."""
        for side in (self._before, self._after):
            if not _canaries(self._canary, len(side)).startswith(side):
                self._blame_ends(np.asarray(self._before), np.asarray(self._after))
        if self.layout.strides is not None:
            self.fill(self._canary)
            if (self.image != self._canary).any():
                message = f"the kernel wrote between the elements of {self.name}, whose strides are"
                raise self._failed("stray_write", f"{message} {list(self.layout.strides)}")

    def _blame_ends(self, before: Array, after: Array) -> None:
        size = self.dtype.size
        if (touched := np.flatnonzero(after != self._canary)).size:
            reach = _elements(int(touched[-1]) // size + 1)
            raise self._failed("overrun", f"the kernel wrote {reach} past the end of {self.name}")
        if (touched := np.flatnonzero(before[::-1] != self._canary)).size:
            reach = _elements(int(touched[-1]) // size + 1)
            raise self._failed(
                "underrun", f"the kernel wrote {reach} before the start of {self.name}"
            )

    def _failed(self, cause: str, message: str) -> Failed:
        return Failed(Failure("memory", cause, message, self.name))


def _elements(count: int) -> str:
    return "1 element" if count == 1 else f"up to {count:,} elements"


def repeated(byte: int, size: int) -> int:
    """The bits of an element whose bytes are all the same."""
    return byte * 0x0101010101010101 >> 8 * (8 - size)


def same_bits(first: Array, second: Array) -> bool:
    """For arrays with the same size and item size. NaN equals itself, and -0 is not 0."""
    if first.nbytes <= COMPARED_AT_ONCE:
        return first.tobytes() == second.tobytes()
    first, second = first.reshape(-1), second.reshape(-1)
    step = COMPARED_AT_ONCE // first.itemsize
    parts = (slice(start, start + step) for start in range(0, first.size, step))
    return all(first[part].tobytes() == second[part].tobytes() for part in parts)
