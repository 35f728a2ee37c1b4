"""Building blocks for the ops' error bounds.

All assume the standard model: an operation returns its exact result times 1 + δ, with |δ| ≤ u, give
or take the smallest normal number if it underflows. Bounds come from the inputs and the reference,
never from a kernel's output. A bound that is too tight fails right kernels, so where reasonable
implementations differ, it follows the worst of them.
"""

import math

import numpy as np

from workers.model.dtypes import Array, Dtype
from workers.ops.op import Values


def finite_abs(array: Array) -> Array:
    """|array|, with 0 for NaN and infinities, which propagate without rounding error."""
    size: Array = np.abs(array)
    # `where` is slow, and most data does without it. A traced formula must not branch.
    if type(size) is np.ndarray and np.maximum.reduce(size, None, initial=0) < math.inf:
        return size
    return np.where(np.isfinite(array), size, 0)


def is_whole(*arrays: Array) -> bool:
    return all(bool((np.rint(array) == array).all()) for array in arrays)


def storage(v: Values) -> Dtype:
    """The narrowest float type that an intermediate may be kept in."""
    floats = (dtype for dtype in v.dtypes.values() if dtype.kind == "float")
    return min((v.compute, *floats), key=lambda dtype: dtype.digits)


def overflows(dtype: Dtype, intermediate: Array) -> Array:
    """Marks finite values that overflow `dtype`, or come within 4·u of doing so."""
    size = np.abs(intermediate)
    return (size > dtype.largest * (1 - 4 * dtype.unit)) & (size < math.inf)


def out_of_range(v: Values, *intermediates: Array) -> Array:
    """Marks where any nonzero intermediate is not a normal storage value, with a margin of 4."""
    dtype, found = storage(v), np.zeros((), bool)
    for size in map(np.abs, intermediates):
        found = found | (size > dtype.largest / 4) | ((size < dtype.tiny * 4) & (size > 0))
    return found
