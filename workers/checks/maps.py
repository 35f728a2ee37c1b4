"""A small drawing of which elements of a tensor are wrong."""

import math

import numpy as np

from workers.dtypes import Array

MAX_ROWS = 8
MAX_COLUMNS = 64


def draw_map(wrong: Array, shape: tuple[int, ...]) -> tuple[str, ...]:
    """`wrong` holds flat indices. Leading axes are stacked as rows."""
    columns = shape[-1] if shape else 1
    rows = math.prod(shape[:-1])
    if not 0 < wrong.size < rows * columns:
        return ()
    tall, wide = -(-rows // MAX_ROWS), -(-columns // MAX_COLUMNS)
    heights = np.diff([*range(0, rows, tall), rows])
    widths = np.diff([*range(0, columns, wide), columns])
    cells = wrong // columns // tall * widths.size + wrong % columns // wide
    counts = np.bincount(cells, minlength=heights.size * widths.size).reshape(heights.size, -1)
    marks = np.where(counts == np.outer(heights, widths), "#", np.where(counts > 0, "+", "."))
    legend = "# wrong, . right"
    if tall * wide > 1:
        cell = f"{tall} x {wide}" if rows > 1 else str(wide)
        legend = f"# wrong, + partly, . right; a mark is {cell} elements"
    return (*("".join(line) for line in marks), legend)
