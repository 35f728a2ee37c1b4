"""Opens a run's report files. A bad path fails before the run; a failed write never stops it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from orchestrator.atomic import NEVER_OVERWRITTEN, replace_file
from orchestrator.errors import ExitStatus, OrchestrateError, UsageError, file_error
from orchestrator.events import Event, Listener, RunEnded
from orchestrator.reports.coverage import Lcov
from orchestrator.reports.jsonl import JsonLines
from orchestrator.reports.junit import JUnit
from orchestrator.reports.markdown import Markdown
from orchestrator.store import StoredRun


class _ReportFile:
    """Passes events to a report, and holds back a write error until the run ends."""

    def __init__(self, flag: str, path: Path, previous: StoredRun | None) -> None:
        # JSONL is read while it grows. The others replace their files whole, at the end.
        self._path = path
        self._file: BinaryIO = path.open("wb") if flag == "--jsonl" else BytesIO()
        self._reporter = _reporter(flag, self._file, previous)
        self.error: OrchestrateError | None = None

    def handle(self, event: Event) -> None:
        if self.error is None:
            try:
                self._reporter.handle(event)
                if isinstance(event, RunEnded):
                    self._file.flush()
                    if isinstance(self._file, BytesIO):
                        replace_file(self._path, self._file.getvalue())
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


def _reporter(flag: str, file: BinaryIO, previous: StoredRun | None) -> Listener:
    if flag == "--html":
        from orchestrator.reports.html import HtmlPage  # Jinja is slow to import.

        return HtmlPage(file, previous)
    if flag == "--lcov":
        return Lcov(file)
    if flag == "--markdown":
        return Markdown(file, previous)
    return JUnit(file) if flag == "--junit" else JsonLines(file)


def check_writable(path: Path, flag: str) -> None:
    """Raises `UsageError` if the file cannot be written. Leaves it as it was."""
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
        raise file_error(f"{flag} {path} cannot be written: {error.strerror}.", error) from None


@contextmanager
def open_file_reports(
    jsonl: Path | None = None,
    junit: Path | None = None,
    html: Path | None = None,
    markdown: Path | None = None,
    previous: StoredRun | None = None,
    lcov: Path | None = None,
) -> Iterator[list[Listener]]:
    """Yields a listener for each path. HTML and Markdown show the changes since `previous`."""
    paths = {"--jsonl": jsonl, "--junit": junit, "--html": html, "--markdown": markdown}
    paths["--lcov"] = lcov
    wanted = {flag: Path(path) for flag, path in paths.items() if path}
    flags: dict[str, str] = {}
    for flag, path in wanted.items():
        if path.suffix.lower() in NEVER_OVERWRITTEN and path.exists():
            raise UsageError(f"{flag} needs a file's name after it, and would overwrite {path}.")
        check_writable(path, flag)
        if (other := flags.setdefault(os.path.realpath(path), flag)) != flag:
            raise UsageError(f"{other} and {flag} both name {path}; give each its own file.")
    reports = [_ReportFile(flag, path, previous) for flag, path in wanted.items()]
    try:
        yield list(reports)
    finally:
        for report in reports:
            report.close()
    for report in reports:
        if report.error:
            raise report.error
