"""The cases that every op gets beyond its edge shapes, from standard effort on.

They are derived from the signature and from one shape that is known to be valid, so an op with
shapes of its own gets them too. They come after all others, whose indices they leave alone.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations, islice, product

from workers.cases.additions import Additions
from workers.cases.edge_shapes import edge_shapes
from workers.cases.fitting import Attrs
from workers.cases.from_source import SourceCases
from workers.cases.further_values import FurtherValues
from workers.cases.layouts import MOST_FAR_PARTS
from workers.cases.plan import HEAVY_WORK, CaseGroup, GroupPlanner, estimate_work
from workers.cases.resizing import LIGHT_COST
from workers.model.case import GRID_LIMIT, Shape

PROBES_CONSIDERED = 64
PAST_GRID_LIMIT = 66_003
MOST_FOR_LONG = 2**22
MOST_FOR_LONG_BLOCKS = 2**23 + 2**20
"""For a kernel or a user's op that needs whole blocks: a long dim beside one of 128."""
PAIR, LARGE_PAIR = (259, 261), (1_027, 1_029)
"""Two sizes whose product is past 16 bits, and past 20."""
LARGE_PAIRS = 3
"""At standard effort, in a kernel's first dtype. Its other dtypes get one."""
MOST_PAIRS = 28
LONG_ROW = 40_009
MODEL_SIZES = (128, 64, 256, 32, 8, 16, 1024, 4096, 512, 96, 80, 160, 384, 768, 2048, 8192)
"""Numbers of heads, experts and channels, the most common first."""
MODEL_COUNTS = (64, 300)
"""For an attr that is the size of an axis, as `top` is."""
MOST_WITH_ATTRS = {"standard": 64, "thorough": 4096}
COSTLY_PAIRS, COSTLY_WITH_ATTRS = 3, 12
"""The limits for a costly op at standard effort. Its large cases are thin, and mostly forward."""
MOST_ATTR_PAIRS = 12
MOST_FOR_ATTRS = 2**15
FAR_SIZE = 19
"""Along so many rows, an offset gets past 2³² while the stride, even in bytes, stays below 2³¹."""


def further_groups(planner: GroupPlanner, planned: Sequence[CaseGroup]) -> list[CaseGroup]:
    if planner.axes.shapes is not None:
        return list(_for_named_shapes(planner, planned))
    if not (probe := _find_probe(planner, planned)):
        return []
    plan, values = Additions(planner, planned, probe), FurtherValues(planner)
    plan.add(probe.shape, values.all)
    if not _is_sparing(planner):
        FurtherShapes(plan, values).add_all()
    return plan.groups


def _is_sparing(planner: GroupPlanner) -> bool:
    """Whether each new shape or stride would cost a compilation, and is left out."""
    return planner.effort != "thorough" and planner.backend.compiles_per_shape(planner.variant.mode)


def _takes_far(planner: GroupPlanner) -> bool:
    has_layout = planner.strided and "far" in planner.backend.layouts
    return has_layout and not planner.axes.layouts and not _is_sparing(planner)


def _for_named_shapes(planner: GroupPlanner, planned: Sequence[CaseGroup]) -> Iterator[CaseGroup]:
    """What each gets depends on it alone, and a million of them share a few lists."""
    op, axes = planner.op, planner.axes
    if op.parsed.form == "elementwise" or (axes.inputs and not _takes_far(planner)):
        return
    values = FurtherValues(planner)
    light = [] if axes.inputs else planner.data_for(values.all)
    heavy = [] if axes.inputs else planner.data_for(values.for_long_rows)
    far = planner.data_for(planner.usual, ["far"]) if _takes_far(planner) else []
    with_far = light + far
    for group in planned:
        shape, attrs = group.shape, group.attrs
        others = (name for name in op.attrs if name not in axes.attrs and name not in shape.attrs)
        if 0 in shape.sizes or any(attrs[name] != op.default_attrs[name] for name in others):
            continue
        data = with_far if max(shape.sizes, default=0) <= MOST_FAR_PARTS else light
        if data := heavy if estimate_work(op, shape, attrs) > HEAVY_WORK else data:
            yield CaseGroup(shape, attrs, data, is_given=True)


def _find_probe(planner: GroupPlanner, planned: Sequence[CaseGroup]) -> CaseGroup | None:
    """The first light shape that has several rows and columns, or else the first that is light."""
    fitter, light = planner.fitter, []
    most = MOST_FOR_LONG if planner.op.spec else LIGHT_COST
    for group in planned[:PROBES_CONSIDERED]:
        shape, attrs = group.shape, group.attrs
        is_plain = shape.operands is None and all(shape.sizes) and fitter.accepts(shape, attrs)
        if is_plain and fitter.work(shape, attrs) <= most:
            if min(shape.sizes, default=0) > 1:
                return group
            light.append(group)
    return light[0] if light else None


class FurtherShapes:
    def __init__(self, plan: Additions, values: FurtherValues) -> None:
        self._plan, self._planner, self._values = plan, (planner := plan.planner), values
        self._op, self._kernel, self._dims = planner.op, planner.kernel, planner.op.parsed.dims
        self._add, self._shape, self._usual = plan.add, plan.resizer.shape, planner.usual
        self._is_standard = planner.effort == "standard"
        self._is_frugal = self._is_standard and self._op.is_costly
        self._others = 1 if self._is_frugal else 2
        """The size of the other dims in a large case."""
        self._is_elementwise = self._op.parsed.form == "elementwise"

    def add_all(self) -> None:
        for tiled in () if self._op.spec else edge_shapes(self._op, "quick").tiled:
            self._add(tiled, self._values.slices)
        for shape in self._far_shapes() if _takes_far(self._planner) else ():
            self._add(shape, self._usual, layout="far", most=LIGHT_COST)
        source = SourceCases(self._plan)
        source.add_sizes(self._values.for_paths)
        if self._is_elementwise:
            return
        self._add_attrs()
        # A row that outgrows a kernel's scratch takes another path, with faults of its own.
        longest = max(source.largest_size(LIGHT_COST // 2) * 5 // 4, LONG_ROW)
        for dim, size in product(self._row_dims(), dict.fromkeys((LONG_ROW, longest))):
            shape, profiles = self._shape({dim: size}, {}, self._others), self._values.for_long_rows
            self._add(shape, profiles, most=2 * LIGHT_COST, only_forward=self._is_standard)
        if not self._op.spec:  # A function's large shapes were found by running it.
            self._add_long_dims()
            self._add_pairs()

    def _row_dims(self) -> list[str]:
        """The dims along which the op may work: those of the first input's last axis."""
        if self._op.parsed.form != "dims":
            return list(self._dims[1:2])
        words = re.findall(r"\w+", "".join((self._op.parsed.tensors[0].sizes or ())[-1:]))
        return [dim for dim in self._dims if dim in words]

    def _add_attrs(self) -> None:
        """Kernels have paths for the settings of real models, such as 8 of 128 experts."""
        usual, choices = self._usual, self._planner.other_attrs
        pairs = (a | b for a, b in combinations(choices, 2) if a.keys() != b.keys())
        for choice in islice(pairs, MOST_ATTR_PAIRS):
            self._add(self._plan.probe.shape, usual, choice)
        for choice, dim in product(self._counts(), self._row_dims()):
            for size in (MODEL_COUNTS[-1] + 31, LONG_ROW):
                shape = self._shape({dim: size}, choice, 2)
                self._add(shape, usual + self._values.for_long_rows[:1], choice, most=LIGHT_COST)
        # The first dim is usually a batch, on which kernels dispatch least.
        wanted = product(MODEL_SIZES, self._dims[1:] or self._dims, choices)
        count = COSTLY_WITH_ATTRS if self._is_frugal else MOST_WITH_ATTRS[self._planner.effort]
        for size, dim, choice in islice(wanted, count):
            self._add(self._shape({dim: size}, choice), usual, choice, most=MOST_FOR_ATTRS)

    def _counts(self) -> Iterator[Attrs]:
        """Only for the catalogue: a user's op lists the values that it is meant for."""
        sizes = {size for tensor in self._op.parsed.outputs for size in tensor.sizes or ()}
        for name in self._op.attrs if ":" not in self._kernel.op else ():
            if name in sizes and name not in self._kernel.axes.attrs:
                for count in MODEL_COUNTS:
                    yield {name: count}

    def _add_long_dims(self) -> None:
        has_blocks = self._kernel.where or ":" in self._kernel.op
        most = MOST_FOR_LONG_BLOCKS if has_blocks else MOST_FOR_LONG
        for dim in self._dims:
            # Thorough effort has other long shapes, and must not lose this one.
            sizes = [size for size in self._plan.sizes[dim] if size > GRID_LIMIT]
            if not sizes or self._planner.effort == "thorough":
                shape = self._shape({dim: PAST_GRID_LIMIT}, {}, self._others)
                is_forward = self._is_frugal and dim != self._dims[0]
                self._add(shape, self._usual, most=most, only_forward=is_forward)

    def _add_pairs(self) -> None:
        """The largest are forward only, since each costs as much as a hundred other cases."""
        usual, is_standard, large = self._usual, self._is_standard, MOST_PAIRS
        if self._is_frugal:
            for pair in self._pairs()[:COSTLY_PAIRS]:
                shape = self._shape(dict(zip(pair, PAIR, strict=True)), {}, 1)
                self._add(shape, usual, most=LIGHT_COST, only_forward=True)
            return
        if is_standard:
            is_first = self._planner.variant.dtype == self._kernel.variants[0].dtype
            large = LARGE_PAIRS if is_first and self._op.parsed.form == "dims" else 1
        for pair in self._pairs()[:MOST_PAIRS]:
            shape = self._shape(dict(zip(pair, PAIR, strict=True)), {}, 2)
            self._add(shape, usual, most=4 * LIGHT_COST)
            shape = self._shape(dict(zip(pair, LARGE_PAIR, strict=True)), {}, 2) if large else None
            large -= bool(self._add(shape, usual, most=2**21, only_forward=is_standard))

    def _pairs(self) -> list[tuple[str, ...]]:
        """All pairs of dims: that of the first input's last two axes, and then the later dims."""
        pairs: list[tuple[str, ...]] = list(combinations(self._dims, 2))
        if self._op.parsed.form != "dims":
            return pairs
        last = (self._op.parsed.tensors[0].sizes or ())[-2:]
        pairs.reverse()
        return sorted(pairs, key=lambda pair: {*pair} != {*last})

    def _far_shapes(self) -> Iterator[Shape | None]:
        """The `far` layout spreads a tensor's longest axis, so each dim is the longest in turn.

        With two rows the stride itself is past 2³², if the kernel takes it in 64 bits.
        """
        if self._is_elementwise:
            yield from map(Shape, ((FAR_SIZE, 5), (3, FAR_SIZE), (2, 2)))
        else:
            yield from map(self._longest_along, self._dims)
            yield self._shape({}, {}, 2)

    def _longest_along(self, dim: str) -> Shape | None:
        shape = self._shape({dim: FAR_SIZE}, {})
        if shape and (longest := max(shape.sizes)) > FAR_SIZE:  # As under `k % 64 == 0`.
            return self._shape({dim: longest + 1}, {}) or shape
        return shape
