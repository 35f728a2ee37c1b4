"""The numbered cases of one build. Driver and workers expand it alike, and exchange indices."""

import math
from bisect import bisect_right
from collections.abc import Hashable, Iterator
from itertools import accumulate

import numpy as np
from msgspec.structs import replace

from workers.backends import find_backend
from workers.cases.plan import CaseGroup, GroupPlanner, estimate_work
from workers.cases.profiles import UPSTREAM_EXPONENTS
from workers.cases.tiers import tier_of
from workers.cases.views import can_broadcast
from workers.model.case import (
    TIERS,
    Case,
    Direction,
    Effort,
    Inputs,
    Layout,
    Tier,
    Variant,
    case_label,
    variant_label,
)
from workers.model.dtypes import DTYPES, round_to
from workers.model.kernel import Golden, Kernel
from workers.model.result import Result, Verdict
from workers.ops import op_of, op_of_build
from workers.ops.op import Op

_Crossed = tuple[Inputs, Layout, Direction, Tier]


def directions_of(kernel: Kernel, variant: Variant, op: Op) -> tuple[Direction, ...]:
    """The directions that the suite names, or else all that the build has."""
    dtypes = [DTYPES[variant.dtypes[name]] for name in op.primal_of]
    has_gradient = bool(dtypes) and all(dtype.kind == "float" for dtype in dtypes)
    has_autodiff = find_backend(kernel.backend).autodiff and not kernel.setup
    if has_gradient and (kernel.backward or has_autodiff):
        return kernel.axes.directions or ("forward", "backward")
    return kernel.axes.directions or ("forward",)


def _planner(kernel: Kernel) -> type[GroupPlanner]:
    if kernel.function is None:
        return GroupPlanner
    from workers.cases.from_example import ExamplePlanner  # Most runs do without its imports.

    return ExamplePlanner


def _plan(kernel: Kernel, variant: Variant, op: Op, effort: Effort) -> list[CaseGroup]:
    planner = _planner(kernel)(kernel, variant, op, effort)
    groups = planner.plan()
    if effort == "quick" or kernel.axes.inputs == ("every",):
        return groups
    from workers.cases import further  # Quick runs do without its imports.

    return groups + further.further_groups(planner, groups)


class Matrix:
    """A sequence of cases, each made on demand: planned groups first, then goldens and examples."""

    def __init__(
        self, kernel: Kernel, variant: Variant, effort: Effort, op: Op | None = None
    ) -> None:
        self.kernel, self.variant = kernel, variant
        self.op = op_of_build(op or op_of(kernel), variant)
        self._prefix = variant_label(kernel.name, variant)
        self._backend = find_backend(kernel.backend)
        self._directions = directions_of(kernel, variant, self.op)
        self._groups = _plan(kernel, variant, self.op, effort)
        self._given = list(self._given_cases())
        self._crossings: dict[Hashable, list[_Crossed]] = {}
        self._crossed = [self._cross(group) for group in self._groups]
        counts = (
            len(crossed) * group.draws * kernel.axes.seeds
            for group, crossed in zip(self._groups, self._crossed, strict=True)
        )
        self._starts = [0, *accumulate(counts)]

    def _given_cases(self) -> Iterator[Case]:
        """Yields the cases whose values the suite spells out: goldens and `xfail` examples."""
        for number, golden in enumerate(self.kernel.goldens):
            if case := self._case_of(golden):
                yield replace(case, golden=number)
        for number, rule in enumerate(self.kernel.xfail):
            if rule.example and (case := self._case_of(rule.example)):
                values = {
                    name: round_to(np.array(numbers), DTYPES[self.variant.dtypes[name]]).tobytes()
                    for name, numbers in rule.example.inputs.items()
                }
                is_finite = all(all(map(math.isfinite, x)) for x in rule.example.inputs.values())
                tier: Tier = "values" if is_finite else "extremes"
                yield replace(case, values=values, example=number, tier=tier)

    def _case_of(self, golden: Golden) -> Case | None:
        """The golden as a case, or None if it is for another dtype or direction."""
        if golden.dtype in (None, self.variant.dtype) and golden.direction in self._directions:
            attrs = self.op.default_attrs | golden.shape.attrs | golden.attrs
            return Case(golden.shape, attrs, direction=golden.direction, tier="example")
        return None

    def _cross(self, group: CaseGroup) -> list[_Crossed]:
        """Crosses a group's data with directions. Cached: a million shapes may share one list."""
        directions = self._directions_of(group)
        key = (id(group.data), directions, group.is_given, 0 in group.shape.sizes)
        if key not in self._crossings:
            wanted = TIERS[: TIERS.index(self.kernel.tier) + 1]
            self._crossings[key] = [
                (inputs, layout, direction, tier)
                for inputs, layout in group.data
                if (tier := tier_of(self.op, group.shape, group.is_given, inputs, layout)) in wanted
                for direction in directions
                if self.kernel.axes.inputs or self._applies_to(inputs, direction)
            ]
        return self._crossings[key]

    def _applies_to(self, inputs: Inputs, direction: Direction) -> bool:
        """Whether a profile is worth trying in this direction."""
        if direction == "forward":
            return inputs not in tuple(UPSTREAM_EXPONENTS)
        return self.op.gradient_profiles is None or inputs in self.op.gradient_profiles

    def _directions_of(self, group: CaseGroup) -> tuple[Direction, ...]:
        """The group's directions. A generated broadcast needs a launch that takes its strides."""
        named = self.kernel.axes.shapes is not None
        if group.only_forward:
            return self._directions[:1]
        if named or group.shape.operands is None or self._backend.convention == "array":
            return self._directions
        return tuple(
            direction
            for direction in self._directions
            if can_broadcast(self.kernel, self.op, direction, group.shape)
        )

    def planned_directions(self) -> set[Direction]:
        """The directions that have a case other than a golden."""
        return {direction for crossed in self._crossings.values() for _, _, direction, _ in crossed}

    def __len__(self) -> int:
        return self._starts[-1] + len(self._given)

    def __getitem__(self, index: int) -> Case:
        if index >= self._starts[-1]:
            return self._given[index - self._starts[-1]]
        position = bisect_right(self._starts, index) - 1
        group = self._groups[position]
        rest, draw = divmod(index - self._starts[position], group.draws * self.kernel.axes.seeds)
        inputs, layout, direction, tier = self._crossed[position][rest]
        return Case(group.shape, group.attrs, inputs, layout, direction, draw, tier=tier)

    def __iter__(self) -> Iterator[Case]:
        return map(self.__getitem__, range(len(self)))

    def id(self, case: Case) -> str:
        return f"{self._prefix}/{case_label(case, self.op.default_attrs)}"

    def is_guess(self, case: Case) -> bool:
        """Whether the case has an attr or a shape that nobody said the reference takes."""
        axes, op = self.kernel.axes, self.op
        if case.is_from_suite or axes.shapes is not None:
            return False
        if op.spec:
            return all(each.sizes != case.shape.sizes for each in op.spec.shapes)
        return ":" in self.kernel.op and any(
            name not in axes.attrs and case.attrs[name] not in (attr.default, *attr.others)
            for name, attr in op.attrs.items()
        )

    def work(self, case: Case) -> int:
        return estimate_work(self.op, case.shape, case.attrs)

    def result(self, index: int, verdict: Verdict, seconds: float = 0.0) -> Result:
        """The result of a case that did not report its own."""
        case = self[index]
        return verdict.result(case, index, self.id(case), seconds)
