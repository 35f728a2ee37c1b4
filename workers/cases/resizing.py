"""Makes shapes in which some dims have wanted sizes, and the others are as small as they may be."""

import math
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise

from workers.cases.fitting import Attrs, ShapeFitter
from workers.model.case import GRID_LIMIT, Shape
from workers.model.function import PlannedShape
from workers.ops.op import Op
from workers.ops.signature import ShapeError

Dims = dict[str, int]

LIGHT_COST = 2**18
"""Above this, the other dims are made smaller."""
OPERATIONS_PER_ELEMENT = 4
SLACK_OF_POWER = 0.3
LIKELY_SIZES = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256)


class Resizer:
    def __init__(self, op: Op, fitter: ShapeFitter, start: Shape, attrs: Attrs) -> None:
        """`start` is a shape that the op and the kernel accept with these attrs."""
        self.op, self._fitter, self.attrs = op, fitter, attrs
        self._start = op.parsed.geometry(start, attrs).dims
        self._bases: dict[int, Dims] = {}
        self._ranges = {dim: (1, op.longest.get(dim, math.inf)) for dim in op.parsed.dims}

    def cost(self, shape: Shape, attrs: Attrs) -> float:
        """Roughly what a case takes, in elements."""
        geometry = self._fitter.geometry(shape, attrs)
        assert geometry
        return max(geometry.largest, self.op.work(geometry, attrs) // OPERATIONS_PER_ELEMENT)

    def shape(self, wanted: Mapping[str, int], choice: Attrs, others: int = 3) -> Shape | None:
        """A shape whose dims are the wanted ones or a little more, if `where` allows one.

        `choice` has the attrs that differ. The other dims are near `others` if that is cheap.
        """
        for dim, size in wanted.items():
            if not self._ranges[dim][0] <= size <= self._ranges[dim][1]:
                return None
        attrs = self.attrs | choice
        first = self._fitted(self._base(others), wanted, attrs)
        first = first or self._fitted(self._start, wanted, attrs)
        if first and first[1] <= LIGHT_COST:
            return first[0]
        # A size of 1 often takes a path of its own, so it must save much.
        thin = self._fitted(self._base(1), wanted, attrs)
        chosen = first if first and not (thin and 2 * thin[1] <= first[1]) else thin
        return chosen[0] if chosen else None

    def _fitted(
        self, base: Dims, wanted: Mapping[str, int], attrs: Attrs
    ) -> tuple[Shape, float] | None:
        with suppress(ShapeError):
            shape = self._shape_of(base | dict(wanted), attrs)
            attrs, dims = attrs | shape.attrs, self.op.parsed.dims[: len(shape.sizes)]
            kept = [at for at, dim in enumerate(dims) if dim in wanted]
            if fitted := self._fitter.fit(shape, attrs, kept):
                return fitted, self.cost(fitted, attrs)
        return None

    def _base(self, size: int) -> Dims:
        if size not in self._bases:
            self._bases[size] = self._lowered(size)
        return self._bases[size]

    def _lowered(self, least: int) -> Dims:
        dims = self._start
        for dim in self.op.parsed.dims * 2:  # One dim may hold up another.
            smaller = (dims | {dim: size} for size in LIKELY_SIZES if least <= size < dims[dim])
            dims = next(filter(self._accepts, smaller), dims)
        return dims

    def _accepts(self, dims: Dims) -> bool:
        with suppress(ShapeError):
            shape = self._shape_of(dims, self.attrs)
            attrs = self.attrs | shape.attrs
            if geometry := self._fitter.geometry(shape, attrs):
                is_filled = all(map(all, geometry.shapes.values()))
                return is_filled and self._fitter.accepts(shape, attrs)
        return False

    def _shape_of(self, dims: Dims, attrs: Attrs) -> Shape:
        shape = self.op.parsed.shape_from_dims(dims, attrs)
        if self.op.parsed.form == "axis" and shape.sizes[2] == 1:  # Kernels have a path for it.
            return Shape(shape.sizes[:2], attrs={"axis": -1})
        return shape


class FunctionResizer(Resizer):
    """For a function, of which only the shapes that it was run on are known."""

    def __init__(self, op: Op, fitter: ShapeFitter, start: Shape, attrs: Attrs) -> None:
        super().__init__(op, fitter, start, attrs)
        assert op.spec
        self._known = [each for each in op.spec.shapes if 0 not in each.sizes]
        self._overhead = min(each.work for each in self._known)
        self._powers = [_power(self._known, at) for at in range(len(op.dims))]
        for at, dim in enumerate(op.dims):
            sizes = [each.sizes[at] for each in self._known]
            self._ranges[dim] = min(sizes), math.inf if max(sizes) > GRID_LIMIT else max(sizes)

    def cost(self, shape: Shape, attrs: Attrs) -> float:
        """The least that follows from a known shape, if the work grows as fast as it may."""

        def scaled(known: PlannedShape) -> float:
            triples = zip(shape.sizes, known.sizes, self._powers, strict=True)
            growth = math.prod((new / old) ** power for new, old, power in triples if new > old)
            return max(known.work - self._overhead, known.peak * OPERATIONS_PER_ELEMENT) * growth

        return min(map(scaled, self._known)) / OPERATIONS_PER_ELEMENT

    def _lowered(self, least: int) -> Dims:
        roomy = [each for each in self._known if min(each.sizes, default=1) >= min(least, 2)]
        smallest = min(roomy or self._known, key=lambda each: (each.work, each.sizes))
        return dict(zip(self.op.dims, smallest.sizes, strict=True))


def _power(known: list[PlannedShape], at: int) -> int:
    """The power of one dim with which the work was seen to grow."""
    ordered = sorted((s.sizes[:at] + s.sizes[at + 1 :], s.sizes[at], s.work) for s in known)
    powers = (
        math.log(more / work, larger / size)
        for (rest, size, work), (other, larger, more) in pairwise(ordered)
        if rest == other and larger > 1.5 * size
    )
    return max(math.ceil(max(powers, default=2) - SLACK_OF_POWER), 1)


def resizer_for(op: Op, fitter: ShapeFitter, start: Shape, attrs: Attrs) -> Resizer:
    return (FunctionResizer if op.spec else Resizer)(op, fitter, start, attrs)
