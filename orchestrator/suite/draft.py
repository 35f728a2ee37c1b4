"""One kernel's keys laid over its defaults, with the place that each was written."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from orchestrator.suite.conform import INVALID
from orchestrator.suite.format import KernelTable
from orchestrator.suite.mistakes import Location, MistakeError, Mistakes

Item = TypeVar("Item")
Read = TypeVar("Read")


class Layer(NamedTuple):
    """A [defaults] or [[kernel]] table."""

    keys: dict[str, Any]
    place: Location


class Draft:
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
        """Keys whose mistakes are on record. `table` has their default values."""
        valid = {key: value for key, value in merged.items() if key not in self.broken}
        self.table = msgspec.convert(valid, KernelTable)
        self.has_mistakes = bool(self.broken)

    def place(self, *keys: str | int) -> Location:
        """Where that value was written, or else the kernel's header."""
        layer = self._layer(keys)
        return Location(layer.place.document, (*layer.place.keys, *keys))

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
        self.mistakes.add(self.place(*keys), message)

    def each(
        self, items: Iterable[Item], read: Callable[[Item], Read], *keys: str | int
    ) -> tuple[Read, ...]:
        """Reads the items of the list at `keys`, leaving out those with a mistake."""
        results = []
        for index, item in enumerate(items):
            with self.at(*keys, index):
                results.append(read(item))
        return tuple(results)
