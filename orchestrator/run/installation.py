"""What is installed, as far as it bears on which cases there are and on their verdicts."""

import hashlib
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import workers


@cache
def installation() -> str:
    """A digest of the ops, of all that judges them, and of the installed packages' versions."""
    hasher = hashlib.sha256()
    for folder, inner, names in os.walk(Path(workers.__file__).parent):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        for name in sorted(names):
            with suppress(OSError):  # Such as an editor's lock, which is a link to nowhere.
                hasher.update(Path(folder, name).read_bytes())
    for folder in sys.path:
        with suppress(OSError):
            names = sorted(name for name in os.listdir(folder) if name.endswith(".dist-info"))  # noqa: PTH208
            hasher.update(os.fsencode("".join(names)))
    return hasher.hexdigest()[:24]
