"""A small table of printable text, which each format draws in its own way."""

from typing import NamedTuple

from workers.model.result import Status


class Field(NamedTuple):
    text: str
    status: Status | None = None
    """Whose colour it takes."""


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[Field]]
    footnote: str = ""
    one_line_each: bool = False
    """On a terminal, cut a long row short rather than wrap it."""
