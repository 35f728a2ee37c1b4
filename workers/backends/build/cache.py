"""The build cache: one folder per build, named after the files and commands that were sent.

A folder holds the sources, the commands, the log and the products. It counts only while its stamp
is true: of these files, and of all that the build read or looked for elsewhere. It is made under a
lock, so neither a second builder nor a kill leaves half a build.
"""

import json
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from workers.model.job import FileState
from workers.model.result import Failed, Failure, MachineError
from workers.model.watchdog import BUILD_SECONDS
from workers.system.files import cache_dir, cache_error, digest

STAMP = "build.done"
COMMANDS = "build.sh"
LOG = "build.log"
MAX_LOG_CHARACTERS = 6000
"""How much of a log's start, where the first error is, is reported. The folder keeps it all."""
LOCK_SECONDS = 0.9 * BUILD_SECONDS
"""Less than a build's own deadline, which would blame the kernel."""
MAX_SUMMED_BYTES = 16 * 2**20
"""A larger file outside a build, such as the compiler, is known by its size and time."""
HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".def", ".cl")
ATTEMPTS = 3


class Inputs(NamedTuple):
    outside: Iterable[str] = ()
    """The absolute paths that a build read, or would have read had they been there."""
    missed: Iterable[str] = ()
    """The paths in its own folder that it would have read had they been there."""


class Stamp(msgspec.Struct, frozen=True):
    own: dict[str, int]
    """The checksum of each file in the folder."""
    outside: dict[str, FileState]
    missed: list[str]
    tools: str


Make = Callable[[Path], Inputs | None]
"""Builds in a folder that holds the files."""


def cached_build(
    files: Mapping[str, bytes],
    recipe: Sequence[str],
    make: Make,
    folders: Mapping[str, str] = {},
    tools: str = "",
) -> Path:
    """The folder in which `make` succeeded, now or earlier.

    `recipe` has the commands and the target, `folders` is `Kernel.folders`, and `tools` changes
    with the compiler. A failure is not cached, since its cause may be the machine's, but its
    folder stays to be read.
    """
    key = json.dumps([recipe, folders, tools]).encode()
    folder = cache_dir() / "builds" / digest({**files, "/recipe": key})
    if _is_current(folder):
        return folder
    from filelock import FileLock, Timeout  # It imports asyncio, which a warm start does without.

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock"), timeout=LOCK_SECONDS):
            if _is_current(folder):
                return folder
            for _ in range(ATTEMPTS):
                _lay_out(folder, files, folders)
                if not (changed := _build(folder, make, tools)):
                    return folder
            raise MachineError(f"{changed} keeps changing while a kernel is built from it")
    except Timeout as error:
        raise MachineError(f"{error.lock_file} has been locked for {LOCK_SECONDS:g} s") from None
    except OSError as error:
        raise cache_error(error) from None


def build_error(cause: str, message: str, log: str = "", folder: Path | None = None) -> Failed:
    if len(log) > MAX_LOG_CHARACTERS:
        log = f"{log[:MAX_LOG_CHARACTERS]}\n[{len(log) - MAX_LOG_CHARACTERS:,} more characters]"
    build_dir = str(folder) if folder else None
    return Failed(Failure("build", cause, message, output=log, build_dir=build_dir), "error")


def keep_text(path: Path, text: str) -> None:
    """Writes a file for the user to read into a build's folder. Raises `MachineError`."""
    try:
        path.write_text(text, "utf-8", "surrogateescape")
    except OSError as error:
        raise cache_error(error) from None


def read_stamp(folder: Path) -> Stamp | None:
    with suppress(OSError, ValueError, msgspec.DecodeError):
        return msgspec.convert(json.loads((folder / STAMP).read_bytes()), Stamp)
    return None


def version(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)  # noqa: PTH116 - hundreds of headers, in every new child.
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_state(path: str) -> FileState:
    if (found := version(path)) is None:
        return FileState(None, "absent")
    with suppress(OSError):
        if Path(path).is_dir():
            headers = (each.name for each in Path(path).iterdir() if each.suffix in HEADER_SUFFIXES)
            return FileState(found, digest(dict.fromkeys(map(ascii, headers), b"")))
        if found[0] <= MAX_SUMMED_BYTES and Path(path).is_file():
            return FileState(found, f"{found[0]} {_checksum(Path(path))}")
    return FileState(found, f"{found[0]} at {found[1]}")


def _lay_out(folder: Path, files: Mapping[str, bytes], folders: Mapping[str, str]) -> None:
    # A new folder, not an emptied one: the compiler of a killed build may still write to the old.
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.unlink()  # Damage may leave a file in its place.
    folder.mkdir(exist_ok=True)
    (folder / STAMP).unlink(missing_ok=True)
    for path, real in folders.items():
        (folder / real).mkdir(parents=True, exist_ok=True)
        if path != real:
            (link := folder / path).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(folder / real, link.parent))
    write_files(folder, files)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)


def _build(folder: Path, make: Make, tools: str) -> str | None:
    """Builds and stamps, or returns a file that changed meanwhile: either version may be in."""
    began = time.time_ns()
    inputs = make(folder) or Inputs()
    inside = (f"{folder}/", f"{folder.resolve()}/")
    outside = {p: file_state(p) for p in set(inputs.outside) if not f"{p}/".startswith(inside)}
    for path, state in outside.items():
        if state.version and began < state.version[2] <= time.time_ns() and Path(path).is_file():
            return path
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    own = {str(path.relative_to(folder)): _checksum(path) for path in paths}
    stamp = Stamp(own, outside, sorted(set(inputs.missed)), tools)
    (folder / STAMP).write_text(json.dumps(msgspec.to_builtins(stamp)))
    return None


def _is_current(folder: Path) -> bool:
    if stamp := read_stamp(folder):
        with suppress(OSError):
            is_whole = all(_checksum(folder / path) == crc for path, crc in stamp.own.items())
            return is_whole and all(version(p) == s.version for p, s in stamp.outside.items())
    return False


def _checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())
