"""Builds the runtime and the translated instructions with the machine's C compiler.

Each distinct instruction is a C function, and is cached under the hash of its text. So a kernel
compiles only those that no kernel on this machine has needed before.
"""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from workers.model.result import MachineError
from workers.system.environment import without_secrets
from workers.system.files import cache_dir, cache_error, digest
from workers.system.hardware import describe_cpu

RUNTIME = Path(__file__).with_name("runtime")
_FLAGS = ["-std=gnu11", "-O2", "-ftree-vectorize", "-shared", "-fPIC", "-fwrapv", "-pipe", "-w"]
_FLAGS += ["-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"]
_FLAGS += {"x86_64": ["-march=native", "-mprefer-vector-width=512"]}.get(os.uname().machine, [])

_addresses: dict[str, int] = {}


@cache
def _toolchain() -> tuple[list[str], str]:
    """The compiler's command, and a hash of all but the source that decides what it makes."""
    command = shlex.split(os.environ.get("CC") or "cc")
    found = shutil.which(command[0])
    if found is None:
        raise MachineError(
            f"emulation needs a C compiler, and there is no `{command[0]}`: "
            "install gcc or clang, or name one in CC"
        )
    status = Path(found).stat()
    model, features = describe_cpu()
    facts = repr((command, _FLAGS, status.st_size, status.st_mtime_ns, model, sorted(features)))
    files = {path.name: path.read_bytes() for path in RUNTIME.glob("*.[ch]")}
    return [*command, *_FLAGS], digest(files | {"/machine": facts.encode()})


def _folder() -> Path:
    return cache_dir() / "ptx" / _toolchain()[1]


def _compile(source: str, names: Iterable[str]) -> None:
    """Builds one library, and caches it under each name. It appears whole or not at all."""
    folder = _folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            library = Path(draft, "library.so")
            done = subprocess.run(
                [*_toolchain()[0], f"-I{RUNTIME}", "-x", "c", "-", "-o", library, "-lm"],
                input=source,
                env=without_secrets(),
                capture_output=True,
                text=True,
                errors="replace",
            )
            if done.returncode:
                raise MachineError(
                    f"the C compiler cannot build the emulator: {done.stderr[:2000]}"
                )
            kept = library.replace(folder / f"{digest({'': source.encode()})}.so")
            for name in names:
                Path(draft, name).symlink_to(kept.name)
                Path(draft, name).replace(folder / name)
    except OSError as error:
        raise cache_error(error) from None


@cache
def _open(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        with suppress(OSError):
            path.unlink()  # If it is damaged, the next try builds it again.
        raise MachineError(f"cannot load the emulator from its cache: {error}") from None


@cache
def runtime() -> ctypes.CDLL:
    if not (_folder() / "runtime").exists():
        _compile('#include "runtime.c"\n', ["runtime"])
    return _open(_folder() / "runtime")


def _definition(name: str, code: str) -> str:
    """A function that the step calls is named HELPER, and comes before a form feed."""
    helper, _, body = code.replace("HELPER", f"{name}_helper").rpartition("\f")
    return f"{helper}\nSTEP({name}) {{\n{body}\nreturn s + 1;\n}}\n"


def addresses(codes: Iterable[str]) -> dict[str, int]:
    """The function for each code, which is a step's body in C or the name of one in the runtime."""
    new = set(codes) - _addresses.keys()
    names = {
        code: f"step_{hashlib.sha256(code.encode()).hexdigest()[:24]}"
        for code in sorted(new)
        if not code.isidentifier()
    }
    folder = _folder()
    if missing := {code: name for code, name in names.items() if not (folder / name).exists()}:
        steps = (_definition(name, code) for code, name in missing.items())
        _compile('#include "products.h"\n' + "".join(steps), missing.values())
    for code in new:
        function = _open(folder / names[code])[names[code]] if code in names else runtime()[code]
        _addresses[code] = ctypes.cast(function, ctypes.c_void_p).value or 0
    return _addresses
