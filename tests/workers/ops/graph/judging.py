"""Holds results to what `propagate` finds, as the oracle does."""

import numpy as np

from workers.model.dtypes import find_dtype
from workers.model.kernel import Numerics
from workers.ops.graph import propagate
from workers.ops.op import Values
from workers.oracle.bounds import Expected, Precision
from workers.oracle.case_data import _flat_bound, widen
from workers.oracle.comparison import compare, rms_excess


def analysed(function, framework, arrays, upstream=None, wanted=(), **numerics):
    """An `Expected` for each output or gradient. `arrays` are in the kernel's dtypes."""
    dtypes = [find_dtype(array.dtype.name) for array in arrays]
    precision = Precision(dict(enumerate(dtypes)), Numerics(**numerics))
    values = Values(
        compute=precision.compute,
        operands=precision.operands,
        dtypes=dict(enumerate(dtypes)),
        independent=True,
    )
    inputs = [widen(x, dtype, precision.wide) for x, dtype in zip(arrays, dtypes, strict=True)]
    upstream = upstream and [each.astype(precision.wide) for each in upstream]
    found = propagate(function, framework, inputs, dtypes, values, upstream, wanted)
    return [Expected(x, _flat_bound(bound, x.shape), None, precision) for x, bound in found]


def passes(expected, got):
    assert got.shape == expected.value.shape
    expected.dtype, got = find_dtype(got.dtype.name), np.ascontiguousarray(got).reshape(-1)
    bound = expected.bound
    with np.errstate(all="ignore"):
        wrong = compare(got, expected).wrong
        if wrong is not None and bound.also_right:
            wrong = wrong[~bound.also_right(widen(got, expected.dtype, np.float64))[wrong]]
        is_precise = bound.typical is None or rms_excess(got, expected) <= 1
    return is_precise and (wrong is None or not wrong.size)


def slightly_off(array):
    """Wrong by a little more than the array's dtype explains."""
    if array.dtype.kind in "iub":
        return ~array
    share = {2: 0.15, 4: 1e-3, 8: 1e-11}[array.itemsize]
    return (array.astype(np.float64) * (1 + share) + share / 10).astype(array.dtype)
