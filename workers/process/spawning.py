"""Starting a module of this package in a new interpreter."""

import sys
from pathlib import Path

# The folder is added only if the package is not installed, as when it runs from a checkout.
_BOOT = """\
import importlib, sys
root, module, *arguments = sys.argv[1:]
if root not in sys.path:
    sys.path.insert(0, root)
importlib.import_module(module).main(*arguments)
"""


def python_command(module: str, *arguments: object) -> list[str]:
    """Calls the module's `main`. With -P, a user's `workers.py` or `triton.py` shadows nothing."""
    root = Path(__file__).parents[2]
    return [sys.executable, "-P", "-u", "-c", _BOOT, str(root), module, *map(str, arguments)]
