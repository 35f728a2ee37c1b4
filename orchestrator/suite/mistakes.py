"""Collects every mistake in a suite, each with its file, line and key."""

import os
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from orchestrator.errors import UsageError, did_you_mean

MAX_MISTAKES_SHOWN = 200
MAX_CHOICES_SHOWN = 20
MAX_MESSAGE_LENGTH = 600
KeyPath = tuple[str | int, ...]

_TOKEN = re.compile(
    r"""  "{3} (?: \\. | [^\\] )*? "{3,5}  |  '{3} .*? '{3,5}
       |  " (?: \\. | [^"\\] )* "          |  ' [^']* '
       |  \# [^\n]*  |  [\[\]{}=,.\n]  |  [^\s\[\]{}=,.\#"']+""",
    re.VERBOSE | re.DOTALL,
)


class MistakeError(Exception):
    """Something is wrong with a value. Whoever knows its `Location` records it."""


@dataclass(frozen=True, eq=False)
class Document:
    path: Path
    text: str

    @cached_property
    def lines(self) -> dict[KeyPath, int]:
        """The line of each key. It is computed only once there is a mistake to report."""
        return key_lines(self.text) if self.path.suffix.lower() != ".json" else {}


@dataclass(frozen=True)
class Location:
    document: Document
    keys: KeyPath = ()

    def __truediv__(self, key: str | int) -> "Location":
        return Location(self.document, (*self.keys, key))

    @property
    def folder(self) -> Path:
        """What a path written here is relative to."""
        return self.document.path.parent

    @property
    def line(self) -> int:
        """The line of the value, or else of the nearest table around it. 0 if there is none."""
        keys = tuple(folded(key) if isinstance(key, str) else key for key in self.keys)
        prefixes = (keys[:length] for length in range(len(keys), 0, -1))
        return next((self.document.lines[p] for p in prefixes if p in self.document.lines), 0)

    @property
    def key(self) -> str:
        if not self.line:
            return "".join(f".{k}" if isinstance(k, str) else f"[{k}]" for k in self.keys)[1:]
        names = [key for key in self.keys if isinstance(key, str)]
        return ".".join(names[1:] if len(names) > 1 and folded(names[0]) == "kernel" else names)

    def __str__(self) -> str:
        return shown(self.document.path) + (f":{self.line}" if self.line else "")


class Mistakes:
    def __init__(self) -> None:
        self._found: dict[str, tuple[str, int]] = {}

    def add(self, location: Location, message: str) -> None:
        prefix = f"{location}: {location.key}" if location.keys else str(location)
        self.add_line(f"{prefix}: {message}", location.document.path, location.line)

    def add_line(self, text: str, path: Path, line: int = 0) -> None:
        if len(text) > MAX_MESSAGE_LENGTH:
            text = f"{text[: MAX_MESSAGE_LENGTH // 2]} ... {text[-MAX_MESSAGE_LENGTH // 2 :]}"
        self._found[text] = (str(path), line)

    @contextmanager
    def at(self, location: Location) -> Iterator[None]:
        """Records a `MistakeError` that the block raises, and goes on after the block."""
        try:
            yield
        except MistakeError as mistake:
            self.add(location, str(mistake))

    def raise_if_any(self) -> None:
        lines = sorted(self._found, key=self._found.__getitem__)
        if len(lines) == 1:
            raise UsageError(lines[0])
        if lines:
            rest = len(lines) - MAX_MISTAKES_SHOWN
            more = [f"and {rest:,} more"] if rest > 0 else []
            head = f"{len(lines):,} mistakes"
            raise UsageError("\n".join([head, *lines[:MAX_MISTAKES_SHOWN], *more]))


def shown(path: Path) -> str:
    """A path as the user would type it."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("../..") else relative


def folded(name: str) -> str:
    """A name without the differences that do not matter: letter case, hyphens, outer spaces."""
    return name.strip().lower().replace("-", "_")


def suggestion(name: str, choices: Iterable[str]) -> str:
    """The end of a sentence about an unknown name: the nearest choice, or all if they are few."""
    by_folded = {folded(choice): choice for choice in choices}
    quoted = {key: f"`{choice}`" for key, choice in by_folded.items()}
    if question := did_you_mean(folded(name), quoted, part=len(name) > 2):
        return f"; {question}"
    if 0 < len(by_folded) <= MAX_CHOICES_SHOWN:
        return f"; choose from {', '.join(by_folded.values())}"
    return ""


def choose(name: str, choices: Iterable[str], what: str) -> str:
    """The choice that `name` spells, in any letter case. `what` is "KIND" or "KIND of OWNER"."""
    choices = list(choices)
    if name in choices:
        return name
    for choice in choices:
        if folded(choice) == folded(name):
            return choice
    hint = suggestion(name, choices) if choices else "; there are none"
    kind, _, owner = what.partition(" of ")
    raise MistakeError(f"{f'{owner} has no' if owner else 'unknown'} {kind} `{name}`{hint}")


def key_lines(text: str) -> dict[KeyPath, int]:
    """The line of each key and list item in valid TOML, which `tomllib` does not report."""
    return _KeyLineScanner(text).scan()


class _KeyLineScanner:
    def __init__(self, text: str) -> None:
        self.lines: dict[KeyPath, int] = {}
        self.array_lengths: Counter[KeyPath] = Counter()
        self.tokens: deque[tuple[str, int]] = deque()
        line = 1
        for token in _TOKEN.findall(text + "\n"):
            if not token.startswith("#"):
                self.tokens.append((token, line))
            line += token.count("\n")

    def scan(self) -> dict[KeyPath, int]:
        table: KeyPath = ()
        while self.tokens:
            if self.take("["):
                table = self.header()
            elif not self.take("\n", "]"):
                self.value(self.key(table))
        return self.lines

    def take(self, *wanted: str) -> bool:
        found = self.tokens[0][0] in wanted
        if found:
            self.tokens.popleft()
        return found

    def header(self) -> KeyPath:
        is_array = self.take("[")
        line = self.tokens[0][1]
        path = self.key(())
        if is_array:
            self.array_lengths[path] += 1
            path = (*path, self.array_lengths[path] - 1)
        self.lines[path] = line
        return path

    def key(self, path: KeyPath) -> KeyPath:
        """Reads a dotted key, and the `=` or `]` after it."""
        while True:
            name, line = self.tokens.popleft()
            path = (*path, name.strip("\"'").strip().lower().replace("-", "_"))
            self.lines.setdefault(path, line)
            if self.tokens.popleft()[0] != ".":
                return path
            if path in self.array_lengths:
                path = (*path, self.array_lengths[path] - 1)

    def value(self, path: KeyPath) -> None:
        if self.take("["):
            index = 0
            while not self.take("]"):
                if not self.take(",", "\n"):
                    self.lines[*path, index] = self.tokens[0][1]
                    self.value((*path, index))
                    index += 1
        elif self.take("{"):
            while not self.take("}"):
                if not self.take(",", "\n"):
                    self.value(self.key(path))
        else:
            while self.tokens[0][0] not in ",]}\n":
                self.tokens.popleft()
