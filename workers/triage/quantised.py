"""Shrinks a quantised input by its fields, since its packed bytes mean nothing one by one."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from workers.cases.matrix import Matrix
from workers.formats.declaration import SUM, Field
from workers.formats.elements import element
from workers.formats.packing import field_grid, grid_of
from workers.formats.tensor import Quantised
from workers.model.case import Case
from workers.model.dtypes import DTYPES, FLOAT32, Array, Dtype, round_to
from workers.ops.stored import StoredOp
from workers.triage.trials import Tensors, TrialRunner, with_tensors

MAX_PARTS = 16
"""A field is split into at most this many parts, each of which is tried with a plain number."""


def unpacked(matrix: Matrix, case: Case, tensors: Mapping[str, Array]) -> dict[str, Quantised]:
    """The case's quantised inputs."""
    op = matrix.op
    assert isinstance(op, StoredOp)
    shapes = op.decoding.geometry(case.shape, case.attrs).shapes
    inputs = op.quantised_inputs.items()
    return {name: Quantised.unpacked(each, name, tensors, shapes[name]) for name, each in inputs}


def field_tensors(name: str, tensor: Quantised) -> Iterator[tuple[str, Array, Dtype]]:
    """The fields as plain tensors, for a reader."""
    for field in (each for each in tensor.format.fields if SUM not in each.uses):
        is_real = field.is_float or not isinstance(field.dtype, str)
        dtype = DTYPES.get(str(field.dtype), FLOAT32) if field.bits > 8 else FLOAT32
        dtype = dtype if is_real else DTYPES["int64"]
        values = tensor.fields[field.name]
        shape = (*tensor.shape[:-2], *values.shape[-len(tensor.shape[-2:]) :])
        shaped = values.reshape(1 if field.per == "tensor" else shape)
        yield f"{name}_{field.name}", round_to(shaped, dtype), dtype


def cropped_fields(trials: TrialRunner, smaller: Case, tensors: Tensors, from_end: bool) -> Tensors:
    """The best case's quantised inputs, cut to the first or the last blocks that `smaller` has."""
    assert isinstance(trials.op, StoredOp)
    shapes = trials.op.decoding.geometry(smaller.shape, smaller.attrs).shapes
    parts: Tensors = {}
    for name, tensor in unpacked(trials.matrix, trials.best, tensors).items():
        fields = {}
        for field in tensor.format.fields:
            old, grid = tensor.fields[field.name], field_grid(field, grid_of(shapes[name]))
            starts = [(have - size) * from_end for have, size in zip(old.shape, grid, strict=True)]
            if any(map(int.__gt__, grid, old.shape)):
                return {}
            fields[field.name] = old[
                tuple(slice(s, s + n) for s, n in zip(starts, grid, strict=True))
            ]
        parts |= Quantised(tensor.format, shapes[name], fields).packed(name)
    return parts


def simplify_fields(trials: TrialRunner) -> None:
    """Sets scales to 1, and codes to that of 0 where it still fails then. Raises `OutOfTime`."""
    assert isinstance(trials.op, StoredOp)
    editors = [
        _FieldEditor(trials, name, field)
        for name, format in trials.op.quantised_inputs.items()
        for field in (*format.in_rule_order, format.codes)
        if SUM not in field.uses
    ]
    for editor in [each for each in editors if not each.fill()]:
        editor.blank_parts()


class _FieldEditor:
    def __init__(self, trials: TrialRunner, name: str, field: Field) -> None:
        self._trials, self._name, self._field = trials, name, field

    def _tensor(self) -> Quantised:
        trials = self._trials
        return unpacked(trials.matrix, trials.best, trials.tensors_of(trials.best) or {})[
            self._name
        ]

    def _plain(self) -> list[float]:
        """The simplest numbers that the field and the kernel's `domain` allow."""
        tensor, field = self._tensor(), self._field
        wanted = [1.0, 0.0] if field.name in tensor.format.factors else [0.0, 1.0]
        if field is tensor.format.codes:
            with np.errstate(all="ignore"), suppress(IndexError):
                step, offset = tensor.line()
                zero = np.nan_to_num(-offset.flat[0] / step.flat[0])
                wanted = [zero, zero + 1]
        key, anywhere = f"{self._name}_{field.name}", (-math.inf, math.inf)
        low, high = self._trials.kernel.numerics.domain.get(key, anywhere)
        held = element(field.dtype).nearest(np.array(wanted)).tolist()
        return [
            each + 0.0 for each in held if low <= each <= high and (not each or abs(each) > 1e-3)
        ]

    def fill(self) -> bool:
        return any(self._set(slice(None), value) for value in self._plain())

    def blank_parts(self) -> None:
        parts, plain = [(0, self._tensor().fields[self._field.name].size)], self._plain()
        while plain and 0 < len(parts) <= MAX_PARTS:
            ends = ((a, (a + b) // 2, b) for a, b in parts if b - a > 1)
            halves = [
                half for start, middle, end in ends for half in ((start, middle), (middle, end))
            ]
            parts = [half for half in halves if not self._set(slice(*half), plain[0])]

    def _set(self, where: slice, value: float) -> bool:
        trials, tensor = self._trials, self._tensor()
        values = tensor.fields[self._field.name].copy()
        values.flat[where] = value
        with np.errstate(all="ignore"):
            packed = tensor.changed({self._field.name: values}).packed(self._name)
        changed = with_tensors(trials.best, (trials.tensors_of(trials.best) or {}) | packed)
        return changed == trials.best or trials.improve(changed)
