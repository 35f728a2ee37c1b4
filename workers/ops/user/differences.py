"""The gradient of a reference that cannot be followed, from finite differences in float64.

A probe moves one element, or one in every row if rows are independent. A large tensor gets a few
probes, at its ends and spread between them, and its other elements are not judged. Any value
between the two one-sided slopes is right, which covers kinks. The bound adds the kernel's rounding
to the differences' own truncation error and roundoff.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.dtypes import Array
from workers.ops.op import Op, Values
from workers.ops.user.estimate import MARGIN, STORAGE_MARGIN, in_float64, longest_sum
from workers.ops.user.noise import Computation, Noise, SlopeNoise, as_arrays, run_noisily

MODERATE_PROFILES = ("normal", "ties", "edges", "positive", "negative")
STEP = 2.0**-22
"""The step, relative below 1. With `REFERENCE_ERROR`, roundoff is 2⁻²⁶ of an output near 1."""
SMALLEST_RELATIVE_STEP = 2.0**-40
LARGEST_JUDGED = 2.0**28
"""Beyond this input, a step that float64 resolves is too long for a function such as sin."""
REFERENCE_ERROR = 2.0**-48
NOISE = 2.0**-12
NOISY_TRIALS = 3
KINK = 2.0**-10
"""Caps the truncation error, as a share of the largest term: a wider gap of slopes is a kink."""
FORMULA_MARGIN = 2
"""A kernel's formula is not the one that is differentiated here, and may be less accurate."""
MIN_PROBES, MAX_PROBES = 3, 12
PROBED_ELEMENTS = 2**16
"""The budget for an input: probes times the elements of the largest tensor."""


def numeric_gradient(op: Op, formula: Computation, values: Values) -> tuple[Array, ...]:
    differences = _Differences(op, formula, values)
    found = [differences.gradient(name) for name in op.differentiable]
    values._bounds = tuple(bound for _, bound in found)
    return tuple(gradient for gradient, _ in found)


def numeric_gradient_error(values: Values) -> tuple[ErrorBound, ...]:
    """Returns the bounds that `numeric_gradient`, which must run first, left in `values`."""
    bounds: tuple[ErrorBound, ...] = values._bounds
    return bounds


class _Differences:
    def __init__(self, op: Op, formula: Computation, values: Values) -> None:
        self._op, self._formula, self._values = op, formula, values
        self._known = in_float64(vars(values))
        self._inputs = [tensor.name for tensor in op.parsed.inputs]
        self._outputs = [tensor.name for tensor in op.parsed.outputs]
        self._base = self._run(self._known)
        self._noises = [SlopeNoise(seed, NOISE) for seed in range(NOISY_TRIALS)]
        self._noisy_bases = [self._run(self._known, noise) for noise in self._noises]
        self._sizes = {
            name: np.abs(y)
            + np.max([np.abs(run[name] - y) for run in self._noisy_bases], 0) / NOISE
            for name, y in self._base.items()
        }
        """The magnitude of each output, plus that of the terms that cancel in it."""

    def gradient(self, name: str) -> tuple[Array, ErrorBound]:
        x, compute = self._known[name], self._values.compute
        rows = self._rows(name)
        matrix = x.reshape(rows, x.size // max(rows, 1))
        size = np.abs(matrix)
        steps = np.where(size == 0, 1, np.minimum(size, 1)) * STEP
        steps = np.maximum(steps, size * SMALLEST_RELATIVE_STEP)
        above, below, terms = np.full((3, *matrix.shape), np.nan)
        for column in self._probes(matrix.shape[1] if rows else 0):
            for slopes, sign in ((below, -1), (above, 1)):
                moved = matrix.copy()
                moved[:, column] += sign * steps[:, column]
                taken = moved[:, column] - matrix[:, column]
                changes = self._changes(name, moved, self._base)
                slopes[:, column] = self._weighted(changes, rows, np.positive) / taken
            terms[:, column] = self._weighted(changes, rows, np.abs) / taken
        largest = np.fmax.reduce(terms, axis=1, initial=0) + self._slope_error(name, matrix, steps)
        for output, y in self._base.items():  # A slope is often made from the output: 1 − y².
            products = np.abs(y * self._known[f"d{output}"])
            largest += products.reshape(rows, y.size // max(rows, 1)).max(1, initial=0)
        largest = np.broadcast_to(largest[:, None], matrix.shape)
        rounding = FORMULA_MARGIN * (MARGIN + longest_sum(self._op, name, self._known)) * largest
        roundoff = REFERENCE_ERROR * self._weighted(self._sizes, rows, np.abs)[:, None] / steps
        curvature = np.minimum(np.abs(above - below), largest * KINK)
        scale = rounding + (curvature + roundoff) / compute.unit
        unjudged = ~np.isfinite(scale) | ~(size < LARGEST_JUDGED) | self._is_extreme(rows)[:, None]
        above, below = above.reshape(x.shape), below.reshape(x.shape)
        bound = ErrorBound(
            scale=scale.reshape(x.shape),
            underflow=1 / compute.unit,
            stored=(STORAGE_MARGIN * largest).reshape(x.shape),
            terms=terms.reshape(x.shape),
            unjudged=unjudged.reshape(x.shape),
            between=(np.fmin(above, below), np.fmax(above, below)),
            estimated=("the gradient",),
        )
        return (above + below) / 2, bound

    def _slope_error(self, name: str, matrix: Array, steps: Array) -> Array:
        """For each row, the error of its slopes per unit of relative error in every operation."""
        rows, step = matrix.shape[0], steps.max(axis=1, initial=0)
        worst = np.zeros(rows)
        for noise, noisy_base in zip(self._noises, self._noisy_bases, strict=True):
            moved = matrix + step[:, None] * noise.errors(matrix) / NOISE
            exact = self._changes(name, moved, self._base)
            noise.rewind()
            noisy = self._changes(name, moved, noisy_base, noise)
            errors = {output: noisy[output] - exact[output] for output in exact}
            worst = np.maximum(worst, self._weighted(errors, rows, np.abs) / step / NOISE)
        return worst

    def _run(self, known: Mapping[str, Any], noise: Noise | None = None) -> dict[str, Array]:
        if noise:
            results = run_noisily(self._formula, known, self._inputs, noise, inputs_too=True)
        else:
            results = as_arrays(self._formula(known))
        named = dict(zip(self._outputs, results, strict=True))
        return {t.name: named[t.name].reshape(known[t.name].shape) for t in self._op.upstream}

    def _changes(
        self, name: str, moved: Array, base: Mapping[str, Array], noise: Noise | None = None
    ) -> dict[str, Array]:
        after = self._run(self._known | {name: moved.reshape(self._known[name].shape)}, noise)
        return {output: after[output] - base[output] for output in base}

    def _weighted(self, outputs: Mapping[str, Array], rows: int, each: np.ufunc) -> Array:
        """For each row, Σ each(output·upstream gradient) over all outputs."""
        total = np.zeros(rows)
        for name, array in outputs.items():
            products = each(array * self._known[f"d{name}"])
            total += products.reshape(rows, products.size // max(rows, 1)).sum(1)
        return total

    def _is_extreme(self, rows: int) -> Array:
        """Marks rows with an input whose cube, which a kernel might form, leaves the range."""
        limit = self._values.compute.largest ** (1 / 3)
        extreme = np.zeros(rows, bool)
        for name in self._inputs:
            size = np.abs(self._known[name] * 1.0)
            found = ~(size < limit) | ((size < 1 / limit) & (size > 0))
            apart = rows and self._rows(name) == rows
            extreme |= found.reshape(rows, found.size // rows).any(1) if apart else found.any()
        return extreme

    def _rows(self, name: str) -> int:
        """The number of independent rows of this input, which one run can probe together."""
        op = self._op
        if op.with_rows.issuperset((name, *(tensor.name for tensor in op.upstream))):
            return int(self._known[op.parsed.dims[0]])
        return 1

    def _probes(self, columns: int) -> Iterator[int]:
        largest = max(self._known[name].size for name in (*self._inputs, *self._outputs))
        count = min(max(PROBED_ELEMENTS // max(largest, 1), MIN_PROBES), MAX_PROBES)
        spread = np.linspace(0, columns - 2, count - 1).round().astype(int).tolist()
        return iter(range(columns) if columns <= count else {*spread, columns - 1})
