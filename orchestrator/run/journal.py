"""A run's record in the store, and the journal that writes each event there before it is shown."""

import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from operator import attrgetter
from typing import Literal, NamedTuple

from msgspec.structs import replace

from orchestrator.errors import OrchestrateError, UsageError
from orchestrator.events import Event, Listener, ResultsArrived, RunEnded, RunStarted
from orchestrator.run.selection import Build
from orchestrator.store import RunWriter, Store, StoredRun
from orchestrator.store.schema import NodeInputs
from orchestrator.suite import suite_files
from workers import __version__
from workers.model.case import Effort
from workers.model.job import Settings
from workers.model.kernel import Kernel
from workers.model.result import FAILING, Status
from workers.model.text import encodable, not_utf8
from workers.system.deadlines import run_until

FALSE_ALARMS_PER_RUN = 1e-6
GIT_SECONDS = 5.0


class RunRecord(NamedTuple):
    """What a run consists of, and the file that it is written to, if any."""

    started: RunStarted
    kernels: list[Kernel]
    writer: RunWriter | None = None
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
        if name := not_utf8((suites, str(store.folder), scope)):
            raise UsageError(
                f"`{name}` is not UTF-8, so a run cannot record it: rename it, or run from inside "
                "the folder that has such a name"
            )
        writer = store.create()
        started = RunStarted(
            writer.name,
            command,
            time.time(),
            tuple(suites),
            replace(settings, run=writer.name),
            str(store.folder),
            tuple(map(encodable, sys.argv[1:])),
            _git_commit(kernels[0].root),
            __version__,
            suite_files(suites),
        )
        writer.begin(started, kernels, scope)
        return cls(started, kernels, writer)

    @classmethod
    def unstored(cls, kernels: list[Kernel], settings: Settings) -> "RunRecord":
        return cls(RunStarted("", "run", time.time(), (), settings, ""), kernels)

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
    command = ["git", "-C", folder or ".", "rev-parse", "--verify", "HEAD"]
    try:
        asked = run_until(command, GIT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return None
    return None if asked.returncode else asked.stdout.decode(errors="replace").strip()


FLUSH_SECONDS = 0.25
_status = attrgetter("status")


class Journal:
    def __init__(self, record: RunRecord, listeners: Sequence[Listener]) -> None:
        self.listeners = list(listeners)
        self.counts: Counter[Status] = Counter()
        self.error: str | None = None
        """Why the store cannot be written. The listeners still get every event."""
        self.expect: Callable[[ResultsArrived], None] = lambda event: None
        """Attaches the baseline's expectations to results before they are stored or shown."""
        self._record = record
        self._flushed = time.monotonic()

    @property
    def has_failures(self) -> bool:
        return any(self.counts[status] for status in FAILING)

    def replay(self, progress: Listener) -> None:
        """Gives the listeners, and `progress`, the events that are already stored."""
        earlier = self._record.earlier
        for event in earlier.events() if earlier else [self._record.started]:
            if not isinstance(event, RunEnded):
                progress.handle(event)
                self._announce(event)

    def emit(self, event: Event) -> None:
        if isinstance(event, ResultsArrived):
            self.expect(event)
        self._write(RunWriter.handle, event)
        self._announce(event)

    def store_inputs(self, inputs: NodeInputs) -> None:
        self._write(RunWriter.add_inputs, inputs)

    def flush_if_due(self, provisional: Callable[[], Iterable[ResultsArrived]]) -> None:
        """Commits the store. `provisional` gives results that await a retry, and must survive a
        kill.
        """
        if time.monotonic() - self._flushed >= FLUSH_SECONDS:
            for event in provisional():
                early = ResultsArrived(event.target, event.device, list(map(copy, event.results)))
                self.expect(early)
                self._write(RunWriter.handle, early)
            self.flush()

    def flush(self) -> None:
        self._write(RunWriter.flush)
        self._flushed = time.monotonic()

    def _announce(self, event: Event) -> None:
        if isinstance(event, ResultsArrived):
            self.counts.update(map(_status, event.results))
        for listener in self.listeners:
            listener.handle(event)

    def _write(self, method: Callable[..., None], *arguments: object) -> None:
        if self.error is None and self._record.writer:
            try:
                method(self._record.writer, *arguments)
            except OrchestrateError as error:
                self.error = str(error)
