"""Plans the cases of a function with an example, within a budget of counted work."""

from collections.abc import Sequence

from workers.cases.budgets import BUDGET, EXAMPLE_BUDGET, LARGE_BUDGET
from workers.cases.plan import MAX_WORK, CaseGroup, GroupPlanner, pick
from workers.model.case import DEFAULT_PROFILE, Inputs, Layout, Shape
from workers.model.function import PlannedShape
from workers.ops.functions.op import FunctionOp
from workers.ops.functions.profiles import EXAMPLE, EXTREME, PARAMETERS, REALS, VARIED

DRAWS = {"quick": 2, "standard": 4, "thorough": 6}
LARGE_DRAWS = (4, 8)
"""The fewest and the most of `thousands`, if they are cheap. Each draw scales another input."""
BY_WORTH = (EXAMPLE, DEFAULT_PROFILE, PARAMETERS, "thousands", "milli", "mean", "tens")
"""The profiles that a costly shape gets first."""
FEWEST_AT_A_PROBE = 6
STRIDED_PROBES = 2
FEWEST_OF_A_DEFINITION = 4
"""Its profiles at a given shape, and its other shapes. Constant axes can make every case costly."""


class ExamplePlanner(GroupPlanner):
    op: FunctionOp

    def generated(self) -> list[CaseGroup]:
        self._planned: dict[tuple[str, int], CaseGroup] = {}
        self._tried: dict[str, list[tuple[Inputs, Layout]]] = {}
        self._left = BUDGET[self.effort]
        shapes = self.op.spec.shapes
        given = [each for each in shapes if each.role == "given"]
        is_definition = self.op.spec.source.kind == "definition"
        self._add_given(given, FEWEST_OF_A_DEFINITION if is_definition else 2)
        probes = [each for each in shapes if each.role == "probe"]
        for number, each in enumerate(probes):
            affordable = self._left // (2 * each.work * len(probes))
            fewest = 0 if number else 1 if is_definition else FEWEST_AT_A_PROBE
            self._add_all(each, max(affordable, fewest))
        least = min(each.work for each in shapes if each.role != "empty")
        most = max(MAX_WORK[self.effort], 4 * least)
        roles = ("quick", "empty") if self.effort == "quick" else ("quick", "empty", "edge")
        for each in shapes:
            if each.role in roles and each.work <= min(most, self._left):
                self._add_cases(each, self.data_for(self._few_profiles(each)))
        if is_definition:
            others = sorted((each for each in shapes if each.role == "quick"), key=lambda s: s.work)
            for each in others[:: -(len(others) // FEWEST_OF_A_DEFINITION or 1)]:
                self._add_cases(each, self.data_for([DEFAULT_PROFILE]))
        for each in sorted(given + probes, key=lambda each: each.work)[:STRIDED_PROBES]:
            self._add_cases(each, self.data_for([DEFAULT_PROFILE], self._other_layouts()))
        left = LARGE_BUDGET[self.effort]
        for each in shapes:
            if each.role == "large" and each.work <= left:
                self._add_cases(each, self.data_for([DEFAULT_PROFILE]))
                left -= each.work
        return list(self._planned.values())

    def _add_given(self, given: Sequence[PlannedShape], fewest: int) -> None:
        """Every workload gets its own data, and at least the cheapest gets other values."""
        cheapest = min(given, key=lambda each: (0 in each.sizes, each.work))
        for each in given:
            affordable = EXAMPLE_BUDGET[self.effort] // (each.work * len(given))
            if each is cheapest:
                affordable = max(affordable, EXAMPLE_BUDGET[self.effort] // (2 * each.work), fewest)
            self._add_all(each, max(affordable, 1))

    def _few_profiles(self, planned: PlannedShape) -> Sequence[str]:
        if self.effort == "thorough" and planned.role != "empty":
            return self.profiles
        usual = PARAMETERS if PARAMETERS in self.profiles else DEFAULT_PROFILE
        ordinary = [name for name in self.op.ordinary_profiles if name != usual]
        extreme = [name for name in self.profiles if name in EXTREME]
        # Without drawn parameters too, since not every kernel can be given them.
        chosen = [usual, *pick(ordinary, planned.sizes), *pick(extreme, planned.sizes)]
        return chosen[:1] if planned.role == "empty" else chosen

    def _add_all(self, planned: PlannedShape, count: int) -> None:
        """Adds about `count` cases: each profile once, and then further draws of the varied."""
        ranked = [name for name in dict.fromkeys(BY_WORTH + self.profiles) if name in self.profiles]
        chosen = ranked[:count]
        varied = [name for name in chosen if name in VARIED and not self.axes.inputs]
        draws = min(1 + (count - len(chosen)) // max(len(varied), 1), DRAWS[self.effort])
        others = [name for name in varied if name != "thousands"]
        self._add_cases(planned, self.data_for(others) if others else [], draws)
        if others != varied:
            spare = max(count - len(chosen) - (draws - 1) * len(varied), 0)
            reals = sum(rule.kind in REALS for rule in self.op.spec.rules.values())
            wanted = min(max(reals, LARGE_DRAWS[0], draws), LARGE_DRAWS[1])
            self._add_cases(planned, self.data_for(["thousands"]), min(wanted, draws + spare))
        self._add_cases(planned, self.data_for(chosen) if chosen else [])

    def _add_cases(
        self, planned: PlannedShape, data: Sequence[tuple[Inputs, Layout]], draws: int = 1
    ) -> None:
        is_given = planned.role == "given"
        own = Shape(planned.sizes, attrs=planned.attrs)
        if planned.profile:
            data = [(planned.profile if name == EXAMPLE else name, how) for name, how in data]
        for attrs in self.attrs_for(own, [{}], [{}]):
            shape = own if is_given else self.fitter.fit(own, attrs)
            if shape is None:
                continue
            tried = self._tried.setdefault(key := f"{shape.label} {attrs}", [])
            if not (new := [pair for pair in data if pair not in tried]):
                continue
            tried += new
            empty = CaseGroup(shape, attrs, [], draws, is_given)
            group = self._planned.setdefault((key, draws), empty)
            group.data = [*group.data, *new]
            ordinary = sum(inputs not in EXTREME for inputs, _ in new)
            self._left -= 0 if is_given else planned.work * ordinary * draws
