"""A kernel's files on this machine: unpacked into the cache, and imported if they are Python."""

import ctypes
import hashlib
import importlib
import importlib.util
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import platformdirs

from workers.model.result import MachineError

_MFD_CLOEXEC = 1


def cache_dir() -> Path:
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
    folder.mkdir(mode=0o700, exist_ok=True)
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
        hasher.update(f"{path}\0{len(content)}\0".encode())
        hasher.update(content)
    return hasher.hexdigest()[:24]


def unpack(files: Mapping[str, bytes]) -> Path:
    """A folder that holds exactly these files. It appears whole or not at all."""
    folder = cache_dir() / "sources" / digest(files)
    if folder.is_dir():
        return folder
    draft = folder.with_name(f"draft-{uuid.uuid4().hex}")
    try:
        draft.mkdir(parents=True)
        for path, content in files.items():
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).write_bytes(content)
        draft.rename(folder)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        if not folder.is_dir():  # Otherwise another process got there first.
            raise cache_error(error) from None
    return folder


def import_file(path: Path) -> ModuleType:
    """Import a user's file under a name of its own, so that `triton.py` shadows nothing."""
    name = f"_suite_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}_{path.stem}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path.name} is not a Python file")
    _prefer_neighbours(path.parent)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


_neighbour_folders: list[str] = []


def _prefer_neighbours(folder: Path) -> None:
    """Lets a file import the modules in its folder: after installed ones, not another suite's."""
    for earlier in _neighbour_folders:
        if earlier in sys.path:
            sys.path.remove(earlier)
        for name, module in list(sys.modules.items()):
            origin = getattr(module, "__dict__", {}).get("__file__") or ""
            if origin.startswith(earlier + os.sep) and not name.startswith("_suite_"):
                del sys.modules[name]
    _neighbour_folders[:] = [str(folder)]
    sys.path.append(str(folder))


def find_object(files: Mapping[str, bytes], reference: str) -> Any:
    """What `PATH:NAME` names among these files, or `MODULE:NAME` among installed packages."""
    place, _, name = reference.rpartition(":")
    module = (
        import_file(unpack(files) / place) if place in files else importlib.import_module(place)
    )
    return reduce(getattr, name.split("."), module)
