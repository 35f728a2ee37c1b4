"""Turns the numbers in a kernel's source into sizes and attrs to try.

The source rarely says which dim a number is for, so each is tried on every dim: first where a name
matches, and then elsewhere, until a budget is spent.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, combinations, islice, permutations, product

from workers.backends.arguments import argument_expressions, c_parameters
from workers.cases.additions import Additions
from workers.cases.fitting import Attrs
from workers.cases.resizing import LIGHT_COST
from workers.cases.source_numbers import Comparison, Number, numbers_of
from workers.model.case import Shape
from workers.model.expressions import parse

Setting = dict[str, Number]
"""Values for some dims and attrs."""

THOROUGH_FACTOR = 16
COMPARED_BUDGET = (192, 2**23)
MENTIONED_BUDGET = (24, 2**19)
"""So many shapes, and so many elements in all of them."""
SMALLEST_MENTIONED = 9
MOST_CONSIDERED = 2048
LARGEST_SIZE = 2**23
NEIGHBOURS = 4
"""So many comparisons after one may belong to the same condition, or to one inside it."""
PATHS, LEAST_FOR_PATH, MOST_FOR_PATH = 4, 16, 2**14
"""The first few sizes that look like the start of a path get every profile."""
TELLING_PROFILES = ("special", "large", "masked")
"""Those that they get if they cost more."""


class SourceCases:
    def __init__(self, plan: Additions) -> None:
        self._plan, self._planner = plan, (planner := plan.planner)
        self._op, self._kernel = op, kernel = planner.op, planner.kernel
        self._numbers = numbers_of(kernel)
        self._dims = op.parsed.dims
        # A function's attrs are its example's, on which its signature may rest.
        names = [] if op.spec else [name for name in op.attrs if name not in kernel.axes.attrs]
        self._attrs = [name for name in names if type(op.attrs[name].default) in (int, float)]
        self._factor = THOROUGH_FACTOR if planner.effort == "thorough" else 1
        self._names = {name.lower(): name for name in (*self._dims, *op.attrs)}
        if planner.backend.convention == "native" and any(self._numbers.comparisons):
            self._names |= self._parameter_names()

    def _parameter_names(self) -> dict[str, str]:
        """The dim or attr that each parameter of a C entry is given."""
        parameters = c_parameters(self._kernel, self._kernel.forward.entry)
        arguments = argument_expressions(self._kernel, self._op, "forward")
        return {
            words[-1].lower(): min(argument.names)
            for argument, parameter in zip(arguments, parameters or (), strict=False)
            if (words := re.findall(r"\w+", parameter))
            and len(argument.names) == 1
            and argument.names <= {*self._dims, *self._op.attrs}
        }

    def _name_of(self, comparison: Comparison) -> str | None:
        return self._names.get(comparison.subject.rpartition(".")[2].strip("_").lower())

    def largest_size(self, most: int) -> int:
        return max((n for n in self._numbers.mentioned if type(n) is int and n <= most), default=0)

    def add_sizes(self, edits: Sequence[str]) -> None:
        compared = self._numbers.comparisons
        singles = [(c,) for each in compared for c in each if abs(c.value) > 2 or self._name_of(c)]
        together = list(islice(_together(compared), MOST_CONSIDERED))
        named = [clause for clause in (*singles, *together) if all(map(self._name_of, clause))]
        reached = {c for each in compared[: self._numbers.reached] for c in each}
        self._add_paths([each for each in (*named, *singles) if reached >= {*each}], edits)
        settings = chain(
            *(self._settings(clause, by_name=True) for clause in named),
            (each for clause in together for each in self._settings(clause, by_name=True)),
            (each for clause in singles for each in self._settings(clause, by_name=False)),
            (each for clause in together for each in self._settings(clause, by_name=False)),
        )
        self._spend(settings, *COMPARED_BUDGET, with_attrs=True)
        whole = [number for number in self._numbers.mentioned if isinstance(number, int)]
        whole = [number for number in whole if SMALLEST_MENTIONED <= number <= MENTIONED_BUDGET[1]]
        # One more than a block or a scratch array holds tells the most.
        around: Iterator[Setting] = (
            {dim: number + step}
            for step, number, dim in product((1, 0, -1), whole, self._dims[::-1])
        )
        self._spend(around, *MENTIONED_BUDGET, with_attrs=False)

    def _add_paths(self, clauses: Sequence[tuple[Comparison, ...]], edits: Sequence[str]) -> None:
        """A path of its own has faults of its own, such as a NaN that is lost."""
        large = (clause for clause in clauses if max(c.value for c in clause) >= LEAST_FOR_PATH)
        shapes: dict[str, tuple[Shape, Attrs]] = {}
        for clause in islice(large, NEIGHBOURS * PATHS):
            for setting in islice(self._settings(clause, by_name=True, sides=1), 2):
                if len(shapes) < PATHS and (placed := self._placed(setting)):
                    shapes[repr(placed)] = placed
        profiles = self._planner.profiles
        few = [name for name in profiles if name in TELLING_PROFILES]
        for shape, choice in shapes.values():
            self._plan.add(shape, [*profiles, *edits], choice, most=MOST_FOR_PATH)
            self._plan.add(shape, few, choice, most=LIGHT_COST)

    def _spend(
        self, settings: Iterable[Setting], count: int, cost: float, with_attrs: bool
    ) -> None:
        planner, seen = self._planner, set()
        count, cost = count * self._factor, cost * self._factor
        for setting in islice(settings, MOST_CONSIDERED * self._factor):
            if count <= 0:
                return
            (name, value), *more = setting.items()
            is_known = not more and value in self._plan.sizes.get(name, ())
            if (key := frozenset(setting.items())) in seen or (is_known and not with_attrs):
                continue
            seen.add(key)
            if not (placed := self._placed(setting)):
                continue
            shape, choice = placed
            # A flag is tested without a number, as in `causal && d == 128`.
            flags = [
                each for each in planner.other_attrs if type(min(each.values())) in (bool, str)
            ]
            choices = [choice, *(choice | flag for flag in flags if with_attrs)]
            for each in choices[is_known:]:
                if spent := self._plan.add(shape, planner.usual, each, most=cost):
                    count, cost = count - 1, cost - spent

    def _placed(self, setting: Setting) -> tuple[Shape, Attrs] | None:
        wanted = {name: int(size) for name, size in setting.items() if name in self._dims}
        if not all(0 < size <= LARGEST_SIZE for size in wanted.values()):
            return None
        choice: Attrs = {
            name: type(self._op.attrs[name].default)(value)
            for name, value in setting.items()
            if name not in wanted
        }
        shape = self._plan.resizer.shape(wanted, choice)
        return (shape, choice) if shape else None

    def _settings(
        self, clause: tuple[Comparison, ...], by_name: bool, sides: int = 3
    ) -> Iterator[Setting]:
        """The ways to give each comparison a dim or an attr, and that a value which decides it."""
        targets = [*self._attrs, *self._dims[::-1]]
        for names in permutations(targets, len(clause)) if len(clause) < 3 or by_name else ():
            pairs = list(zip(names, clause, strict=True))
            if by_name and any(self._name_of(each) not in (None, name) for name, each in pairs):
                continue
            options = [self._values(name, each, len(clause) == 1)[:sides] for name, each in pairs]
            for values in product(*options):
                yield dict(zip(names, values, strict=True))

    def _values(self, name: str, comparison: Comparison, is_alone: bool) -> list[Number]:
        number, operator = comparison.value, comparison.operator
        is_named = self._name_of(comparison) == name
        if name in self._attrs and isinstance(self._op.attrs[name].default, float):
            if not is_named or comparison.is_check:
                return []
            is_exact = operator in ("==", "!=") or abs(number) == 1  # 1 often ends a range.
            return [float(f"{number * f:.6g}") for f in (1.0625, 0.9375) if not is_exact] + [number]
        if not isinstance(number, int):
            return []
        above = number + (operator in (">", "<="))
        values: list[Number] = [above]
        if operator in ("<", "<=") or (is_alone and operator in (">", ">=")):
            values.append(above - 1)
        if is_alone and operator in ("<", ">="):
            values.append(above + 1)
        if name in self._dims:
            return values
        if is_named and not comparison.is_check:
            return values
        return [value for value in values if self._may_guess(name, value)]

    def _may_guess(self, name: str, value: Number) -> bool:
        """Any value of an attr that is a size means something, but not of one that is a code."""
        attr, op = self._op.attrs[name], self._op
        declared = [each for each in (attr.default, *attr.others) if isinstance(each, int)]
        if value in declared:
            return True
        sizes = (size.lstrip("*") for tensor in op.parsed.tensors for size in tensor.sizes or ())
        about_dims = (text for text in op.where if not parse(text).names.isdisjoint(self._dims))
        is_size = any(name in parse(text).names for text in (*sizes, *about_dims))
        is_listed = ":" in self._kernel.op and attr.others  # By a user, who may mean no more.
        return is_size and 0 < value <= (max(declared) if is_listed else LARGEST_SIZE)


def _together(definitions: Sequence[Sequence[Comparison]]) -> Iterator[tuple[Comparison, ...]]:
    """Two or three comparisons that lie close together, and are about different things."""
    for comparisons in definitions:
        windows = [comparisons[at : at + NEIGHBOURS + 1] for at in range(len(comparisons))]
        clauses = [
            *(window[:2] for window in windows),
            *(window[:3] for window in windows),
            *([first, other] for first, *later in windows for other in later[1:]),
        ]
        for clause in dict.fromkeys(map(tuple, clauses)):
            if len(clause) > 1 and all(a.subject != b.subject for a, b in combinations(clause, 2)):
                yield clause
