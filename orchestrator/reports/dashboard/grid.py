"""The op by dtype grid of each back end, in as much detail as the screen has room for."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain
from math import ceil
from typing import NamedTuple

from rich.segment import Segment

from orchestrator.events import Target
from orchestrator.reports.dashboard.drawing import RUNNING, Glyphs, Line, beside, fit, span
from orchestrator.reports.statuses import STATUS_STYLES, Counts, worst
from orchestrator.reports.tally import NO_DEVICE, grid_dtype, labelled
from orchestrator.reports.text import counted
from workers.model.dtypes import DTYPES
from workers.model.result import FAILING, Result, Status

GUTTER = 2
BAR_COLUMNS = 5
DTYPE_LABEL_COLUMNS = 7
MIN_TABLE_ROWS = 4
MAX_MOSAIC_ROWS = 6
SHORT_NAMES = {name: min(name, *dtype.aliases, key=len) for name, dtype in DTYPES.items()}

WIDEST_MOSAIC_TILE = 2


class Zoom(IntEnum):
    """How much detail a back end's section shows, from most to least."""

    BARS = 0
    """A row per op; each dtype has a bar and a count."""
    MARKS = 1
    """A row per op; each dtype has a mark under its name."""
    DENSE = 2
    """The same with the marks packed, and the dtypes named once in the title."""
    MOSAIC = 3
    """A row per dtype, and a column per op or per few ops."""
    STRIP = 4
    """One row for the whole back end."""


TILE_COLUMNS = {Zoom.BARS: BAR_COLUMNS + 8, Zoom.MARKS: 5, Zoom.DENSE: 1}
LONGEST_NAME = {Zoom.BARS: 28, Zoom.MARKS: 20, Zoom.DENSE: 13}


@dataclass(slots=True)
class Tile:
    """The progress of one op in one dtype."""

    planned: int = 0
    done: int = 0
    counts: Counts = field(default_factory=Counter)
    status: Status | None = None


@dataclass
class Section:
    """One back end's part of the grid."""

    title: str
    ops: dict[str, dict[str, Tile]] = field(default_factory=dict)
    dtypes: list[str] = field(default_factory=list)
    cases: int = 0
    has_device: bool = True

    @property
    def families(self) -> dict[str, list[str]]:
        """The dtypes in each mosaic row. If many, the float8 ones share a row, as do integers."""
        rows: dict[str, list[str]] = {}
        for dtype in self.dtypes:
            name = SHORT_NAMES[dtype]
            if len(self.dtypes) > MAX_MOSAIC_ROWS:
                found = DTYPES[dtype]
                name = "int" if found.kind != "float" else "f8" if found.size == 1 else name
            rows.setdefault(name, []).append(dtype)
        return rows

    def name_columns(self, zoom: Zoom) -> int:
        return min(max(map(len, self.ops)), LONGEST_NAME[zoom]) + 1

    def block_columns(self, zoom: Zoom) -> int:
        return GUTTER + self.name_columns(zoom) + len(self.dtypes) * TILE_COLUMNS[zoom]

    def table_rows(self, zoom: Zoom, width: int) -> int:
        blocks = max(width // self.block_columns(zoom), 1)
        return max(ceil(len(self.ops) / blocks), min(len(self.ops), MIN_TABLE_ROWS))

    def height(self, zoom: Zoom, width: int) -> float:
        if zoom == Zoom.STRIP:
            return 1
        if zoom == Zoom.MOSAIC:
            return 2 + len(self.families)
        if self.block_columns(zoom) > width:
            return float("inf")
        return self.table_rows(zoom, width) + (1 if zoom == Zoom.DENSE else 2)


class View(NamedTuple):
    zoom: Zoom
    bands: int = 1
    """The number of screen-wide bands that a mosaic is split into."""


def choose_views(sections: Sequence[Section], width: int, height: int) -> list[View]:
    """Starts every section as a strip, then gives each more detail in turn while that fits."""
    zooms = [Zoom.STRIP] * len(sections)
    spare: float = height - len(sections)
    running = [(number, section) for number, section in enumerate(sections) if section.has_device]
    for better in (Zoom.MOSAIC, Zoom.DENSE, Zoom.MARKS, Zoom.BARS):
        for number, section in running:
            cost = section.height(better, width) - section.height(zooms[number], width)
            named = section.height(Zoom.DENSE, width) <= section.height(Zoom.MOSAIC, width)
            if cost <= spare and not (better == Zoom.MOSAIC and named):
                zooms[number], spare = better, spare - cost
    views = []
    for section, zoom in zip(sections, zooms, strict=True):
        extra = 0
        if zoom == Zoom.MOSAIC:
            wanted = ceil(len(section.ops) / max(width - DTYPE_LABEL_COLUMNS, 1)) - 1
            extra = min(wanted, int(spare) // (1 + len(section.families)))
            spare -= extra * (1 + len(section.families))
        views.append(View(zoom, 1 + extra))
    return views


class Grid:
    def __init__(self, glyphs: Glyphs) -> None:
        self._glyphs = glyphs
        self._sections: dict[str, Section] = {}
        self._tiles: dict[int, Tile] = {}
        self._cases: Counter[int] = Counter()
        self._views: dict[tuple[int, int], list[View]] = {}

    def plan(self, targets: Iterable[Target]) -> None:
        self._views.clear()
        for target in targets:
            if target.cases == self._cases[target.number]:
                continue
            title = labelled(target.backend, target) + ("" if target.slot else f" ({NO_DEVICE})")
            section = self._sections.setdefault(title, Section(title, has_device=bool(target.slot)))
            dtype = grid_dtype(target)
            if dtype not in section.dtypes:
                section.dtypes = [name for name in DTYPES if name in (dtype, *section.dtypes)]
            tiles = section.ops.setdefault(target.op.rpartition(":")[2], {})
            tile = self._tiles[target.number] = tiles.setdefault(dtype, Tile())
            added = target.cases - self._cases[target.number]
            tile.planned, section.cases = tile.planned + added, section.cases + added
            self._cases[target.number] = target.cases

    def count(self, target: Target, results: list[Result]) -> None:
        if tile := self._tiles.get(target.number):
            tile.done += len(results)
            tile.counts.update([result.status for result in results])
            tile.status = worst(tile.counts)

    def draw(self, width: int, height: int) -> list[Line]:
        sections = [section for section in self._sections.values() if section.cases]
        sections.sort(key=lambda section: -section.cases)
        if (width, height) not in self._views:
            self._views[width, height] = choose_views(sections, width, height)
        lines: list[Line] = []
        for section, (zoom, bands) in zip(sections, self._views[width, height], strict=True):
            if zoom == Zoom.STRIP:
                lines.append(self._strip(section, width))
            elif zoom == Zoom.MOSAIC:
                lines += self._mosaic(section, width, bands)
            else:
                lines += self._table(section, zoom, width)
        if len(lines) > height > 0:
            hidden = counted(len(lines) - height + 1, "more back end")
            lines[height - 1 :] = [[span(f"  and {hidden}", "dim")]]
        return lines[: max(height, 0)]

    def _table(self, section: Section, zoom: Zoom, width: int) -> list[Line]:
        glyphs, name_columns = self._glyphs, section.name_columns(zoom)
        rows = []
        for op, tiles in section.ops.items():
            row = [span(" " * GUTTER + glyphs.text(op, name_columns - 1) + " ", _name_style(tiles))]
            for dtype in section.dtypes:
                row += self._tile(tiles.get(dtype), zoom)
            rows.append(row)
        names = [SHORT_NAMES[dtype] for dtype in section.dtypes]
        heading = "".join(name.ljust(TILE_COLUMNS[zoom]) for name in names)
        header = [[span(" " * (GUTTER + name_columns) + heading, "dim")]]
        remark = counted(len(section.ops), "op")
        if zoom == Zoom.DENSE:
            header, remark = [], f"{remark} x {' '.join(names)}"
        depth = section.table_rows(zoom, width)
        blocks = [header + rows[start : start + depth] for start in range(0, len(rows), depth)]
        title = glyphs.rule(section.title, remark, width)
        return [title, *beside(blocks, section.block_columns(zoom))]

    def _tile(self, tile: Tile | None, zoom: Zoom) -> Line:
        columns = TILE_COLUMNS[zoom]
        if tile is None or not tile.planned:
            return [span(" " * columns)]
        mark = self._mark([tile])
        if zoom != Zoom.BARS:
            return [mark._replace(text=mark.text.center(min(columns, 3)).ljust(columns))]
        status = _shown_status([tile])
        style = STATUS_STYLES[status].style if status else RUNNING
        share = tile.done / tile.planned
        if status:
            words = f"{mark.text} {_rounded(tile.counts[status])}"
        else:
            words = f"{int(share * 100)}%" if tile.done else ""
        return fit(
            [*self._glyphs.bar(share, BAR_COLUMNS, style), span(f" {words}", style)], columns
        )

    def _mosaic(self, section: Section, width: int, bands: int) -> list[Line]:
        ops = list(section.ops)
        lines = [
            self._glyphs.rule(section.title, f"{counted(len(ops), 'op')}, left to right", width)
        ]
        for band in _buckets(len(ops), bands):
            lines += self._band(section, ops[band], max(width - DTYPE_LABEL_COLUMNS, 1))
        return lines

    def _band(self, section: Section, ops: list[str], room: int) -> list[Line]:
        buckets = _buckets(len(ops), room)
        step = min(room // len(buckets), WIDEST_MOSAIC_TILE)
        axis = ""
        for column, bucket in enumerate(buckets):
            if len(axis) <= column * step <= room - len(ops[bucket.start]):
                axis = axis.ljust(column * step) + self._glyphs.text(ops[bucket.start]) + "  "
        lines = [[span(" " * DTYPE_LABEL_COLUMNS + axis, "dim")]]
        for family, dtypes in section.families.items():
            tiles = [[t for dtype, t in section.ops[op].items() if dtype in dtypes] for op in ops]
            marks = (self._mark(list(chain.from_iterable(tiles[b]))) for b in buckets)
            label = span(f"  {family}".ljust(DTYPE_LABEL_COLUMNS), "dim")
            lines.append([label, *(m._replace(text=m.text.ljust(step)) for m in marks)])
        return lines

    def _strip(self, section: Section, width: int) -> Line:
        label_columns = min(max(map(len, self._sections)), width // 3) + 1
        tiles = [tile for tiles in section.ops.values() for tile in tiles.values()]
        buckets = _buckets(len(tiles), max(width - GUTTER - label_columns, 1))
        label = span(" " * GUTTER + self._glyphs.text(section.title, label_columns), "bold")
        return [label, *(self._mark(tiles[bucket]) for bucket in buckets)]

    def _mark(self, tiles: Sequence[Tile]) -> Segment:
        if not tiles:
            return span(" ")
        if status := _shown_status(tiles):
            return span(self._glyphs.mark(status), STATUS_STYLES[status].style)
        done, planned = sum(tile.done for tile in tiles), sum(tile.planned for tile in tiles)
        if not done:
            return span(self._glyphs.waiting, "dim")
        return span(self._glyphs.level(done / planned), RUNNING)


def _shown_status(tiles: Sequence[Tile]) -> Status | None:
    """The tiles' worst status: at once if it is a failure, otherwise when all have finished."""
    statuses = {tile.status for tile in tiles}
    status = next((status for status in STATUS_STYLES if status in statuses), None)
    finished = all(tile.done >= tile.planned for tile in tiles)
    return status if finished or status in FAILING else None


def _name_style(tiles: dict[str, Tile]) -> str:
    if any(tile.status in FAILING for tile in tiles.values()):
        return "bold red"
    return "none" if any(tile.done for tile in tiles.values()) else "dim"


def _buckets(items: int, room: int) -> list[slice]:
    count = min(items, room)
    return [slice(items * n // count, items * (n + 1) // count) for n in range(count)]


def _rounded(count: int) -> str:
    if count < 10_000:
        return str(count)
    return f"{count // 1000}k" if count < 1_000_000 else f"{count // 1_000_000}M"
