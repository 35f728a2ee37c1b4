"""Every event goes through here: to the store first, then to each listener."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from operator import attrgetter

from orchestrator.errors import OrchestrateError
from orchestrator.events import Event, Listener, ResultsArrived, RunEnded
from orchestrator.run.record import RunRecord
from workers.results import FAILING, Status

FLUSH_SECONDS = 0.25
_status = attrgetter("status")


class Journal:
    def __init__(self, record: RunRecord, listeners: Sequence[Listener]) -> None:
        self.listeners = list(listeners)
        self.counts: Counter[Status] = Counter()
        self.error: str | None = None
        """Why the store takes no more. The listeners still hear everything."""
        self.revise: Callable[[ResultsArrived], None] = lambda event: None
        """May change results in place before anyone hears of them."""
        self._record = record
        self._flushed = time.monotonic()

    @property
    def has_failures(self) -> bool:
        return any(self.counts[status] for status in FAILING)

    def replay(self, progress: Listener) -> None:
        """Tell the listeners, and `progress`, what is already stored."""
        earlier = self._record.earlier
        for event in earlier.events() if earlier else [self._record.started]:
            if not isinstance(event, RunEnded):
                progress.handle(event)
                self._announce(event)

    def emit(self, event: Event) -> None:
        if isinstance(event, ResultsArrived):
            self.revise(event)
        self._write(self._record.writer.handle, event)
        self._announce(event)

    def flush_if_due(self, provisional: Callable[[], Iterable[ResultsArrived]]) -> None:
        """`provisional` gives results that are not final yet, and must not die with the driver."""
        if time.monotonic() - self._flushed >= FLUSH_SECONDS:
            for event in provisional():
                early = ResultsArrived(event.target, event.device, list(map(copy, event.results)))
                self.revise(early)
                self._write(self._record.writer.handle, early)
            self.flush()

    def flush(self) -> None:
        self._write(self._record.writer.flush)
        self._flushed = time.monotonic()

    def _announce(self, event: Event) -> None:
        if isinstance(event, ResultsArrived):
            self.counts.update(map(_status, event.results))
        for listener in self.listeners:
            listener.handle(event)

    def _write(self, method: Callable[..., None], *arguments: object) -> None:
        if self.error is None:
            try:
                method(*arguments)
            except OrchestrateError as error:
                self.error = str(error)
