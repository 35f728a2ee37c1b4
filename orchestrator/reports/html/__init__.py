"""The HTML report: one self-contained file, with a grid of kernels by dtype and a list of cases.

Only the filters and the list of cases need JavaScript.
"""

import hashlib
import json
import math
from base64 import b64encode
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from importlib import resources
from typing import BinaryIO

from jinja2 import Environment, StrictUndefined

from orchestrator.events import Event, ResultsArrived, Target
from orchestrator.reports import changes, overview
from orchestrator.reports.changes import ChangeKind, PageReport, RunDiff
from orchestrator.reports.details import failure_reports, message
from orchestrator.reports.statuses import STATUS_STYLES, Counts, in_words, present, worst
from orchestrator.reports.tally import ANY_SLOT, Cell, Tally, failing_models, grid_dtype, model_of
from orchestrator.reports.text import one_line, printable
from orchestrator.reports.timings import timing_tables
from orchestrator.store import StoredRun
from workers.model.dtypes import DTYPES
from workers.model.result import FAILING, Status

OPEN_FAILURES = 3
MAX_REASONS_PER_STATUS = 100

_SHOWN = (ChangeKind.BROKE, ChangeKind.NEW, ChangeKind.LOST, ChangeKind.FIXED)

MAX_LISTED = 200_000
"""The most failing cases listed, and the most others. The grid and the totals count all."""

CaseRow = tuple[int, str, Status, float | None, float, int]
"""The index, the end of the id, the status, the bound used, milliseconds, the message's number."""


class HtmlPage(PageReport):
    def __init__(self, file: BinaryIO, previous: StoredRun | None) -> None:
        super().__init__(file, previous)
        self._cases = CaseList()

    def handle(self, event: Event) -> None:
        self._cases.handle(event)
        super().handle(event)

    def _page(self, comparison: RunDiff | None) -> str:
        tally, previous = self._tally, self._previous
        rows = _grid_rows(tally, comparison)
        style, script = _resource("page.css"), _resource("page.js")
        environment = Environment(
            autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        environment.filters |= {"one_line": one_line, "number": "{:,}".format}
        environment.filters |= {"printable": printable}
        environment.filters |= {"worst": worst, "in_words": in_words}
        return environment.from_string(_resource("page.html")).render(
            style=style,
            script=script,
            policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}",
            styles=STATUS_STYLES,
            failing=FAILING,
            tally=tally,
            statuses=present(tally.counts),
            verdict=overview.verdict(tally),
            totals=overview.totals(tally),
            identity=overview.identity(tally.started),
            warnings=overview.warnings(tally),
            change=comparison
            and {
                "since": previous and previous.name,
                "words": changes.change_in_words(comparison),
                "remarks": changes.change_remarks(comparison),
                "tables": changes.change_tables(comparison),
            },
            failures=failure_reports(tally, name_run=True),
            open_failures=OPEN_FAILURES,
            rows=rows,
            dtypes=[dtype for dtype in DTYPES if any(dtype in row.tiles for row in rows)],
            coverage=tally.coverage.table(limit=None),
            missed=[each for each in tally.coverage.files() if each.missed],
            timings=timing_tables(tally),
            reasons=overview.reasons_table(tally, MAX_REASONS_PER_STATUS),
            cases=self._cases.as_json(comparison),
            unlisted=self._cases.unlisted,
        )


def _resource(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


def _hash(inline: str) -> str:
    """The Content-Security-Policy source that allows this inline block and no injected one."""
    return f"'sha256-{b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"


@dataclass
class HtmlTile:
    counts: Counts = field(default_factory=Counter)
    bound_used: float | None = None
    closest: str = ""

    def add(self, cell: Cell) -> None:
        self.counts.update(cell.counts)
        if cell.bound_used is not None and cell.bound_used >= (self.bound_used or 0):
            self.bound_used, self.closest = cell.bound_used, one_line(cell.closest)


@dataclass
class HtmlRow:
    """The grid's row for one kernel on one device model."""

    kernel: str
    backend: str
    model: str
    note: str | None
    changes: list[str]
    tiles: dict[str, HtmlTile] = field(default_factory=lambda: defaultdict(HtmlTile))
    whole: HtmlTile = field(default_factory=HtmlTile)
    only_here: bool = False
    """Whether the kernel fails on this model and passes on another."""


def _grid_rows(tally: Tally, comparison: RunDiff | None) -> list[HtmlRow]:
    kinds: dict[tuple[str, str], list[str]] = defaultdict(list)
    for change in comparison.of_kind(*_SHOWN) if comparison else ():
        kinds[change.kernel, change.model].append(change.kind.value)
    every: list[HtmlRow] = []
    for kernel, cells in tally.kernels.items():
        rows: dict[str, HtmlRow] = {}
        only = failing_models(cells)
        for cell in cells:
            target, model = cell.target, cell.model
            if model not in rows:
                names = one_line(kernel), one_line(target.backend), one_line(model)
                note = "sanitized" if target.sanitized else target.note
                changed = kinds[kernel, model] or kinds[kernel, ANY_SLOT]
                rows[model] = HtmlRow(*names, note, changed, only_here=model in only)
            rows[model].tiles[grid_dtype(target)].add(cell)
            rows[model].whole.add(cell)
        every += rows.values()
    return every


class CaseList:
    """Collects the cases as compact JSON, from which the page draws only the rows asked for."""

    def __init__(self) -> None:
        self.unlisted = 0
        self._targets: dict[int, Target] = {}
        self._rows: dict[tuple[int, str], list[CaseRow]] = defaultdict(list)
        self._messages = {"": 0}
        self._listed: Counter[bool] = Counter()

    def handle(self, event: Event) -> None:
        if not isinstance(event, ResultsArrived):
            return
        target = self._targets[event.target.number] = event.target
        rows, prefix = self._rows[target.number, model_of(event)], _prefix(target)
        for result in event.results:
            self._listed[failing := result.status in FAILING] += 1
            if self._listed[failing] > MAX_LISTED:
                self.unlisted += 1
                continue
            text = "" if result.status == "pass" else one_line(message(result))
            used = result.bound_used
            rows.append(
                (
                    result.index,
                    one_line(result.id.removeprefix(prefix)),
                    result.status,
                    round(used, 3) if used is not None and math.isfinite(used) else None,
                    round(result.seconds * 1000, 2),
                    self._messages.setdefault(text, len(self._messages)),
                )
            )

    def as_json(self, comparison: RunDiff | None) -> str:
        """Returns JSON that is safe inside a `script` element."""
        changed = {
            (change.model, case_id): change.kind.value
            for change in (comparison.changes if comparison else ())
            if change.kind in (ChangeKind.BROKE, ChangeKind.NEW, ChangeKind.FIXED)
            for case_id in change.ids
        }
        groups = []
        for (number, model), rows in sorted(self._rows.items()):
            target, prefix = self._targets[number], _prefix(self._targets[number])
            cases = []
            for _, *row in sorted(rows):
                case_id = f"{prefix}{row[0]}"
                change = changed.get((model, case_id)) or changed.get((ANY_SLOT, case_id))
                cases.append([*row, change] if change else row)
            facts = {"kernel": target.kernel, "backend": target.backend, "model": model}
            facts |= {"dtype": grid_dtype(target), "prefix": prefix}
            groups.append({name: one_line(text) for name, text in facts.items()} | {"cases": cases})
        data = {"groups": groups, "messages": list(self._messages)}
        return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _prefix(target: Target) -> str:
    return f"{target.label}/"
