"""Keeps Triton's hash of its own files, for which each process would read some 400 MB."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import triton

from workers.system.files import cache_dir, digest


@cache
def keep_compiler_key() -> None:
    """Triton finds its compiled kernels by that hash. The function has moved between versions."""
    for module in (triton.runtime.cache, triton.compiler.compiler):
        if compute := getattr(module, "triton_key", None):
            module.triton_key = cache(partial(kept_key, compute, Path(triton.__file__).parent))


def kept_key(compute: Callable[[], str], package: Path) -> str:
    """What `compute` gave when the package's code was last as it is now."""
    try:
        path = cache_dir() / "triton" / digest(_stamps(package))
    except OSError:
        return compute()
    with suppress(OSError):
        return path.read_text()
    key = compute()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            draft.write(key)
        Path(draft.name).replace(path)
    return key


def _stamps(package: Path) -> dict[str, bytes]:
    stamps = {}
    for folder, _, names in os.walk(package, followlinks=True):
        for path in (Path(folder, name) for name in names if name.endswith((".py", ".so"))):
            status = path.stat()
            stamps[str(path)] = f"{status.st_size} {status.st_ctime_ns}".encode()
    return stamps
