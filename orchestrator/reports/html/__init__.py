"""One HTML file that needs no other. All but its filters and its list of cases is plain markup."""

from __future__ import annotations

import hashlib
from base64 import b64encode
from importlib import resources
from typing import TYPE_CHECKING, BinaryIO

from jinja2 import Environment, StrictUndefined

from orchestrator.events import Event, RunEnded
from orchestrator.reports import overview
from orchestrator.reports.change_tables import change_in_words, change_remarks, change_tables
from orchestrator.reports.changes import Outcomes, RunDiff
from orchestrator.reports.details import entries
from orchestrator.reports.html.cases import CaseList
from orchestrator.reports.html.grid import build_grid
from orchestrator.reports.statuses import LOOKS, present
from orchestrator.reports.tally import Tally
from orchestrator.reports.text import one_line
from orchestrator.reports.timings import timing_tables
from workers.model.result import FAILING

if TYPE_CHECKING:
    from orchestrator.store import StoredRun

OPEN_FAILURES = 3
MAX_REASONS_PER_STATUS = 100


class HtmlPage:
    def __init__(self, file: BinaryIO, previous: StoredRun | None) -> None:
        self._file, self._previous = file, previous
        self._tally, self._outcomes, self._cases = Tally(), Outcomes(), CaseList()

    def handle(self, event: Event) -> None:
        self._tally.handle(event)
        self._cases.handle(event)
        if self._previous:
            self._outcomes.handle(event)
        if isinstance(event, RunEnded):
            self._file.write(self._page().encode())

    def _page(self) -> str:
        tally, previous = self._tally, self._previous
        comparison = RunDiff(Outcomes.of(previous), self._outcomes) if previous else None
        style, script = _resource("page.css"), _resource("page.js")
        environment = Environment(
            autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        environment.filters |= {"one_line": one_line, "number": "{:,}".format}
        return environment.from_string(_resource("page.html")).render(
            style=style,
            script=script,
            policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}",
            looks=LOOKS,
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
                "words": change_in_words(comparison),
                "remarks": change_remarks(comparison),
                "tables": change_tables(comparison),
            },
            failures=entries(tally, lasting=True),
            open_failures=OPEN_FAILURES,
            grid=build_grid(tally, comparison),
            timings=timing_tables(tally),
            reasons=overview.reasons_table(tally, MAX_REASONS_PER_STATUS),
            cases=self._cases.as_json(comparison),
            unlisted=self._cases.unlisted,
        )


def _resource(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


def _hash(inline: str) -> str:
    """Lets the browser use this one inline block, and nothing that a name might smuggle in."""
    return f"'sha256-{b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"
