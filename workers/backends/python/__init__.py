"""NumPy functions as kernels, and loading the entry of any back end whose kernels are Python."""

import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workers.backends.arguments import entries_of
from workers.backends.base import BUILD_KEYS, GRID_KEYS, ArrayProgram, Backend, BuildRequest
from workers.backends.build.cache import build_error
from workers.backends.build.symbols import missing_function
from workers.model.case import Direction
from workers.model.dtypes import Array
from workers.model.kernel import Kernel
from workers.system.files import find_object, unpack

_MACHINERY = (f"{Path(__file__).parents[2]}{os.sep}", "<frozen ")


def load_entries(kernel: Kernel) -> dict[Direction, Callable[..., Any]]:
    """The function of each direction that the kernel has. Raises `Failed`."""
    return {direction: _load(kernel, entry) for direction, entry in entries_of(kernel).items()}


def _load(kernel: Kernel, entry: str) -> Callable[..., Any]:
    origin, _, name = entry.rpartition(":")
    try:
        module = sys.modules[find_object(kernel.files, f"{origin}:__name__")]
    except (Exception, SystemExit) as error:
        words = traceback.format_exception_only(error)[-1].strip()
        message = f"`{origin}` cannot be imported: {words}"
        folder = unpack(kernel.files) if origin in kernel.files else None
        raise build_error("import", message, own_traceback(error), folder) from None
    try:
        found: Callable[..., Any] = find_object(kernel.files, entry)
    except AttributeError:
        names = [
            other
            for other, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise build_error("missing_symbol", missing_function(name, names)) from None
    if not callable(found):
        raise build_error("missing_symbol", f"`{name}` is a {type(found).__name__}, not a function")
    return found


def own_traceback(error: BaseException) -> str:
    """An error's traceback, without the frames of this package and of the import system."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_MACHINERY)]
    return "".join(report.format())


class PythonProgram(ArrayProgram):
    def __init__(self, kernel: Kernel) -> None:
        self._entries = load_entries(kernel)

    def to_device(self, array: Array) -> Array:
        return array

    def to_host(self, array: Any) -> Array:
        if not isinstance(array, np.ndarray | np.generic | int | float):
            raise TypeError(f"the entry returned a {type(array).__name__}, not a NumPy array")
        return np.asarray(array)

    def call(self, direction: Direction, arrays: Sequence[Any], keywords: dict[str, Any]) -> Any:
        with np.errstate(all="ignore"):  # Overflows are asked for, and their results are judged.
            return self._entries[direction](*arrays, **keywords)


class PythonBackend(Backend):
    name = "python"
    convention = "array"
    aliases = ("numpy",)
    suffixes = (".py",)
    loads_driver = False

    def unused_keys(self) -> tuple[str, ...]:
        return (*GRID_KEYS, *BUILD_KEYS)

    def versions(self) -> dict[str, str]:
        return {"numpy": np.__version__}

    def build(self, request: BuildRequest) -> PythonProgram:
        return PythonProgram(request.kernel)


BACKEND = PythonBackend()
