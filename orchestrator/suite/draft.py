"""Reads suite files and their includes into drafts: each kernel's keys merged with its defaults.

Defaults flow only from an included file to the file that includes it, so a suite means the same
wherever it is included. They flow further only from files that hold no kernels.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from orchestrator.suite.conform import INVALID
from orchestrator.suite.format import KernelTable, SuiteFile
from orchestrator.suite.mistakes import Location, MistakeError, Mistakes, shown
from orchestrator.suite.paths import BUNDLED, find_file, find_suite, read_table

Item = TypeVar("Item")
Read = TypeVar("Read")
MAX_INCLUDE_DEPTH = 32


class Layer(NamedTuple):
    """A [defaults] or [[kernel]] table."""

    keys: dict[str, Any]
    location: Location


class Draft:
    """One kernel's keys merged with its defaults. It records mistakes where a key was written."""

    def __init__(
        self, layers: Sequence[Layer], op_files: Sequence[Path], mistakes: Mistakes
    ) -> None:
        """Later layers win, and the last is the kernel's own. Tables merge; all else replaces."""
        self.layers: Sequence[Layer] = layers
        self.op_files = op_files
        self.mistakes = mistakes
        merged: dict[str, Any] = {}
        for layer in layers:
            for key, value in layer.keys.items():
                both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
                merged[key] = merged[key] | value if both_tables else value
        self.broken = {key for key, value in merged.items() if value is INVALID}
        """Keys whose mistakes have been recorded. `table` has their default values."""
        valid = {key: value for key, value in merged.items() if key not in self.broken}
        self.table = msgspec.convert(valid, KernelTable)
        self.has_mistakes = bool(self.broken)

    def location(self, *keys: str | int) -> Location:
        """Where that value was written, or else the kernel's header."""
        layer = self._layer(keys)
        return Location(layer.location.document, (*layer.location.keys, *keys))

    def is_own(self, *keys: str) -> bool:
        """Whether the kernel itself gives that value, rather than its defaults."""
        return keys[0] in self.layers[-1].keys and self._layer(keys) is self.layers[-1]

    def _layer(self, keys: tuple[str | int, ...]) -> Layer:
        giving = [layer for layer in self.layers if keys and keys[0] in layer.keys]
        for layer in giving[::-1]:
            value = layer.keys[str(keys[0])]
            if len(keys) == 1 or not isinstance(value, dict) or keys[1] in value:
                return layer
        return giving[-1] if giving else self.layers[-1]

    @contextmanager
    def at(self, *keys: str | int) -> Iterator[None]:
        """Records a `MistakeError` that the block raises, and goes on after the block."""
        try:
            yield
        except MistakeError as mistake:
            self.add(str(mistake), *keys)

    def add(self, message: str, *keys: str | int) -> None:
        self.has_mistakes = True
        self.mistakes.add(self.location(*keys), message)

    def each(
        self, items: Iterable[Item], read: Callable[[Item], Read], *keys: str | int
    ) -> tuple[Read, ...]:
        """Reads the items of the list at `keys`, leaving out those with a mistake."""
        results = []
        for index, item in enumerate(items):
            with self.at(*keys, index):
                results.append(read(item))
        return tuple(results)


class IncludedSettings(NamedTuple):
    """What a file passes to the files that include it."""

    defaults: tuple[Layer, ...] = ()
    op_files: tuple[Path, ...] = ()
    has_kernels: bool = False
    readable: bool = True


class SuiteReader:
    def __init__(self, mistakes: Mistakes) -> None:
        self.mistakes = mistakes
        self.drafts: list[Draft] = []
        self.files: dict[Path, IncludedSettings] = {}

    def read(self, path: Path, chain: tuple[Path, ...] = ()) -> IncludedSettings:
        """Adds the kernels of a file and its includes, unless they have been added before."""
        if path in chain:
            cycle = " -> ".join(map(shown, (*chain[chain.index(path) :], path)))
            raise MistakeError(f"the includes form a cycle: {cycle}")
        if len(chain) > MAX_INCLUDE_DEPTH:
            raise MistakeError(f"includes nest deeper than the limit of {MAX_INCLUDE_DEPTH}")
        if path not in self.files:
            self.files[path] = self._read_new(path, (*chain, path))
        return self.files[path]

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
        op_files = [file for settings in included for file in settings.op_files]
        for index, name in enumerate(suite.get("ops", ())):
            with self.mistakes.at(top / "ops" / index):
                op_files.append(find_file(name, top.folder))
        op_files = list(dict.fromkeys(op_files))
        readable = readable and all(settings.readable for settings in included)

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
            _layers([settings for settings in included if not settings.has_kernels], own),
            tuple(op_files),
            "kernel" in suite or any(settings.has_kernels for settings in included),
            readable,
        )

    def _include(self, name: str, location: Location, chain: tuple[Path, ...]) -> IncludedSettings:
        with self.mistakes.at(location):
            path = find_suite(name, location.folder)
            settings = self.read(path, chain)
            by_name = path.parent == BUNDLED and name.isidentifier()
            return settings._replace(defaults=()) if by_name else settings
        return IncludedSettings(readable=False)


def _layers(included: list[IncludedSettings], own: list[Layer]) -> tuple[Layer, ...]:
    """The defaults, weakest first. A file reached twice counts where it is first reached."""
    layers = (*(layer for settings in included for layer in settings.defaults), *own)
    return tuple({layer.location: layer for layer in layers}.values())
