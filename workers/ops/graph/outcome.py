"""Turns the errors that an analysis arrives at into the bound that the oracle enforces."""

from dataclasses import replace
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.dtypes import Array
from workers.ops.bounds import finite_abs
from workers.ops.graph.algebra.bounded import (
    ROUNDING_SD,
    Bounded,
    Errors,
    finite_size,
    greatest,
    model,
    spread,
)
from workers.system.fusion import binade, fused

WORST_MARGIN = 2.0
"""A kernel's steps are not the reference's, and may be a few more."""
TYPICAL_MARGIN = 2.0
"""The limit on an output's RMS error, in standard deviations."""


def admitting(x: Bounded, own: Array) -> Bounded:
    """Widens each element's errors to those of the reference's `own` result in the kernel's dtypes.

    That result is right by definition, though some of torch's CPU kernels add in 16 bits. Another
    kernel that does so errs in other elements, and still fails.
    """
    dtype = x.held or model().compute
    result = x
    if x.errors or (own != x.real).any():
        errors = _admitted(x.real, own, x.all_errors, dtype.unit, dtype.tiny)
        if x.errors or errors.worst.any():
            result = x.with_errors(errors)
    result = result.unknown_at(np.isfinite(x.real) != np.isfinite(own))
    result.held = x.held
    return result


@fused
def _admitted(x: Array, own: Array, errors: Errors, unit: float, tiny: float) -> Errors:
    rounds_by = binade(np.maximum(np.abs(x), tiny)) * unit
    excess = finite_abs(np.maximum(np.abs(own - x) - rounds_by, 0))
    last = np.where(excess > 0, finite_abs(x) * unit, 0)
    worst, variance, drift = errors
    least = np.square(ROUNDING_SD * last) + np.square(excess / 1.5)
    return Errors(np.maximum(worst, last + excess), np.maximum(variance, least), drift)


def outcome(x: Bounded, largest_input: float) -> tuple[Array, ErrorBound]:
    value, bound = _in_order(x, largest_input)
    axis = model().unordered.get(x.shape)
    if axis is None or model().backward:
        return value, bound
    # An output with the shape of an unordered result is taken to follow its order.
    is_open = (~np.isfinite(x.worst)).any(axis, keepdims=True)
    allowed = 0.0
    if x.is_float:
        last = finite_abs(x.real) * (x.held or model().compute).unit
        allowed = np.max(WORST_MARGIN * x.worst + last, axis, keepdims=True, initial=0)

    def is_permutation(got: Array) -> Array:
        gaps = np.abs(np.sort(got.reshape(x.shape), axis) * 1.0 - np.sort(x.real, axis))
        return spread((gaps <= allowed).all(axis, keepdims=True), x.shape)

    unjudged = spread(is_open, x.shape) | bound.unjudged
    return value, replace(bound, typical=None, also_right=is_permutation, unjudged=unjudged)


@fused
def _limits(
    x: Array, errors: Errors, unit: float, last_unit: float | None, floor: float, caps: bool
) -> tuple[Any, Any]:
    """The limits on each error and on their RMS, in units of u."""
    worst, variance, _ = errors.cut() if caps else errors
    if last_unit is not None:
        size = finite_size(x, False)
        last = np.minimum(size * last_unit, worst)
        own = np.minimum(worst, 16 * unit * size)
        worst = np.maximum(worst - last, own)
        variance = np.maximum(variance - np.square(ROUNDING_SD * last), own * own)
    return worst * (WORST_MARGIN / unit), (np.sqrt(variance) + floor) * (TYPICAL_MARGIN / unit)


def _in_order(x: Bounded, largest_input: float) -> tuple[Array, ErrorBound]:
    context = model()
    estimated, errors = tuple(sorted(context.estimated)), x.all_errors
    is_known = x.is_float and x.is_ordinary and greatest(errors.worst) < np.inf
    unknown: Any = np.False_
    if context.undecided or not is_known:
        unknown = ~np.isfinite(errors.worst) | context.undecided
    if not x.is_float:
        return x.value, replace(_integer_bound(x, unknown), estimated=estimated)
    if not x.is_ordinary:
        unknown = unknown | ((finite_abs(x.real) > context.huge) & (errors.capped().worst != 0))
    is_open, unit = unknown.any(), context.compute.unit
    # The oracle allows for the last rounding itself.
    last = x.held.unit if x.held and x.held.size == 2 and x.held.unit > unit else None
    floor = context.compute.tiny * max(largest_input, 1.0)
    scale, typical = _limits(x.real, errors, unit, last, floor, context.has_variances)
    scale = np.where(unknown, 0, scale) if is_open else scale
    if not (context.independent and context.has_variances and x.errors):
        typical = None
    return x.value, ErrorBound(
        scale=scale,
        # A kernel may multiply the small factors first.
        underflow=min(max(largest_input, 1.0), context.huge) if x.errors else 0.0,
        typical=typical,
        unjudged=unknown if is_open else False,
        any_non_finite=True,
        estimated=estimated,
    )


def _integer_bound(x: Bounded, unknown: Array) -> ErrorBound:
    if x.rivals and not model().undecided:
        return ErrorBound(also_right=x.rivals)
    if x.value.dtype == bool:
        unknown = unknown | (x.worst != 0)
    reach = np.floor(np.where(unknown, 0, np.minimum(x.worst, 2.0**60))).astype(np.int64)
    between = (x.value - reach, x.value + reach) if reach.any() else None
    return ErrorBound(
        unjudged=spread(unknown, x.shape) if unknown.any() else False, between=between
    )
