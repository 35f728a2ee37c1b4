"""Bundles the files that are sent to workers with a kernel: sources, headers, libraries, modules.

Includes and imports are followed without evaluating conditions. A file too many costs nothing,
and one that is not found is left for the compiler or for Python to report.
"""

import glob
import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

from orchestrator.suite.draft import Draft
from orchestrator.suite.flags import (
    INCLUDE_FOLDER,
    INCLUDED_FILE,
    LIBRARY_FOLDER,
    Flag,
    is_local,
    read_flags,
)
from orchestrator.suite.mistakes import MistakeError, shown, suggestion
from orchestrator.suite.modules import Module, add_with_imports, local_module, module_at
from orchestrator.suite.native_files import NativeFiles, library_files
from orchestrator.suite.paths import find_file, is_file, is_folder, locate, read_bytes
from workers.backends.build.includes import Place
from workers.backends.build.libraries import is_shared
from workers.backends.build.macros import C_TYPES, CUDA_TYPES, OPENCL_TYPES
from workers.backends.c.shared_library import C_SUFFIXES, CXX_SUFFIXES
from workers.model.function import Solution
from workers.system.imports import IN_PACKAGE

MAX_FILE_BYTES = 256 * 2**20
BINARY_NAME = re.compile(r"\.(so(\.\d+)*|[ao]|cubin|fatbin)$")

DEVICE_SUFFIXES = (".cu", ".cl")
COMPILED = C_SUFFIXES + CXX_SUFFIXES

T = TypeVar("T")
_STEERS_LINKER = re.compile(r"static|whole-archive|-group|as-needed|-Bdynamic")
_TYPE_NAMES = [*C_TYPES.values(), *CUDA_TYPES.values(), *OPENCL_TYPES.values()]


class FileCollector:
    """Gathers the files of one kernel. `contents` is shared, so that each file is read once."""

    def __init__(self, contents: dict[Path, bytes]) -> None:
        self._contents = contents
        self.files: dict[Path, bytes] = {}
        self.anchors: set[Path] = set()
        """Folders that Python code starts paths from, which the root must therefore hold."""

    def read(self, path: Path) -> bytes:
        """A file that the kernel depends on, and that need not travel."""
        if path not in self._contents:
            self._contents[path] = read_bytes(path, MAX_FILE_BYTES)
        return self._contents[path]

    def add(self, path: Path) -> bytes:
        self.files[path] = self.read(path)
        return self.files[path]

    def add_python(self, source: Path, suffix: str = "") -> "LocalPath":
        self.add(source)
        return self.add_module(module_at(source, self.add), suffix)

    def add_module(self, module: Module, suffix: str = "") -> "LocalPath":
        self.anchors |= add_with_imports(module, self.add)
        return LocalPath(module.path, suffix=suffix, base=module.base)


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
    source_flags: dict[Path, list[LocalPath | str]] = field(default_factory=dict)
    checks: list[LocalPath | str] = field(default_factory=list)
    compiler: str | None = None
    solution: Solution | None = None
    entry: LocalPath | None = None
    """A solution's own."""

    @cached_property
    def native(self) -> NativeFiles:
        return NativeFiles(self.home, self.collector.add)

    @cached_property
    def root(self) -> Path:
        """The folder that holds all the files. It is cached, so read it after the last is added."""
        words = chain(self.include_dirs, self.flags, *self.source_flags.values())
        folders = [word.path for word in words if type(word) is LocalPath]
        parents = {path.parent for path in self.collector.files} | self.collector.anchors
        return Path(os.path.commonpath([self.home, *folders, *parents, *self.native.folders]))

    def relative(self, word: LocalPath | Path | str) -> str:
        if isinstance(word, LocalPath) and word.base:
            inner = word.path.relative_to(word.base).as_posix()
            return self.relative(word.base) + IN_PACKAGE + inner + word.suffix
        if isinstance(word, LocalPath):
            return word.prefix + self.relative(word.path) + word.suffix
        return word if isinstance(word, str) else word.relative_to(self.root).as_posix()

    def files(self) -> dict[str, bytes]:
        return {self.relative(path): text for path, text in sorted(self.collector.files.items())}

    def folders(self) -> dict[str, str]:
        implied = {self.root, *(up for path in self.collector.files for up in path.parents)}
        known = sorted(self.native.folders.items())
        needed = ((path, real) for path, real in known if path != real or path not in implied)
        return {self.relative(path): self.relative(real) for path, real in needed}

    def relative_flags(self) -> tuple[str, ...]:
        """A build runs in the root, and the assembler's paths start in the suite's folder."""
        moved = [LocalPath(self.home, "-Wa,-I")] if self._assembles_below_root() else []
        return tuple(map(self.relative, (*moved, *self.flags)))

    def relative_source_flags(self) -> dict[str, tuple[str, ...]]:
        own = self.source_flags.items()
        return {self.relative(path): tuple(map(self.relative, words)) for path, words in own}

    def _assembles_below_root(self) -> bool:
        is_device = any(path.suffix in DEVICE_SUFFIXES for path in self.sources)
        return self.native.assembles and self.home != self.root and not is_device


def read_bundle(draft: Draft, contents: dict[Path, bytes]) -> FileBundle:
    table = draft.table
    bundle = FileBundle(draft.location().folder, FileCollector(contents))
    build = _Build(bundle)

    def each(key: str, read: Callable[[Path, str], T]) -> list[T]:
        return list(draft.each(getattr(table, key), partial(read, draft.location(key).folder), key))

    bundle.include_dirs = each("include_dirs", build.include_dir)
    with draft.at("flags"):
        build.read_flags(draft.location("flags").folder, table.flags)
    bundle.sources = list(dict.fromkeys(chain(*each("source", build.sources))))
    bundle.libraries += each("libraries", build.library)
    bundle.compiler = table.compiler and _compiler(
        table.compiler, draft.location("compiler").folder
    )
    if table.compile_commands and (
        bundle.sources or not (table.source or ":" in (table.entry or ""))
    ):
        with draft.at("compile_commands"):
            build.read_database(draft.location("compile_commands").folder, table.compile_commands)
    bundle.checks = each("checks", partial(_check, bundle.collector))
    each("files", build.further_files)
    values = (*table.defines.values(), *(v for values in table.tune.values() for v in values))
    with draft.at("source"):
        build.finish([*map(str, values), *_TYPE_NAMES])
    return bundle


class _Build:
    """Reads the keys that say how a kernel is built, and adds what they refer to."""

    def __init__(self, bundle: FileBundle) -> None:
        self._bundle, self._native = bundle, bundle.native
        self._search: list[Place] = []
        self._library_folders: list[Path] = []
        self._included: list[tuple[Path, str]] = []
        self._forced: list[str] = []
        """What `-include` names, and is looked for on the search path."""
        self._linked: list[Path] = []
        self._words: list[str] = []
        self._linker_chooses = False
        """Whether flags have a say in which file `-l` means."""

    def include_dir(self, folder: Path, name: str) -> LocalPath | str:
        if name.startswith("/"):
            self._search.append(Place(Path(name), travels=False))
            return name  # It must exist on the worker, which may be another machine.
        if not is_folder(path := locate(name, folder)):
            raise MistakeError(f"there is no folder `{name}`")
        self._search.append(Place(path := self._native.add_folder(path), travels=True))
        return LocalPath(path)

    def read_flags(self, folder: Path, written: list[str]) -> None:
        flags = read_flags(written, folder)
        self._words = [flag.prefix + flag.path for flag in flags]
        self._linker_chooses = any(map(_STEERS_LINKER.search, self._words))
        words = [self._flag(folder, flag) for flag in flags]
        for before, word in zip(["", *words], words, strict=False):
            library = None
            if isinstance(word, str) and (named := re.fullmatch(r"(?:-Wl,)?-l(.+)", word)):
                library = self._library_named(named[1], [])
            elif isinstance(word, str) and before == "-l":
                self._linked += self._candidates(word, self._library_folders)
            elif isinstance(word, LocalPath) and not word.prefix and is_shared(word.path.name):
                library = None if before == "-Xlinker" else word
            # A bundled library must be found again when the kernel is loaded.
            (self._bundle.libraries if library else self._bundle.flags).append(library or word)

    def sources(self, folder: Path, pattern: str) -> list[Path]:
        """A file whose name looks like a glob is still that file."""
        if glob.escape(pattern) == pattern or is_file(locate(pattern, folder)):
            return [self._source(find_file(pattern, folder))]
        paths = _globbed(os.path.expanduser(pattern.replace("\\", "/")), folder)  # noqa: PTH111
        # `src/*` also matches headers, which follow by themselves, and much else.
        compiled = [path for path in paths if path.name.endswith(COMPILED + DEVICE_SUFFIXES)]
        if not paths:
            raise MistakeError(f"no file matches `{pattern}` in `{shown(folder)}`")
        return [self._source(path) for path in (pattern.endswith("*") and compiled) or paths]

    def read_database(self, folder: Path, name: str) -> None:
        """Takes each source's flags, the compiler, and if `source` is empty the files too."""
        from orchestrator.suite.compile_commands import CompilationDatabase  # Rarely needed.

        bundle = self._bundle
        database = CompilationDatabase(name, folder, bundle.collector.read)
        bundle.sources = bundle.sources or list(map(self._source, database.library_files(COMPILED)))
        built = [path for path in bundle.sources if path.name.endswith(COMPILED + DEVICE_SUFFIXES)]
        compilations = database.compilations(built)

        @cache
        def word(start: Path, flag: Flag) -> LocalPath | str:
            self._words.append(flag.prefix + flag.path)
            return self._flag(start, flag)

        if on_device := [compilations[path] for path in built if path.suffix in DEVICE_SUFFIXES]:
            bundle.flags[:0] = [word(on_device[0].folder, f) for f in on_device[0].for_a_device()]
            return
        for path, each in compilations.items():
            bundle.source_flags[path] = [word(each.folder, flag) for flag in each.flags]
        linking = (flag for each in compilations.values() for flag in each.for_the_linker())
        bundle.flags[:0] = dict.fromkeys(linking)
        # A C compiler takes C++ by its suffix, and a C++ compiler would take C for C++.
        for path in sorted(built, key=lambda path: path.suffix != ".c")[:1]:
            if Path(compiler := compilations[path].compiler).name not in ("cc", "c++"):
                bundle.compiler = bundle.compiler or shlex.quote(compiler)

    def _source(self, path: Path) -> Path:
        if path.suffix == ".py":
            self._bundle.collector.add_python(path)
            return path
        if path.suffix.lower() == ".json":  # A solution, which `references` opens.
            self._bundle.collector.add(path)
            return path
        if path.suffix in DEVICE_SUFFIXES:  # Their compilers also look in the current folder.
            self._search.append(Place(self._bundle.home, travels=True))
        return self._add(path, is_linked=bool(BINARY_NAME.search(path.name)))

    def library(self, folder: Path, name: str) -> LocalPath | str:
        if name.startswith("/"):
            return name
        if name.startswith("-") and not name.startswith("-l"):
            flags = read_flags([name], folder)
            return self._flag(folder, flags[0]) if len(flags) == 1 else name
        if not name.startswith("-") and ("/" in name or BINARY_NAME.search(name)):
            if "/" not in name and ".so" in name and not is_file(locate(name, folder)):
                # The system's, such as libopenblas.so.0, unless `-L` leads to one.
                return self._library_named(f":{name}", []) or f"-l:{name}"
            return LocalPath(self._add(find_file(name, folder), is_linked=True))
        others = [*(place.path for place in self._search if place.travels), folder]
        return self._library_named(name.removeprefix("-l"), others) or name

    def further_files(self, folder: Path, pattern: str) -> None:
        for path in _matching(pattern, folder):
            if path.suffix == ".py":
                self._bundle.collector.add_python(path)
                continue
            self._bundle.collector.add(path)  # Python code looks for it by this path.
            if any(source.suffix != ".py" for source in self._bundle.sources):
                self._add(path, is_linked=bool(BINARY_NAME.search(path.name)))

    def finish(self, macros: list[str]) -> None:
        """Adds what the files refer to, now that all search paths are known."""
        for path in self._linked:
            self._native.add_linked(path, self._library_folders)
        searched = [place.path for place in self._search if place.travels]
        starts = [*self._included, *((at, name) for at in searched for name in self._forced)]
        text = "\n".join([*macros, *self._words, *(word[2:] for word in self._words)])
        self._native.add_includes(starts, self._search, text.encode(errors="replace"))

    def _add(self, path: Path, is_linked: bool) -> Path:
        """Adds a file, in its real folder: that is where `..` and `$ORIGIN` start."""
        self._bundle.collector.add(path := path.parent.resolve() / path.name)
        if is_linked:
            self._linked.append(path)
        else:
            self._included.append((path.parent, path.name))
        return path

    def _flag(self, folder: Path, flag: Flag) -> LocalPath | str:
        if not is_local(flag):
            if flag.option in INCLUDE_FOLDER:
                self._search.append(Place(Path(flag.path), travels=False))
            self._linker_chooses |= flag.option in LIBRARY_FOLDER
            return flag.prefix + flag.path
        path = locate(flag.path, folder)
        if flag.option in INCLUDE_FOLDER:
            self._search.append(Place(path := self._native.add_folder(path), travels=True))
        elif flag.option in LIBRARY_FOLDER:
            self._library_folders.append(path := self._native.add_folder(path))
        elif is_file(path):
            path = self._add(path, is_linked=flag.option not in INCLUDED_FILE)
        else:
            self._forced.append(flag.path)
            return flag.prefix + flag.path
        return LocalPath(path, flag.prefix)

    def _library_named(self, name: str, others: list[Path]) -> LocalPath | None:
        """The file that `-lNAME` means, if it travels and the linker need not be asked."""
        found = self._candidates(name, self._library_folders)
        if found and self._linker_chooses:
            self._linked += found
            return None
        found = found or self._candidates(name, others)
        return LocalPath(self._add(found[0], is_linked=True)) if found else None

    def _candidates(self, name: str, folders: list[Path]) -> list[Path]:
        return [at / file for at in folders for file in library_files(name) if is_file(at / file)]


def _compiler(command: str, folder: Path) -> str:
    """Makes a compiler's relative path absolute, since builds run in a folder of their own."""
    if "/" in command and is_file(path := locate(command, folder)):
        return str(path)

    def absolute(word: re.Match[str]) -> str:
        return shlex.quote(str(path)) if is_file(path := locate(word[0], folder)) else word[0]

    return re.sub(r"(?<!\S)[\w.~][^\s'\"]*/[^\s'\"]+", absolute, command.strip())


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
    return _globbed(pattern, folder) or [find_file(pattern, folder)]


def _globbed(pattern: str, folder: Path) -> list[Path]:
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 (it takes `..`)
    paths = [locate(name, folder) for name in sorted(names) if "__pycache__" not in name]
    return list(filter(is_file, paths))
