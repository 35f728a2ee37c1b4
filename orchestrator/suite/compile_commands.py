"""Reads a compilation database: which files a project builds, and with which flags.

The format is Clang's `compile_commands.json`, which CMake, Meson and Bear write.
"""

import json
import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path

import msgspec

from orchestrator.suite.flags import Flag, parse_flags
from orchestrator.suite.mistakes import MistakeError, shown
from orchestrator.suite.paths import find_file, is_file, is_folder, locate

USUAL_NAME = "compile_commands.json"
LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")
_WITH_VALUE = ("-o", "-MF", "-MT", "-MQ", "-MJ", "--output-file")
_DROPPED = re.compile(
    r"-c|--|-o.+|-M[DPG]?|-MMD|-M[FTQJ].+|-Wp,-MM?D,.*|-Werror.*|-pedantic-errors|-flto.*"
    r"|-f(no-)?(pic|pie|PIC|PIE)|-fvisibility=.*"
)
"""Flags about a build's own products, and those that would hide the entry or refuse our macros."""
_FOR_THE_LINKER = re.compile(r"-fopenmp.*|-pthread|-f(no-)?sanitize.*|-stdlib=.*")
_FOR_A_DEVICE = re.compile(r"-[DU].+|--?std=.*|--?(use_fast_math|fmad=.*|ftz=.*|prec-.*)|-cl-.*")
_MAIN = re.compile(rb"^[ \t]*(?:int|void|auto)\s+main\s*\(", re.MULTILINE)


class _Entry(msgspec.Struct):
    directory: str
    file: str
    arguments: list[str] | None = None
    command: str | None = None


@dataclass(frozen=True)
class Compilation:
    folder: Path
    """Where its relative paths start."""
    compiler: str
    flags: tuple[Flag, ...]

    def for_a_device(self) -> list[Flag]:
        """The flags that say what a CUDA or OpenCL source means, whichever compiler reads it."""
        kept = []
        for before, flag in pairwise((Flag(""), *self.flags)):
            if flag.path and flag.option in ("-I", "-isystem"):
                kept.append(Flag("-I", "-I", flag.path))
            elif before.prefix in ("-D", "-U"):
                kept.append(Flag(before.prefix + flag.prefix))
            elif _FOR_A_DEVICE.fullmatch(flag.prefix):
                kept.append(flag)
        return kept

    def for_the_linker(self) -> list[str]:
        return [flag.prefix for flag in self.flags if _FOR_THE_LINKER.fullmatch(flag.prefix)]


class CompilationDatabase:
    def __init__(self, name: str, folder: Path, read: Callable[[Path], bytes]) -> None:
        """`folder` is the suite's. Raises `MistakeError`."""
        if is_folder(locate(name, folder)):
            name = f"{name.rstrip('/')}/{USUAL_NAME}"
        try:
            self.path = find_file(name, folder)
        except MistakeError as mistake:
            advice = "CMake writes it with -DCMAKE_EXPORT_COMPILE_COMMANDS=ON"
            raise MistakeError(f"{mistake}; {advice}") from None
        self._home, self._read = folder.resolve(), read
        self._entries = _entries(self.path, read(self.path))

    def library_files(self, suffixes: tuple[str, ...]) -> list[Path]:
        """Its files with these suffixes, but for programs: two of `main` would clash."""
        paths = [path for path in self._entries if path.name.endswith(suffixes)]
        if missing := next((path for path in paths if not is_file(path)), None):
            raise MistakeError(
                f"it names `{missing}`, which is not there; write it again, or name the files in "
                "`source`"
            )
        paths = [path for path in paths if not _MAIN.search(self._read(path))]
        if not paths:
            raise MistakeError(f"`{shown(self.path)}` has no C or C++ file without a `main`")
        return paths

    def compilations(self, sources: list[Path]) -> dict[Path, Compilation]:
        """A source that it lacks, such as a wrapper, is built as the nearest one that it has."""
        own = {path: real for path in sources if (real := path.resolve()) in self._entries}
        if sources and not own and not any(map(is_file, self._entries)):
            namesakes = [path for path in self._entries if path.name == sources[0].name]
            raise MistakeError(
                f"it is of another place: it names `{next(iter(namesakes or self._entries))}`, "
                "which is not there; write it again"
            )
        return {path: self._compilation(own.get(path) or self._nearest(path)) for path in sources}

    def _nearest(self, source: Path) -> Path:
        def likeness(path: Path) -> tuple[bool, int]:
            return path.suffix == source.suffix, len(os.path.commonpath([path, source.resolve()]))

        return max(self._entries, key=likeness)

    def _compilation(self, source: Path) -> Compilation:
        entry = self._entries[source]
        folder = locate(entry.directory, self.path.parent)
        try:
            words = entry.arguments or shlex.split(entry.command or "")
        except ValueError as error:
            raise MistakeError(f"the command for `{entry.file}` cannot be split: {error}") from None
        while words and Path(words[0]).name in LAUNCHERS:
            words = words[1:]
        if not words:
            raise MistakeError(f"the entry for `{entry.file}` has no `command` or `arguments`")
        kept = [
            word
            for before, word in pairwise(words)
            if before not in _WITH_VALUE
            and word not in _WITH_VALUE
            and not _DROPPED.fullmatch(word)
            and (word.startswith("-") or locate(word, folder).resolve() != source)
        ]
        if not any(word.startswith("-O") for word in kept):
            kept.append("-O0")  # The compiler's own default, and not ours.
        flags = (self._travelling(flag, folder) for flag in parse_flags(kept, folder))
        compiler = str(locate(words[0], folder)) if "/" in words[0] else words[0]
        return Compilation(folder, compiler, tuple(flags))

    def _travelling(self, flag: Flag, folder: Path) -> Flag:
        """Makes a path within the project relative, which is what sends it to the workers."""
        path = Path(flag.path).resolve() if flag.path.startswith("/") else None
        if path and any(map(path.is_relative_to, self._project)):
            return flag._replace(path=os.path.relpath(path, folder.resolve()))
        return flag

    @cached_property
    def _project(self) -> list[Path]:
        """The folders that are the project's own, and not the machine's."""
        sources = Path(os.path.commonpath([path.parent for path in self._entries]))
        build = self.path.parent.resolve()
        whole = Path(os.path.commonpath([sources, build]))
        return [each for each in (self._home, sources, build, whole) if each != each.parent]


@lru_cache(maxsize=4)
def _entries(path: Path, data: bytes) -> dict[Path, _Entry]:
    """By the real path of each file. Of several commands for a file, the first counts."""
    try:
        listed = msgspec.convert(json.loads(data), list[_Entry])
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise MistakeError(f"`{shown(path)}` is not a compilation database: {error}") from None
    if not listed:
        raise MistakeError(f"`{shown(path)}` lists no files")
    entries: dict[Path, _Entry] = {}
    for entry in listed:
        if "\0" in entry.file + entry.directory + "".join(entry.arguments or [entry.command or ""]):
            raise MistakeError(f"`{shown(path)}` holds a NUL character")
        folder = locate(entry.directory, path.parent)
        entries.setdefault(Path(os.path.realpath(locate(entry.file, folder))), entry)
    return entries
