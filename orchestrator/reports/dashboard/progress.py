"""Counts planned and finished cases in each table that the dashboard may draw."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.events import ResultsArrived, Target
from orchestrator.reports.dashboard.drawing import short_dtype, short_model
from orchestrator.reports.statuses import Counts, failing, worst
from orchestrator.reports.tally import NO_DEVICE, model_of
from orchestrator.reports.text import without_emulated
from workers.model.result import Status

OWN_FAMILY = "your ops"
TOTAL = ""
"""The name of the only column of a table that is not split."""


@dataclass(slots=True)
class Tile:
    """The progress of some cases."""

    planned: int = 0
    done: int = 0
    counts: Counts = field(default_factory=Counter)
    failing: int = 0
    status: Status = "pass"
    """The worst status, but plain `fail` for a mix of failures, since all of them are counted."""

    def add(self, counts: Counts) -> None:
        is_news = False
        for name, count in counts.items():
            self.done += count
            is_news |= name != "pass" or name not in self.counts
            self.counts[name] += count
        if not is_news:  # Nearly always, and each result is counted in seven tiles.
            return
        self.failing, status = failing(self.counts), worst(self.counts) or "pass"
        self.status = "fail" if self.failing > self.counts[status] else status

    @property
    def finished(self) -> bool:
        return self.done >= self.planned


class Row(NamedTuple):
    family: str
    name: str
    """Empty in the row of a whole family."""


class Table:
    """Tiles by row and column. Two functions say where a target is counted."""

    def __init__(self, name: Callable[[Target], str], column: Callable[[Target], str]) -> None:
        self._name, self.column = name, column
        self.rows: dict[Row, dict[str, Tile]] = {}
        self.columns: dict[str, None] = {}

    def row(self, target: Target) -> Row:
        return Row(target.family.replace("_", " ") or OWN_FAMILY, self._name(target))

    def tile(self, target: Target) -> Tile:
        self.columns[column := self.column(target)] = None
        return self.rows.setdefault(self.row(target), {}).setdefault(column, Tile())


def _op(target: Target) -> str:
    return target.op.rpartition(":")[2]


def _platform(target: Target) -> str:
    """The back end, or for C the processor that is emulated, so that each has a column."""
    is_processor = without_emulated(target.slot) != target.slot
    return target.slot.split()[1] if is_processor else target.backend


def _kernel_in_slot(target: Target) -> str:
    return f"{target.kernel} on {short_model(target.slot or NO_DEVICE)}"


class Progress:
    def __init__(self) -> None:
        self.slots = Table(_kernel_in_slot, short_dtype)
        self.kernels = Table(lambda target: target.kernel, short_dtype)
        self.ops = Table(_op, _platform)
        self.op_totals = Table(_op, lambda _: TOTAL)
        self.families = Table(lambda _: "", _platform)
        self.family_totals = Table(lambda _: "", lambda _: TOTAL)
        self.models: dict[str, Tile] = defaultdict(Tile)
        """Nothing is planned for a model unless it is a slot, which `--spread` decides."""
        self.targets: dict[int, Target] = {}
        self.revision = 0
        """Grows when the plan changes."""
        self._tiles: dict[int, list[Tile]] = {}

    def plan(self, targets: Iterable[Target]) -> None:
        self.revision += 1
        tables = self.slots, self.kernels, self.ops, self.op_totals
        for target in targets:
            known = self.targets.get(target.number)
            if added := target.cases - (known.cases if known else 0):
                tiles = [each.tile(target) for each in (*tables, self.families, self.family_totals)]
                self.targets[target.number], self._tiles[target.number] = target, tiles
                for tile in (*tiles, self.models[target.slot]):
                    tile.planned += added

    def count(self, event: ResultsArrived) -> None:
        counts = Counter([result.status for result in event.results])
        for tile in (*self._tiles.get(event.target.number, ()), self.models[model_of(event)]):
            tile.add(counts)
