"""Functions that references share. Each keeps its argument's type, long double included."""

import numpy as np

from workers.model.dtypes import Array
from workers.ops.op import Values

SCIPY_ULPS = 12.0
"""SciPy has no long double, so in a float64 case its own error counts too. In units of u."""


def reference_ulps(v: Values) -> float:
    return SCIPY_ULPS if v.compute.size == 8 else 0.0


def constant(like: Array, digits: str) -> Array:
    """A Python float would cut it to 53 bits."""
    return np.array(digits, like.dtype)


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    result: Array = np.where(x < 0, small, 1) / (1 + small)
    return result


def softplus(x: Array) -> Array:
    result: Array = np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))
    return result


def times(weight: Array, value: Array) -> Array:
    """The product in which a weight of zero outranks an infinite value."""
    return np.where((weight == 0) & np.isinf(value), 0, weight * value)


def silu(x: Array) -> Array:
    return times(sigmoid(x), x)


def silu_slope(x: Array) -> Array:
    result: Array = sigmoid(x) * (1 + x * sigmoid(-x))
    return result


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


def normal_cdf(x: Array) -> Array:
    result: Array = erfc(-x * constant(x, "0.70710678118654752440084")) / 2
    return result


def normal_density(x: Array) -> Array:
    result: Array = np.exp(-x * x / 2) * constant(x, "0.39894228040143267793995")
    return result
