"""A kernel's sources, headers, libraries and Python files, packed to travel with it."""

import glob
import os
import re
import shlex
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path

from orchestrator.suite.dependencies import BINARY_NAME, Collector
from orchestrator.suite.draft import Draft
from orchestrator.suite.mistakes import MistakeError, suggestion
from orchestrator.suite.paths import find_file, is_file, is_folder, locate
from workers.backends import BUILT_IN

_FLAGS_WITH_PATHS = ("-I", "-L", "-isystem", "-iquote", "-include")


@dataclass(frozen=True)
class LocalPath:
    """A word that ends in, or starts with, the path of something that travels."""

    path: Path
    prefix: str = ""
    suffix: str = ""


@dataclass
class FileBundle:
    """Absolute paths, until `relative` turns them into keys of the kernel's files."""

    home: Path
    collector: Collector
    sources: list[Path] = field(default_factory=list)
    include_dirs: list[LocalPath | str] = field(default_factory=list)
    libraries: list[LocalPath | str] = field(default_factory=list)
    flags: list[LocalPath | str] = field(default_factory=list)
    checks: list[LocalPath | str] = field(default_factory=list)
    compiler: str | None = None

    @cached_property
    def root(self) -> Path:
        """To be read only once everything has been added."""
        folders = [
            word.path for word in (*self.include_dirs, *self.flags) if type(word) is LocalPath
        ]
        parents = {path.parent for path in self.collector.files}
        return Path(os.path.commonpath([self.home, *folders, *parents]))

    def relative(self, word: LocalPath | Path | str) -> str:
        if isinstance(word, LocalPath):
            return word.prefix + self.relative(word.path) + word.suffix
        return word if isinstance(word, str) else word.relative_to(self.root).as_posix()

    def files(self) -> dict[str, bytes]:
        return {self.relative(path): text for path, text in sorted(self.collector.files.items())}


def read_package(draft: Draft, contents: dict[Path, bytes]) -> FileBundle:
    table = draft.table
    package = FileBundle(draft.place().folder, Collector(contents))

    def each(key: str, read: "partial[LocalPath | str]") -> list[LocalPath | str]:
        return list(draft.each(getattr(table, key), partial(read, draft.place(key).folder), key))

    package.include_dirs = each("include_dirs", partial(_include_dir))
    with draft.at("flags"):
        package.flags = _flags(table.flags, draft.place("flags").folder)
    flagged = [word.path for word in package.flags if isinstance(word, LocalPath)]
    folders = [word.path for word in package.include_dirs if isinstance(word, LocalPath)]
    folders += filter(is_folder, flagged)
    values = (*table.defines.values(), *(v for values in table.tune.values() for v in values))
    defines = [value for value in values if isinstance(value, str)]

    def add_source(path: Path) -> Path:
        if path.suffix == ".py":
            package.collector.add_python(path)
        else:
            package.collector.add_native(path, folders, defines)
        return path

    home = draft.place("source").folder
    sources = draft.each(table.source, lambda name: add_source(find_file(name, home)), "source")
    package.sources = list(dict.fromkeys(sources))
    with draft.at("flags"):
        for path in filter(is_file, flagged):
            add_source(path)
        for flag in [f for f in package.flags if isinstance(f, str) and f.startswith("-l")]:
            # One that travels must be found again when the kernel is loaded.
            if found := _add_library_named(flag[2:], folders, package.collector):
                package.flags.remove(flag)
                package.libraries.append(LocalPath(found))
    package.libraries += each("libraries", partial(_library, package.collector, folders))
    package.compiler = table.compiler and _compiler(table.compiler, draft.place("compiler").folder)
    package.checks = each("checks", partial(_check, package.collector))
    for index, pattern in enumerate(table.files):
        with draft.at("files", index):
            for path in _matching(pattern, draft.place("files").folder):
                add_source(path)
    return package


def _local_module(place: str, folder: Path) -> Path | None:
    """The file that the first half of `PLACE:NAME` means, unless that is an installed module."""
    if place.endswith(".py") or "/" in place:
        return find_file(place, folder)
    top = place.partition(".")[0]
    if not all(part.isidentifier() for part in place.split(".")):
        raise MistakeError(f"`{place}` is neither a Python file nor a module's name")
    path = folder / f"{place.replace('.', '/')}.py"
    return path if is_file(path) and top not in BUILT_IN and not find_spec(top) else None


def _compiler(command: str, folder: Path) -> str:
    """Builds run in a folder of their own, where a relative path would mean something else."""
    path = locate(command, folder)
    return str(path) if "/" in command and is_file(path) else command.strip()


def _include_dir(folder: Path, name: str) -> LocalPath | str:
    if name.startswith("/"):
        return name  # It must exist on the worker, which may be another machine.
    if not is_folder(path := locate(name, folder)):
        raise MistakeError(f"there is no folder `{name}`")
    return LocalPath(path)


def _flags(written: list[str], folder: Path) -> list[LocalPath | str]:
    """Relative paths in flags mean what they would in the suite's folder."""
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


def _library(collector: Collector, folders: list[Path], folder: Path, name: str) -> LocalPath | str:
    if name.startswith("/"):
        return name
    if not name.startswith("-") and ("/" in name or BINARY_NAME.search(name)):
        if "/" not in name and ".so" in name and not is_file(locate(name, folder)):
            return f"-l:{name}"  # The system's, such as libopenblas.so.0.
        collector.add(path := find_file(name, folder))
        return LocalPath(path)
    found = _add_library_named(name.removeprefix("-l"), [*folders, folder], collector)
    return LocalPath(found) if found else name


def _add_library_named(name: str, folders: list[Path], collector: Collector) -> Path | None:
    paths = (folder / f"lib{name}{suffix}" for folder in folders for suffix in (".so", ".a"))
    if found := next(filter(is_file, paths), None):
        collector.add(found)
    return found


def function_named(collector: Collector, folder: Path, reference: str) -> LocalPath | str:
    """A `FILE.py:FUNCTION`, whose file then travels, or a `MODULE:FUNCTION`."""
    place, _, name = reference.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise MistakeError(f"`{reference}` is neither FILE.py:FUNCTION nor MODULE:FUNCTION")
    if path := _local_module(place, folder):
        collector.add_python(path)
        return LocalPath(path, suffix=f":{name}")
    return reference


def _check(collector: Collector, folder: Path, reference: str) -> LocalPath | str:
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
