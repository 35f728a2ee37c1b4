"""The layout of a run's file, and the lock that its writer holds."""

import fcntl
import re
from pathlib import Path
from typing import BinaryIO, cast

from msgspec import Struct

from workers.model.result import Expectation, Observed

FORMAT_VERSION = 2
SUFFIX = ".sqlite"

SCHEMA = f"""
BEGIN;
-- What a replay needs, as MessagePack: `started`, `kernels`, `scope`; and at the end, `ended`.
-- Each `inputs N` is a `NodeInputs`.
CREATE TABLE facts (name TEXT PRIMARY KEY, body BLOB NOT NULL);
-- Every other stored event that is not a result, in order.
CREATE TABLE events (number INTEGER PRIMARY KEY, kind TEXT NOT NULL, body BLOB NOT NULL);
CREATE TABLE devices (number INTEGER PRIMARY KEY, body BLOB NOT NULL);
-- Apart from the results, because all cases of a build share one compile error.
CREATE TABLE failures (number INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE results (
    target INTEGER NOT NULL,
    position INTEGER NOT NULL,
    device INTEGER REFERENCES devices,
    id TEXT NOT NULL,
    direction TEXT NOT NULL,
    shape TEXT NOT NULL,
    status TEXT NOT NULL,
    seconds REAL NOT NULL,
    bound_used REAL,
    unjudged INTEGER NOT NULL,
    failure INTEGER REFERENCES failures,
    reason TEXT,
    attempts INTEGER NOT NULL,
    -- A `Details`, where the status is not simply what was observed, or it has such counts.
    details BLOB,
    tier TEXT,
    PRIMARY KEY (target, position)
) WITHOUT ROWID;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


UPGRADE_FROM_1 = f"""
BEGIN;
ALTER TABLE results ADD COLUMN details BLOB;
ALTER TABLE results ADD COLUMN tier TEXT;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
"""Format 1 is read as it is, and is upgraded only when its run is resumed."""


class Details(Struct, frozen=True, omit_defaults=True):
    """The fields of a `Result` from which its status and reason are derived, and some counts."""

    observed: Observed
    note: str | None = None
    intermittent: bool = False
    expected: Expectation | None = None
    launches: int | None = None
    judged: int | None = None
    too_wide: int = 0
    ulps_used: float | None = None


class NodeInputs(Struct, frozen=True, omit_defaults=True):
    """What builds on a node read, besides the files that were sent."""

    node: str
    files: dict[str, str] = {}
    """The `FileState.content` of each path."""
    tools: dict[str, str] = {}
    """The identity of each kernel's compiler."""
    shared: tuple[str, ...] = ()
    """The keys of both that were the same on the driver, which can therefore check them."""


def details_in_format_1(status: str, reason: str | None) -> Details:
    """Format 1 has only the derived status, and the baseline's part in it only as this wording."""
    if status == "flaky":
        return Details("fail", reason, intermittent=True)
    text = reason or ""
    if status == "xpass":
        is_listed = text.startswith("the baseline lists it")
        return Details("pass", expected=Expectation("baseline" if is_listed else "rule", text))
    if found := re.fullmatch(r"in the baseline as `(\w+)`: (.*)", text, re.DOTALL):
        is_flaky = found[1] == "flaky"
        observed = "fail" if is_flaky else cast(Observed, found[1])
        return Details(observed, None, is_flaky, Expectation("baseline", found[2]))
    return Details("fail", expected=Expectation("rule", text))


def lock_path(run: Path) -> Path:
    return run.with_suffix(".lock")


def try_lock(run: Path) -> BinaryIO | None:
    """The run's lock, held until it is closed or its holder dies. None if another has it."""
    lock = lock_path(run).open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock
