"""The page's grid: a row for each kernel and device model, and a column for each dtype."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from orchestrator.reports.changes import ChangeKind, RunDiff
from orchestrator.reports.statuses import Counts, in_words, worst
from orchestrator.reports.tally import ANY_SLOT, Cell, Tally, grid_dtype, singled_out
from orchestrator.reports.text import one_line
from workers.model.dtypes import DTYPES
from workers.model.result import Status

_SHOWN = (ChangeKind.BROKE, ChangeKind.NEW, ChangeKind.LOST, ChangeKind.FIXED)


@dataclass
class HtmlTile:
    counts: Counts = field(default_factory=Counter)
    bound_used: float | None = None
    closest: str = ""

    def add(self, cell: Cell) -> None:
        self.counts.update(cell.counts)
        if cell.bound_used is not None and cell.bound_used >= (self.bound_used or 0):
            self.bound_used, self.closest = cell.bound_used, one_line(cell.closest)

    @property
    def status(self) -> Status | None:
        return worst(self.counts)

    @property
    def words(self) -> str:
        return in_words(self.counts)


@dataclass
class Row:
    kernel: str
    backend: str
    model: str
    note: str | None
    changes: list[str]
    tiles: dict[str, HtmlTile] = field(default_factory=lambda: defaultdict(HtmlTile))
    whole: HtmlTile = field(default_factory=HtmlTile)
    only_here: bool = False
    """It fails on this model, and passes on another."""


@dataclass
class HtmlGrid:
    dtypes: list[str]
    rows: list[Row]


def build_grid(tally: Tally, comparison: RunDiff | None) -> HtmlGrid:
    changes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for change in comparison.of_kind(*_SHOWN) if comparison else ():
        changes[change.kernel, change.model].append(change.kind.value)
    every: list[Row] = []
    for kernel, cells in tally.kernels.items():
        rows: dict[str, Row] = {}
        only = singled_out(cells)
        for cell in cells:
            target, model = cell.target, cell.model
            if model not in rows:
                names = one_line(kernel), one_line(target.backend), one_line(model)
                changed = changes[kernel, model] or changes[kernel, ANY_SLOT]
                rows[model] = Row(*names, target.note, changed, only_here=model in only)
            rows[model].tiles[grid_dtype(target)].add(cell)
            rows[model].whole.add(cell)
        every += rows.values()
    return HtmlGrid([dtype for dtype in DTYPES if any(dtype in row.tiles for row in every)], every)
