"""What a build read, and where a new file would now be found first, from the tools' own answers."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path

from workers.backends.build.binaries import THIN_ARCHIVE, thin_members
from workers.backends.build.cache import Inputs
from workers.backends.build.compiler import Command, named_files, search_path
from workers.backends.build.includes import Place, follow, mentions
from workers.backends.build.symbols import binutil
from workers.system.files import cache_dir

ASK_LINKER = ("--verbose", "--trace")
SYSTEM = ("/usr/", "/lib/", "/lib64/")
_MAKE_WORD = re.compile(r"(?:\\.|[^\s\\])+")
_ATTEMPT = re.compile(r"[Aa]ttempt to open (.+) (?:failed|succeeded)$", re.MULTILINE)
_OPENED = re.compile(r"^(?:opened script file |\S*ld\S*: |trace: )?(/[^(\n]+)", re.MULTILINE)
_FOLDER_FLAG = re.compile(r"(?:-I|-isystem|-iquote|-idirafter|--include-path)=?(.*)")
_FILE_FLAG = re.compile(r"(?:-include|-imacros|--pre-include)=?(.*)")


class InputList:
    """Gathers the `Inputs` of the build in a folder. Relative paths start there."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._outside: set[str] = set()
        self._missed: set[str] = set()
        self._exists = cache(os.path.exists)

    def result(self) -> Inputs:
        return Inputs(self._outside, self._missed)

    def watch(self, paths: Iterable[str]) -> None:
        for path in paths:
            if path.startswith("/"):
                # One folder that is absent stands for all that would be in it.
                while not self._exists(parent := path.rpartition("/")[0] or "/"):
                    path = parent
                self._outside.add(path)

    def add_compilation(self, stem: str, command: Command, verbose: str) -> None:
        """From `STEM.d` of the preprocessor, `STEM.s.d` of the assembler, and `-v`'s folders."""
        quoted, angled = _search_lists(verbose)
        search = [*quoted, *angled, *_values(_FOLDER_FLAG, _passed_on(command))]
        read = self._prerequisites(f"{stem}.d") or {stem}
        named = {path: mentions(self._text(path)) for path in read}
        beside = {f"{_parent(path)}/{name}" for path in read for name in named[path].quoted}
        names, tested = set(_values(_FILE_FLAG, command)), set[str]()
        for path in read:
            for position, folder in enumerate(angled):
                if (name := path.removeprefix(f"{folder}/")) != path:
                    names.add(name)
                    if path not in beside:
                        self._miss(f"{earlier}/{name}" for earlier in angled[:position])
            names.update(path.removeprefix(f"{f}/") for f in quoted if path.startswith(f"{f}/"))
        for path, each in named.items():
            tested.update(each.tested)
            near = {*each.tested, *each.assembled}
            if not path.startswith(SYSTEM):
                # A header that a precompiled one replaces is not in the rule.
                written = {*each.quoted, *each.angled}
                near |= written | {f"{name}.gch" for name in written}
                near |= names if each.computes else set()
                if each.computes_test:
                    self.watch(_trees([_parent(path), *search]))
            self.watch(os.path.join(_parent(path), name) for name in near)  # noqa: PTH118
            names |= near
        names |= {f"{name}.gch" for name in _values(_FILE_FLAG, command)}
        self.watch(os.path.join(f, name) for f in set(search) for name in names)  # noqa: PTH118
        self._miss(f"{folder}/{name}" for folder in angled for name in tested)
        self.watch(read | self._prerequisites(f"{stem}.s.d") | named_files(command))

    def add_link(self, command: Command, said: str) -> None:
        """From a link with `ASK_LINKER`. GNU ld and gold also list where they looked in vain."""
        tried = _ATTEMPT.findall(said)
        self._miss(path for path in tried if "/" in path)
        opened = {*tried, *filter(self._exists, _OPENED.findall(said)), *named_files(command)}
        self.watch(opened)
        for path in opened:
            if self._text(path, len(THIN_ARCHIVE)) == THIN_ARCHIVE:
                members = thin_members(self._text(path))
                self.watch(str(Path(path).parent / name) for name in members)
        if not tried:
            words = _passed_on(command)
            folders = [*_values(re.compile("-L(.*)"), words), *search_path("LIBRARY_PATH")]
            for name in _values(re.compile("-l(.*)"), words):
                files = [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]
                self.watch(f"{folder}/{file}" for folder in folders for file in files)

    def add_loading(self, libraries: Sequence[str]) -> None:
        """The libraries that the loader brings in with these."""
        self.watch(libraries)
        said = binutil("ldd", *(str(self._folder / path) for path in libraries))
        for name, path in re.findall(r"^\s*(\S+) => (?:(.+) \(0x)?", said, re.MULTILINE):
            self.watch([path, *(f"{folder}/{name}" for folder in search_path("LD_LIBRARY_PATH"))])

    def add_text(self, sources: Iterable[str], options: Command) -> None:
        """For a compiler that does not say what it read: all that the sources could."""
        home = Place(self._folder, travels=True)
        folders = _values(_FOLDER_FLAG, options)
        search = [Place(self._folder / name, not name.startswith("/")) for name in folders]
        forced = [(at, name) for name in _values(_FILE_FLAG, options) for at in (home, *search)]

        def visit(place: Place, name: str) -> tuple[Place, bytes] | None:
            path, travels = place.path / name, place.travels and not name.startswith("/")
            if not travels and not os.path.isdir(path):  # noqa: PTH112
                self.watch([str(path)])
            text = self._text(str(path))
            return (Place(path.parent.resolve(), travels), text) if text else None

        def lists(place: Place) -> bool:
            self.watch([] if place.travels else _trees([str(place.path)]))
            return True

        starts = [*((home, name) for name in sources), *forced]
        follow(starts, search, home, os.fsencode(" ".join(options)), visit, lists)
        self.watch(named_files(options))

    def _miss(self, paths: Iterable[str]) -> None:
        own = (path for path in paths if not path.startswith("/"))
        self._missed.update(path for path in own if not self._exists(self._folder / path))

    def _text(self, path: str, size: int = -1) -> bytes:
        with suppress(OSError, ValueError):
            if (self._folder / path).is_file():
                with (self._folder / path).open("rb") as file:
                    return file.read(size)
        return b""

    def _prerequisites(self, rule: str) -> set[str]:
        """The files in a make rule, less the temporary ones, which are gone."""
        words = _MAKE_WORD.findall(os.fsdecode(self._text(rule)))
        paths = (re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words)
        return {path for path in paths if self._exists(self._folder / path)}


def _search_lists(verbose: str) -> tuple[list[str], list[str]]:
    """The folders for `"..."` alone, and for `<...>`. Those that are absent might come first."""
    absent = re.findall(r'^ignoring nonexistent directory "(.*)"', verbose, re.MULTILINE)
    lists = dict(re.findall(r'#include (["<]).* search starts here:\n((?: .*\n)*)', verbose))
    quoted, angled = ([line[1:] for line in lists.get(k, "").splitlines()] for k in '"<')
    return [f.rstrip("/") for f in quoted], [f.rstrip("/") for f in (*absent, *angled)]


def _values(flag: re.Pattern[str], words: Sequence[str]) -> list[str]:
    pairs = ((flag.fullmatch(word), after) for word, after in pairwise([*words, ""]))
    return [found[1] or after for found, after in pairs if found]


def _passed_on(command: Command) -> list[str]:
    """The words of a command, with those for the assembler and the linker taken apart."""
    return [p for w in command for p in (w.split(",")[1:] if re.match("-W[alp],", w) else [w])]


def _parent(path: str) -> str:
    return path.rpartition("/")[0] or "."


def _trees(folders: Iterable[str]) -> Iterator[str]:
    """The folders, and those in them. A new file in any may answer a computed `__has_include`."""
    for folder in folders:
        yield folder
        if folder.startswith("/") and not folder.startswith(SYSTEM):
            for parent, inner, _ in os.walk(folder):
                inner[:] = [n for n in inner if n[0] != "." and Path(parent, n) != cache_dir()]
                yield parent
