"""The grid of ops, in the most detailed form that the screen has room for.

A layout depends on the plan and the room, never on results, so that each row stays in its place.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

from rich.cells import cell_len
from rich.segment import Segment

from orchestrator.events import Target
from orchestrator.reports.dashboard.drawing import (
    INDENT,
    RUNNING,
    SHORT_DTYPES,
    Glyphs,
    Line,
    fit,
    rounded,
    span,
)
from orchestrator.reports.dashboard.progress import OWN_FAMILY, TOTAL, Progress, Row, Table, Tile
from orchestrator.reports.statuses import STATUS_STYLES
from orchestrator.reports.tally import NO_DEVICE
from orchestrator.reports.text import counted

NARROW_TILE, SPACED_TILE, WIDE_TILE = 6, 8, 13
BAR_COLUMNS = 5
LONGEST_FAMILY, LONGEST_NAME = 18, 44
SHORT_FAMILY, SHORT_NAME = 11, 18
"""What labels may be cut to, before the grid takes a less detailed form."""
OP_LIST_COLUMNS = 16
"""The least room in which a family's row names its ops."""
OP_COUNT_FROM = 32
"""The room from which that list starts with a count of the finished ops."""


class Layout(NamedTuple):
    table: Table
    blocks: list[list[Row]]
    """The rows, in blocks that stand side by side."""
    family: int
    name: int
    tiles: dict[str, int]
    op_list: int
    """With the three above, the width of each part of a row. A part of width 0 is left out."""
    remark: str = ""

    @property
    def has_heading(self) -> bool:
        return TOTAL not in self.tiles

    @property
    def height(self) -> int:
        return 1 + self.has_heading + len(self.blocks[0])


def _arrange(table: Table, width: int, height: int) -> Layout | None:
    """Lays a table out in as few blocks as the height allows, if those fit the width."""
    depth = height - 1 - (TOTAL not in table.columns)
    if depth < 1 or not table.rows:
        return None
    rows = sorted(table.rows, key=lambda row: (row.family != OWN_FAMILY, row.family))
    count = ceil(len(rows) / depth)
    order = {name: at for at, name in enumerate(SHORT_DTYPES.values())}
    columns = sorted(table.columns, key=lambda column: order.get(column, 0))
    tiles = {column: max(cell_len(column) + 1, NARROW_TILE) for column in columns}
    family = min(max(cell_len(row.family) for row in rows), LONGEST_FAMILY)
    name = min(max(cell_len(row.name) for row in rows), LONGEST_NAME)
    room = width // count - len(INDENT) - sum(tiles.values()) - bool(name) - 1
    family = min(family, max(room - name, SHORT_FAMILY))
    if name and family + name > room and rows[0].family == rows[-1].family:
        family = 0
    # The end of a long name tells the slots of a kernel apart, so little of it is cut.
    name = min(name, max(room - family, SHORT_NAME, name * 3 // 4))
    if (spare := room - family - name) < 0:
        return None
    for columns_each, kept in ((SPACED_TILE, 0), (WIDE_TILE, 0 if name else OP_COUNT_FROM)):
        wider = {column: max(narrow, columns_each) for column, narrow in tiles.items()}
        if (left := spare + sum(tiles.values()) - sum(wider.values())) >= kept:
            tiles, spare = wider, left
    depth = ceil(len(rows) / count)
    blocks = [rows[start : start + depth] for start in range(0, len(rows), depth)]
    op_list = spare if not name and spare >= OP_LIST_COLUMNS else 0
    return Layout(table, blocks, family, name, tiles, op_list)


class Grid:
    def __init__(self, glyphs: Glyphs, progress: Progress) -> None:
        self._glyphs, self._progress = glyphs, progress
        self._layouts: dict[tuple[int, int], Layout | None] = {}
        self._revision = 0

    def layout(self, width: int, height: int) -> Layout | None:
        """The most detailed form that fits, if any does."""
        progress = self._progress
        if self._revision != progress.revision:
            self._layouts, self._revision = {}, progress.revision
        if (width, height) not in self._layouts:
            tables = [progress.kernels, progress.ops, progress.families, progress.family_totals]
            if len(progress.slots.rows) > len(progress.kernels.rows):
                tables.insert(0, progress.slots)
            found = next(filter(None, (_arrange(table, width, height) for table in tables)), None)
            self._layouts[width, height] = found and found._replace(remark=self._remark())
        return self._layouts[width, height]

    def _remark(self) -> str:
        """The size of the run, and each back end that does not run on its own hardware."""
        progress = self._progress
        notes: dict[str, dict[str, None]] = defaultdict(dict)
        for target in progress.targets.values():
            if target.cases and (note := target.note if target.slot else NO_DEVICE):
                notes[note][target.backend] = None
        ops, kernels = len(progress.ops.rows), len(progress.kernels.rows)
        size = f"{counted(kernels, 'kernel')} of {counted(ops, 'op')}"
        return "; ".join([size, *(f"{', '.join(names)}: {note}" for note, names in notes.items())])

    def draw(self, layout: Layout, running: Sequence[Target], width: int) -> list[Line]:
        blocks = [list(self._block(layout, rows, running)) for rows in layout.blocks]
        title = self._glyphs.rule("Ops", layout.remark, width)
        return [title, *self._glyphs.beside(blocks, width // len(blocks))]

    def _block(self, layout: Layout, rows: list[Row], running: Sequence[Target]) -> Iterator[Line]:
        glyphs, table = self._glyphs, layout.table
        busy = {(table.row(target), table.column(target)) for target in running}
        ops = self._ops_by_family(running) if layout.op_list else {}
        if layout.has_heading:
            indent = " " * (layout.family + layout.name + bool(layout.name) + 1)
            heading = "".join(map(glyphs.text, layout.tiles, layout.tiles.values()))
            yield [span(indent + heading + "ops done" * (layout.op_list >= OP_COUNT_FROM))]
        above = None
        for row in rows:
            tiles = table.rows[row]
            style = "none" if any(tile.done for tile in tiles.values()) else "dim"
            if any(tile.failing for tile in tiles.values()):
                style = "bold red"
            elif any((row, column) in busy for column in tiles):
                style = f"bold {RUNNING}"
            family = glyphs.text(row.family if row.family != above else "", layout.family)
            line = [span(f"{family} ", "dim" if layout.name else style)]
            if layout.name:
                line.append(span(glyphs.text(row.name, layout.name) + " ", style))
            for column, columns in layout.tiles.items():
                tile = tiles.get(column)
                drawn = self._tile(tile, columns, (row, column) in busy) if tile else []
                line += fit(drawn, columns)
            yield line + (self._op_list(ops[row.family], layout.op_list) if ops else [])
            above = row.family

    def _tile(self, tile: Tile, width: int, busy: bool) -> Line:
        glyphs, wide = self._glyphs, width >= WIDE_TILE
        if not tile.planned:
            return []
        if not tile.done and not busy:
            return [span(glyphs.waiting, "dim")]
        share = tile.done / tile.planned
        if tile.failing or tile.finished:
            mark, style = glyphs.mark(tile.status), STATUS_STYLES[tile.status].style
            if not tile.failing:
                return [span(mark, style), span(f" {tile.counts[tile.status]:,}" * wide, "dim")]
            words = f"{mark} {rounded(tile.failing)}"
        else:
            words = f"{glyphs.busy} "[: 1 + (width >= SPACED_TILE)] * busy + f"{int(share * 100)}%"
            style = RUNNING if busy else "none"
        if not wide or tile.finished:
            return [span(words, style)]
        return [span(words.ljust(NARROW_TILE), style), *glyphs.bar(share, BAR_COLUMNS, style)]

    def _ops_by_family(self, running: Sequence[Target]) -> dict[str, list[tuple[str, Tile, bool]]]:
        totals, families = self._progress.op_totals, defaultdict(list)
        busy = set(map(totals.row, running))
        for row, tiles in totals.rows.items():
            families[row.family].append((row.name, tiles[TOTAL], row in busy))
        return families

    def _op_list(self, ops: list[tuple[str, Tile, bool]], width: int) -> Line:
        """Names the ops that fail, then those that run, then those to come. Counts the others."""
        glyphs = self._glyphs
        failing: list[Segment] = []
        running, waiting = [], []
        for name, tile, busy in ops:
            if tile.failing:
                failing.append(span(f"{glyphs.mark(tile.status)} {glyphs.text(name)}", "bold red"))
            elif busy:
                running.append(span(f"{glyphs.busy} {glyphs.text(name)}", RUNNING))
            elif not tile.finished:
                waiting.append(span(glyphs.text(name), "dim"))
        if width < OP_COUNT_FROM:
            return glyphs.flow(failing + running, width - 1)[0]
        done = f"{sum(tile.finished for _, tile, _ in ops):>2}/{len(ops):<2}  "
        return [span(done, "dim"), *glyphs.flow(failing + running + waiting, width - len(done))[0]]
