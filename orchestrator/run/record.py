"""A run's entry in the store: a new one, or an earlier one that goes on."""

import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from orchestrator.events import RunStarted
from orchestrator.run.selection import Build
from orchestrator.store import RunWriter, Store, StoredRun
from workers import __version__
from workers.cases import Effort
from workers.jobs import Settings
from workers.kernel import Kernel

FALSE_ALARMS_PER_RUN = 1e-6
GIT_SECONDS = 5.0


class RunRecord(NamedTuple):
    started: RunStarted
    kernels: list[Kernel]
    writer: RunWriter
    earlier: StoredRun | None = None
    """What is already stored, when the run is resumed."""

    @classmethod
    def begin(
        cls,
        store: Store,
        command: Literal["run", "bench", "tune"],
        suites: Sequence[str],
        kernels: list[Kernel],
        settings: Settings,
        scope: object = None,
    ) -> "RunRecord":
        """`scope` is whatever else the command needs in order to resume."""
        writer = store.create()
        started = RunStarted(
            writer.name,
            command,
            time.time(),
            tuple(suites),
            replace(settings, run=writer.name),
            str(store.folder),
            tuple(sys.argv[1:]),
            _git_commit(kernels[0].root),
            __version__,
        )
        writer.begin(started, kernels, scope)
        return cls(started, kernels, writer)

    @classmethod
    def resume(cls, run: StoredRun) -> "RunRecord":
        """Raises `UsageError` if the run is still going."""
        writer = RunWriter(run.path)
        writer.resume()
        return cls(run.start, run.kernels(), writer, StoredRun(run.path))


def settings_for(builds: Sequence[Build], seed: int, effort: Effort) -> Settings:
    """The statistical cases share one budget of false alarms."""
    statistical = sum(len(build.indices) for build in builds if build.matrix.op.distribution)
    return Settings(seed, effort, false_alarm=FALSE_ALARMS_PER_RUN / max(1, statistical))


def _git_commit(folder: str) -> str | None:
    try:
        asked = subprocess.run(
            ["git", "-C", folder or ".", "rev-parse", "--verify", "HEAD"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=GIT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return asked.stdout.strip()
