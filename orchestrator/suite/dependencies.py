"""The files that a source needs: what it includes or imports, and what those need in turn.

Conditions are not evaluated. A file too many costs nothing, and one that is not found is left for
the compiler or for Python to report.
"""

import ast
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from orchestrator.suite.paths import is_file, read_bytes

MAX_FILE_BYTES = 256 * 2**20
BINARY_NAME = re.compile(r"\.(so(\.\d+)*|[ao]|cubin|fatbin)$")

_INCLUDE = re.compile(
    rb'^(?:\xef\xbb\xbf)?[ \t]*\#[ \t]*(?:include(?:_next)?|embed)[ \t]*(?:["<]([^">\n]+)|\w)',
    re.MULTILINE,
)
_QUOTED_FILE_NAME = re.compile(rb'"([^"\n\0]+\.\w+)"')


class Collector:
    """Gathers the files of one kernel. `contents` is shared, so that each file is read once."""

    def __init__(self, contents: dict[Path, bytes]) -> None:
        self._contents = contents
        self.files: dict[Path, bytes] = {}

    def add(self, path: Path) -> None:
        if path not in self._contents:
            self._contents[path] = read_bytes(path, MAX_FILE_BYTES)
        self.files[path] = self._contents[path]

    def add_native(self, source: Path, folders: Sequence[Path], defines: Iterable[str]) -> None:
        """`defines` are the values that a computed `#include` might expand to."""
        computed = tuple(text.strip('"<>') for text in defines)
        pending, seen = [source], {source}
        while pending:
            self.add(path := pending.pop())
            if BINARY_NAME.search(path.name):
                continue
            names, has_computed = _includes(self.files[path])
            if has_computed:
                texts = (text for known, text in self.files.items() if known in seen)
                quoted = (name for text in texts for name in _QUOTED_FILE_NAME.findall(text))
                names += (*computed, *map(os.fsdecode, quoted))
            relative = [name for name in names if not name.startswith("/")]
            found = set(_existing([path.parent, *folders], relative)) - seen
            seen |= found
            pending += found

    def add_python(self, source: Path) -> None:
        """Absolute imports are looked for next to `source`, as they are when it is run."""
        pending, seen = [source], {source}
        while pending:
            self.add(path := pending.pop())
            for level, module in _imports(self.files[path]):
                base = Path(path, *[".."] * level) if level else source.parent
                found = set(_existing([base], _module_files(module))) - seen
                seen |= found
                pending += found


def imported_packages(text: bytes) -> set[str]:
    return {module.partition(".")[0] for level, module in _imports(text) if not level}


def _existing(folders: Iterable[Path], names: Sequence[str]) -> Iterator[Path]:
    paths = (Path(os.path.normpath(folder / name)) for folder in folders for name in names)
    return filter(is_file, paths)


@lru_cache(maxsize=1024)
def _includes(text: bytes) -> tuple[tuple[str, ...], bool]:
    names = _INCLUDE.findall(text)
    return tuple(os.fsdecode(name) for name in names if name), b"" in names


@lru_cache(maxsize=1024)
def _imports(text: bytes) -> set[tuple[int, str]]:
    """Each module that the text may import, with the number of dots before it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return set()
    modules: set[tuple[int, str]] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules |= {(0, alias.name) for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            package = f"{node.module}." if node.module else ""
            modules |= {(node.level, package + alias.name) for alias in node.names}
    return modules


def _module_files(module: str) -> list[str]:
    parts = module.split(".")
    stems = ["/".join(parts[:length]) for length in range(1, len(parts) + 1)]
    return [name for stem in stems for name in (f"{stem}.py", f"{stem}/__init__.py")]
