"""A kernel's files on this machine, unpacked into the cache."""

import ctypes
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Mapping
from importlib.machinery import all_suffixes
from pathlib import Path

import platformdirs

from workers.model.result import MachineError
from workers.model.text import not_utf8

REPAIR_SECONDS = 60
_MFD_CLOEXEC = 1


def cache_dir() -> Path:
    """Raises `MachineError`."""
    if not_utf8(str(folder := _chosen_cache())):  # It is in compilers' commands and in results.
        raise MachineError(f"the cache {folder} is not named in UTF-8; ORCHESTRATE_CACHE moves it")
    return folder


def _chosen_cache() -> Path:
    if chosen := os.environ.get("ORCHESTRATE_CACHE"):
        return Path(chosen).absolute()
    usual = platformdirs.user_cache_path("orchestrate")
    nearest = next(path for path in (usual, *usual.parents) if os.access(path, os.F_OK))
    return usual if os.access(nearest, os.W_OK | os.X_OK) else _temporary_cache()


def cache_error(error: OSError) -> MachineError:
    where = f"the cache {cache_dir()} (ORCHESTRATE_CACHE moves it)"
    return MachineError(f"cannot write to {where}: {error.strerror or error}")


def _temporary_cache() -> Path:
    """A cache for an account with no writable home, as in many containers."""
    folder = Path(tempfile.gettempdir(), f"orchestrate-cache-{os.getuid()}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        message = f"cannot make {folder}: {error.strerror}; set ORCHESTRATE_CACHE to a folder"
        raise MachineError(message) from None
    if folder.lstat().st_uid != os.getuid():  # Code is loaded from it.
        raise MachineError(f"{folder} is another user's; set ORCHESTRATE_CACHE to a folder")
    return folder


def memory_file(name: str) -> int:
    """The descriptor of a file in memory. conda-forge's Python lacks `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def digest(files: Mapping[str, bytes]) -> str:
    hasher = hashlib.sha256()
    for path, content in sorted(files.items()):
        hasher.update(os.fsencode(f"{path}\0{len(content)}\0"))
        hasher.update(content)
    return hasher.hexdigest()[:24]


def unpack(files: Mapping[str, bytes]) -> Path:
    """A folder that holds these files, and no other module. Raises `MachineError`."""
    try:
        folder = cache_dir() / "sources" / digest(files)
        if not os.path.lexists(folder):
            _write(folder, files)
        if not _holds(folder, files):
            from filelock import FileLock  # It imports asyncio, which a sound cache does without.

            with FileLock(folder.with_suffix(".lock"), timeout=REPAIR_SECONDS):
                if not _holds(folder, files):
                    _write(folder, files, replacing=True)
    except OSError as error:
        raise cache_error(error) from None
    return folder


def _holds(folder: Path, files: Mapping[str, bytes]) -> bool:
    """Other files than modules do not count, since a kernel may write beside itself."""
    suffixes = tuple(all_suffixes())
    try:
        paths = (path for path in folder.rglob("*") if path.parent.name != "__pycache__")
        modules = (path for path in paths if path.name.endswith(suffixes) and path.is_file())
        if not folder.is_dir() or any(str(p.relative_to(folder)) not in files for p in modules):
            return False
        return all((folder / path).read_bytes() == content for path, content in files.items())
    except OSError:
        return False


def _write(folder: Path, files: Mapping[str, bytes], replacing: bool = False) -> None:
    """The folder appears whole or not at all."""
    draft = folder.with_name(f"draft-{uuid.uuid4().hex}")
    try:
        (draft / "new").mkdir(parents=True)
        for path, content in files.items():
            (draft / "new" / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / "new" / path).write_bytes(content)
        if replacing:
            folder.rename(draft / "damaged")
        (draft / "new").rename(folder)
    except OSError:
        if not _holds(folder, files):  # Otherwise another process got there first.
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
