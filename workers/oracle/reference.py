"""Evaluates an op's reference and error bound, in a type that is wider than the kernel's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workers.model.bound import EXACT, ErrorBound
from workers.model.case import Direction
from workers.model.dtypes import Array, Dtype
from workers.ops.op import Op, Values
from workers.ops.signature import Sizes
from workers.oracle.bounds import Expected, Precision

_PLAIN_FIELDS = ("scale", "underflow", "stored", "terms", "typical", "unjudged", "nan_allowed")


def widen(array: Array, dtype: Dtype, wide: np.dtype[Any]) -> Array:
    if dtype.kind != "float":
        return array.astype(np.int64 if dtype.kind == "int" else np.bool_)
    # Narrow types convert to long double slowly, or not at all.
    return (array.astype(np.float32) if dtype.size < 4 else array).astype(wide)


def evaluate(
    op: Op, direction: Direction, values: Values, shapes: Mapping[str, Sizes], precision: Precision
) -> dict[str, Expected]:
    """Computes the outputs or gradients, and adds them to `values`. A sampler's must be there."""
    scope = vars(values)
    names = [tensor.name for tensor in op.parsed.outputs]
    if op.reference is not None:
        inputs = [scope[tensor.name] for tensor in op.parsed.inputs]
        outputs = op.reference(*inputs, **{name: scope[name] for name in op.attrs})
        scope.update(_named(outputs, names, shapes))
    error = op.error
    if direction == "backward" and op.gradient:
        names = [f"d{name}" for name in op.differentiable]
        scope.update(_named(op.gradient(values), names, shapes))
        error = op.gradient_error or (lambda values: EXACT)
    bounds = error(values)
    if not isinstance(bounds, tuple):
        bounds = (bounds,) * len(names)
    return {
        name: Expected(
            scope[name], _flat_bound(bound, shapes[name]), values.dtypes[name], precision
        )
        for name, bound in zip(names, bounds, strict=True)
    }


def _named(returned: Any, names: Sequence[str], shapes: Mapping[str, Sizes]) -> dict[str, Array]:
    arrays = returned if isinstance(returned, tuple | list) else (returned,)
    if len(arrays) != len(names):
        raise ValueError(f"it returns {len(arrays)} arrays for {', '.join(names)}")
    return {name: _fitted(array, name, shapes[name]) for name, array in zip(names, arrays)}  # noqa: B905


def _fitted(returned: Any, name: str, shape: Sizes) -> Array:
    array = np.asarray(returned)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"it returns {type(returned).__name__} for {name}, not an array of numbers")
    if array.shape == shape:
        return array
    if [size for size in array.shape if size != 1] == [size for size in shape if size != 1]:
        return array.reshape(shape)
    if array.ndim:
        raise ValueError(f"it returns {name} as {list(array.shape)}, not {list(shape)}")
    return np.full(shape, array)


def _flat_bound(bound: ErrorBound | Array | float, shape: Sizes) -> ErrorBound:
    def flat(field: Any) -> Any:
        if not isinstance(field, np.ndarray):
            return bool(field) if isinstance(field, np.bool_) else field
        return (field if field.shape == shape else np.broadcast_to(field, shape)).reshape(-1)

    if not isinstance(bound, ErrorBound):
        return ErrorBound(scale=flat(bound))
    if bound is EXACT:
        return bound
    between = bound.between and (flat(bound.between[0]), flat(bound.between[1]))
    fields = {name: flat(getattr(bound, name)) for name in _PLAIN_FIELDS}
    if test := bound.also_right:
        fields["also_right"] = lambda got: flat(test(got.reshape(shape)))
    return ErrorBound(**fields, between=between, ties_to_even=bound.ties_to_even)


def summed_over_broadcast(expected: Expected, full: Sizes, own: Sizes) -> Expected:
    """Sums the gradient of a broadcast input, and its bound, over the broadcast axes."""
    padded = (1,) * (len(full) - len(own)) + own
    axes = tuple(axis for axis, size in enumerate(padded) if size != full[axis])
    count = math.prod(full[axis] for axis in axes)

    def total(field: Any) -> Array:
        spread = np.broadcast_to(field, (math.prod(full),)).reshape(full)
        return np.asarray(spread.sum(axes)).reshape(-1)

    bound, terms = expected.bound, expected.value.reshape(-1)
    low, high = bound.between or (terms, terms)
    sizes = np.nan_to_num(np.maximum(np.abs(low), np.abs(high)), posinf=0)
    magnitude = total(sizes)
    overflows = total(sizes > expected.dtype.largest) > 0
    overflows |= magnitude > expected.precision.compute.largest
    summed = ErrorBound(
        scale=total(np.fmax(bound.scale, 0)) + count * magnitude,
        underflow=total(np.fmax(bound.underflow, 0)) + count,
        # Frameworks store each term in the gradient's dtype before they add them.
        stored=total(np.fmax(bound.stored, 0)) + magnitude,
        unjudged=(total(bound.unjudged) > 0) | overflows,
        between=bound.between and (total(low), total(high)),
        nan_allowed=total(bound.nan_allowed) > 0,
    )
    return Expected(total(terms).reshape(own), summed, expected.dtype, expected.precision)
