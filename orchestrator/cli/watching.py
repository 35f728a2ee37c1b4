"""`--watch`: running again whenever a file of the run is saved."""

import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from orchestrator.cli.signals import stop_on_signals
from orchestrator.errors import ExitStatus, UsageError
from orchestrator.reports.text import printable

POLL_SECONDS = 0.1

FileState = tuple[int, int, int] | None


def watch(run_once: Callable[[set[Path]], ExitStatus]) -> ExitStatus:
    """Returns the last status, on Ctrl-C. `run_once` adds the files that it reads to the set."""
    files: set[Path] = set()
    status: ExitStatus | None = None
    while status != ExitStatus.INTERRUPTED:
        before, began = _states(files), time.time_ns()
        try:
            status = run_once(files)
        except UsageError as error:
            if status is None:
                raise
            print(f"error: {printable(str(error))}", file=sys.stderr)
            status = error.status
        # A file that was saved during the run has not been judged.
        new = _states(files - before.keys())
        seen = before | {p: None if s and s[0] >= began else s for p, s in new.items()}
        if status != ExitStatus.INTERRUPTED:
            with stop_on_signals() as is_stopped:
                print(f"\nWatching {len(files):,} files; Ctrl-C ends.", flush=True)
                _wait_for_change(seen, is_stopped)
                if is_stopped():
                    break
    return status


def _wait_for_change(seen: dict[Path, FileState], is_stopped: Callable[[], bool]) -> None:
    """Returns once the files have changed and then kept still, since editors save in steps."""
    last = seen
    while not is_stopped() and ((now := _states(seen)) == seen or now != last):
        last = now
        time.sleep(POLL_SECONDS)


def _states(paths: Iterable[Path]) -> dict[Path, FileState]:
    return {path: _state(path) for path in paths}


def _state(path: Path) -> FileState:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino
