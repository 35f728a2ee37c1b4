"""ASan and UBSan for a C kernel: the flags, the runtime to preload, and the poison around tensors.

All but the flags also serves a kernel that brings its own `-fsanitize`, or was built with it.
`workers/sandbox/sanitizer_reports.py` reads what the runtimes print.
"""

import ctypes
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from workers.backends.base import NativeCall
from workers.backends.build.binaries import ELF, dynamic_section
from workers.backends.build.cache import build_error
from workers.backends.build.compiler import first_error, run
from workers.backends.c.shared_library import is_clang, languages, main_compiler
from workers.model.kernel import Kernel
from workers.model.result import Failed
from workers.system.linux import LIBC

FLAGS = (
    "-fsanitize=address,undefined",
    # Only clang has this among `undefined`. IEEE 754 leaves the value open, not the behaviour.
    "-fno-sanitize=float-cast-overflow",
)
WHOLE_STACKS = ("-fno-omit-frame-pointer", "-fno-optimize-sibling-calls")
STOP_AT_FIRST = "-fno-sanitize-recover=all"
"""UBSan reports each line once in a process, so later cases would pass."""
POISONED_BYTES = 4096
"""On each side of a tensor, however much address space that spans. Guard pages lie beyond."""

_STARTS = {"asan": "__asan_init", "tsan": "__tsan_init", "ubsan": "__ubsan_handle_add_overflow"}
"""A symbol of each runtime."""
_SWITCH = re.compile(r"-f(no-)?sanitize=")
_ARCHIVE = b"!<arch>"


def with_sanitizers(kernel: Kernel) -> Kernel:
    """The kernel with the flags for its `sanitize` key, or with those that its own call for."""
    # The link needs those that `compile_commands` gives to single sources.
    recorded = (f for own in kernel.source_flags.values() for f in own if _SWITCH.match(f))
    flags = (*(FLAGS if kernel.sanitize else ()), *dict.fromkeys(recorded), *kernel.flags)
    if not _named(replace(kernel, flags=flags)):
        return kernel
    return replace(kernel, flags=(*WHOLE_STACKS, *flags, STOP_AT_FIRST))


def _named(kernel: Kernel) -> set[str]:
    """The sanitizers that the kernel's commands switch on."""
    names: set[str] = set()
    for word in (*main_compiler(kernel), *kernel.flags) if languages(kernel) else ():
        flag, _, listed = word.partition("=")
        if flag == "-fsanitize":
            names.update(listed.split(","))
        elif flag == "-fno-sanitize":
            names = set() if "all" in listed.split(",") else names.difference(listed.split(","))
    return names


def _is_in_binaries(kernel: Kernel, *symbols: str) -> bool:
    binaries = (each for each in kernel.files.values() if each.startswith((ELF, _ARCHIVE)))
    return any(symbol.encode() in each for each in binaries for symbol in symbols)


def is_compiled_in(kernel: Kernel) -> bool:
    return bool(_named(kernel)) or _is_in_binaries(kernel, *_STARTS.values(), "__ubsan_handle_")


def _runtime(kernel: Kernel) -> str | None:
    """The runtime that must be in the process from its start. ASan's includes UBSan's."""
    names = _named(kernel)
    for runtime, name in (("asan", "address"), ("tsan", "thread")):
        if name in names or _is_in_binaries(kernel, _STARTS[runtime]):
            return runtime
    # GCC links a library against UBSan's runtime. Clang leaves that to the program.
    return "ubsan" if names and is_clang(main_compiler(kernel)) else None


def preloads(kernel: Kernel) -> tuple[str, ...]:
    """Nothing if the runtime is absent, which the build then reports."""
    with suppress(Failed):
        if runtime := _runtime(kernel):
            needed = (n for each in kernel.files.values() for n in dynamic_section(each).needed)
            linked = next((name for name in needed if runtime in name), None)
            if library := linked or _find_runtime(main_compiler(kernel), runtime):
                # The runtime finds C++'s `throw` only in what is loaded when it starts.
                return library, "libstdc++.so.6"
    return ()


@cache
def _find_runtime(compiler: tuple[str, ...], runtime: str) -> str | None:
    names = [f"lib{runtime}.so"]
    if is_clang(compiler):
        stem = f"libclang_rt.{'ubsan_standalone' if runtime == 'ubsan' else runtime}"
        names = [f"{stem}.so", f"{stem}-{os.uname().machine}.so"]
    for name in names:
        path = Path(run([*compiler, f"-print-file-name={name}"])[1].strip())
        if path.is_absolute() and os.access(path, os.R_OK):
            with path.open("rb") as file:
                start = file.read(4096)
            script = None if start.startswith(ELF) else re.search(rb"/\S+\.so[.\d]*", start)
            return os.fsdecode(script[0]) if script else str(path.resolve())
    return None


def what_is_missing(compiler: Sequence[str]) -> str | None:
    """Why this compiler cannot serve `--sanitize`. Raises `Failed` if it does not run."""
    packages = "libclang-rt-dev" if is_clang(tuple(compiler)) else "libasan8 and libubsan1"
    advice = f"install them (Debian: {packages})"
    if not _find_runtime(tuple(compiler), "asan"):
        return f"--sanitize needs the ASan and UBSan runtimes of `{compiler[0]}`: {advice}"
    with tempfile.TemporaryDirectory() as name:
        Path(name, "test.c").write_text("int next(int *n) { return *n + 1; }\n")
        status, said = run([*compiler, *FLAGS, "-shared", "-fPIC", "test.c"], Path(name))
    if status:
        return f"`{compiler[0]}` cannot build with ASan and UBSan: {first_error(said)}; {advice}"
    return None


def require_runtime(kernel: Kernel, folder: Path) -> None:
    """Raises `Failed` where loading the kernel would end the process."""
    if (runtime := _runtime(kernel)) and not hasattr(LIBC, _STARTS[runtime]):
        if libraries := preloads(kernel):
            advice = f"start Python with LD_PRELOAD={':'.join(libraries)}"
        else:
            advice = f"install that of `{main_compiler(kernel)[0]}`"
        message = f"does not load: this process lacks the sanitizer's runtime; {advice}"
        raise build_error("load", message, folder=folder)


def has_address_sanitizer() -> bool:
    return hasattr(LIBC, _STARTS["asan"])


@contextmanager
def poisoning(call: NativeCall) -> Iterator[None]:
    """Has ASan report any access next to a tensor. The canaries there are ours again afterwards.

    ASan marks the first bytes of each 8 as valid, so an end is exact, and a start is rounded down.
    """
    starts = [tensor.address - POISONED_BYTES for tensor in call.tensors]
    starts += [tensor.address + tensor.nbytes + call.overread for tensor in call.tensors]
    sides = [(ctypes.c_void_p(start), ctypes.c_size_t(POISONED_BYTES)) for start in starts]
    for side in sides:
        LIBC["__asan_poison_memory_region"](*side)
    try:
        yield
    finally:
        for side in sides:
            LIBC["__asan_unpoison_memory_region"](*side)
