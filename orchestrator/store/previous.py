"""Which earlier run a run is compared with."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec import Raw, Struct, msgpack

from orchestrator.store import Store, StoredRun

RUNS_SEARCHED = 50
"""How far back a run with the same selection flags is looked for."""


class _StoredSelection(Struct):
    """The part of what every command stores that says which cases it selected."""

    selection: Raw = Raw()


def previous_run(
    store: Store, command: str, suites: Sequence[str], before: str | None = None
) -> StoredRun | None:
    """The latest run of this command and these suites; with none named, of any suite."""
    return next(_earlier(store, command, suites, before), None)


def comparable_run(
    store: Store, command: str, suites: Sequence[str], selection: object, before: str | None = None
) -> StoredRun | None:
    """Prefers a run with the same selection: last night's, and not a `--failed` run since."""
    wanted = _flags(msgpack.encode(selection))
    runs = islice(_earlier(store, command, suites, before), RUNS_SEARCHED)
    same = (run for run in runs if _flags(run.scope(_StoredSelection).selection) == wanted)
    return next(same, None) or previous_run(store, command, suites, before)


def _flags(selection: Raw | bytes) -> dict[str, object]:
    """The flags that were given, since an earlier release stored fewer of those that were not."""
    return {
        flag: value
        for flag, value in msgpack.decode(selection or b"\x80").items()
        if value is not None
    }


def run_before(store: Store, later: StoredRun, any_suite: bool = False) -> StoredRun | None:
    selection = later.scope(_StoredSelection).selection
    alike = comparable_run(store, later.command, later.start.suites, selection, later.name)
    return alike or (previous_run(store, later.command, (), later.name) if any_suite else None)


def _earlier(
    store: Store, command: str, suites: Sequence[str], before: str | None
) -> Iterator[StoredRun]:
    wanted = sorted(map(os.path.normpath, suites))
    for run in store.newest_first():
        alike = not suites or sorted(map(os.path.normpath, run.start.suites)) == wanted
        if run.command == command and alike and (before is None or run.name < before):
            yield run
