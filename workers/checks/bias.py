"""Finds a truncating store where the bound is too wide to: behind rounded intermediates."""

import numpy as np

from workers.checks.bounds import Expected
from workers.dtypes import Array

MIN_ROWS = 32
"""A rounded total pushes a whole row one way, so only many rows tell."""
MIN_DISTINCT = 256
"""Equal results round alike, and count as one."""
SAMPLE = 2**13
MAX_SHARE_ABOVE = 0.05
"""Rounding to nearest leaves about half above the reference, however often it is repeated."""


def share_truncated(got: Array, expected: Expected, rows: int) -> float | None:
    """The share of elements that lie nearer to zero than the reference, if that is nearly all."""
    precision, dtype = expected.precision, expected.dtype
    is_narrow = dtype.kind == "float" and dtype.unit > precision.compute.unit
    if not is_narrow or precision.numerics.rounding != "nearest" or precision.numerics.ulps:
        return None
    if rows < MIN_ROWS or got.size < MIN_DISTINCT:
        return None
    step = got.size // SAMPLE | 1
    sizes = np.abs(got[::step].astype(np.float64))
    excess = sizes - np.abs(expected.value.reshape(-1)[::step])
    # Smaller differences may be the compute type's, or a flush to zero.
    telling = (np.abs(excess) > sizes * dtype.unit / 8) & (sizes > 0)
    if np.unique(sizes[telling]).size < MIN_DISTINCT:
        return None
    above = float((excess[telling] > 0).mean())
    return 1 - above if above < MAX_SHARE_ABOVE else None
