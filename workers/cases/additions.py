"""The groups that are added to a finished plan: each case once, and none that costs too much."""

import math
from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from workers.cases.fitting import Attrs
from workers.cases.plan import CaseGroup, GroupPlanner
from workers.cases.resizing import Resizer, resizer_for
from workers.model.case import DEFAULT_LAYOUT, Inputs, Layout, Shape


class Additions:
    def __init__(
        self, planner: GroupPlanner, planned: Sequence[CaseGroup], probe: CaseGroup
    ) -> None:
        """`probe` has a small shape with no empty dim, from which the new ones are made."""
        self.planner, self.probe = planner, probe
        self.resizer: Resizer = resizer_for(planner.op, planner.fitter, probe.shape, probe.attrs)
        self.groups: list[CaseGroup] = []
        self.sizes: dict[str, set[int]] = {dim: set() for dim in planner.op.parsed.dims}
        """The sizes that each dim has had."""
        self._tried: dict[Hashable, list[tuple[Inputs, Layout]]] = {}
        for group in planned:
            self._note(group)

    def _note(self, group: CaseGroup) -> None:
        self._tried.setdefault(_key(group.shape, group.attrs), []).extend(group.data)
        if geometry := self.planner.fitter.geometry(group.shape, group.attrs):
            for dim, size in geometry.dims.items():
                self.sizes[dim].add(size)

    def add(
        self,
        shape: Shape | None,
        profiles: Sequence[Inputs],
        choice: Attrs | None = None,
        layout: Layout = DEFAULT_LAYOUT,
        most: float = math.inf,
        only_forward: bool = False,
    ) -> float:
        """Adds the cases that are new. Returns what one of them costs for all attrs, or else 0."""
        if shape is None or not profiles:
            return 0
        planner, spent = self.planner, 0.0
        if "axis" in planner.axes.attrs and planner.op.parsed.form == "axis":
            shape = replace(shape, attrs={})
        for attrs in planner.attrs_for(shape, [self.resizer.attrs | (choice or {})], [{}]):
            fitted = planner.fitter.fit(shape, attrs)
            if fitted is None or (cost := self.resizer.cost(fitted, attrs)) > most:
                continue
            tried = self._tried.get(_key(fitted, attrs), ())
            if data := planner.data_for(profiles, [layout], beyond=tried):
                is_given = fitted == self.probe.shape and self.probe.is_given
                self.groups.append(CaseGroup(fitted, attrs, data, 1, is_given, only_forward))
                self._note(self.groups[-1])
                spent += max(cost, 1)
        return spent


def _key(shape: Shape, attrs: Attrs) -> Hashable:
    return shape.sizes, shape.operands is None, frozenset(attrs.items())
