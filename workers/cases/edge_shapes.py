"""The shapes that a kernel is tried on when its suite names none, for each form of signature."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations

from workers.model.case import Effort, Shape
from workers.ops.op import Op

AROUND_TILES = tuple(sorted({2**j + d for j in range(1, 13) for d in (-1, 0, 1)}))
BETWEEN_TILES = (6, 12, 20, 24, 40, 48, 96, 100, 200, 300, 384, 777, 1500, 3000)
"""For a kernel that dispatches on a range of sizes with none next to a power of two."""
QUICK_SIZES = (1, 2, 3, 8, 17, 31, 65, 257, 1025)
LONG_SIZES = (8_195, 32_771, 100_003)
"""Past a fixed scratch array, a signed 16-bit index, and an unsigned one or a grid's limit."""
LONG_ON_TILE = 20_480
"""For a path that takes only long axes of whole tiles."""
THOROUGH_LONG_SIZES = (2**18 + 1, 2**20 + 3)
PAST_FLOAT32_INDEX = 2**24 + 3
PAST_INT32_INDEX = 2**31 + 5


@dataclass
class EdgeShapes:
    """An op's shapes, grouped by what `plan.py` crosses them with."""

    edges: list[Shape] = field(default_factory=list)
    """Sizes at which loops and tiles end. Each gets a few profiles."""
    probes: list[Shape] = field(default_factory=list)
    """Sizes that hold every kind of value in a vector body and a tail. Each gets all profiles."""
    long: list[Shape] = field(default_factory=list)
    """Thin, with one long axis. Each gets the profiles that show a lost term."""
    huge: list[Shape] = field(default_factory=list)
    """Shapes that are exempt from the limit on work. Each gets one profile."""
    strided: list[Shape] = field(default_factory=list)
    """Each gets all layouts. One fits the tile, where a vector path may assume alignment."""
    essential: list[Shape] = field(default_factory=list)
    """The few edges that are kept where each shape costs a compilation."""
    tiled: list[Shape] = field(default_factory=list)
    """Whole tiles only, for which a kernel may have a path of its own. Each gets all profiles."""


def edge_shapes(op: Op, effort: Effort) -> EdgeShapes:
    if op.shapes is not None:
        own = list(op.shapes)
        return EdgeShapes(probes=own, strided=own[:: max(len(own) // 4, 1)])
    sizes = QUICK_SIZES if effort == "quick" else tuple(sorted(AROUND_TILES + BETWEEN_TILES))
    long: tuple[int, ...] = LONG_SIZES[-1:] if effort == "quick" else LONG_SIZES
    long += THOROUGH_LONG_SIZES if effort == "thorough" else ()
    form = op.parsed.form
    if form == "elementwise":
        return _elementwise(sizes, long, effort)
    if form == "dims":
        return _dims(len(op.parsed.dims), sizes, long, effort)
    shapes = _rows(sizes, long, effort)
    if form == "axis":
        _add_inner_axes(shapes, sizes, long)
    return shapes


def _plain(*sizes: tuple[int, ...]) -> list[Shape]:
    return [Shape(each) for each in sizes]


def _along(axis: int, *sizes: tuple[int, ...]) -> list[Shape]:
    return [Shape(each, attrs={"axis": axis}) for each in sizes]


def _elementwise(sizes: tuple[int, ...], long: tuple[int, ...], effort: Effort) -> EdgeShapes:
    return EdgeShapes(
        edges=_plain((0,), *((n,) for n in sizes), (), (3, 0), (3, 5), (2, 3, 7), (LONG_ON_TILE,)),
        probes=_plain((61,), (8_191,)),
        long=_plain(*((n,) for n in long)),
        huge=_plain((PAST_FLOAT32_INDEX,), (PAST_INT32_INDEX,)) if effort == "thorough" else [],
        strided=_plain((37,), (5, 7), (33, 18), (3, 4, 5), (4, 64)),
        essential=_plain((0,), (1,)),
        tiled=_plain((1_024,)),
    )


def _rows(sizes: tuple[int, ...], long: tuple[int, ...], effort: Effort) -> EdgeShapes:
    return EdgeShapes(
        edges=_plain(
            *((0, 5), (3, 0), (1, 1), (1, 70), (7,), (2, 3, 5), (2, 1, 3, 9)),
            *((3, k) for k in sizes),
            *((m, 5) for m in sizes if m <= 257 or m % 512 == 1),
            *((17, 129), (33, 65), (130, 70), (32, 64), (8, 1024), (67, 1), (2, LONG_ON_TILE)),
        ),
        probes=_plain((48, 37), (40, 3), (24, 300)),
        long=_plain(*((2, k) for k in long), *((m, 2) for m in long)),
        huge=_plain((2049, 4099), (1, PAST_FLOAT32_INDEX)) if effort == "thorough" else [],
        strided=_plain((5, 7), (33, 18), (3, 4, 5), (4, 64)),
        essential=_plain((0, 5), (3, 0), (3, 1)),
        tiled=_plain((16, 128)),
    )


def _add_inner_axes(shapes: EdgeShapes, sizes: tuple[int, ...], long: tuple[int, ...]) -> None:
    short = [size for size in sizes if size <= 257 and size not in BETWEEN_TILES]
    shapes.edges += _along(1, (0, 3, 2), (2, 0, 3), (2, 3, 0), (17, 9, 33), (3, 35, 67))
    shapes.edges += _along(1, *((2, k, 3) for k in short), *((2, 5, n) for n in short))
    shapes.edges += _along(0, (5, 3), (70, 33), (3, 4, 5)) + _along(2, (2, 3, 5, 4))
    shapes.edges += _along(-2, (3, 6, 5))
    shapes.probes += _along(1, (3, 21, 13))
    shapes.tiled += _along(1, (2, 16, 64))
    shapes.long += _along(0, *((k, 2) for k in long[::2]), (2, LONG_SIZES[-1]))
    shapes.strided += _along(1, (3, 7, 5)) + _along(0, (18, 5))


def _dims(count: int, sizes: tuple[int, ...], long: tuple[int, ...], effort: Effort) -> EdgeShapes:
    def cycled(*pattern: int) -> tuple[int, ...]:
        return tuple(pattern[i % len(pattern)] for i in range(count))

    def varied(base: tuple[int, ...], values: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        for position in range(count):
            yield from ((*base[:position], value, *base[position + 1 :]) for value in values)

    small = cycled(3, 5, 2, 4)
    steps = tuple(size for size in sizes if size <= 129 or size in (200, 256, 257, 513, 1025))
    corners = [
        tuple(131 + 2 * i if i in pair else size for i, size in enumerate(small))
        for pair in combinations(range(count), 2)
    ]
    off_tile = [
        cycled(9, 7, 5, 3),
        cycled(17, 33, 19, 3),
        cycled(35, 67, 37, 2),
        cycled(67, 65, 69),
    ]
    # Several cache blocks along one dim, while the others still fill a register tile.
    blocked = [*varied(cycled(7, 6, 5, 2), (4_099,)), *varied(cycled(19, 18, 35, 2), (521,))]
    blocked += [cycled(131, 67, 133, 1), cycled(128, 64, 128, 1)] if effort != "quick" else []
    # Past a block along every dim at once, which is too much work for more than one profile.
    huge = [cycled(67, 259, 69, 1)] if effort != "quick" else []
    huge += [cycled(259, 515, 261, 2)] if effort == "thorough" else []
    on_tile = [cycled(size) for size in (1, 2, 4, 8, 16, 32, 64)]
    return EdgeShapes(
        edges=_plain(*varied(small, (0, *steps)), *off_tile, *on_tile, *corners),
        probes=_plain(cycled(11, 37, 9, 3), cycled(7, 3, 5, 2)),
        long=_plain(*varied(cycled(2), long), *blocked),
        huge=_plain(*huge),
        strided=_plain(cycled(5, 7, 3, 2), cycled(18, 33, 9, 2), cycled(16, 32, 32, 2)),
        essential=_plain(*varied(small, (0,)), cycled(1)),
        tiled=_plain(cycled(32, 32, 32, 2)),
    )


def broadcast_shapes(op: Op) -> list[Shape]:
    """Shapes that broadcast each input of an elementwise op in turn, and then two at once."""
    names = [tensor.name for tensor in op.parsed.inputs]
    if op.parsed.form != "elementwise" or len(names) < 2:
        return []
    pairs = [((37,), (1,)), ((5, 19), (19,)), ((5, 19), (5, 1)), ((2, 3, 9), (3, 1)), ((4, 3), ())]
    shapes = [
        Shape(full, {name: small if name == chosen else full for name in names})
        for full, small in pairs
        for chosen in names
    ]
    crossed: dict[str, tuple[int, ...]] = {**dict.fromkeys(names, (1, 9)), names[0]: (7, 1)}
    return [*shapes, Shape((7, 9), crossed)]
