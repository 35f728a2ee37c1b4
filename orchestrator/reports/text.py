"""Text for reports: tables, counts, times, and the escaping of whatever a user supplied."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # Every command imports this module, even `--help`.
    from workers.model.result import Status

import math
import re
import time
from collections.abc import Iterable, Mapping, Sequence

MOST_DECIMALS = 4

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
# Control characters, lone surrogates, what XML forbids, and what reorders text on the screen.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_UNDECODED_BYTES = range(0xDC80, 0xDD00)


class Field(NamedTuple):
    text: str
    status: "Status | None" = None
    """The status whose colour the text takes."""


Row = Sequence[Field | str]
"""A row for `Table`, in which a plain string is a field with no colour."""


class Table:
    """A small table that each format draws in its own way. All its text is made printable here."""

    def __init__(
        self,
        title: str,
        header: Iterable[str],
        rows: Iterable[Row],
        footnote: str = "",
        one_line_each: bool = False,
    ) -> None:
        self.title, self.footnote = one_line(title), one_line(footnote)
        self.header = list(map(one_line, header))
        fields = ((Field(f) if isinstance(f, str) else f for f in row) for row in rows)
        self.rows = [[Field(one_line(text), status) for text, status in row] for row in fields]
        self.one_line_each = one_line_each
        """On a terminal, cut a long row short rather than wrap it."""


def _spell_out(found: re.Match[str]) -> str:
    code = ord(found.group())
    if code in _UNDECODED_BYTES:
        code &= 0xFF
    return f"\\x{code:02x}" if code <= 0xFF else f"\\u{code:04x}"


def printable(text: str) -> str:
    """Escapes what a terminal would act on or an XML parser refuse. Newlines are kept."""
    text = _COLOUR.sub("", text).replace("\r\n", "\n")
    return _UNPRINTABLE.sub(_spell_out, text).expandtabs(4)


def one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Iterable[str], limit: int = 6) -> str:
    """The distinct names, or the first few of them and how many more."""
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - limit:,} more" if len(distinct) > limit else ""
    return ", ".join(distinct[:limit]) + more


def without_emulated(model: str) -> str:
    """The part of an emulated processor's name that tells it from the others, or all of a name."""
    return re.sub(r"^emulated (?:(?:aarch64|riscv64) |(?=riscv64$))", "", model)


def settings_text(settings: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    return f"{minutes // 60} h {minutes % 60} min"


def launch_time(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds / 1e-9)} ns"


def figure(value: float) -> str:
    """Formats a number to about three significant digits, never with an exponent."""
    decimals = 2 - math.floor(math.log10(value)) if value > 0 else 0
    return f"{value:,.{min(max(decimals, 0), MOST_DECIMALS)}f}"


def local_time(epoch: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(epoch))
