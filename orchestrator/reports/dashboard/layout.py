"""How much detail each back end's part of the grid gets, on a screen of a given size."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from math import ceil
from typing import NamedTuple

from orchestrator.reports.statuses import Counts
from workers.model.dtypes import DTYPES
from workers.model.result import Status

GUTTER = 2
BAR_COLUMNS = 5
DTYPE_LABEL_COLUMNS = 7
MIN_TABLE_ROWS = 4
MAX_MOSAIC_ROWS = 6
SHORT_NAMES = {name: min(name, *dtype.aliases, key=len) for name, dtype in DTYPES.items()}


class Zoom(IntEnum):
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
    planned: int = 0
    done: int = 0
    counts: Counts = field(default_factory=Counter)
    status: Status | None = None


@dataclass
class Section:
    """One back end."""

    title: str
    ops: dict[str, dict[str, Tile]] = field(default_factory=dict)
    dtypes: list[str] = field(default_factory=list)
    cases: int = 0
    has_device: bool = True

    @property
    def families(self) -> dict[str, list[str]]:
        """The rows of its mosaic. With many dtypes, the float8 ones share one, as do integers."""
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
    """How often a mosaic runs across the screen."""


def choose_views(sections: Sequence[Section], width: int, height: int) -> list[View]:
    """Everything starts as a strip. Then back ends take turns to gain detail while it fits."""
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
