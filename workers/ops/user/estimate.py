"""Estimates the error bound of a reference that cannot be followed, by stochastic arithmetic.

The reference runs several times with noise (see `noise`). The largest change of an output, per unit
of noise, estimates its error per unit roundoff. That is a sample and not a worst case, so it gets a
margin and a factor for the longest possible sum. One more run, in the compute type, finds the
overflow and underflow that float64 hides.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.dtypes import Array, round_to
from workers.ops.graph import WHOLE_FUNCTION
from workers.ops.op import Op, Values
from workers.ops.user.noise import Computation, Noise, as_arrays, run_noisily

AMPLITUDE = 8
"""The noise in unit roundoffs: enough to cross any threshold that rounding could."""
LEAST_NOISE = 2.0**-44
"""The trials run in float64, whose own rounding must not drown the noise."""
INTERMEDIATE_TRIALS = 5
"""Runs with exact inputs. Only these count toward `stored`: inputs are already in that type."""
INPUT_TRIALS = 4
MARGIN = 16
"""Covers the few ulp of library functions, and trials whose errors happened to cancel."""
STORAGE_MARGIN = 4
NARROW_RUN_MARGIN = 4


def estimate_bounds(
    op: Op, formula: Computation, tensors: Sequence[str], results: Sequence[str], values: Values
) -> tuple[ErrorBound, ...]:
    """Bounds each of `results`, which `formula` computes from the inputs named in `tensors`."""
    known, compute = vars(values), values.compute
    narrow = [d for d in values.dtypes.values() if d.kind == "float" and d.unit > compute.unit]
    size, flushed = max(AMPLITUDE * compute.unit, LEAST_NOISE), compute.tiny / compute.unit
    fast = in_float64(known)
    centres = as_arrays(formula(fast))
    floor = max([flushed, *(dtype.tiny for dtype in narrow)])
    trials = [
        run_noisily(formula, fast, tensors, Noise(seed, size, floor), inputs_too=False)
        for seed in range(INTERMEDIATE_TRIALS)
    ] + [
        run_noisily(formula, fast, tensors, Noise(-seed, size, flushed), inputs_too=True)
        for seed in range(1, INPUT_TRIALS + 1)
    ]
    with _noting_overflow() as overflows:
        narrowly = _run_in_compute_type(formula, tensors, values)
    undefined = _undefined(formula, tensors, results, known)
    bounds = []
    for position, name in enumerate(results):
        value = known[name]
        runs = np.stack([_shaped(trial[position], value) for trial in trials])
        narrow_value = _shaped(narrowly[position], value) if narrowly else value
        unjudged = undefined[position] | _differ_in_kind(narrow_value, value)
        if values.dtypes[name].kind != "float":
            ends = (np.minimum(runs.min(0), value), np.maximum(runs.max(0), value))
            bounds.append(ErrorBound(unjudged=unjudged, between=ends))
            continue
        moved = np.nan_to_num(np.abs(runs - _shaped(centres[position], value) * 1.0), posinf=0)
        spread, magnitude = moved.max(0) / size, np.nan_to_num(np.abs(value * 1.0), posinf=0)
        narrow_error = np.nan_to_num(np.abs(narrow_value * 1.0 - value), posinf=0) / compute.unit
        if overflows:  # Dividing by a sum that has overflowed gives a finite 0.
            unjudged |= narrow_error * compute.unit > magnitude / 2
        count = longest_sum(op, name, known)
        unjudged = (
            unjudged | _differ_in_kind(runs, value).any(0) | (count * spread > compute.largest)
        )
        scale = (MARGIN + count) * (spread + magnitude) + NARROW_RUN_MARGIN * narrow_error
        stored = STORAGE_MARGIN * moved[:INTERMEDIATE_TRIALS].max(0) / size + magnitude
        terms = math.sqrt(max(count, 1)) * spread + magnitude
        bounds.append(ErrorBound(scale, stored=stored, terms=terms, unjudged=unjudged))
    return tuple(replace(each, any_non_finite=True, estimated=(WHOLE_FUNCTION,)) for each in bounds)


def in_float64(known: Mapping[str, Any]) -> dict[str, Any]:
    """Narrows long double arrays, which are many times slower, to float64."""
    wide = {name for name, value in known.items() if getattr(value, "dtype", 0) == np.longdouble}
    return {name: value.astype(float) if name in wide else value for name, value in known.items()}


def longest_sum(op: Op, name: str, known: Mapping[str, Any]) -> int:
    """The most terms that the signature lets one element of this tensor add up."""
    signature = op.parsed
    if signature.form == "elementwise":
        return 0
    primal = op.primal_of.get(name, name)
    sizes = next(tensor.sizes for tensor in signature.tensors if tensor.name == primal) or ()
    kept = {size.lstrip("*") for size in sizes}
    absent = math.prod(int(known[dim]) for dim in signature.dims if dim not in kept)
    along = signature.dims if signature.form == "dims" else signature.dims[1:2]
    return max([absent, *(int(known[dim]) for dim in along)])


def _shaped(array: Array, like: Array) -> Array:
    return array.reshape(like.shape) if array.size == like.size else np.full(like.shape, array)


def _differ_in_kind(first: Array, second: Array) -> Array:
    differ: Array = (np.isnan(first) != np.isnan(second)) | (np.isinf(first) != np.isinf(second))
    return differ


@contextmanager
def _noting_overflow() -> Iterator[list[str]]:
    overflows: list[str] = []
    with np.errstate(over="call", call=lambda kind, flag: overflows.append(kind)):
        yield overflows


def _run_in_compute_type(
    formula: Computation, tensors: Sequence[str], values: Values
) -> list[Array]:
    """Runs the formula in the compute type. Returns nothing if the formula refuses that type."""
    known = vars(values)
    floats = [name for name in tensors if known[name].dtype.kind == "f"]
    with suppress(Exception):
        narrowed = {name: round_to(known[name], values.compute) for name in floats}
        results = as_arrays(formula({**known, **narrowed}))
        return [r if r.dtype.kind in "fiub" else r.astype(np.float64) for r in results]
    return []


def _undefined(
    formula: Computation, tensors: Sequence[str], results: Sequence[str], known: Mapping[str, Any]
) -> list[Array]:
    """Marks NaN that no NaN input explains, and results that the reference overflowed on."""
    outputs = [known[name] for name in results]
    if all(np.isfinite(output).all() for output in outputs):
        return [np.zeros(output.shape, bool) for output in outputs]
    without_nan = {name: np.where(np.isnan(known[name]), 1, known[name]) for name in tensors}
    without_nan = {name: array.astype(known[name].dtype) for name, array in without_nan.items()}
    with _noting_overflow() as overflows:
        clean = as_arrays(formula({**known, **without_nan}))
    masks = (~np.isfinite(each) if overflows else np.isnan(each) for each in clean)
    return [_shaped(mask, output) for mask, output in zip(masks, outputs, strict=True)]
