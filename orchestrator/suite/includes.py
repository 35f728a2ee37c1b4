"""Reading suite files and what they include, and deciding which defaults each kernel gets.

Defaults flow only from an included file to the file that includes it, so a suite means the same
wherever it is included. They flow further only from files that hold no kernels.
"""

from pathlib import Path
from typing import NamedTuple

from orchestrator.suite.conform import INVALID
from orchestrator.suite.draft import Draft, Layer
from orchestrator.suite.format import SuiteFile
from orchestrator.suite.mistakes import Location, MistakeError, Mistakes, shown
from orchestrator.suite.paths import BUNDLED, find_file, find_suite, read_table

MAX_INCLUDE_DEPTH = 32


class IncludedSettings(NamedTuple):
    """What a file passes to the files that include it."""

    defaults: tuple[Layer, ...] = ()
    op_files: tuple[Path, ...] = ()
    has_kernels: bool = False
    readable: bool = True


class Reader:
    def __init__(self, mistakes: Mistakes) -> None:
        self.mistakes = mistakes
        self.drafts: list[Draft] = []
        self._read: dict[Path, IncludedSettings] = {}

    def read(self, path: Path, chain: tuple[Path, ...] = ()) -> IncludedSettings:
        """Adds the kernels of a file and its includes, unless they have been added before."""
        if path in chain:
            cycle = " -> ".join(map(shown, (*chain[chain.index(path) :], path)))
            raise MistakeError(f"the includes form a cycle: {cycle}")
        if len(chain) > MAX_INCLUDE_DEPTH:
            raise MistakeError(f"includes nest deeper than the limit of {MAX_INCLUDE_DEPTH}")
        if path not in self._read:
            self._read[path] = self._read_new(path, (*chain, path))
        return self._read[path]

    def _read_new(self, path: Path, chain: tuple[Path, ...]) -> IncludedSettings:
        suite, top = read_table(path, SuiteFile, self.mistakes)
        if suite is INVALID:
            return IncludedSettings(readable=False)
        readable = all(suite.get(key) is not INVALID for key in ("include", "ops", "defaults"))
        suite = {key: value for key, value in suite.items() if value is not INVALID}
        included = [
            self._include(name, top / "include" / index, chain)
            for index, name in enumerate(suite.get("include", ()))
        ]
        op_files = [file for bequest in included for file in bequest.op_files]
        for index, name in enumerate(suite.get("ops", ())):
            with self.mistakes.at(top / "ops" / index):
                op_files.append(find_file(name, top.folder))
        op_files = list(dict.fromkeys(op_files))
        readable = readable and all(bequest.readable for bequest in included)

        own = [Layer(suite["defaults"], top / "defaults")] if "defaults" in suite else []
        defaults = _layers(included, own)
        for index, keys in enumerate(suite.get("kernel", ())):
            if keys is not INVALID:
                layers = (*defaults, Layer(keys, top / "kernel" / index))
                draft = Draft(layers, op_files, self.mistakes)
                if not readable:  # What it lacks may be in the defaults that could not be read.
                    draft.broken |= {key for key in ("op", "source") if key not in keys}
                self.drafts.append(draft)
        return IncludedSettings(
            _layers([bequest for bequest in included if not bequest.has_kernels], own),
            tuple(op_files),
            "kernel" in suite or any(bequest.has_kernels for bequest in included),
            readable,
        )

    def _include(self, name: str, place: Location, chain: tuple[Path, ...]) -> IncludedSettings:
        with self.mistakes.at(place):
            path = find_suite(name, place.folder)
            bequest = self.read(path, chain)
            by_name = path.parent == BUNDLED and name.isidentifier()
            return bequest._replace(defaults=()) if by_name else bequest
        return IncludedSettings(readable=False)


def _layers(included: list[IncludedSettings], own: list[Layer]) -> tuple[Layer, ...]:
    """In order of precedence. A file that is reached twice counts where it is first reached."""
    layers = (*(layer for bequest in included for layer in bequest.defaults), *own)
    return tuple({layer.place: layer for layer in layers}.values())
