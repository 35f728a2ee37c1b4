"""The strides that each layout gives a tensor, as far as the kernel is told about them."""

import math
from typing import NamedTuple

from workers.cases import Layout
from workers.dtypes import Array
from workers.ops.signature import Sizes
from workers.scope import dense_strides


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
