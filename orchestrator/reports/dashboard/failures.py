"""The kernels that fail, in the order in which they began to, and the run's notices."""

from dataclasses import dataclass, field

from rich.cells import cell_len
from rich.segment import Segment

from orchestrator.events import ResultsArrived
from orchestrator.reports.dashboard.drawing import (
    INDENT,
    Glyphs,
    Line,
    rounded,
    short_dtype,
    short_model,
    span,
)
from orchestrator.reports.dashboard.progress import Progress
from orchestrator.reports.details import message
from orchestrator.reports.statuses import STATUS_STYLES
from orchestrator.reports.tally import ANY_SLOT, Tally, model_of
from orchestrator.reports.text import counted, listed
from workers.model.result import FAILING, Status

NOTICES_SHOWN = 2
NAMES_SHARE = 1 / 3
"""When not all kernels can have a line, the most of the rows that just name the others."""
NAME_COLUMNS = 24
"""About what the name of a kernel takes."""
WORDS_FROM = 110
"""The screen width from which a line spells out its status and count."""
LONGEST_MESSAGE = 400


@dataclass
class _Kernel:
    status: Status
    message: str
    """With `status`, of its first failure."""
    cases: int = 0
    dtypes: dict[str, None] = field(default_factory=dict)
    models: dict[str, None] = field(default_factory=dict)


class Failures:
    def __init__(self, glyphs: Glyphs, progress: Progress, tally: Tally) -> None:
        self._glyphs, self._progress, self._tally = glyphs, progress, tally
        self._kernels: dict[str, _Kernel] = {}

    def count(self, event: ResultsArrived) -> None:
        if failed := [result for result in event.results if result.status in FAILING]:
            first = _Kernel(failed[0].status, message(failed[0])[:LONGEST_MESSAGE])
            kernel = self._kernels.setdefault(event.target.kernel, first)
            kernel.cases += len(failed)
            kernel.dtypes[short_dtype(event.target)] = None
            kernel.models[short_model(model_of(event))] = None

    def verdict(self) -> Segment:
        if self._tally.is_search or not self._tally.done:
            return span("")
        if not self._kernels:
            return span(f"{self._glyphs.mark('pass')} no failures", "bold green")
        share = f"{len(self._kernels):,} of {counted(len(self._progress.kernels.rows), 'kernel')}"
        return span(f" {self._glyphs.mark('fail')} {share} FAILING ", "bold bright_white on red")

    def rows(self, lines_each: int) -> int:
        """The rows that it takes to show everything."""
        return 1 + lines_each * len(self._kernels) + len(self._tally.notices[-NOTICES_SHOWN:])

    def draw(self, width: int, height: int, roomy: bool) -> list[Line]:
        """With `roomy`, each message has a line to itself."""
        glyphs, tally, kernels = self._glyphs, self._tally, list(self._kernels.items())
        causes = sum(len(group.parts()) for group in tally.groups.values())
        remark = f"{counted(len(kernels), 'kernel')}, {counted(causes, 'cause')}"
        title = "Passed over" if tally.is_search else "Failures"
        lines = [glyphs.rule(title, remark if kernels else "none", width)]
        notices = tally.notices[-(NOTICES_SHOWN if height > 2 * NOTICES_SHOWN + 1 else 1) :]
        room, name_rows = height - 1 - len(notices), 0
        if len(kernels) > room > 1:
            needed = 1 + (len(kernels) - room) // max(width // NAME_COLUMNS - 1, 1)
            name_rows = max(min(needed, int(room * NAMES_SHARE)), 1)
        shown = max(room - name_rows, 0)
        lines += (self._in_full if roomy else self._table)(kernels[:shown], width)
        if name_rows:
            names = [
                span(f"{glyphs.mark(kernel.status)} {glyphs.text(name)}", "red")
                for name, kernel in kernels[shown:]
            ]
            flowed = glyphs.flow(names, width - len(INDENT), name_rows)
            lines += [[span(INDENT), *line] for line in flowed]
        lines += [[span(INDENT + glyphs.text(text, width - 2), "yellow")] for text in notices]
        return lines

    def _in_full(self, kernels: list[tuple[str, _Kernel]], width: int) -> list[Line]:
        glyphs, lines = self._glyphs, []
        for name, kernel in kernels:
            status, where = kernel.status, f"{listed(kernel.dtypes)} on {listed(kernel.models)}"
            title = [
                span(f"{INDENT}{glyphs.mark(status)} {status} ", STATUS_STYLES[status].style),
                span(glyphs.text(name), "bold"),
                span(glyphs.text(f"  {counted(kernel.cases, 'case')} in {where}")),
            ]
            lines += [title, [span(2 * INDENT + glyphs.text(kernel.message, width - 4))]]
        return lines

    def _table(self, kernels: list[tuple[str, _Kernel]], width: int) -> list[Line]:
        """The columns are as wide as the plan may need, so that a new line moves no other."""
        glyphs, progress, words = self._glyphs, self._progress, width >= WORDS_FROM
        if not kernels:
            return []
        names = (row.name for row in progress.kernels.rows)
        name_columns = min(max(map(cell_len, names), default=0), max(width // 5, 20))
        dtype_columns = min(len(" ".join(progress.kernels.columns)), width // 10)
        models = (short_model(model) for model, tile in progress.models.items() if tile.done)
        model_columns = min(max(map(cell_len, models), default=0), width // 9)
        # With one model, which the workers' lines name, the message has more use for the room.
        used = [model for model, tile in progress.models.items() if tile.done or tile.planned]
        has_models = len(set(used) - {ANY_SLOT}) > 1
        lines = []
        for name, kernel in kernels:
            status = kernel.status
            mark = glyphs.mark(status) + f" {status:<7}" * words
            cases = (
                f"{counted(kernel.cases, 'case'):>11}" if words else f"{rounded(kernel.cases):>4}"
            )
            line = [
                span(f"{INDENT}{mark} ", STATUS_STYLES[status].style),
                span(glyphs.text(name, name_columns) + " ", "bold"),
                span(self._some(list(kernel.dtypes), dtype_columns) + " "),
                span(self._some(list(kernel.models), model_columns) if has_models else ""),
                span(f"{cases}  ", "dim"),
            ]
            rest = width - Segment.get_line_length(line)
            lines.append([*line, span(glyphs.text(kernel.message, rest))])
        return lines

    def _some(self, names: list[str], width: int) -> str:
        """As many of the names as fit, and how many more there are."""
        for count in range(len(names), 0, -1):
            text, more = ",".join(names[:count]), f" +{len(names) - count}" * (count < len(names))
            if cell_len(text + more) <= width:
                break
        return self._glyphs.text(self._glyphs.cut(text, width - len(more)) + more, width)
