"""The bits of a number, as an operand or an initial value of some type."""

import numpy as np

from workers.ptx.errors import Unsupported
from workers.ptx.syntax import TYPE_BITS, Single


def bits_of(number: int | float | Single, kind: str) -> int:
    width = TYPE_BITS[kind]
    if isinstance(number, int):
        if kind not in ("f32", "f64"):
            return int(number != 0) if kind == "pred" else number % (1 << width)
        number = float(number)
    if isinstance(number, Single):
        if width == 32:
            return number.bits
        number = float(np.uint32(number.bits).view(np.float32))
    if width == 64:
        return int(np.float64(number).view(np.uint64))
    if width != 32:
        raise Unsupported(f"a floating-point literal as .{kind}")
    with np.errstate(over="ignore"):
        return int(np.float32(number).view(np.uint32))
