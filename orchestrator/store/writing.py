"""Writing a run's events to its file as they happen."""

import sqlite3
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from msgspec import msgpack

from orchestrator.errors import OrchestrateError, UsageError
from orchestrator.events import Event, ResultsArrived, RunEnded, RunStarted, WorkerChanged
from orchestrator.store.schema import (
    SCHEMA,
    UPGRADE_FROM_1,
    Details,
    NodeInputs,
    lock_path,
    try_lock,
)
from workers.model.device import Device
from workers.model.kernel import Kernel
from workers.model.result import Failure, Result


class RunWriter:
    """A listener. After `flush`, the events so far survive the death of this process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.stem
        self._devices: dict[Device, int | None] = {}
        self._last_failure: tuple[Failure, int | None] | None = None
        with self._writing():
            lock = try_lock(path)
            if lock is None:
                raise UsageError(f"run {self.name} is still going, in another process")
            self._lock = lock
            self._db = sqlite3.connect(path)
            # With a write-ahead log, a reader never holds the run up and a commit needs no fsync.
            self._db.execute("PRAGMA synchronous = NORMAL")
            self._db.execute("PRAGMA journal_mode = WAL")
            # On a cluster thousands of targets grow at once, each on a page of its own.
            self._db.execute("PRAGMA cache_size = -16384")
            self._db.execute("PRAGMA wal_autocheckpoint = 10000")

    def begin(self, started: RunStarted, kernels: Sequence[Kernel], scope: object) -> None:
        """Fill a new file. `scope` is whatever else the command needs to resume."""
        with self._writing():
            self._db.executescript(SCHEMA)
            for name, fact in {"started": started, "kernels": kernels, "scope": scope}.items():
                self._set_fact(name, fact)
            self._db.commit()

    def resume(self) -> None:
        with self._writing():
            if self._db.execute("PRAGMA user_version").fetchone() == (1,):
                self._db.executescript(UPGRADE_FROM_1)
            self._db.execute("DELETE FROM facts WHERE name = 'ended'")
            self._db.commit()

    def handle(self, event: Event) -> None:
        if isinstance(event, WorkerChanged | RunStarted):
            return
        with self._writing():
            if isinstance(event, ResultsArrived):
                self._add_results(event)
            elif isinstance(event, RunEnded):
                self._set_fact("ended", event)
                self._db.commit()
            else:
                row = (event.__struct_config__.tag, msgpack.encode(event))
                self._db.execute("INSERT INTO events (kind, body) VALUES (?, ?)", row)

    def add_inputs(self, inputs: NodeInputs) -> None:
        with self._writing():
            self._set_fact(f"inputs {uuid.uuid4().hex}", inputs)

    def flush(self) -> None:
        if self._db.in_transaction:
            with self._writing():
                self._db.commit()

    def close(self) -> None:
        """What was not flushed is dropped."""
        with suppress(sqlite3.Error):  # The log then stays, and readers follow it.
            self._db.rollback()
            self._db.execute("PRAGMA busy_timeout = 0")
            self._db.execute("PRAGMA journal_mode = DELETE")
        self._db.close()
        lock_path(self.path).unlink(missing_ok=True)
        self._lock.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            raise OrchestrateError(
                f"cannot write to {self.path}: {error}. What is stored is intact: free some space "
                "and finish the run with --resume"
            ) from None

    def _set_fact(self, name: str, fact: object) -> None:
        self._db.execute("REPLACE INTO facts VALUES (?, ?)", (name, msgpack.encode(fact)))

    def _add_results(self, event: ResultsArrived) -> None:
        target = event.target.number
        device = event.device and self._device_number(event.device)
        rows = [
            (
                target,
                result.index,
                device,
                result.id,
                result.direction,
                _shape_text(result.shape),
                result.status,
                result.seconds,
                result.bound_used,
                result.unjudged,
                result.failure and self._failure_number(result.failure),
                result.reason,
                result.attempts,
                _details(result),
                result.tier,
            )
            for result in event.results
        ]
        # A result that waits for a repeat is stored early, and again when it is final.
        self._db.executemany("REPLACE INTO results VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)", rows)

    def _device_number(self, device: Device) -> int | None:
        if device not in self._devices:
            self._devices[device] = self._add_body("devices", device)
        return self._devices[device]

    def _failure_number(self, failure: Failure) -> int | None:
        if self._last_failure is None or self._last_failure[0] != failure:
            self._last_failure = (failure, self._add_body("failures", failure))
        return self._last_failure[1]

    def _add_body(self, table: str, body: object) -> int | None:
        statement = f"INSERT INTO {table} (body) VALUES (?)"
        return self._db.execute(statement, (msgpack.encode(body),)).lastrowid


def _details(result: Result) -> bytes | None:
    counts = result.launches, result.judged, result.too_wide, result.ulps_used
    if not (result.expected or result.intermittent) and counts == (None, None, 0, None):
        return None
    facts = result.observed, result.note, result.intermittent, result.expected
    return msgpack.encode(Details(*facts, *counts))


@lru_cache(maxsize=4096)
def _shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
