"""Printing to a terminal or a log. Nothing printed is read as markup, and no word is split."""

import io
import os
import re
import sys
import textwrap
from collections.abc import Iterable
from itertools import zip_longest

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from orchestrator.reports.statuses import STATUS_STYLES
from orchestrator.reports.text import Field, Table

MAX_PROSE_COLUMNS = 120
MIN_PROSE_COLUMNS = 30
MIN_CUT_COLUMNS = 20
MIN_HEADING_COLUMNS = 10
GAP = "  "
_CODE = re.compile(r"`[^`\n]{1,60}`")
_HARD_SPACE = "\0"
"""Stands in for spaces in `code` during wrapping. Printable text never holds it."""


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Lets `orchestrate run | head` go on running and storing, where rich would exit."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def open_console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return _Console(file=sys.stdout, markup=False, emoji=False, highlight=False)


def is_live(console: Console) -> bool:
    """Whether a person is likely to be looking at a screen that can be redrawn."""
    in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    return console.file.isatty() and console.is_interactive and not in_ci


def print_lines(console: Console, lines: list[Text]) -> None:
    """Prints without wrapping, so that a long line can still be copied in one piece."""
    if lines:
        console.print(Text("\n").join(lines), soft_wrap=True)


def wrapped(console: Console, text: str, indent: int) -> list[str]:
    """Wraps text for a terminal. In a log it stays on one line, for grep."""
    if not console.file.isatty():
        return text.split("\n")
    width = max(min(console.width, MAX_PROSE_COLUMNS) - indent, MIN_PROSE_COLUMNS)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    glued = _CODE.sub(lambda code: code.group().replace(" ", _HARD_SPACE), text)
    lines = (line for paragraph in glued.split("\n") for line in wrapper.wrap(paragraph) or [""])
    return [line.replace(_HARD_SPACE, " ") for line in lines]


def _cut(text: str, columns: int) -> str:
    return text if cell_len(text) <= columns else f"{set_cell_size(text, columns - 3)}..."


def print_tables(console: Console, tables: Iterable[Table]) -> None:
    for table in tables:
        if table.rows:
            print_lines(console, table_lines(console, table))


def _widths(rows: Iterable[list[Field]]) -> list[int]:
    """Of all columns but the last."""
    columns = zip(*rows, strict=True)
    return [max(cell_len(field.text) for field in column) for column in columns][:-1]


def _header_rows(console: Console, table: Table) -> list[list[Field]]:
    """One row, unless the terminal would then break every line of the table."""
    header = [Field(name) for name in table.header]
    if not console.file.isatty():
        return [header]
    widths = _widths([header, *table.rows])
    if sum(widths) + len(GAP) * len(widths) <= console.width:
        return [header]
    parts = [
        textwrap.wrap(name, max(width, MIN_HEADING_COLUMNS), break_long_words=False)
        for name, width in zip(table.header, [*_widths(table.rows), console.width], strict=False)
    ]
    return [list(map(Field, row)) for row in zip_longest(*parts, fillvalue="")]


def table_lines(console: Console, table: Table) -> list[Text]:
    """Lays a table out in aligned columns, of which the last wraps."""
    header = _header_rows(console, table)
    widths = _widths([*header, *table.rows])
    indent = sum(widths) + len(GAP) * (len(widths) + 1)
    can_wrap = indent + MIN_PROSE_COLUMNS <= console.width
    lines = [Text(), Text(table.title, "bold")]
    for number, row in enumerate([*header, *table.rows]):
        styles = [STATUS_STYLES[field.status].style if field.status else "" for field in row]
        line = Text(GAP, "dim" if number < len(header) else "")
        for field, width, style in zip(row, widths, styles, strict=False):
            line.append(field.text + " " * (width - cell_len(field.text)) + GAP, style)
        first, *rest = wrapped(console, row[-1].text, indent) if can_wrap else [row[-1].text]
        if table.one_line_each and console.file.isatty():
            first, rest = _cut(row[-1].text, max(console.width - indent, MIN_CUT_COLUMNS)), []
        line.append(first, styles[-1]).rstrip()
        lines += [line, *(Text.assemble(" " * indent, (more, styles[-1])) for more in rest)]
    if table.footnote:
        lines.append(Text(GAP + table.footnote, "dim"))
    return lines
