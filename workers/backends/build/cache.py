"""The build cache: one folder per build, named after everything that decides its outcome.

A folder holds the sources, the commands, the log and the products. It counts only once its stamp
is written, and is made under a lock, so neither a second builder nor a kill leaves half a build.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from workers.model.result import Failed, Failure
from workers.system.files import cache_dir, cache_error, digest

STAMP = "build.done"
COMMANDS = "build.sh"
LOG = "build.log"
MAX_LOG_CHARACTERS = 6000
"""How much of a log's start, where the first error is, is reported. The folder keeps it all."""

Make = Callable[[Path], Iterable[Path] | None]
"""Builds in a folder that holds the files. Returns what else it read, such as system headers."""


def cached_build(files: Mapping[str, bytes], recipe: Sequence[str], make: Make) -> Path:
    """The folder in which `make` succeeded, now or earlier.

    `recipe` is all else that decides the outcome: commands, the compiler's identity, the target.
    A failure is not cached, since its cause may be the machine's, but its folder stays to be read.
    """
    folder = cache_dir() / "builds" / digest({**files, "/recipe": json.dumps(recipe).encode()})
    if _is_current(folder):
        return folder
    from filelock import FileLock  # It imports asyncio, which a warm start does without.

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_current(folder):
                _build(folder, files, make)
    except OSError as error:
        raise cache_error(error) from None
    return folder


def build_error(cause: str, message: str, log: str = "", folder: Path | None = None) -> Failed:
    if len(log) > MAX_LOG_CHARACTERS:
        log = f"{log[:MAX_LOG_CHARACTERS]}\n[{len(log) - MAX_LOG_CHARACTERS:,} more characters]"
    build_dir = str(folder) if folder else None
    return Failed(Failure("build", cause, message, output=log, build_dir=build_dir), "error")


def _build(folder: Path, files: Mapping[str, bytes], make: Make) -> None:
    (folder / STAMP).unlink(missing_ok=True)
    # A new folder, not an emptied one: the compiler of a killed build may still write to the old.
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    read = {str(path): _version(str(path)) for path in make(folder) or ()}
    (folder / STAMP).write_text(json.dumps(read))


def _is_current(folder: Path) -> bool:
    try:
        read = json.loads((folder / STAMP).read_bytes())  # Half a stamp is not JSON.
    except (OSError, ValueError):
        return False
    return all(_version(path) == version for path, version in read.items())


def _version(path: str) -> list[int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116 - hundreds of headers, in every new child.
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
