"""Lines of styled text, and the marks that they are drawn with, in Unicode or in ASCII."""

import re
from itertools import zip_longest

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style

from orchestrator.events import Target
from orchestrator.reports.statuses import STATUS_STYLES
from orchestrator.reports.tally import grid_dtype
from orchestrator.reports.text import one_line, without_emulated
from workers.model.dtypes import DTYPES
from workers.model.result import Status

Line = list[Segment]
RUNNING = "cyan"
INDENT = "  "
SHORT_DTYPES = {name: min(name, *dtype.aliases, key=len) for name, dtype in DTYPES.items()}
_VENDOR = re.compile(r"^(NVIDIA( GeForce)?|Intel\(R\)) ")


def short_dtype(target: Target) -> str:
    return SHORT_DTYPES[grid_dtype(target)]


def short_model(model: str) -> str:
    """Begins with what tells models apart, since a narrow column shows no more."""
    if (short := without_emulated(model)) != model:
        return f"{short} emulated"
    return _VENDOR.sub("", model)


def rounded(count: int) -> str:
    """A count in three columns or so."""
    if count < 1000:
        return str(count)
    return f"{count // 1000}k" if count < 1_000_000 else f"{count // 1_000_000}M"


def span(text: str, style: str = "none") -> Segment:
    return Segment(text, Style.parse(style))


def fit(line: Line, width: int) -> Line:
    return Segment.adjust_line_length(line, max(width, 0))


class Glyphs:
    """Draws text, marks, bars and rules in the characters that the terminal can show."""

    def __init__(self, unicode: bool) -> None:
        self._unicode = unicode
        self._filled, self._track, self._divider, self._ellipsis = "━─│…" if unicode else "#-|~"
        self.waiting, self.busy = "·●" if unicode else ".*"

    def text(self, text: str, width: int | None = None) -> str:
        """Makes a user's text safe to show; with a width, cuts or pads it to exactly that."""
        text = one_line(text)
        if not self._unicode:
            text = text.encode("ascii", "replace").decode()
        if width is None:
            return text
        if cell_len(text) > width > 0:
            return set_cell_size(text, width - 1) + self._ellipsis
        return set_cell_size(text, max(width, 0))

    def cut(self, text: str, width: int) -> str:
        return self.text(text, width).rstrip()

    def mark(self, status: Status) -> str:
        return STATUS_STYLES[status].mark if self._unicode else STATUS_STYLES[status].ascii_mark

    def flow(self, items: list[Segment], width: int, rows: int = 1) -> list[Line]:
        """Fills exactly `rows` lines with whole items, and counts those that are left over."""
        lines: list[Line] = [[] for _ in range(rows)]
        at = 0
        for line in lines:
            room = width
            while at < len(items):
                item, after = items[at], len(items) - at - 1
                kept = len(f"  +{after}") if after and line is lines[-1] else 0
                if item.cell_length > room - kept:
                    if line:
                        break
                    item = item._replace(text=self.cut(item.text, room - kept))
                line += item, span("  ")
                at, room = at + 1, room - item.cell_length - 2
        if at < len(items):
            lines[-1].append(Segment(f"+{len(items) - at}", items[at].style))
        return lines

    def beside(self, blocks: list[list[Line]], width: int) -> list[Line]:
        """Joins blocks of lines side by side, each `width` columns wide with its margin."""
        divider, empty = span(f"{self._divider} ", "dim"), Line()
        return [
            fit([span(INDENT), *first], width)
            + [segment for line in rest for segment in fit([divider, *line], width)]
            for first, *rest in zip_longest(*blocks, fillvalue=empty)
        ]

    def bar(self, share: float, width: int, style: str) -> Line:
        full = int(min(share, 1.0) * width)
        return [span(self._filled * full, style), span(self._track * (width - full), "dim")]

    def rule(self, title: str, remark: str, width: int) -> Line:
        line = [span(self._track + " ", "dim"), span(self.text(title) + " ", "bold")]
        if remark:
            line.append(span(self.text(remark) + " ", "dim"))
        rest = width - Segment.get_line_length(line)
        return fit([*line, span(self._track * rest, "dim")], width)
