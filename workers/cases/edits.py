"""Profiles that edit an op's `normal` inputs, so that they suit any op and any signature.

A name may have an argument, as in `near=20` or `all_zero=x`. A case's id therefore says all that
its data depends on.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from workers.model.case import Inputs
from workers.model.dtypes import Array, Dtype
from workers.ops.op import Op

CONSTANTS = (0.7, -3.3, 1.1)
"""The sum of several is not exact, so a variance may come out below zero."""
CLUSTER_BITS = 7
"""The values of a cluster share their exponent and so many bits, as those in one radix bin do."""
ORDINARY_SIZES = (1e-3, 2e4)
"""The numbers that `near` may have in the `values` tier."""


@dataclass(slots=True)
class Edit:
    """One input to change in place, as float64 or int64. Its rows lie along its last axis."""

    values: Array
    dtype: Dtype
    rng: np.random.Generator
    argument: str
    is_chosen: bool
    """Whether the argument names this input, or else whether it is the first."""
    is_elementwise: bool
    is_divisor: bool
    spares_a_row: bool
    """Earlier draws left nothing to judge."""

    def rows(self) -> Array:
        return self.values.reshape(-1, self.values.shape[-1])


def _set_slices(edit: Edit, value: float) -> None:
    """Fills whole slices across every axis, and half of two rows, for ops that work in blocks."""
    values, rows = edit.values, edit.rows()
    for axis, size in enumerate(values.shape):
        # The last is the same in every input. In a long axis, each input has one of its own too.
        places = [size - 1] * (size > 1) + [edit.rng.integers(size)] * (size > 4)
        np.moveaxis(values, axis, 0)[places] = value
    half = rows.shape[1] // 2
    if len(rows) > 4 or edit.is_elementwise:
        rows[0, :half] = rows[1:2, half:] = value


def _zero_slices(edit: Edit) -> None:
    if not edit.is_divisor:
        _set_slices(edit, 0)


def _all_zero(edit: Edit) -> None:
    if edit.is_chosen and not edit.is_divisor:
        edit.values[...] = 0


def _masked_slices(edit: Edit) -> None:
    """Minus infinity along every axis: one whole line, and one each but for its end and its start.

    Whole slices would leave little that is finite.
    """
    if not edit.is_chosen or edit.dtype.kind != "float":
        return
    values = edit.values[1:] if edit.spares_a_row else edit.values
    for axis in range(values.ndim) if values.size else ():
        lines = np.moveaxis(values, axis, -1)
        parts = [slice(-1), slice(1, None), slice(None)]
        for part in parts[: max(lines[..., 0].size // 3, 1)]:
            lines[tuple(edit.rng.integers(size) for size in lines.shape[:-1])][part] = -np.inf


def _clustered(edit: Edit) -> None:
    """Values that differ only in their low bits. A row's extremes come late, and only once."""
    if not edit.is_chosen or edit.dtype.kind == "bool":
        return
    rows, rng = edit.rows(), edit.rng
    steps = rng.uniform(0.1, 0.9, rows.shape)
    late = rng.integers(rows.shape[1] * 7 // 8, rows.shape[1], (len(rows), 2))
    np.put_along_axis(steps, late, [0, 1], 1)
    if edit.dtype.kind == "float":
        width = max(2.0**-CLUSTER_BITS, 16 * edit.dtype.unit)
        rows[...] = (1 + width * steps) * np.resize([1.0, -0.5, 4.0], (len(rows), 1))
    else:
        rows[...] = 64 + steps * 15


def _near(edit: Edit) -> None:
    """A number and its negative: exactly, a few steps away, close by, and up to twice as far."""
    if edit.dtype.kind == "bool":
        return
    rows, rng, number = edit.rows(), edit.rng, float(edit.argument or 1)
    if edit.dtype.kind == "float":
        steps = rng.integers(-3, 4, rows.shape) * 2 * edit.dtype.unit
        reach = rng.uniform(-1, 1, rows.shape)
        close = reach * np.exp2(-rng.uniform(2, 12, rows.shape))
        factors = [np.ones(rows.shape), 1 + steps, 1 + close, 2**reach]
        near: Array = number * np.choose(rng.integers(0, 4, rows.shape), factors)
    else:
        near = number + rng.integers(-1, 2, rows.shape)
    signed = near * rng.choice([-1, 1], rows.shape)
    if edit.is_elementwise or not edit.is_chosen or len(rows) == 1:
        is_hit = rng.random(rows.shape) < (0.7 if edit.is_elementwise else 0.15)
        changed = np.where(is_hit, signed, rows)
    else:
        # A row of each kind, since a maximum or a sum must get past the number too.
        few, kind = rng.random(rows.shape) < 0.15, np.arange(len(rows))[:, None] % 10
        some = [np.where(few, each, rows) for each in (-number, number, signed)]
        below = -number - near
        whole = [near, -near, below, np.where(few, -number, below), number, -number]
        changed = np.choose(kind, [*whole, *some, rows])
    if edit.dtype.kind == "int":
        limits = np.iinfo(edit.dtype.numpy)
        changed = changed.clip(max(limits.min, -(2**62)), min(limits.max, 2**62))
    rows[...] = changed


EDITS: dict[str, Callable[[Edit], None]] = {
    "zero_slices": _zero_slices,
    "equal_slices": lambda edit: _set_slices(edit, edit.rng.choice(CONSTANTS)),
    "masked_slices": _masked_slices,
    "all_zero": _all_zero,
    "clustered": _clustered,
    "near": _near,
}


def edit_of(op: Op, inputs: Inputs) -> tuple[str, str] | None:
    """The name of the edit that a profile is, and its argument."""
    if not isinstance(inputs, str) or inputs in op.own_profiles:
        return None
    name, _, argument = inputs.partition("=")
    return (name, argument) if name in EDITS else None


def near(number: float) -> str:
    return f"near={number!r}".removesuffix(".0").replace("e+", "e")


def is_ordinary(name: str, argument: str) -> bool:
    """Whether real models have such inputs."""
    if name == "near":
        return ORDINARY_SIZES[0] <= float(argument or 1) <= ORDINARY_SIZES[1]
    return name != "masked_slices"


def editable(op: Op) -> list[str]:
    """The inputs whose elements may be chosen one by one, unlike indices and offsets."""
    op = op.logical or op  # A quantised input is edited before it is quantised.
    names = (tensor.name for tensor in op.parsed.inputs)
    return [name for name in names if name not in op.domains or not op.domains[name].make]
