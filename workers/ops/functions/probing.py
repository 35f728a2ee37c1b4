"""Runs a reference plainly, to see whether it accepts some sizes and what it then returns."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from workers.ops.functions import calls
from workers.ops.functions.reference import Call, Reference, Variables
from workers.ops.functions.tensors import (
    BadReference,
    copied,
    dtype_name,
    is_float,
    is_tensor,
    to_numpy,
)
from workers.ops.functions.work import TooMuchWork, WorkCounter
from workers.ops.signature import Sizes
from workers.system.tracebacks import RAISED

MOST_FOR_SURPLUS = 2**26
"""The work up to which two real calls look for elements that the reference ignores."""
GUARD_FACTOR = 4
"""Making a model and its inputs may take this multiple of the work allowed for a call."""


@dataclass(frozen=True)
class Observation:
    inputs: dict[str, Sizes]
    outputs: dict[str, Sizes]
    """By their places in what is returned."""
    has_nan: bool
    counter: WorkCounter

    @property
    def work(self) -> int:
        return self.counter.work

    @property
    def ranks(self) -> list[dict[str, int]]:
        return [{name: len(s) for name, s in each.items()} for each in (self.inputs, self.outputs)]


def returned_tensors(returned: Any, like: Any) -> dict[str, Any]:
    found = {at: calls.as_tensor(leaf, like) for at, leaf in calls.leaves(returned).items()}
    for leaf in found.values():
        if not is_tensor(leaf):
            raise BadReference(f"it returns a {type(leaf).__name__}, which cannot be compared")
    return found


def run_plainly(
    reference: Reference,
    call: Call,
    values: Mapping[str, Any],
    on_meta: bool = False,
    counter: WorkCounter | None = None,
) -> dict[str, Any]:
    """The outputs by place. It may change `values`."""
    first = values[call.main[0] if call.main else next(iter(call.tensors))]
    constants = call.constants(first)
    if counter and isinstance(first, np.ndarray):
        values = {n: counter.watching(v) if is_tensor(v) else v for n, v in values.items()}
    with reference.running(on_meta, counter):
        returned = call.run(values, constants)
    return returned_tensors(returned, first)


def copies(values: Mapping[str, Any], dtypes: Mapping[str, str] = {}) -> dict[str, Any]:
    return {
        name: copied(value, dtypes.get(name) or dtype_name(value)) if is_tensor(value) else value
        for name, value in values.items()
    }


def has_nan(outputs: Mapping[str, Any]) -> bool:
    return any(np.isnan(to_numpy(tensor)).any() for tensor in outputs.values())


def observe(
    reference: Reference,
    variables: Variables,
    on_meta: bool = False,
    limit: float = math.inf,
    values: dict[str, Any] | None = None,
) -> Observation:
    """Raises what the reference raises, or `TooMuchWork`."""
    with reference.running(counter=WorkCounter(GUARD_FACTOR * limit)):
        call = reference.call(variables, on_meta)
        values = values or reference.inputs(variables, np.random.default_rng(0), on_meta, limit)
    inputs = {name: tuple(values[name].shape) for name in call.tensors}
    sizes = list(map(math.prod, inputs.values()))
    counter = WorkCounter(limit, sum(sizes), max(sizes))
    values |= copies({name: values[name] for name in call.keys})
    outputs = run_plainly(reference, call, values, on_meta, counter)
    shapes = {place: tuple(tensor.shape) for place, tensor in outputs.items()}
    return Observation(inputs, shapes, not on_meta and has_nan(outputs), counter)


class Prober:
    """Tries sizes against those of the example. Large ones run on meta tensors, if they can."""

    def __init__(self, reference: Reference, is_large: bool) -> None:
        """Raises what the reference raises on its example."""
        self._reference = reference
        self._seen: dict[tuple[Any, ...], Observation | None] = {}
        self.uses_meta = self.stays_on_meta = False
        if is_large:
            with suppress(*RAISED):
                self.example, self.uses_meta = observe(reference, reference.variables, True), True
        if not self.uses_meta:
            self.example = observe(reference, reference.variables, limit=reference.most_work)

    def accepts(self, variables: Variables, limit: float | None = None) -> Observation | None:
        """With a limit on its work the call is a real one. Raises `TooMuchWork`."""
        on_meta = self.uses_meta and (limit is None or self.stays_on_meta)
        key = (on_meta, *sorted(variables.items()))
        if key not in self._seen:
            seen = None
            with suppress(*RAISED):
                seen = observe(self._reference, variables, on_meta, limit or math.inf)
            self._seen[key] = seen if seen and self._is_same_op(seen) else None
        seen = self._seen[key]
        if seen and limit and seen.work > limit:
            raise TooMuchWork
        return seen

    def ignores(self, variables: Variables, axes: Collection[str]) -> bool:
        """Whether NaN in the second half of each axis, such as `x.-1`, changes no output.

        A reference that loops or gathers takes such surplus, where a kernel takes a size from it.
        """
        reference, seen = self._reference, self.accepts(variables)
        if reference.makes_any_size or not seen or seen.work > MOST_FOR_SURPLUS:
            return False
        if self._grows(seen):
            return False
        values = reference.inputs(variables, np.random.default_rng(0))
        marked, call, is_marked = copies(values), reference.call(variables), False
        for name, _, at in (axis.partition(".") for axis in axes):
            if at and is_float(marked[name]):
                lines = marked[name].swapaxes(0, int(at))
                lines[(len(lines) + 1) // 2 :], is_marked = math.nan, True

        def results(given: dict[str, Any]) -> list[bytes]:
            before = {name: to_numpy(given[name]).tobytes() for name in call.tensors}
            returned = [to_numpy(t).tobytes() for t in run_plainly(reference, call, given).values()]
            after = {name: to_numpy(given[name]).tobytes() for name in call.tensors}
            return returned + [after[name] for name in after if after[name] != before[name]]

        with suppress(*RAISED):
            return is_marked and results(copies(values)) == results(marked)
        return False

    def _is_same_op(self, seen: Observation) -> bool:
        if seen.counter.starts_outside and not self.example.counter.starts_outside:
            return False
        # A padding that does not follow its filter's size was written for that size.
        given = self.example.counter.filters
        kept = (
            sizes <= given[at] for at, sizes in seen.counter.filters.items() if at in given and at
        )
        return seen.ranks == self.example.ranks and all(kept)

    def _grows(self, seen: Observation) -> bool:
        given = self.example.outputs
        return any(math.prod(shape) > math.prod(given[at]) for at, shape in seen.outputs.items())
