"""Finds the modules and data files that a kernel, an op or a check uses from its own tree.

The text is read, not run, since a function may import only for some inputs. A file too many costs
little, while one too few could let an installed module take its place.
"""

import ast
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import PathFinder, all_suffixes
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from orchestrator.suite.mistakes import MistakeError
from orchestrator.suite.paths import find_file, is_file, is_folder
from workers.system.imports import SHARED
from workers.system.python_text import imported_packages, imports_in, syntax_nodes

ANCESTORS = 4
"""How far up a path that is made from `__file__` is looked for."""

_IMPORTS_BY_NAME = re.compile(rb"import_module|__import__|find_spec|__all__")
_COMPUTES_NAMES = re.compile(
    rb"""(import_module|__import__)(?!\(\s*["']\w[\w.]*["']\s*[,)]|\s*$)"""
    rb"|iter_modules|walk_packages|resolve_name|run_module|(?<![\w.])exec\(",
    re.MULTILINE,
)
_OPENS_FILES = re.compile(rb"__file__|__path__|__spec__|resources|pkgutil")
_EXTENDS_PATH = re.compile(rb"sys\.path|from sys import|addsitedir")
_FILE_NAME = re.compile(r"[^\0\n/][^\0\n]{0,200}")


class Module(NamedTuple):
    path: Path
    base: Path | None
    """The folder above its package, unless it runs as a script."""


def module_at(path: Path, read: Callable[[Path], bytes]) -> Module:
    """A file as Python runs it: from where a link leads, and in its package if it needs that."""
    if path.is_symlink() and path.resolve().suffix == ".py":
        path = path.resolve()
    levels = max((level for level, _ in imports_in(read(path))), default=0)
    if not 0 < levels < len(path.parents):
        return Module(path, None)
    base = path.parents[levels]
    while is_file(base / "__init__.py") and base != base.parent:
        base = base.parent
    return Module(path, base)


def local_module(origin: str, folder: Path, read: Callable[[Path], bytes]) -> Module | None:
    """The file that `ORIGIN` in `ORIGIN:NAME` means, unless that is an installed module."""
    if origin.endswith(".py") or "/" in origin:
        return module_at(find_file(origin, folder), read)
    top, *inner = parts = origin.split(".")
    if not all(part.isidentifier() for part in parts):
        raise MistakeError(f"`{origin}` is neither a Python file nor a module's name")
    if top in SHARED and find_spec(top):
        return None
    if is_file(package := folder.joinpath(*parts, "__init__.py")):
        return Module(package, folder)
    if not is_file(path := folder.joinpath(*parts).with_suffix(".py")):
        if is_file(folder / top / "__init__.py"):
            raise MistakeError(f"the package `{top}` beside the suite has no `{origin}`")
        return None
    if not inner:  # A file that imports its own name wraps a library of that name.
        is_wrapper = top in imported_packages(read(path)) and find_spec(top)
        return None if is_wrapper else module_at(path, read)
    installed = None if is_file(folder / top / "__init__.py") else PathFinder.find_spec(top)
    return None if installed and installed.origin else Module(path, folder)


def add_with_imports(module: Module, add: Callable[[Path], bytes]) -> set[Path]:
    """Calls `add` on a module and all that it uses. Returns the folders that paths start from."""
    # Each folder that may be on `sys.path`, with the one that it is reached from.
    searched = {folder: folder for folder in (module.base, module.path.parent) if folder}
    anchors, texts, found = set(searched), dict[Path, bytes](), {module.path}
    scanned: dict[Path, int] = {}
    walked: set[Path] = set()
    if module.base:
        found.update(_files_of(module.base, module.path.relative_to(module.base).parent.parts))
    while True:
        known = len(found), len(searched)
        texts |= {path: add(path) for path in found - texts.keys()}
        for path, text in texts.items():
            if path.suffix == ".py" and scanned.get(path) != len(searched):
                scanned[path] = len(searched)
                for anchor, file in _used_by(path, text, searched, walked):
                    anchors.add(anchor)
                    found.add(file)
        if known == (len(found), len(searched)):
            return anchors


def _used_by(
    path: Path, text: bytes, searched: dict[Path, Path], walked: set[Path]
) -> Iterator[tuple[Path, Path]]:
    """Yields each file that a module may use, after its anchor.

    Adds to `searched`, and to `walked` the folders whose modules have all been yielded.
    """
    imports, strings = imports_in(text), set(_strings(text))
    if _OPENS_FILES.search(text):
        names = sorted(filter(_FILE_NAME.fullmatch, strings))
        folders = _named_folders(path, names)
        if _EXTENDS_PATH.search(text):
            searched |= folders | searched
        for folder, anchor in folders.items():
            yield from ((anchor, file) for file in _named_files(folder, names))
    if _IMPORTS_BY_NAME.search(text):
        imports = imports | {(level, name) for name in strings for level in (0, 1)}
    for level, name in imports:
        above = Path(os.path.normpath(path.joinpath(*[".."] * level)))
        for folder, anchor in {above: above}.items() if level else searched.items():
            yield from ((anchor, file) for file in _files_of(folder, name.split(".")))
    if _COMPUTES_NAMES.search(text):
        own = next(iter(searched))
        for folder in (f for f in searched if f == path.parent or f not in own.parents):
            if folder not in walked:
                walked.add(folder)
                yield from ((searched[folder], file) for file in _all_modules(folder))


def _files_of(folder: Path, parts: Iterable[str]) -> Iterator[Path]:
    """The files of a dotted name, and of the packages that it is in."""
    for part in parts:
        if not part.isidentifier():
            return
        yield from filter(is_file, (folder / f"{part}{suffix}" for suffix in all_suffixes()))
        if not is_folder(folder := folder / part):
            return
        yield from filter(is_file, [folder / "__init__.py"])


def _named_folders(path: Path, names: list[str]) -> dict[Path, Path]:
    """The folders above a file, and those that its strings lead to from there, with their start."""
    above = [*path.parents[:ANCESTORS], *path.resolve().parents[:1]]
    folders = level = {folder: folder for folder in above}
    for _ in range(ANCESTORS):
        steps = ((f / name, anchor) for f, anchor in level.items() for name in names)
        reached = {Path(os.path.normpath(step)): a for step, a in steps if is_folder(step)}
        level = {f: a for f, a in reached.items() if f not in folders and f not in a.parents}
        folders = folders | level
    return folders


def _named_files(folder: Path, names: list[str]) -> Iterator[Path]:
    for name in names:
        is_pattern = re.fullmatch(r"[\w./*-]*\*[\w-]*\.\w+", name) and not name.startswith("*/")
        for match in glob.glob(name, root_dir=folder) if is_pattern else [name]:  # noqa: PTH207
            if is_file(path := Path(os.path.normpath(folder / match))):
                yield path


def _all_modules(root: Path) -> Iterator[Path]:
    seen = set()
    for folder, inner, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or "pyvenv.cfg" in names:
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(name for name in inner if name.isidentifier() and name != "__pycache__")
        for name in names:
            yield from _files_of(Path(folder), [name.partition(".")[0]])


def _strings(text: bytes) -> Iterator[str]:
    """Yields the string literals. An f-string has `*` for each value."""
    for node in syntax_nodes(text):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.JoinedStr):
            yield "".join(str(p.value) if isinstance(p, ast.Constant) else "*" for p in node.values)
