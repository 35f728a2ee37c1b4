"""Chooses the profiles of `edits.py` that a build gets."""

from itertools import chain, islice

from workers.cases.edits import editable, near
from workers.cases.plan import GroupPlanner
from workers.cases.source_numbers import numbers_of
from workers.model.case import DEFAULT_PROFILE
from workers.model.dtypes import DTYPES

MOST_EDITED = 4
"""So many inputs are singled out, each in cases of its own."""
MOST_NUMBERS = {"standard": 12, "thorough": 192}
USUAL_NUMBERS = (0, 0.5, 1, 2)
MODERATE = (1e-3, 1e3)
LARGEST_OPERAND = 1e15
"""Products of larger ones overflow."""


class FurtherValues:
    def __init__(self, planner: GroupPlanner) -> None:
        self._planner, op, profiles = planner, planner.op, {*planner.profiles}
        # An op that lists its profiles, and no hostile one, may rely on what they have.
        is_open = DEFAULT_PROFILE in profiles and not profiles.isdisjoint(("special", "ties"))
        names = editable(op) if is_open and not op.distribution else []
        self._dtypes = {name: DTYPES[planner.variant.dtypes[name]] for name in names}
        self.slices = ["zero_slices", "equal_slices"] * bool(names)
        self.for_long_rows = ["clustered", "zero_slices"] * bool(names)
        self.for_paths = [*self.slices, *self.for_long_rows[:1]]
        self.all = self._near_numbers() if names else []
        if op.parsed.form == "elementwise":
            self.slices, self.for_paths = self.slices[:1], []
        else:
            self.all += self.for_paths + self._single_inputs()

    def _single_inputs(self) -> list[str]:
        planner, names = self._planner, list(self._dtypes)[:MOST_EDITED]
        has_masks = "special" in planner.profiles and "masked" not in planner.op.without
        masked = names if has_masks and not planner.kernel.numerics.finite else []
        return [
            *(f"all_zero={name}" for name in names),
            *(f"masked_slices={name}" for name in masked if self._dtypes[name].has_infinity),
        ]

    def _near_numbers(self) -> list[str]:
        """A profile for each number that an input might be compared with, or be replaced by."""
        op, numbers = self._planner.op, numbers_of(self._planner.kernel)
        compared = [c for each in numbers.comparisons for c in each if c.operator != "%"]
        scalars = {*op.parsed.dims, *op.attrs}
        has_floats = any(dtype.kind == "float" for dtype in self._dtypes.values())
        ranked = chain(
            (c.value for c in compared if isinstance(c.value, float)),
            (c.value for c in compared if c.subject not in scalars),
            (number for number in numbers.mentioned if isinstance(number, float) or not has_floats),
        )
        low, high = self._range()
        kept = (float(n) for n in map(abs, ranked) if low <= n <= high and n not in USUAL_NUMBERS)
        return list(map(near, islice(dict.fromkeys(kept), MOST_NUMBERS[self._planner.effort])))

    def _range(self) -> tuple[float, float]:
        planner, dtypes = self._planner, self._dtypes.values()
        low, high = 1.0, max(2.0 ** (8 * dtype.size) for dtype in dtypes)
        if floats := [dtype for dtype in dtypes if dtype.kind == "float"]:
            low = min(dtype.smallest_subnormal for dtype in floats)
            high = max(dtype.largest for dtype in floats)
            if planner.kernel.tier != "extremes":  # Overflow belongs to that tier.
                high = min(dtype.largest for dtype in floats) / 32
        if {"wide", "large"}.isdisjoint(planner.profiles):
            low, high = max(low, MODERATE[0]), min(high, MODERATE[1])
        if planner.op.parsed.form == "dims" and len(dtypes) > 1:
            high = min(high, LARGEST_OPERAND)
        return low, high
