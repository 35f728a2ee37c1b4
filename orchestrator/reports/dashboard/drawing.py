"""Lines of styled text, and the marks that they are drawn with, in Unicode or in ASCII."""

from itertools import zip_longest

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style

from orchestrator.reports.statuses import STATUS_STYLES
from orchestrator.reports.text import one_line
from workers.model.result import Status

Line = list[Segment]
RUNNING = "cyan"


def span(text: str, style: str = "none") -> Segment:
    return Segment(text, Style.parse(style))


def fit(line: Line, width: int) -> Line:
    return Segment.adjust_line_length(line, max(width, 0))


def beside(blocks: list[list[Line]], width: int) -> list[Line]:
    """Joins blocks of lines side by side. All but the last are `width` columns wide."""
    empty: Line = []
    return [
        [segment for line in lines[:-1] for segment in fit(line, width)] + lines[-1]
        for lines in zip_longest(*blocks, fillvalue=empty)
    ]


class Glyphs:
    """Draws text, marks, bars and rules in the characters that the terminal can show."""

    def __init__(self, unicode: bool) -> None:
        self._unicode = unicode
        self._filled, self._track, self._ellipsis = "━─…" if unicode else "#-~"
        self._levels = "▁▂▃▄▅▆▇" if unicode else ":"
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

    def mark(self, status: Status) -> str:
        return STATUS_STYLES[status].mark if self._unicode else STATUS_STYLES[status].ascii_mark

    def level(self, share: float) -> str:
        return self._levels[min(int(share * len(self._levels)), len(self._levels) - 1)]

    def bar(self, share: float, width: int, style: str) -> Line:
        full = int(min(share, 1.0) * width)
        return [span(self._filled * full, style), span(self._track * (width - full), "dim")]

    def rule(self, title: str, remark: str, width: int) -> Line:
        line = [span(self._track + " ", "dim"), span(self.text(title) + " ", "bold")]
        if remark:
            line.append(span(self.text(remark) + " ", "dim"))
        rest = width - Segment.get_line_length(line)
        return fit([*line, span(self._track * rest, "dim")], width)
