"""Finds the Python files that a kernel, an op or a check imports from its own folder.

Imports are followed without evaluating conditions. A file too many costs nothing, and one that is
not found is left for Python to report.
"""

import ast
import os
import warnings
from collections.abc import Callable
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from orchestrator.suite.mistakes import MistakeError
from orchestrator.suite.paths import find_file, is_file
from workers.backends import BUILT_IN


def add_with_imports(source: Path, add: Callable[[Path], bytes]) -> None:
    """Calls `add` on a module and its imports. Absolute ones are looked for next to `source`."""
    pending, seen = [source], {source}
    while pending:
        for level, module in _imports(add(path := pending.pop())):
            base = Path(path, *[".."] * level) if level else source.parent
            paths = (Path(os.path.normpath(base / name)) for name in _module_files(module))
            found = set(filter(is_file, paths)) - seen
            seen |= found
            pending += found


def imported_packages(text: bytes) -> set[str]:
    return {module.partition(".")[0] for level, module in _imports(text) if not level}


def local_module(origin: str, folder: Path) -> Path | None:
    """The file that `ORIGIN` in `ORIGIN:NAME` means, unless that is an installed module."""
    if origin.endswith(".py") or "/" in origin:
        return find_file(origin, folder)
    top = origin.partition(".")[0]
    if not all(part.isidentifier() for part in origin.split(".")):
        raise MistakeError(f"`{origin}` is neither a Python file nor a module's name")
    path = folder / f"{origin.replace('.', '/')}.py"
    return path if is_file(path) and top not in BUILT_IN and not find_spec(top) else None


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
