"""A quantised tensor as the values of its fields, and the plain quantiser that the rules define.

Callers must silence NumPy's warnings.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from .declaration import SUM, Field, Format
from .elements import Array, element
from .formulas import MAGNITUDES, evaluate, names_in
from .packing import Grid, Sizes, field_grid, grid_of, pack, unpack


def over_groups(how: np.ufunc, values: Array, field: Field) -> Array:
    """Reduces a `Grid` of elements to one number for each of a field's groups."""
    if not values.size:
        return np.zeros(field_grid(field, grid_of(values.shape)), values.dtype)
    if field.per == "tensor":
        return np.reshape(how.reduce(values, None), (1, 1, 1))
    for axis, per in ((2, field.group[1]), (1, field.group[0])):
        if per != 1:
            size = values.shape[axis]
            values = how.reduceat(values, np.arange(0, size, per or size), axis)
    return values


def spread(values: Array, source: Field, target: Field, grid: Grid) -> Array:
    """Repeats numbers of `source`'s groups for the smaller groups of `target`. It may broadcast."""
    counts = field_grid(target, grid)
    for axis, outer, inner in zip((1, 2), source.group, target.group, strict=True):
        if outer not in (0, inner) and values.shape[axis] > 1:
            values = values.take(np.arange(counts[axis]) * inner // outer, axis)
    return values


def statistics(values: Array, field: Field) -> dict[str, Array]:
    lo, hi = (over_groups(how, values, field) for how in (np.minimum, np.maximum))
    return {"lo": lo, "hi": hi, "amax": np.maximum(-lo, hi), "peak": np.where(-lo > hi, lo, hi)}


def rounded(x: Array, field: Field) -> Array:
    """A rule's result as its field stores it. 0/0, which an empty range gives, is 0."""
    x, kind = np.where(np.isnan(x), 0, x), element(field.dtype)
    if field.rounding == "nearest":
        return kind.nearest(x)
    return kind.neighbours(x)[field.rounding == "up"]


@dataclass
class Quantised:
    format: Format
    shape: Sizes
    fields: dict[str, Array] = field(default_factory=dict)
    """Each field's numbers, as a batch of matrices."""

    @classmethod
    def unpacked(
        cls, format: Format, name: str, tensors: Mapping[str, Array], shape: Sizes
    ) -> "Quantised":
        """`tensors` holds the parts of the tensor `name` under their own names."""
        parts = {part.suffix: tensors[name + part.suffix] for part in format.parts}
        return cls(format, shape, unpack(format, parts, shape))

    def packed(self, name: str) -> dict[str, Array]:
        parts = pack(self.format, self.fields, self.shape)
        return {name + suffix: array for suffix, array in parts.items()}

    def changed(self, fields: Mapping[str, Array]) -> "Quantised":
        """A copy with other numbers in some fields. Sums of codes follow the codes."""
        other = Quantised(self.format, self.shape, {**self.fields, **fields})
        for each in self.format.in_rule_order:
            if SUM in each.uses:
                total = over_groups(np.add, other.codes, each)
                found = evaluate(each.rule or "0", other.seen_by(each) | {SUM: total})
                other.fields[each.name] = rounded(found, each)
        return other

    @property
    def grid(self) -> Grid:
        return grid_of(self.shape)

    @property
    def codes(self) -> Array:
        return self.fields[self.format.codes.name]

    def seen_by(self, target: Field) -> dict[str, Array]:
        """The fields that a rule uses, or for the codes that `value` uses, in `target`'s groups."""
        used = names_in(self.format.value) if target is self.format.codes else target.uses
        return {
            each.name: spread(self.fields[each.name], each, target, self.grid)
            for each in self.format.fields
            if each.name in used and each.name in self.fields
        }

    @cached_property
    def _by_element(self) -> dict[str, Array]:
        return self.seen_by(self.format.codes)

    def _shaped(self, values: Any) -> Array:
        return np.broadcast_to(values, self.grid).reshape(self.shape)

    @cached_property
    def values(self) -> Array:
        return self._shaped(evaluate(self.format.value, self._by_element))

    @cached_property
    def magnitudes(self) -> Array:
        """Σ|terms| of each value, with which the error of computing it in any order grows."""
        return self._of_sizes({name: np.abs(values) for name, values in self.fields.items()})

    def _of_sizes(self, sizes: dict[str, Array]) -> Array:
        by_element = Quantised(self.format, self.shape, sizes).seen_by(self.format.codes)
        return self._shaped(evaluate(self.format.value, by_element, MAGNITUDES))

    @cached_property
    def reach(self) -> Array:
        """A limit on every product of some of an element's factors."""
        return self._of_sizes({n: np.fmax(np.abs(v), 1) for n, v in self.fields.items()})

    def line(self) -> tuple[Array, Array]:
        """Each element's step and offset: its value is step · code + offset."""
        both = evaluate(self.format.value, self._by_element | {self.format.codes.name: 1j})
        both = np.broadcast_to(both, self.grid)
        return both.imag, both.real

    def at(self, position: int) -> dict[str, float]:
        """The fields that make the element at this flat position."""
        index = np.unravel_index(position, self.grid)
        return {n: np.broadcast_to(v, self.grid)[index].item() for n, v in self._by_element.items()}


def by_rule(field: Field, values: Array, others: Quantised) -> Array:
    """What a field's rule gives for a `Grid` of values, before it is rounded."""
    ideal = evaluate(field.rule or "1", statistics(values, field) | others.seen_by(field))
    return np.broadcast_to(ideal, field_grid(field, others.grid))


def quantise(format: Format, values: Array, given: Mapping[str, Array]) -> Quantised:
    """Follows the rules exactly. What is beyond a field's range is clamped, and NaN is 0."""
    found = Quantised(format, values.shape, dict(given))
    values = np.nan_to_num(values.astype(np.float64).reshape(found.grid))
    for each in format.in_rule_order:
        if each.name not in given and SUM not in each.uses:
            found.fields[each.name] = rounded(by_rule(each, values, found), each)
    scales = {n: v + (v == 0) for n, v in found.fields.items() if n in format.factors}
    step, offset = Quantised(format, found.shape, found.fields | scales).line()
    codes = element(format.codes.dtype).nearest((values - offset) / step, format.ties)
    return found.changed({format.codes.name: codes})


def usual_sizes(format: Format, amax: float) -> dict[str, float]:
    """The size of each field but the codes, in a group whose values fill ±`amax`."""
    codes = element(format.codes.dtype)
    known = {"amax": amax, "peak": amax, "hi": amax, "lo": -amax, SUM: 0.0}
    for each in format.in_rule_order:
        known[each.name] = float(evaluate(each.rule or f"amax / {codes.highest or 1}", known))
    return {each.name: known[each.name] for each in format.in_rule_order}
