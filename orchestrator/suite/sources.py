"""Bundles the files that are sent to workers with a kernel: sources, headers, libraries, modules.

Includes and imports are followed without evaluating conditions. A file too many costs nothing,
and one that is not found is left for the compiler or for Python to report.
"""

import glob
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path

from orchestrator.suite.draft import Draft
from orchestrator.suite.mistakes import MistakeError, suggestion
from orchestrator.suite.modules import Module, add_with_imports, local_module, module_at
from orchestrator.suite.paths import find_file, is_file, is_folder, locate, read_bytes
from workers.system.imports import IN_PACKAGE

MAX_FILE_BYTES = 256 * 2**20
BINARY_NAME = re.compile(r"\.(so(\.\d+)*|[ao]|cubin|fatbin)$")

_INCLUDE = re.compile(
    rb'^(?:\xef\xbb\xbf)?[ \t]*\#[ \t]*(?:include(?:_next)?|embed)[ \t]*(?:["<]([^">\n]+)|\w)',
    re.MULTILINE,
)
_QUOTED_FILE_NAME = re.compile(rb'"([^"\n\0]+\.\w+)"')
_FLAGS_WITH_PATHS = ("-I", "-L", "-isystem", "-iquote", "-include")


class FileCollector:
    """Gathers the files of one kernel. `contents` is shared, so that each file is read once."""

    def __init__(self, contents: dict[Path, bytes]) -> None:
        self._contents = contents
        self.files: dict[Path, bytes] = {}
        self.anchors: set[Path] = set()
        """Folders that Python code starts paths from, which the root must therefore hold."""

    def add(self, path: Path) -> bytes:
        if path not in self._contents:
            self._contents[path] = read_bytes(path, MAX_FILE_BYTES)
        self.files[path] = self._contents[path]
        return self.files[path]

    def add_native(self, source: Path, folders: Sequence[Path], defines: Iterable[str]) -> None:
        """Adds a source and its includes. A computed `#include` may name any of `defines`."""
        computed = tuple(text.strip('"<>') for text in defines)
        pending, seen = [source], {source}
        while pending:
            self.add(path := pending.pop())
            if BINARY_NAME.search(path.name):
                continue
            names, has_computed = _includes(self.files[path])
            if has_computed:
                texts = (text for known, text in self.files.items() if known in seen)
                quoted = (name for text in texts for name in _QUOTED_FILE_NAME.findall(text))
                names += (*computed, *map(os.fsdecode, quoted))
            relative = [name for name in names if not name.startswith("/")]
            found = set(_existing([path.parent, *folders], relative)) - seen
            seen |= found
            pending += found

    def add_python(self, source: Path, suffix: str = "") -> "LocalPath":
        self.add(source)
        return self.add_module(module_at(source, self.add), suffix)

    def add_module(self, module: Module, suffix: str = "") -> "LocalPath":
        self.anchors |= add_with_imports(module, self.add)
        return LocalPath(module.path, suffix=suffix, base=module.base)


def _existing(folders: Iterable[Path], names: Sequence[str]) -> Iterator[Path]:
    paths = (Path(os.path.normpath(folder / name)) for folder in folders for name in names)
    return filter(is_file, paths)


@lru_cache(maxsize=1024)
def _includes(text: bytes) -> tuple[tuple[str, ...], bool]:
    names = _INCLUDE.findall(text)
    return tuple(os.fsdecode(name) for name in names if name), b"" in names


@dataclass(frozen=True)
class LocalPath:
    """A flag or a reference that contains the path of a bundled file or folder."""

    path: Path
    prefix: str = ""
    suffix: str = ""
    base: Path | None = None
    """For a Python file that is imported in its package, the folder above that."""


@dataclass
class FileBundle:
    """A kernel's files and build options. Paths are absolute until `relative` converts them."""

    home: Path
    collector: FileCollector
    sources: list[Path] = field(default_factory=list)
    include_dirs: list[LocalPath | str] = field(default_factory=list)
    libraries: list[LocalPath | str] = field(default_factory=list)
    flags: list[LocalPath | str] = field(default_factory=list)
    checks: list[LocalPath | str] = field(default_factory=list)
    compiler: str | None = None

    @cached_property
    def root(self) -> Path:
        """The folder that holds all the files. It is cached, so read it after the last is added."""
        folders = [
            word.path for word in (*self.include_dirs, *self.flags) if type(word) is LocalPath
        ]
        parents = {path.parent for path in self.collector.files} | self.collector.anchors
        return Path(os.path.commonpath([self.home, *folders, *parents]))

    def relative(self, word: LocalPath | Path | str) -> str:
        if isinstance(word, LocalPath) and word.base:
            inner = word.path.relative_to(word.base).as_posix()
            return self.relative(word.base) + IN_PACKAGE + inner + word.suffix
        if isinstance(word, LocalPath):
            return word.prefix + self.relative(word.path) + word.suffix
        return word if isinstance(word, str) else word.relative_to(self.root).as_posix()

    def files(self) -> dict[str, bytes]:
        return {self.relative(path): text for path, text in sorted(self.collector.files.items())}


def read_bundle(draft: Draft, contents: dict[Path, bytes]) -> FileBundle:
    table = draft.table
    bundle = FileBundle(draft.location().folder, FileCollector(contents))

    def each(key: str, read: Callable[[Path, str], LocalPath | str]) -> list[LocalPath | str]:
        return list(draft.each(getattr(table, key), partial(read, draft.location(key).folder), key))

    bundle.include_dirs = each("include_dirs", _include_dir)
    with draft.at("flags"):
        bundle.flags = _flags(table.flags, draft.location("flags").folder)
    flagged = [word.path for word in bundle.flags if isinstance(word, LocalPath)]
    folders = [word.path for word in bundle.include_dirs if isinstance(word, LocalPath)]
    folders += filter(is_folder, flagged)
    values = (*table.defines.values(), *(v for values in table.tune.values() for v in values))
    defines = [value for value in values if isinstance(value, str)]

    def add_source(path: Path) -> Path:
        if path.suffix == ".py":
            bundle.collector.add_python(path)
        else:
            bundle.collector.add_native(path, folders, defines)
        return path

    home = draft.location("source").folder
    sources = draft.each(table.source, lambda name: add_source(find_file(name, home)), "source")
    bundle.sources = list(dict.fromkeys(sources))
    with draft.at("flags"):
        for path in filter(is_file, flagged):
            add_source(path)
        for flag in [f for f in bundle.flags if isinstance(f, str) and f.startswith("-l")]:
            # A bundled library must be found again when the kernel is loaded.
            if found := _add_library_named(flag[2:], folders, bundle.collector):
                bundle.flags.remove(flag)
                bundle.libraries.append(LocalPath(found))
    bundle.libraries += each("libraries", partial(_library, bundle.collector, folders))
    bundle.compiler = table.compiler and _compiler(
        table.compiler, draft.location("compiler").folder
    )
    bundle.checks = each("checks", partial(_check, bundle.collector))
    for index, pattern in enumerate(table.files):
        with draft.at("files", index):
            for path in _matching(pattern, draft.location("files").folder):
                add_source(path)
    return bundle


def _compiler(command: str, folder: Path) -> str:
    """Makes a compiler's relative path absolute, since builds run in a folder of their own."""
    path = locate(command, folder)
    return str(path) if "/" in command and is_file(path) else command.strip()


def _include_dir(folder: Path, name: str) -> LocalPath | str:
    if name.startswith("/"):
        return name  # It must exist on the worker, which may be another machine.
    if not is_folder(path := locate(name, folder)):
        raise MistakeError(f"there is no folder `{name}`")
    return LocalPath(path)


def _flags(written: list[str], folder: Path) -> list[LocalPath | str]:
    """Splits flags into words, and resolves their relative paths against the suite's folder."""
    words: list[str] = []
    for text in map(str.strip, written):
        is_one = text.startswith(("-D", "-I", "-L")) and text[2:3] != " " and " -" not in text
        try:
            words += [text] if is_one or " " not in text else shlex.split(text)
        except ValueError as error:
            raise MistakeError(f"`{text}` cannot be split into flags: {error}") from None
    flags: list[LocalPath | str] = []
    for before, word in zip(["", *words], words, strict=False):
        prefix = next((flag for flag in _FLAGS_WITH_PATHS if word.startswith(flag)), "")
        name = word.removeprefix(prefix) if prefix or before in _FLAGS_WITH_PATHS else ""
        if name and not name.startswith("/") and os.path.lexists(locate(name, folder)):
            flags.append(LocalPath(locate(name, folder), prefix))
        elif word:
            flags.append(word)
    return flags


def _library(
    collector: FileCollector, folders: list[Path], folder: Path, name: str
) -> LocalPath | str:
    if name.startswith("/"):
        return name
    if not name.startswith("-") and ("/" in name or BINARY_NAME.search(name)):
        if "/" not in name and ".so" in name and not is_file(locate(name, folder)):
            return f"-l:{name}"  # The system's, such as libopenblas.so.0.
        collector.add(path := find_file(name, folder))
        return LocalPath(path)
    found = _add_library_named(name.removeprefix("-l"), [*folders, folder], collector)
    return LocalPath(found) if found else name


def _add_library_named(name: str, folders: list[Path], collector: FileCollector) -> Path | None:
    paths = (folder / f"lib{name}{suffix}" for folder in folders for suffix in (".so", ".a"))
    if found := next(filter(is_file, paths), None):
        collector.add(found)
    return found


def function_named(collector: FileCollector, folder: Path, reference: str) -> LocalPath | str:
    """Reads a `FILE.py:FUNCTION`, whose file is then bundled, or a `MODULE:FUNCTION`."""
    origin, _, name = reference.rpartition(":")
    if not origin or not all(part.isidentifier() for part in name.split(".")):
        raise MistakeError(f"`{reference}` is neither FILE.py:FUNCTION nor MODULE:FUNCTION")
    if module := local_module(origin, folder, collector.add):
        return collector.add_module(module, f":{name}")
    return reference


def _check(collector: FileCollector, folder: Path, reference: str) -> LocalPath | str:
    found = function_named(collector, folder, reference)
    if isinstance(found, LocalPath):
        text = collector.files[found.path].decode(errors="replace")
        name = found.suffix[1:].partition(".")[0]
        if not re.search(rf"\b{name}\b|import \*", text):
            defined = re.findall(r"^def (\w+)", text, re.MULTILINE)
            raise MistakeError(f"`{found.path.name}` has no `{name}`{suggestion(name, defined)}")
    return found


def _matching(pattern: str, folder: Path) -> list[Path]:
    if is_folder(locate(pattern, folder)):
        pattern = f"{glob.escape(pattern)}/**"
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 (it takes `..`)
    paths = [locate(name, folder) for name in sorted(names) if "__pycache__" not in name]
    return list(filter(is_file, paths)) or [find_file(pattern, folder)]
