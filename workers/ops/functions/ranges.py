"""Corrects the rules that an example suggests, by trying other values on the reference."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace

from workers.model.dtypes import Array
from workers.model.function import ValueRule
from workers.ops.functions.probing import copies, run_plainly
from workers.ops.functions.reference import Reference, Variables, framework_of
from workers.ops.functions.shapes import ShapeSearch
from workers.ops.functions.tensors import dtype_name, from_numpy, to_numpy
from workers.system.tracebacks import RAISED

PAST_ONE = 1.5
SOFTMAX = re.compile(r"softmax|scaled_dot_product|\bexp2?\b|logsumexp")


class ValueTrial:
    """Calls the reference at one shape, with one input changed."""

    def __init__(self, reference: Reference, variables: Variables) -> None:
        self._reference, self._call = reference, reference.call(variables)
        self.values = reference.inputs(variables, np.random.default_rng(0))
        self._non_finite = self._count({})

    def _count(self, changed: dict[str, Any]) -> int:
        values = copies(self.values) | changed
        outputs = run_plainly(self._reference, self._call, values)
        tensors = (*outputs.values(), *map(values.get, self._call.tensors))  # It may work in place.
        return sum(int((~np.isfinite(to_numpy(each))).sum()) for each in tensors)

    def admits(self, name: str, values: Array, whole: bool = False) -> bool:
        """Whether it neither raises nor gives more non-finite outputs than before."""
        like = self.values[name]
        array = np.array(to_numpy(like))
        array.flat[: None if whole else 1] = values
        with suppress(*RAISED):
            tensor = from_numpy(array, dtype_name(like), framework_of(self._call))
            return self._count({name: tensor}) <= self._non_finite
        return False


def correct_rules(reference: Reference, search: ShapeSearch) -> None:
    trial = ValueTrial(reference, search.variables(search.reduced))
    for name, rule in reference.rules.items():
        if rule.kind == "real" and to_numpy(trial.values[name]).size:
            reference.rules[name] = _real_range(trial, name, rule)
        elif rule.kind == "levels" and set(rule.values) == {0, 1} and not rule.fill:
            # A softmax over nothing has a value only by accident of its formula.
            ops = " ".join(search.observed[search.reduced].counter.ops)
            is_safe = not SOFTMAX.search(ops) and trial.admits(name, np.zeros(1), True)
            reference.rules[name] = replace(rule, may_be_zero=is_safe and bool(ops))
        elif rule.kind == "integers" and rule.axes and not reference.makes_any_size:
            reference.rules[name] = _index_range(reference, search, trial, name, rule)


def _real_range(trial: ValueTrial, name: str, rule: ValueRule) -> ValueRule:
    """Narrows it only as far as the reference needs, as for a second moment or a probability."""
    least, most = rule.values[0], rule.values[-1]
    sizes = np.abs(to_numpy(trial.values[name])).reshape(-1) + min(max(-least, most) or 1, 1) / 2
    sign = 1 if least >= 0 else -1 if most <= 0 else 0
    low, high = -math.inf, math.inf
    rule = replace(rule, may_be_zero=trial.admits(name, np.zeros(1)))
    if sign and not (rule.may_be_zero and trial.admits(name, -sign * sizes, True)):
        low, high = (0, high) if sign > 0 else (low, 0)
    if least >= -1 and most <= 1 and not trial.admits(name, np.full(1, (sign or 1) * PAST_ONE)):
        low, high = max(low, -1), min(high, 1)
    elif least >= 1 and not trial.admits(name, np.full(1, 0.5)):
        low, high = least, most
    return replace(rule, low=low, high=high)


def _index_range(
    reference: Reference, search: ShapeSearch, trial: ValueTrial, name: str, rule: ValueRule
) -> ValueRule:
    """If the reference refuses an index that is too large, finds the size that it must be below."""

    def sizes_in(values: Mapping[str, Any]) -> dict[tuple[str, int], int]:
        shapes = {name: values[name].shape for name in reference.rules}
        return {(name, at): size for name, shape in shapes.items() for at, size in enumerate(shape)}

    sizes = sizes_in(trial.values)
    for size in sorted(set(sizes.values())):
        if trial.admits(name, np.full(1, size - 1)) and not trial.admits(name, np.full(1, size)):
            axes = [axis for axis in sizes if sizes[axis] == size]
            for at, dim in enumerate(search.reduced):  # Which of equal sizes it is.
                with suppress(*RAISED):
                    grown = (*search.reduced[:at], 2 * dim, *search.reduced[at + 1 :])
                    other = ValueTrial(reference, search.variables(grown))
                    doubled = [axis for axis in axes if sizes_in(other.values)[axis] > size]
                    if doubled and other.admits(name, np.full(1, size)):
                        axes = doubled
                        break
            return replace(rule, axes=tuple(axes), low=0, reaches_size=False, areas=(), most=None)
    largest = min(sizes[axis] for axis in rule.axes) - (not rule.reaches_size)
    if trial.admits(name, np.full(1, largest)):
        return rule
    return replace(rule, axes=())  # A number in the reference limits it.
