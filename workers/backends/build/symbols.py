"""Inspects shared libraries: which one holds an address, and what each exports."""

import ctypes
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from workers.backends.build.compiler import run
from workers.model.result import Failed

LIBC = ctypes.CDLL(None)
MAX_LISTED_SYMBOLS = 20
_SYSTEM_HEADER = re.compile(
    r"^/usr/(include|lib|\w+-linux-gnu/)|/include/c\+\+/|(intrin|arm_neon|arm_sve|riscv_vector)\.h:"
)


class Owner(NamedTuple):
    library: str
    offset: int


class _DlInfo(ctypes.Structure):
    _fields_ = (
        ("library", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def owner_of(address: int) -> Owner | None:
    """The loaded library that an address lies in."""
    found = _DlInfo()
    if not LIBC.dladdr(ctypes.c_void_p(address), ctypes.byref(found)) or not found.library:
        return None
    return Owner(os.fsdecode(found.library), address - found.base)


def own_function(library: ctypes.CDLL, name: str) -> int | None:
    """The address of a function that the library itself defines. `dlsym` also searches libm."""
    try:
        address = ctypes.cast(library[name], ctypes.c_void_p).value or 0
    except AttributeError:
        return None
    owner = owner_of(address)
    return address if owner and Path(owner.library).samefile(library._name) else None


def exported_functions(libraries: Sequence[Path]) -> list[str]:
    """The functions that the libraries export, demangled as in `relu6(float*, long)`."""
    listing = binutil("nm", "--dynamic", "--defined-only", "--demangle", *map(str, libraries))
    rows = (line.split(maxsplit=2) for line in listing.splitlines())
    names = {row[2] for row in rows if len(row) == 3 and row[1] in "TWi"}
    return sorted(names - {"_init", "_fini"})


def missing_function(entry: str, names: Sequence[str]) -> str:
    """The message for an entry that is not among a kernel's functions."""
    listed = ", ".join(names[:MAX_LISTED_SYMBOLS])
    if len(names) > MAX_LISTED_SYMBOLS:
        listed += f" and {len(names) - MAX_LISTED_SYMBOLS} more"
    advice = f"; set `entry` to one of: {listed}" if names else ""
    return f"there is no function `{entry}`{advice}"


@lru_cache(maxsize=1024)
def source_line(owner: Owner) -> str | None:
    """The source line of an address, such as `relu6.c:5`, if there is debug information."""
    listing = binutil("addr2line", "--inlines", "-e", owner.library, hex(owner.offset))
    # Innermost first. A line of a system header is of less use than the one that calls it.
    locations = re.findall(r"^([^?\n]+:\d+)(?: \(.*)?$", listing, re.MULTILINE)
    own = (location for location in locations if not _SYSTEM_HEADER.search(location))
    return next((location.rpartition("/")[2] for location in own), None)


def defined_symbols(objects: Sequence[str], folder: Path) -> str:
    """The global symbols that object files and archives define, as `nm` lists them."""
    paths = (str(folder / path) for path in objects)
    listing = binutil("nm", "--defined-only", "--extern-only", "--portability", *paths)
    return "".join(f"{name}\n" for name in re.findall(r"^(\S+) [A-Zi] ", listing, re.MULTILINE))


def binutil(*command: str) -> str:
    """A tool's output, or nothing if it is absent or hangs."""
    try:
        return run(command)[1]
    except Failed:
        return ""
