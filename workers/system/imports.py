"""Imports a user's Python file as `python FILE` would, apart from every other file.

Python has one `sys.path` and one `sys.modules`, and a function may import when it is called. So
each file has an `ImportScope`, which puts its folder and its modules there while its code runs.
"""

import hashlib
import importlib
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from importlib import machinery
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from itertools import takewhile
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from workers.system.files import unpack
from workers.system.python_text import imported_packages

IN_PACKAGE = "/./"
"""In `BASE/./pkg/k.py`, marks a file that is imported as `python -m pkg.k` would in BASE."""
SHARED = {"orchestrator", "numpy", "ml_dtypes"}
"""The packages whose objects a user's code exchanges with this tool, so that both need one copy.

The back ends add their frameworks.
"""

_lock = threading.RLock()
_scopes: dict[tuple[Path, str], "ImportScope"] = {}
_entered: list["ImportScope"] = []


class _SourceLoader(machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Compiles anew, since bytecode can be stale, and keeps the asserts that -O would drop."""
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True, optimize=0)


class _Finder(machinery.FileFinder):
    def __init__(self, folder: str, passed_over: set[str]) -> None:
        super().__init__(
            folder,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (_SourceLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )
        self._passed_over = passed_over

    def find_spec(self, fullname: str, target: Any = None) -> machinery.ModuleSpec | None:
        return None if fullname in self._passed_over else super().find_spec(fullname, target)


class ImportScope:
    """The search path and the modules of one file. It is a context manager, and may be nested."""

    def __init__(self, root: Path, files: Mapping[str, bytes], place: str) -> None:
        self._root = root
        base, in_package, _ = place.rpartition(IN_PACKAGE)
        self._path = [*([str(root / base)] if in_package else []), str((root / place).parent)]
        self._id = f"_suite_{hashlib.sha256(os.fsencode(root / place)).hexdigest()[:12]}"
        found = _top_level_modules(root, files, self._path)
        self.installed = {name for name, path in found.items() if _gives_way(name, path, files)}
        """The names in its folders that mean an installed module all the same."""
        self.names = found.keys() - self.installed
        """The top-level modules that are its own."""
        self._modules: dict[str, ModuleType] = {}

    def __enter__(self) -> None:
        _lock.acquire()
        self._switch(_entered[-1] if _entered else None, self)
        _entered.append(self)

    def __exit__(self, *_: object) -> None:
        try:
            _entered.pop()
            self._switch(self, _entered[-1] if _entered else None)
        finally:
            _lock.release()

    @staticmethod
    def _switch(old: "ImportScope | None", new: "ImportScope | None") -> None:
        if old and old is not new:
            old._withdraw()
        if new and old is not new:
            new._install()

    def _install(self) -> None:
        self._hidden = {}
        if taken := [name for name in self.names if name in sys.modules]:
            # This tool's own submodules stay within reach, since `orchestrator.op` needs them.
            inside = tuple(f"{name}." for name in taken if name != "workers")
            hidden = [n for n in list(sys.modules) if n in taken or n.startswith(inside)]
            self._hidden = {name: sys.modules.pop(name) for name in hidden}
        self._last_shared = next(reversed(sys.modules))
        sys.modules.update(self._modules)
        self._shared_path = list(sys.path)
        sys.path[:0] = self._path
        sys.path_hooks.insert(0, self._finder)

    def _withdraw(self) -> None:
        sys.path_hooks.remove(self._finder)
        # What the file added to the path is its own. What an installed package added is not.
        shared = [p for p in sys.path if p in self._shared_path or f"-packages{os.sep}" in str(p)]
        self._path = [entry for entry in sys.path if entry not in shared]
        new = list(takewhile(self._last_shared.__ne__, reversed(sys.modules)))
        self.names |= {name for name in new if name not in self._modules and self._holds(name)}
        own = [name for name in new if name.partition(".")[0] in self.names]
        self._modules = {name: sys.modules.pop(name) for name in own if not _is_ours(name)}
        sys.modules.update(self._hidden)
        sys.path[:] = self._shared_path + [p for p in shared if p not in self._shared_path]
        for entry in self._path:
            sys.path_importer_cache.pop(entry, None)

    def _holds(self, name: str) -> bool:
        """Whether this is a top-level module from one of its folders."""
        spec = getattr(sys.modules[name], "__dict__", {}).get("__spec__")
        if "." in name or name.startswith("_suite_") or not spec:
            return False
        places = spec.submodule_search_locations or [spec.origin or ""]
        folders = {os.path.abspath(entry) for entry in self._path}  # noqa: PTH100
        return any(os.path.dirname(os.path.normpath(p)) in folders for p in places)  # noqa: PTH120

    def _finder(self, folder: str) -> _Finder:
        if not Path(folder).is_relative_to(self._root) or not Path(folder).is_dir():
            raise ImportError
        return _Finder(folder, self.installed)

    def load(self, place: str) -> ModuleType:
        """Imports a file. A script gets a name of its own, so that `triton.py` shadows nothing."""
        base, in_package, inner = place.rpartition(IN_PACKAGE)
        path = self._root / place
        with self:
            if not in_package:
                return _executed(f"{self._id}_{path.stem}", path)
            top, *parts = Path(inner).with_suffix("").parts
            name = top if top in self.names else self._id
            _executed(name, self._root / base / top)
            return importlib.import_module(".".join([name, *parts]).removesuffix(".__init__"))


def _is_ours(name: str) -> bool:
    module = sys.modules[name] if name.startswith("workers.") else None
    return str(getattr(module, "__file__", "")).startswith(str(Path(__file__).parents[1]) + os.sep)


def _executed(name: str, path: Path) -> ModuleType:
    """The module of a file, or the package of a folder."""
    if name in sys.modules:
        return sys.modules[name]
    file = path / "__init__.py" if path.is_dir() else path
    if path.is_dir() and not file.exists():
        spec = machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(path)]
    elif found := spec_from_file_location(name, file, loader=_SourceLoader(name, str(file))):
        spec = found
    module = sys.modules[name] = module_from_spec(spec)
    try:
        if spec.loader:
            spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)
        raise
    return module


def _top_level_modules(root: Path, files: Mapping[str, bytes], path: list[str]) -> dict[str, Path]:
    """The file or folder of each name that these folders offer, or that `sys.path` may come to."""
    folders = list(map(Path, path))
    if any(b"sys.path" in text for name, text in files.items() if name.endswith(".py")):
        parents = {parent for name in files for parent in Path(name).parents}
        folders += (root / each for each in parents if str(each / "__init__.py") not in files)
    entries = [entry for folder in reversed(folders) for entry in folder.iterdir()]
    suffixes = tuple(machinery.all_suffixes())
    modules = [e for e in entries if e.name.endswith(suffixes) or (e / "__init__.py").exists()]
    named = {e.name: e for e in entries if e.is_dir()} | {e.name.split(".")[0]: e for e in modules}
    return {name: entry for name, entry in named.items() if name.isidentifier()}


def _gives_way(name: str, path: Path, files: Mapping[str, bytes]) -> bool:
    """Whether an installed module keeps its name against this file or folder.

    Kernels are often named after an op or a library, as `copy.py` and `scipy.py` are. Such a file
    does not want itself, and no library wants it.
    """
    if path.is_dir() and not (path / "__init__.py").exists():
        installed = machinery.PathFinder.find_spec(name)
        if name in sys.stdlib_module_names or (installed and installed.origin):
            return True  # Python prefers any module to a namespace package.
    if name in sys.builtin_module_names or machinery.FrozenImporter.find_spec(name):
        return True
    if name in SHARED or (path.suffix == ".py" and name in imported_packages(path.read_bytes())):
        return name in sys.modules or find_spec(name) is not None
    texts = (text for file, text in files.items() if file.endswith(".py"))
    return name in sys.stdlib_module_names and not any(name in imported_packages(t) for t in texts)


def scope_of(files: Mapping[str, bytes], reference: str) -> ImportScope | None:
    """The scope of `PATH:NAME`, or None for `MODULE:NAME`. Raises `MachineError`."""
    place = reference.rpartition(":")[0]
    if os.path.normpath(place) not in files:
        return None
    root = unpack(files)
    with _lock:
        if (root, place) not in _scopes:
            _scopes[root, place] = ImportScope(root, files, place)
        return _scopes[root, place]


def current_scope() -> AbstractContextManager[None]:
    """The scope of the file that is being imported, for the functions that it hands over."""
    with _lock:
        return _entered[-1] if _entered else nullcontext()


def find_module(scope: ImportScope | None, reference: str) -> ModuleType:
    place = reference.rpartition(":")[0]
    return scope.load(place) if scope else importlib.import_module(place)


def find_object(scope: ImportScope | None, reference: str) -> Any:
    """What `PATH:NAME` names in its scope, or `MODULE:NAME` among installed packages."""
    module = find_module(scope, reference)
    with scope or nullcontext():
        return reduce(getattr, reference.rpartition(":")[2].split("."), module)
