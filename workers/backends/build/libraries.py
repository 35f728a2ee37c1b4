"""The shared libraries of a kernel: how they are linked, in which order they load, and loading."""

import ctypes
import os
import posixpath
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path, PurePosixPath

from workers.backends.build.binaries import ELF, EMULATED, SHARED_OBJECT, dynamic_section, processor
from workers.backends.build.cache import build_error
from workers.backends.build.symbols import defined_symbols
from workers.model.kernel import Kernel
from workers.model.result import Failed

DEFINED = "defined.txt"
"""In a build's folder: the symbols of the sources, as against those of static libraries."""


def is_shared(path: str) -> bool:
    return not path.startswith("-") and bool(SHARED_OBJECT.search(path))


def library_argument(name: str) -> str:
    is_path = "/" in name or name.endswith((".o", ".a")) or is_shared(name)
    return name if is_path or name.startswith("-") else f"-l{name}"


def shared_arguments(paths: Sequence[str]) -> list[str]:
    """The flags that link these very files, whatever namesakes the search path has."""
    return [w for p in map(PurePosixPath, paths) for w in (f"-L{p.parent}", f"-l:{p.name}")]


def run_path(words: Sequence[str]) -> list[str]:
    """The linker's flags by which the loader looks where `-L` did, before `LD_LIBRARY_PATH`."""
    pairs = pairwise([*words, ""])
    folders = dict.fromkeys(word[2:] or after for word, after in pairs if word.startswith("-L"))
    paths = [f"-rpath={PurePosixPath('$ORIGIN') / folder}" for folder in folders]
    return ["--disable-new-dtags", *paths] if paths else []


def load_order(kernel: Kernel, named: Sequence[str]) -> list[str]:
    """The named libraries, each after the kernel's other libraries that it needs.

    The loader then knows those by their sonames, which need not be the names of their files.
    """
    paths = [path for path in (*named, *kernel.files) if is_shared(path)]
    sections = {path: dynamic_section(kernel.files.get(path, b"")) for path in paths}
    order: list[str] = []

    def add(path: str, waiting: tuple[str, ...]) -> None:
        if path in order or path in waiting or not kernel.files.get(path, ELF).startswith(ELF):
            return  # What is not ELF is a linker script.
        origin = posixpath.dirname(path) or "."
        folders = [posixpath.normpath(f.replace("$ORIGIN", origin)) for f in sections[path].search]
        for name in sections[path].needed:
            able = [each for each in paths if sections[each].soname == name]
            found = [each for each in able if (posixpath.dirname(each) or ".") in folders]
            for each in ([p for p in able if p in named] or found or able)[:1]:
                add(each, (*waiting, path))
        order.append(path)

    for path in named:
        add(path, ())
    return order


def load(folder: Path, name: str, mode: int = 0) -> ctypes.CDLL:
    """Raises `Failed`."""
    try:
        return ctypes.CDLL(str(folder / name), mode)
    except OSError as error:
        raise load_error(folder, name, error, _processor(Path("/proc/self/exe"))) from None


def load_error(folder: Path, name: str, error: OSError, ours: str | None) -> Failed:
    """`ours` is the processor that the library was to be loaded on."""
    path = folder / name
    reason = str(error).removeprefix(f"{path}: ")
    # The loader passes over a library for another processor as if it were not there.
    if (theirs := _processor(path)) and ours and theirs != ours:
        reason = f"{path.name} is built for {theirs}, which this {ours} CPU cannot run"
        if flag := next((flag for flag, each in EMULATED.items() if each == theirs), None):
            reason += f"; `--emulate {flag}` can"
    return build_error("load", f"does not load: {reason}", folder=folder)


def _processor(path: Path) -> str | None:
    if not os.access(path, os.R_OK):
        return None
    with path.open("rb") as file:
        return processor(file.read(20))


def note_definitions(kernel: Kernel, objects: Sequence[str], folder: Path) -> None:
    if kernel.libraries or kernel.flags:
        (folder / DEFINED).write_bytes(os.fsencode(defined_symbols(objects, folder)))


def is_from_sources(kernel: Kernel, symbol: str, folder: Path) -> bool:
    """Whether a symbol of the built library is no static library's."""
    listed = (folder / DEFINED).read_bytes().split() if (folder / DEFINED).exists() else []
    is_alias = any(f"{symbol}=" in flag for flag in kernel.flags)  # As `--defsym` makes one.
    return not listed or is_alias or os.fsencode(symbol) in listed
