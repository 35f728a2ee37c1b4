"""What the text of a Python file imports."""

import ast
import warnings
from functools import lru_cache


@lru_cache(maxsize=256)
def syntax_nodes(text: bytes) -> list[ast.AST]:
    """A module's imports and strings. Empty if it does not parse, which its import will report."""
    kinds = (ast.Import, ast.ImportFrom, ast.Constant, ast.JoinedStr)
    try:
        with warnings.catch_warnings(action="ignore"):
            return [node for node in ast.walk(ast.parse(text)) if isinstance(node, kinds)]
    except (SyntaxError, ValueError, RecursionError):
        return []


def imports_in(text: bytes) -> set[tuple[int, str]]:
    """Each module that the text's statements may import, with the number of dots before it."""
    modules: set[tuple[int, str]] = set()
    for node in syntax_nodes(text):
        if isinstance(node, ast.Import):
            modules |= {(0, alias.name) for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            package = f"{node.module}." if node.module else ""
            modules |= {(node.level, package + alias.name) for alias in node.names}
    return modules


def imported_packages(text: bytes) -> set[str]:
    return {module.partition(".")[0] for level, module in imports_in(text) if not level}
