"""What the back ends that measure coverage share.

A child writes into a folder of its worker's as it launches, so a crash loses nothing. The worker
reads the folder after each job.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from workers.model.job import Coverage, LineState

LINES_FILE = "lines.jsonl"


def merge(into: Coverage, lines: Iterable[tuple[str, int, LineState]]) -> None:
    for path, line, state in lines:
        known = into.setdefault(path, {})
        known[line] = max(state, known.get(line, state))


class LineLog:
    """Appends what is new to the folder's file, for an emulator that knows its lines."""

    def __init__(self, folder: Path, files: Iterable[str]) -> None:
        self._path = folder / LINES_FILE
        self._files = sorted(files, key=len, reverse=True)
        self._written: set[tuple[tuple[str, int], bool]] = set()

    def add(self, reached: Mapping[tuple[str, int], bool]) -> None:
        """`reached` is by path and line. A path is the compiler's, and ends in the kernel's own."""
        new = reached.items() - self._written
        self._written |= new
        rows = [
            (own, line, LineState.REACHED if is_reached else LineState.MISSED)
            for (path, line), is_reached in new
            if (own := next((f for f in self._files if f"/{path}".endswith(f"/{f}")), None))
        ]
        if rows:
            with self._path.open("a") as file:
                file.write(f"\n{json.dumps(rows)}")


def read_line_log(folder: Path) -> Coverage:
    found: Coverage = {}
    if (folder / LINES_FILE).exists():
        for text in (folder / LINES_FILE).read_text().split("\n"):
            with suppress(ValueError):  # Its child was killed while it wrote.
                merge(found, ((p, line, LineState(state)) for p, line, state in json.loads(text)))
    return found
