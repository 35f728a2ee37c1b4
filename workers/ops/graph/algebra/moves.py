"""Ops that only move elements, and ops for which there is no rule."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from workers.model.dtypes import Array
from workers.ops.bounds import finite_abs
from workers.ops.bounds.inexact import LIBRARY_CALL, STEP
from workers.ops.graph.algebra.bounded import REACH, Bounded, Errors, exact, model
from workers.ops.graph.refusals import Opaque

TRIALS = 6
LEAST_NOISE = 2.0**-44
"""The trials run in float64, whose own rounding must not drown the noise."""


def numbered(operands: Sequence[Bounded]) -> list[Array]:
    """Numbers the elements of all operands from 1. An op that moves these shows what it does."""
    ends = list(accumulate((each.value.size for each in operands), initial=1))
    return [np.arange(ends[i], ends[i + 1]).reshape(x.shape) for i, x in enumerate(operands)]


def gathered(operands: Sequence[Bounded], numbers: Array) -> Bounded:
    """The elements with these numbers. Number 0 is an exact zero."""

    def take(parts: Sequence[Array]) -> Array:
        return np.asarray(np.concatenate([np.zeros(1, parts[0].dtype), *parts], None).take(numbers))

    result = Bounded(take([each.value for each in operands]))
    result.terms = max(each.terms for each in operands)
    if any(each.errors for each in operands):
        result.errors = Errors(*map(take, zip(*(x.all_errors for x in operands), strict=True)))
    if any(each.if_scaled is not None for each in operands):
        pending = [np.zeros(x.shape) if x.if_scaled is None else x.if_scaled for x in operands]
        result.if_scaled = take(pending)
    if all(each.held is operands[0].held for each in operands):
        result.held = operands[0].held
    return result


def viewed(x: Bounded, numbers: Array) -> Bounded:
    """As `gathered`, for numbers that are a view of x's own. Their strides say where they lie."""
    if not numbers.size:
        return gathered([x], numbers)
    first, steps = numbers.item(0) - 1, [each // numbers.itemsize for each in numbers.strides]

    def view(part: Array) -> Array:
        size, strides = part.itemsize, [each * part.itemsize for each in steps]
        found: Array = np.ndarray(numbers.shape, part.dtype, part.ravel(), first * size, strides)
        return found if found.flags.c_contiguous else found.copy()

    return x.rearranged(view)


def _widened(array: Array) -> Array:
    kind = np.asarray(array).dtype.kind
    return np.asarray(array, None if kind in "bc" else np.int64 if kind in "iu" else np.float64)


def perturbed(
    name: str, function: Callable[..., Sequence[Any]], operands: Sequence[Bounded]
) -> list[Bounded]:
    """Estimates the errors of one op from how far its results move when its operands do.

    That shows nothing of the op's own steps, so each result is also charged for a sum as long as
    the operands' longest axis, of terms of its tensor's usual size.
    """
    context, rng = model(), np.random.default_rng(0)
    context.estimated.add(name)
    results = [exact(_widened(each)) for each in function(*(x.value for x in operands))]
    if any(each.value.dtype.kind == "c" for each in results):
        raise Opaque
    unit = context.compute.unit
    gain = max(1.0, LEAST_NOISE / unit)
    narrow = max((each.unit for each in (context.storage, context.operands) if each), default=0.0)
    reaches = [
        (np.nan_to_num(x.worst, posinf=0) + STEP * unit * finite_abs(x.real)) * gain
        for x in operands
    ]
    moves = [np.zeros(each.shape) for each in results]
    for trial in range(TRIALS):
        signs = [(-1) ** trial if trial < 2 else rng.choice((-1, 1), x.shape) for x in operands]
        points = [
            np.asarray(x.value + reach * sign) if x.is_float else x.value
            for x, reach, sign in zip(operands, reaches, signs, strict=True)
        ]
        try:
            others = function(*points)
        except Exception:  # The op refuses what is no longer symmetric, sorted or the like.
            continue
        for i, (other, result) in enumerate(zip(others, results, strict=True)):
            if np.shape(other) != result.shape:
                context.undecided = True
                continue
            moves[i] = np.maximum(moves[i], np.abs(np.asarray(other, np.float64) - result.real))
    is_wild = any(
        not x.is_ordinary or (x.errors and not (np.isfinite(x.worst).all() and x.is_float))
        for x in operands
    )
    longest = max((size for x in operands for size in x.shape), default=1)
    bounded = []
    for result, move in zip(results, moves, strict=True):
        if result.is_float:
            size = finite_abs(result.real)
            usual = np.sqrt(np.mean(size * size)) if size.size else 0.0
            own = (LIBRARY_CALL + 4 * math.sqrt(longest)) * unit + 2 * narrow
            worst = 4 * move / gain + own * (size + usual)
            sd = worst / (REACH / 2)
            result = result.with_errors(Errors(worst, sd * sd, np.copysign(sd, result.real)))
            move = ~np.isfinite(result.real)
        bounded.append(result.unknown_at((move != 0) | is_wild))
    return bounded
