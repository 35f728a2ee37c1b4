"""The strides that a layout gives each tensor, in each launch of a case."""

import math
from typing import NamedTuple

from workers.backends.base import FAR_GAP
from workers.model.case import Case, Layout
from workers.model.dtypes import Array
from workers.model.result import Skipped
from workers.ops.signature import Sizes

SMALL_ELEMENTS = 2**12
"""Up to this size, a shape's first draw gets a third launch, for reads before the start."""
HUGE_ELEMENTS = 2**28
"""From this size on there is memory for the outputs of one launch only."""
FAR_END = 2**32 + 2**20
FAR_STEP = 4096
"""A far stride is a multiple of this, so it suits any alignment and makes whole pages."""
MOST_FAR_PARTS = 1024
"""Each part is a mapping of its own, and a process may have some 65,000."""


def launch_turns(case: Case, largest: int, is_native: bool) -> tuple[int, ...]:
    """The numbers of a case's launches. Each has other strides and other poison."""
    if largest >= HUGE_ELEMENTS:
        return (1,)
    return (0, 1, 2) if is_native and case.draw == 0 and largest <= SMALL_ELEMENTS else (0, 1)


def dense_strides(shape: Sizes) -> Sizes:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


class MemoryLayout(NamedTuple):
    """How a tensor lies in memory, counted in elements."""

    shape: Sizes
    span: int
    """The distance from the lowest element to the highest, both included."""
    strides: Sizes | None = None
    """None is dense and row-major."""
    origin: int = 0
    """Where element [0, ..., 0] lies in the span. Above 0 only with negative strides."""
    is_offset: bool = False
    """Whether a "padded" tensor starts one step of its alignment past a page boundary."""
    far_axis: int | None = None
    """The axis whose stride leaves gaps that are too large to fill."""


def dense(shape: Sizes, is_offset: bool = False) -> MemoryLayout:
    return MemoryLayout(shape, math.prod(shape), None, 0, is_offset)


def arrange(
    shape: Sizes, layout: Layout, free: int, gap: int, data: Array | None = None
) -> MemoryLayout:
    """Chooses the strides of a layout. Only those of the first `free` axes may be unusual.

    `gap` is the padding between rows. `data` is given for a tensor that is only read: an axis
    along which it is constant can have a stride of 0.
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


def spread_far(shape: Sizes, free: int, gap: int, most: float) -> MemoryLayout:
    """Gives the longest of the first `free` axes a stride that takes its end past 2³² elements.

    `most` limits the stride. Raises `Skipped`.
    """
    axes = [axis for axis in range(free) if shape[axis] > 1]
    if not axes or 0 in shape:
        return dense(shape)
    if not (axes := [axis for axis in axes if shape[axis] <= MOST_FAR_PARTS]):
        raise Skipped(f"the far layout needs a strided axis of 2 to {MOST_FAR_PARTS:,} elements")
    axis = max(axes, key=shape.__getitem__)
    others = (*shape[:axis], 1, *shape[axis + 1 :])
    part = math.prod(others)
    wanted = min(FAR_END // (shape[axis] - 1), most - (gap + 2) * FAR_STEP)
    stride = (int(max(wanted, FAR_GAP + 5 * part)) // FAR_STEP + 1 + gap) * FAR_STEP
    strides = list(dense_strides(others))
    strides[axis] = stride
    return MemoryLayout(shape, stride * (shape[axis] - 1) + part, tuple(strides), far_axis=axis)


def _is_constant_along(data: Array, axis: int) -> bool:
    bits = data.view(f"u{data.itemsize}")
    return bits.shape[axis] > 1 and bool((bits == bits.take([0], axis)).all())
