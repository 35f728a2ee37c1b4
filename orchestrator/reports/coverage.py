"""Sums up which lines of each kernel its cases reached, as a table, as excerpts and as lcov."""

from collections import defaultdict
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from orchestrator.events import Event, LinesCovered, RunEnded, RunStarted
from orchestrator.reports.text import Field, Row, Table, counted, listed, one_line
from orchestrator.store import Store
from workers.model.job import LineState

MAX_ROWS = 30
MAX_RANGES = 12
CONTEXT_LINES = 2

Lines = dict[int, LineState]


class SourceLine(NamedTuple):
    number: int
    text: str
    is_missed: bool
    follows_gap: bool


class FileCoverage(NamedTuple):
    """One kernel's lines in one file."""

    kernel: str
    path: str
    lines: Lines
    source: str

    @property
    def missed(self) -> list[int]:
        return sorted(line for line, state in self.lines.items() if state == LineState.MISSED)

    @property
    def reached(self) -> int:
        return sum(state == LineState.REACHED for state in self.lines.values())

    def ranges(self) -> list[str]:
        """The missed lines, joined across lines that have no code."""
        runs: list[list[int]] = []
        is_open = False
        for line, state in sorted(self.lines.items()):
            if state == LineState.MISSED and is_open:
                runs[-1][1] = line
            elif state == LineState.MISSED:
                runs.append([line, line])
            is_open = state == LineState.MISSED
        return [f"{first}-{last}" if last > first else str(first) for first, last in runs]

    def excerpt(self) -> list[SourceLine]:
        texts, missed = self.source.split("\n"), set(self.missed)
        near = {line + step for line in missed for step in range(-CONTEXT_LINES, CONTEXT_LINES + 1)}
        shown = sorted(line for line in near if 1 <= line <= len(texts))
        return [
            SourceLine(
                n, texts[n - 1].rstrip("\r"), n in missed, n > shown[0] and n - 1 not in near
            )
            for n in shown
        ]


class LineCoverage:
    """A listener."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, str, str], Lines] = defaultdict(dict)
        """By kernel, path and real path."""
        self._sources: dict[str, str] = {}
        self._run: RunStarted | None = None

    def handle(self, event: Event) -> None:
        if isinstance(event, RunStarted):
            self._run = event
        elif isinstance(event, LinesCovered):
            self._lines[event.kernel, event.path, event.real_path].update(event.lines)
            self._sources.setdefault(event.real_path, event.source)

    def news(self, event: LinesCovered) -> LinesCovered | None:
        """The event without what is known already, or None if that leaves nothing."""
        known = self._lines.get((event.kernel, event.path, event.real_path), {})
        lines = {line: state for line, state in event.lines.items() if state > known.get(line, -1)}
        source = "" if event.real_path in self._sources else event.source
        about = event.kernel, event.path, event.real_path
        return LinesCovered(*about, lines, source) if lines else None

    @property
    def kernels(self) -> set[str]:
        return {kernel for kernel, _, _ in self._lines}

    def files(self) -> list[FileCoverage]:
        return [
            FileCoverage(kernel, path, lines, self._sources[real])
            for (kernel, path, real), lines in sorted(self._lines.items())
        ]

    def table(self, limit: int | None = MAX_ROWS) -> Table:
        """A row for each kernel, those with the most missed lines first."""
        kernels: dict[str, list[FileCoverage]] = defaultdict(list)
        for each in self.files():
            kernels[each.kernel].append(each)
        rows: list[tuple[int, Row]] = []
        for kernel, files in kernels.items():
            reached, missed = sum(f.reached for f in files), sum(len(f.missed) for f in files)
            where = (f"{f.path}:{listed(f.ranges(), MAX_RANGES)}" for f in files if f.missed)
            share = Field(f"{reached:,} of {reached + missed:,}", "xfail" if missed else "pass")
            rows.append((missed, [kernel, share, "; ".join(where)]))
        shown = [row for _, row in sorted(rows, key=lambda ranked: -ranked[0])[:limit]]
        more = len(rows) - len(shown)
        notes = [f"and {counted(more, 'more kernel')}, which --html lists"] if more else []
        if self._run and (lcov := Store(self._run.store).lcov_path(self._run.name)).exists():
            notes.append(f"lcov: {lcov}")
        header = ["kernel", "lines reached", "never reached"]
        return Table("Coverage", header, shown, one_line("; ".join(notes)))

    def lcov(self) -> Iterator[str]:
        """A record for each file, over all kernels. A line that was reached counts as 1."""
        merged: dict[str, dict[int, bool]] = defaultdict(lambda: defaultdict(bool))
        for (_, _, real), lines in self._lines.items():
            for line, state in lines.items():
                merged[real][line] |= state == LineState.REACHED
        for path, hits in sorted(merged.items()):
            yield from ("TN:", f"SF:{one_line(path)}")
            yield from (f"DA:{line},{int(is_hit)}" for line, is_hit in sorted(hits.items()))
            yield from (f"LF:{len(hits)}", f"LH:{sum(hits.values())}", "end_of_record")

    def lcov_bytes(self) -> bytes:
        return "".join(f"{line}\n" for line in self.lcov()).encode()


class Lcov(LineCoverage):
    """The report of `--lcov`."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__()
        self._file = file

    def handle(self, event: Event) -> None:
        super().handle(event)
        if isinstance(event, RunEnded):
            self._file.write(self.lcov_bytes())
