"""The line on which each key and list item of a TOML text stands, which `tomllib` does not tell.

The text has been parsed already, so it is known to be well formed.
"""

import re
from collections import Counter, deque

KeyPath = tuple[str | int, ...]

_TOKEN = re.compile(
    r"""  "{3} (?: \\. | [^\\] )*? "{3,5}  |  '{3} .*? '{3,5}
       |  " (?: \\. | [^"\\] )* "          |  ' [^']* '
       |  \# [^\n]*  |  [\[\]{}=,.\n]  |  [^\s\[\]{}=,.\#"']+""",
    re.VERBOSE | re.DOTALL,
)


def key_lines(text: str) -> dict[KeyPath, int]:
    """Keys are in lower case, with `_` for `-`."""
    return _Scanner(text).scan()


class _Scanner:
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
