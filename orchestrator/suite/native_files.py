"""Finds the files that a compiler, a linker and the loader may read for a native kernel."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.suite.paths import is_file, is_folder
from workers.backends.build.binaries import ELF, SHARED_OBJECT, dynamic_section, thin_members
from workers.backends.build.includes import Place, follow, mentions

_SCRIPT_COMMAND = re.compile(rb"\b(?:INPUT|GROUP|INCLUDE)\b")


class NativeFiles:
    """Calls `add` on the real path of each file, and notes the folders on the way to it."""

    def __init__(self, home: Path, add: Callable[[Path], bytes]) -> None:
        self.folders: dict[Path, Path] = {}
        """The real path of each folder that is searched, left by `..`, or a symbolic link."""
        self.assembles = False
        """Whether the assembler reads a file, which it looks for in the suite's folder."""
        self._home, self._add = home, add
        self._linked: set[Path] = set()

    def add_folder(self, path: Path) -> Path:
        real = Path(os.path.realpath(path))
        if is_folder(real):
            self.folders[real] = real
        return real

    def add_includes(
        self, starts: Iterable[tuple[Path, str]], search: Sequence[Place], macros: bytes
    ) -> None:
        # A header that stays on the workers matters only for the travelling ones that it names.
        search = search if any(place.travels for place in search) else ()
        home = Place(self._home, travels=True)
        places = [(Place(folder, travels=True), name) for folder, name in starts]
        follow(places, search, home, macros, self._visit, lambda place: place.travels)

    def add_linked(self, path: Path, folders: Sequence[Path]) -> None:
        """Adds an object, a library or a linker script, and what that refers to."""
        if path in self._linked:
            return
        self._linked.add(path)
        content = self._add(path)
        wanted = [(path.parent, name) for name in thin_members(content)]
        if content.startswith(ELF) and SHARED_OBJECT.search(path.name):
            wanted += self._needed(path, content, folders)
        elif b"\0" not in content[:4096] and _SCRIPT_COMMAND.search(content):
            words = map(os.fsdecode, re.findall(rb'[^\s(),";]+', content))
            names = [n for w in words for n in (library_files(w[2:]) if w[:2] == "-l" else [w])]
            wanted += [(f, name) for f in (path.parent, self._home, *folders) for name in names]
        for folder, name in wanted:
            if not name.startswith("/") and is_file(folder / name):
                self.add_linked(self._walk(folder, name), folders)

    def _needed(
        self, path: Path, content: bytes, folders: Sequence[Path]
    ) -> Iterable[tuple[Path, str]]:
        """Where the loader finds what a library needs. The machine's own libraries stay there."""
        section = dynamic_section(content)
        for name in section.needed:
            for entry in (*section.search, "$ORIGIN", *map(str, folders)):
                relative = entry.replace("$ORIGIN", ".", 1) if entry[:7] == "$ORIGIN" else entry
                if is_file(found := path.parent / relative / name):
                    if not relative.startswith("/"):
                        yield path.parent, f"{relative}/{name}"
                    elif any(map(found.is_relative_to, (self._home, path.parent, *folders))):
                        yield self.add_folder(found.parent), name
                    break

    def _visit(self, place: Place, name: str) -> tuple[Place, bytes] | None:
        if not is_file(path := place.path / name):
            return None
        if place.travels and not name.startswith("/"):
            text = self._add(path := self._walk(place.path, name))
            self.assembles |= mentions(text).assembles
            return Place(path.parent, travels=True), text
        with suppress(OSError):
            return Place(path.parent.resolve(), travels=False), path.read_bytes()
        return None

    def _walk(self, folder: Path, name: str) -> Path:
        """The path of a file in its real folder. `..` leaves a link's target, not its folder."""
        *parts, last = name.split("/")
        for part in parts:
            step = folder / part
            if part == "..":
                self.folders[folder] = folder
                folder = self.add_folder(folder.parent)
            elif step.is_symlink():
                folder = self.folders[step] = self.add_folder(step)
            else:
                folder = step
        return folder / last


def library_files(name: str) -> list[str]:
    """The files that `-lNAME` may mean, in the linker's order."""
    return [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]
