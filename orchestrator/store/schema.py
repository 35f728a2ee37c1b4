"""The layout of a run's file, and the lock that its writer holds."""

import fcntl
from pathlib import Path
from typing import BinaryIO

FORMAT_VERSION = 1
SUFFIX = ".sqlite"

SCHEMA = f"""
BEGIN;
-- What a replay needs, as MessagePack: `started`, `kernels`, `scope`; and at the end, `ended`.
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
    PRIMARY KEY (target, position)
) WITHOUT ROWID;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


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
