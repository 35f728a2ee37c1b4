"""The report files of a run: checked before it starts, and never the reason that it stops."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from orchestrator.errors import ExitStatus, OrchestrateError, UsageError
from orchestrator.events import Event, Listener, RunEnded
from orchestrator.reports.jsonl import JsonLines

if TYPE_CHECKING:
    from orchestrator.store import StoredRun

NEVER_OVERWRITTEN = (".toml", ".c", ".cpp", ".cu", ".cl", ".h", ".py", ".sqlite")
"""As in `run --html suite.toml`, where the flag was meant to stand alone."""

Reporter = Callable[[BinaryIO], Listener]


class _ReportFile:
    """If the disk fills, the run goes on, and the error comes at its end."""

    def __init__(self, path: Path, reporter: Reporter) -> None:
        # Emptied now, so that a run that is killed does not leave last night's report in place.
        self._path, self._file = path, path.open("wb")
        self._reporter = reporter(self._file)
        self.error: OrchestrateError | None = None

    def handle(self, event: Event) -> None:
        if self.error is None:
            try:
                self._reporter.handle(event)
                if isinstance(event, RunEnded):
                    self._file.flush()
            except OSError as error:
                self.error = OrchestrateError(
                    f"The report {self._path} is incomplete: {error.strerror}. "
                    "`orchestrate report` can write it again from the store."
                )
        if self.error and isinstance(event, RunEnded) and event.status != ExitStatus.OK:
            self.error.status = ExitStatus(event.status)

    def close(self) -> None:
        with suppress(OSError):  # Only what `handle` has already failed to flush.
            self._file.close()


def _junit(file: BinaryIO) -> Listener:
    from orchestrator.reports.junit import JUnit

    return JUnit(file)


def _html(previous: StoredRun | None, file: BinaryIO) -> Listener:
    from orchestrator.reports.html import HtmlPage

    return HtmlPage(file, previous)


def _markdown(previous: StoredRun | None, file: BinaryIO) -> Listener:
    from orchestrator.reports.markdown import Markdown

    return Markdown(file, previous)


def check_writable(path: Path, flag: str) -> None:
    """Leaves the file as it was."""
    try:
        existed = path.exists()
        if not path.is_fifo():  # Closing one would end its reader.
            path.open("ab").close()
        if not existed:
            path.resolve().unlink()
    except FileNotFoundError:
        raise UsageError(
            f"{flag} {path} cannot be written: the folder {path.parent} does not exist."
        ) from None
    except OSError as error:
        raise UsageError(f"{flag} {path} cannot be written: {error.strerror}.") from None


@contextmanager
def open_file_reports(
    jsonl: Path | None = None,
    junit: Path | None = None,
    html: Path | None = None,
    markdown: Path | None = None,
    previous: StoredRun | None = None,
) -> Iterator[list[Listener]]:
    """`previous` is the run that the HTML and Markdown reports show the change from."""
    formats: dict[str, tuple[Path | None, Reporter]] = {
        "--jsonl": (jsonl, JsonLines),
        "--junit": (junit, _junit),
        "--html": (html, partial(_html, previous)),
        "--markdown": (markdown, partial(_markdown, previous)),
    }
    wanted = {flag: (Path(path), make) for flag, (path, make) in formats.items() if path}
    flags: dict[str, str] = {}
    for flag, (path, _) in wanted.items():
        if path.suffix.lower() in NEVER_OVERWRITTEN and path.exists():
            raise UsageError(f"{flag} needs a file's name after it, and would overwrite {path}.")
        check_writable(path, flag)
        if (other := flags.setdefault(os.path.realpath(path), flag)) != flag:
            raise UsageError(f"{other} and {flag} both name {path}; give each its own file.")
    reports = [_ReportFile(path, make) for path, make in wanted.values()]
    try:
        yield list(reports)
    finally:
        for report in reports:
            report.close()
    for report in reports:
        if report.error:
            raise report.error
