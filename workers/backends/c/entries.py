"""Finds a kernel's entries among its libraries, in whichever process those are loaded."""

import os
from collections.abc import Callable
from pathlib import Path

from workers.backends.arguments import entries_of
from workers.backends.build import libc_names, libraries
from workers.backends.build.cache import build_error
from workers.backends.build.symbols import exported_functions, missing_function
from workers.backends.c.shared_library import LIBRARY, BuildPlan
from workers.model.case import Variant
from workers.model.kernel import Kernel, Step

OwnFunction = Callable[[str, str], int | None]
"""Given a library and a symbol, the address of the function if that very library defines it."""


def load_mode(kernel: Kernel, library: str) -> int:
    """A prebuilt library that calls its own `exp` would otherwise get libm's."""
    clashes = kernel.forward.entry in libc_names.ARITY and library != LIBRARY
    return getattr(os, "RTLD_DEEPBIND", 0) if clashes else 0


def returned_types(kernel: Kernel, variant: Variant) -> dict[Step, str]:
    return {
        direction: variant.dtypes[launch.returns]
        for direction in entries_of(kernel)
        if (launch := kernel.launch(direction)) and launch.returns
    }


def find(entry: str, kernel: Kernel, folder: Path, plan: BuildPlan, own: OwnFunction) -> int:
    """The entry's address. Raises `Failed`."""
    elsewhere = False
    for name in reversed(plan.libraries):
        for symbol in (libc_names.PREFIX + entry, entry):
            if address := own(name, symbol):
                if name in plan.holders and (
                    name != LIBRARY or libraries.is_from_sources(kernel, symbol, folder)
                ):
                    return address
                elsewhere = True
    exported = exported_functions([folder / name for name in plan.holders])
    names = [name.removeprefix(libc_names.PREFIX) for name in exported]
    message = _missing(entry, [name for name in names if name != entry])
    if elsewhere:
        message += "; a linked library has one, and to test that, name it in `source`"
    raise build_error("missing_symbol", message, folder=folder)


def _missing(entry: str, names: list[str]) -> str:
    if any(name.startswith(f"{entry}(") for name in names):
        return f'`{entry}` has C++ linkage: declare it `extern "C"`'
    if not names:
        return f"there is no function `{entry}`, and none other is exported: is it `static`?"
    return missing_function(entry, names)
