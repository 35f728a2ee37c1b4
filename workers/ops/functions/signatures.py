"""Writes a function's signature, from the shapes that its tensors were seen to have."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import combinations_with_replacement, count

from workers.model.case import Scalar, Shape
from workers.model.function import FunctionSpec
from workers.ops.functions.dims import Dim
from workers.ops.functions.reference import new_name
from workers.ops.signature import Geometry, ShapeError, Signature, Sizes

FIRST_INPUT_DIMS = ("k", "m", "h", "b")
"""From its last axis backward."""
OTHER_DIMS = "npdqrstuvwefgijl"


def name_dims(dims: Sequence[Dim], are_named: bool, taken: Collection[str]) -> list[str]:
    names: list[str] = []
    first = next((variable for dim in dims for variable in dim.members), "").partition(".")[0]
    for dim in dims:
        variable = min(dim.members, key=dim.members.__getitem__)
        wanted = [variable if dim.members[variable][0] == 1 else f"{variable}_part"]
        if not are_named:
            usual = (
                n for at, n in enumerate(FIRST_INPUT_DIMS, 1) if f"{first}.-{at}" in dim.members
            )
            wanted = [*usual, *OTHER_DIMS, "dim"]
        free = next((name for name in wanted if name not in (*taken, *names)), wanted[-1])
        names.append(new_name(free, (*taken, *names)))
    return names


def linear(factor: int, term: str, offset: int) -> str:
    return f"{factor}*" * (factor != 1) + term + f"{offset:+}" * (offset != 0)


class SizeFitter:
    """Finds an expression of the dims for a size, or else names it as a derived size."""

    def __init__(
        self, names: Sequence[str], shapes: Sequence[Sizes], taken: Collection[str]
    ) -> None:
        columns = dict(zip(names, zip(*shapes, strict=True), strict=True))
        self._terms: dict[str, Sequence[int]] = dict(columns)
        for (a, first), (b, second) in combinations_with_replacement(columns.items(), 2):
            self._terms[f"{a}*{b}"] = list(map(int.__mul__, first, second))
            self._terms[f"({a}+{b})"] = list(map(int.__add__, first, second))
        self._unused: Iterator[str] = (new_name(f"s{n}", (*taken, *names)) for n in count(1))
        self._empty = {row for row, sizes in enumerate(shapes) if 0 in sizes}
        self.misfits: set[int] = set()
        """The empty shapes to which an expression does not apply, as `k-1` to k = 0."""
        self.derived: dict[Sizes, str] = {}
        """The name of each series of sizes that no expression fits."""

    def text(self, series: Sizes) -> str:
        if len(set(series)) == 1:
            return str(series[0])
        for term, values in self._terms.items():
            low, *_, high = (
                sorted(set(range(len(values))) - self._empty, key=values.__getitem__) * 2
            )
            factor = (series[high] - series[low]) // (values[high] - values[low] or 1)
            offset = series[low] - factor * values[low]
            misfits = {row for row, v in enumerate(values) if series[row] != factor * v + offset}
            if factor and misfits <= self._empty:
                self.misfits |= misfits
                return linear(factor, term.strip("()") if factor == 1 else term, offset)
        if series not in self.derived:
            self.derived[series] = next(self._unused)
        return self.derived[series]


class FunctionSignature(Signature):
    """Derived sizes come from the plan, or for another shape from a call of the reference.

    Triage weighs hundreds of shapes by their dims alone, so that call is left to `measure`, and
    until then such a size counts as 1.
    """

    def __init__(self, spec: FunctionSpec, measure: Callable[[Sizes], Mapping[str, Sizes]]) -> None:
        super().__init__(spec.signature, (*spec.attrs, *spec.derived), spec.dims)
        self.dims = spec.dims
        self._derived, self._measure = spec.derived, measure
        self._known: dict[Sizes, Sizes | None] = {each.sizes: each.derived for each in spec.shapes}

    def geometry(self, shape: Shape, attrs: Mapping[str, Scalar]) -> Geometry:
        if (values := self._known.get(shape.sizes, (1,) * len(self._derived))) is None:
            raise ShapeError("the reference refuses this shape")
        return super().geometry(shape, {**attrs, **dict(zip(self._derived, values, strict=True))})

    def measure(self, sizes: Sizes) -> None:
        if self._derived and len(sizes) == len(self.dims) and sizes not in self._known:
            self._known[sizes] = self._measured(sizes)

    def _measured(self, sizes: Sizes) -> Sizes | None:
        shapes = self._measure(sizes)
        found = {
            text: size
            for tensor in self.tensors
            for text, size in zip(tensor.sizes or (), shapes.get(tensor.name, ()), strict=False)
        }
        is_whole = found.keys() >= set(self._derived)
        return tuple(found[name] for name in self._derived) if is_whole else None
