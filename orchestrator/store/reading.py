"""Reading a stored run, whether it ended, was killed, or is still going."""

import json
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property, lru_cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from msgspec import DecodeError, msgpack
from msgspec.structs import astuple, replace

from orchestrator.errors import ExitStatus, UsageError
from orchestrator.events import (
    Diagnosed,
    Event,
    ResultsArrived,
    RunEnded,
    RunStarted,
    Searched,
    Target,
    TargetsAdded,
    Timed,
)
from orchestrator.store.schema import FORMAT_VERSION, Details, NodeInputs, details_in_format_1
from workers.model.case import ascii_id, readable_id
from workers.model.device import Device
from workers.model.kernel import Kernel
from workers.model.result import FAILING, Failure, Result, Status

REPLAY_BATCH = 2000
_IS_FAILING = "status IN ({})".format(",".join(f"'{status}'" for status in sorted(FAILING)))

_DERIVED = ("flaky", "xfail", "xpass")
_decode_details = msgpack.Decoder(Details).decode
_IS_LISTED = "id IN (SELECT value FROM json_each(?))"
Found = tuple[Target, Device | None, Result]
T = TypeVar("T")


class DamagedRun(UsageError):
    """A run's file cannot be read. That is the store's trouble, and no mistake of the user's."""

    status = ExitStatus.INCOMPLETE


class EmptyRun(UsageError):
    """A run was killed before it stored anything."""


class StoredRun:
    """One run's file, never held open between calls. Raises `UsageError` if it cannot be read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.stem
        with self._reading() as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
        if not 0 <= version <= FORMAT_VERSION:
            raise UsageError(
                f"{path} is in store format {version}, and this version of orchestrate reads "
                f"formats 1 to {FORMAT_VERSION}: use the version that wrote it"
            )
        if version == 0:
            raise EmptyRun(f"{path} is empty: its run never began")
        self.start = self._fact("started", RunStarted)
        self.started = self.start.started
        self.command = self.start.command
        self.settings = self.start.settings

    def is_sound(self) -> bool:
        """Whether all of the file's pages can be read."""
        with suppress(DamagedRun), self._reading() as db:
            return bool(db.execute("PRAGMA quick_check(1)").fetchone() == ("ok",))
        return False

    def kernels(self) -> list[Kernel]:
        return self._fact("kernels", list[Kernel])

    def inputs(self) -> list[NodeInputs]:
        with self._reading() as db:
            rows = db.execute("SELECT body FROM facts WHERE name LIKE 'inputs %'")
            return [msgpack.decode(body, type=NodeInputs) for (body,) in rows]

    def scope(self, kind: type[T]) -> T:
        """What the command stored in order to resume."""
        return self._fact("scope", kind)

    @cached_property
    def targets(self) -> dict[int, Target]:
        with self._reading() as db:
            return _targets(db)

    def ending(self) -> RunEnded:
        with self._reading() as db:
            return self._ending(db)

    def events(self) -> Iterator[Event]:
        """Replays the run. Results come in plan order, and before their diagnoses."""
        with self._reading() as db:
            yield self.start
            rows = db.execute("SELECT body FROM events ORDER BY number")
            others = [_with_current_id(msgpack.decode(body, type=Event)) for (body,) in rows]
            yield from (event for event in others if not isinstance(event, Diagnosed))
            yield from _results(db)
            yield from (event for event in others if isinstance(event, Diagnosed))
            yield self._ending(db)

    def diagnoses(self) -> list[Diagnosed]:
        with self._reading() as db:
            query = "SELECT body FROM events WHERE kind = ? ORDER BY number"
            rows = db.execute(query, (Diagnosed.__struct_config__.tag,))
            return [msgpack.decode(body, type=Diagnosed) for (body,) in rows]

    def find(self, case_id: str) -> list[Found]:
        """The case's results, one for each target that has it."""
        names = {target.kernel for target in self.targets.values()}
        return self._where(_IS_LISTED, _spellings(names, [case_id]))

    def failures(self, per_target: int | None = None) -> list[Found]:
        """The results that fail the run, or only the first few of each target."""
        if per_target is None:
            return self._where(_IS_FAILING)
        condition = f"target = ? AND {_IS_FAILING}"
        with self._reading() as db:
            failed = db.execute(f"SELECT DISTINCT target FROM results WHERE {_IS_FAILING}")
            targets = [number for (number,) in failed]
            return [
                (batch.target, batch.device, result)
                for number in targets
                for batch in _results(db, condition, (number,), per_target, self.targets)
                for result in batch.results
            ]

    def failed_cases(self) -> list[tuple[Target, str]]:
        """The target and id of each result that fails the run."""
        return [(target, case_id) for target, case_id, _ in self._statuses(_IS_FAILING)]

    def counts(self) -> Counter[Status]:
        with self._reading() as db:
            return Counter(dict(db.execute("SELECT status, count(*) FROM results GROUP BY status")))

    def counts_by_target(self) -> dict[int, Counter[Status]]:
        found: dict[int, Counter[Status]] = {}
        with self._reading() as db:
            # Passes are counted apart, which needs no sorting and halves the time.
            query = """
                SELECT target, status, count(*) FROM results WHERE status = 'pass' GROUP BY target
                UNION ALL
                SELECT target, status, count(*) FROM results WHERE status != 'pass' GROUP BY 1, 2
            """
            for target, status, count in db.execute(query):
                found.setdefault(target, Counter())[status] = count
        return found

    def statuses(self, ids: Collection[str]) -> list[tuple[Target, str, Status]]:
        """How these cases ended, on each device that they ran on."""
        names = {target.kernel for target in self.targets.values()}
        return self._statuses(_IS_LISTED, _spellings(names, ids)) if ids else []

    def _statuses(self, condition: str, *values: object) -> list[tuple[Target, str, Status]]:
        with self._reading() as db:
            targets = _targets(db)
            rows = db.execute(f"SELECT target, id, status FROM results WHERE {condition}", values)
            return [(targets[at], _current(targets[at], each), status) for at, each, status in rows]

    def seconds(self) -> dict[int, float]:
        """The total time of each target's cases, by the target's number."""
        with self._reading() as db:
            return dict(db.execute("SELECT target, total(seconds) FROM results GROUP BY target"))

    def _where(self, condition: str, *values: object) -> list[Found]:
        with self._reading() as db:
            batches = _results(db, condition, values)
            return [(each.target, each.device, row) for each in batches for row in each.results]

    def _fact(self, name: str, kind: type[T]) -> T:
        with self._reading() as db:
            row = db.execute("SELECT body FROM facts WHERE name = ?", (name,)).fetchone()
            if row is None:
                raise EmptyRun(f"{self.path} is empty: its run never began")
            return msgpack.decode(row[0], type=kind)

    def _ending(self, db: sqlite3.Connection) -> RunEnded:
        if row := db.execute("SELECT body FROM facts WHERE name = 'ended'").fetchone():
            return msgpack.decode(row[0], type=RunEnded)
        failed = db.execute(f"SELECT 1 FROM results WHERE {_IS_FAILING} LIMIT 1").fetchone()
        return RunEnded(
            ExitStatus.FAILED if failed else ExitStatus.INCOMPLETE,
            seconds=0.0,
            incomplete=("the run was killed, or is still going",),
        )

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(_connect(self.path)) as db:
                db.execute("BEGIN")  # One view, while a live run writes on.
                yield db
        except (sqlite3.Error, DecodeError, LookupError, TypeError, ValueError) as error:
            raise DamagedRun(f"{self.path} cannot be read as a stored run: {error}") from None


def _current(target: Target, case_id: str) -> str:
    """Format 1 has only ASCII in its ids."""
    return case_id if target.kernel.isascii() else readable_id(target.kernel, case_id)


def _with_current_id(event: Event) -> Event:
    if isinstance(event, Diagnosed | Timed | Searched):
        return replace(event, case_id=_current(event.target, event.case_id))
    return event


def _spellings(kernels: Iterable[str], ids: Collection[str]) -> str:
    """The ids as a JSON list, in every form that they may be stored in."""
    names = [name for name in kernels if not name.isascii()]
    others = [
        spell(name, each) for name in names for spell in (ascii_id, readable_id) for each in ids
    ]
    return json.dumps([*ids, *others])


def _connect(path: Path) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode=ro"
    db = sqlite3.connect(uri, uri=True)
    try:
        db.execute("PRAGMA user_version")
    except sqlite3.OperationalError:
        # A killed run left its log, and the log's shared index cannot be made because the disk is
        # full or read-only. Without locks, SQLite keeps that index in memory.
        db.close()
        db = sqlite3.connect(f"{uri}&vfs=unix-none", uri=True)
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
    return db


def _targets(db: sqlite3.Connection) -> dict[int, Target]:
    rows = db.execute(
        "SELECT body FROM events WHERE kind = ?", (TargetsAdded.__struct_config__.tag,)
    )
    added = (msgpack.decode(body, type=TargetsAdded) for (body,) in rows)
    return {target.number: target for event in added for target in event.targets}


def _results(
    db: sqlite3.Connection,
    condition: str = "true",
    values: tuple[object, ...] = (),
    limit: int = -1,
    targets: dict[int, Target] | None = None,
) -> Iterator[ResultsArrived]:
    targets = targets or _targets(db)

    @lru_cache(maxsize=4096)
    def body(table: str, number: int) -> Any:
        (data,) = db.execute(f"SELECT body FROM {table} WHERE number = ?", (number,)).fetchone()
        return msgpack.decode(data, type=Device if table == "devices" else Failure)

    def result(row: tuple[Any, ...]) -> Result:
        _, index, _, case_id, direction, shape, status, seconds, bound_used, unjudged = row[:10]
        failure, note, attempts, *extra = row[10:]
        intermittent, expected, launches, judged, too_wide = False, None, None, None, 0
        ulps_used = None
        stored, tier = extra or (None, None)  # Format 1 lacks these columns.
        if stored or status in _DERIVED:
            facts = _decode_details(stored) if stored else details_in_format_1(status, note)
            status, note, intermittent, expected, *counts = astuple(facts)
            launches, judged, too_wide, ulps_used = counts
        case_id = _current(targets[row[0]], case_id)
        about = index, case_id, direction, _shape(shape), status, seconds, bound_used, unjudged
        failure = failure and body("failures", failure)
        rest = failure, note, attempts, intermittent, expected, launches
        return Result(
            *about, *rest, judged=judged, too_wide=too_wide, tier=tier, ulps_used=ulps_used
        )

    query = f"SELECT * FROM results WHERE {condition} ORDER BY target, position LIMIT ?"
    cursor = db.execute(query, (*values, limit))
    while rows := cursor.fetchmany(REPLAY_BATCH):
        for (target, device), group in groupby(rows, itemgetter(0, 2)):
            results = list(map(result, group))
            yield ResultsArrived(targets[target], device and body("devices", device), results)


@lru_cache(maxsize=4096)
def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x"))) if text else ()
