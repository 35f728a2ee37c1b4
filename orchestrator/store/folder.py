"""The folder of runs: naming, finding and deleting them."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from orchestrator.atomic import replace_file
from orchestrator.errors import UsageError, file_error
from orchestrator.store.reading import EmptyRun, StoredRun
from orchestrator.store.schema import SUFFIX, lock_path, try_lock
from orchestrator.store.writing import RunWriter

LCOV_SUFFIX = ".lcov"
LATEST = "latest"
_NAME = re.compile(r"\d{8}-\d{6}-\d{3}")
_NAME_FORMAT = "%Y%m%d-%H%M%S-%f"


class Store:
    """A run's name is its start in UTC, to the millisecond, so names sort by age."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self._runs = self.folder / "runs"

    def runs(self) -> list[StoredRun]:
        """Oldest first, without files that cannot be read."""
        return [run for run in self.newest_first() if run.is_sound()][::-1]

    def newest_first(self) -> Iterator[StoredRun]:
        for path in reversed(self.paths()):
            with suppress(UsageError):
                yield StoredRun(path)

    def open(self, name: str | None = None) -> StoredRun:
        """By its name, the start or end of its name, or its file. None is the latest."""
        if name is not None and name.endswith(SUFFIX) and Path(name).is_file():
            return StoredRun(Path(name))
        paths = self.paths()
        if not paths:
            raise UsageError(
                f"there are no runs in {self.folder}: run a suite first, or name the folder "
                "with --store"
            )
        if name is None or name == LATEST:
            return self.as_latest(next(self.newest_first(), None) or StoredRun(paths[-1]))
        found = [path for path in paths if path.stem.startswith(name) or path.stem.endswith(name)]
        if len(found) != 1:
            problem = f"{len(found)} runs match" if found else "there is no run called"
            raise UsageError(
                f"{problem} `{name}` in {self.folder}; the latest is {paths[-1].stem}, and "
                "`orchestrate history` lists them"
            )
        return StoredRun(found[0])

    def as_latest(self, run: StoredRun) -> StoredRun:
        """The run, unless a later file cannot be read: that may be the run that is meant."""
        for path in self.paths():
            if path.stem > run.name:
                with suppress(EmptyRun):
                    StoredRun(path)
        return run

    def create(self) -> RunWriter:
        """Claims a name that no other run has, even one that starts in the same instant."""
        moment = datetime.now(UTC)
        try:
            self._runs.mkdir(parents=True, exist_ok=True)
            if not (self._runs / ".gitignore").exists():
                replace_file(self._runs / ".gitignore", b"*\n")
            while True:
                path = self._runs / f"{moment.strftime(_NAME_FORMAT)[:-3]}{SUFFIX}"
                with suppress(FileExistsError):
                    path.touch(exist_ok=False)
                    return RunWriter(path)
                moment += timedelta(milliseconds=1)
        except OSError as error:
            text = f"cannot keep runs in {self.folder}: {error.strerror}"
            raise file_error(f"{text}. Choose another folder with --store", error) from None

    def prune(self, keep: int, older_than: float = 0.0) -> list[str]:
        """Delete runs that started over `older_than` seconds ago, but never the latest `keep`."""
        paths = self.paths()
        cutoff = time.time() - older_than
        old = [path for path in paths[: max(0, len(paths) - keep)] if _started(path) <= cutoff]
        try:
            return [path.stem for path in old if _delete_unless_live(path)]
        except OSError as error:
            raise UsageError(f"cannot delete {error.filename}: {error.strerror}") from None

    def lcov_path(self, run: str) -> Path:
        """Where a run with `--coverage` leaves its lcov file."""
        return self._runs / f"{run}{LCOV_SUFFIX}"

    def paths(self) -> list[Path]:
        return sorted(path for path in self._runs.glob(f"*{SUFFIX}") if _NAME.fullmatch(path.stem))


def _started(path: Path) -> float:
    return datetime.strptime(path.stem, _NAME_FORMAT).replace(tzinfo=UTC).timestamp()


def _delete_unless_live(path: Path) -> bool:
    lock = try_lock(path)
    if lock is None:
        return False
    with lock:
        for ending in ("", "-wal", "-shm", "-journal"):
            path.with_name(path.name + ending).unlink(missing_ok=True)
        path.with_suffix(LCOV_SUFFIX).unlink(missing_ok=True)
        lock_path(path).unlink()
    return True
