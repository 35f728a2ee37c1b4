"""Special functions for references. Each keeps its argument's type, long double included."""

import numpy as np

from workers.model.dtypes import Array
from workers.ops.op import Values

SCIPY_ULPS = 12.0
"""SciPy's own error in units of u. It has no long double, so this counts in a float64 case."""


def reference_ulps(v: Values) -> float:
    return SCIPY_ULPS if v.compute.size == 8 else 0.0


def constant(like: Array, digits: str) -> Array:
    """Parses a constant in the type of `like`. A Python float would cut it to 53 bits."""
    return np.array(digits, like.dtype)


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    result: Array = np.maximum(small, x >= 0) / (1 + small)  # `where` is far slower.
    return result


def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def times(weight: Array, value: Array) -> Array:
    """weight·value, with 0·inf taken as 0."""
    return np.where((weight == 0) & np.isinf(value), 0, weight * value)


def erf(x: Array) -> Array:
    from scipy import special  # Slow to import, and most runs do without it.

    result: Array = special.erf(x.astype(np.float64, copy=False)).astype(x.dtype, copy=False)
    return result


def erfc(x: Array) -> Array:
    from scipy import special

    if x.dtype == np.float64:
        result: Array = special.erfc(x)
        return result
    # The scaled function varies slowly, so only the exponential needs the wider type.
    tail = special.erfcx(np.abs(x).astype(np.float64)) * np.exp(-x * x)
    return np.asarray(np.where(x < 0, 2 - tail, tail))
