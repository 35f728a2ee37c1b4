"""NumPy functions as kernels, and loading the entry of any back end whose kernels are Python."""

from collections.abc import Callable, Sequence
from functools import partial
from os.path import dirname, normpath
from typing import Any, get_args

import numpy as np

from workers.backends.arguments import entries_of
from workers.backends.base import BUILD_KEYS, GRID_KEYS, ArrayProgram, Backend, BuildRequest
from workers.backends.build.cache import build_error
from workers.backends.build.symbols import missing_function
from workers.model.dtypes import Array
from workers.model.function import ITSELF
from workers.model.kernel import Kernel, Step
from workers.system.files import unpack
from workers.system.imports import ImportScope, find_module, find_object, scope_of
from workers.system.tracebacks import RAISED, error_line, own_traceback

Entry = Callable[..., Any]


def load_entries(
    kernel: Kernel, wrap: Callable[[Entry], Entry] = lambda entry: entry, on_cpu: bool = False
) -> dict[Step, Entry]:
    """The function of each direction that the kernel has. Raises `Failed` or `MachineError`.

    `wrap`, such as a compiler, is applied to the user's own functions.
    """
    scopes = import_scopes(kernel)
    entries: dict[Step, Entry] = {}
    for direction, entry in entries_of(kernel).items():
        load = partial(_load, kernel, scopes[direction], entry)
        if kernel.function and direction == "forward":
            from workers.backends.python.candidates import load_candidate

            entries[direction] = load_candidate(kernel, load, wrap, on_cpu)
        else:
            entries[direction] = wrap(load())
    return entries


def import_scopes(kernel: Kernel) -> dict[Step, ImportScope | None]:
    """Each step's scope. Entries in one folder share their modules, as in one program."""
    entries = entries_of(kernel)
    forward = entries["forward"]
    if kernel.function and forward == ITSELF:
        source = kernel.function.source
        return dict.fromkeys(get_args(Step), scope_of(source.files, source.reference))
    first = scope_of(kernel.files, forward)

    def scope(entry: str) -> ImportScope | None:
        own = scope_of(kernel.files, entry)
        return first if first and own and dirname(forward) == dirname(entry) else own  # noqa: PTH120

    return {step: scope(entries.get(step, forward)) for step in get_args(Step)}


def _load(kernel: Kernel, scope: ImportScope | None, entry: str) -> Callable[..., Any]:
    origin, _, name = entry.rpartition(":")
    module = None
    try:
        module = find_module(scope, entry)
        found: Callable[..., Any] = find_object(scope, entry)
    except RAISED as error:
        if module and isinstance(error, AttributeError):
            names = [
                other
                for other, value in vars(module).items()
                if callable(value) and getattr(value, "__module__", None) == module.__name__
            ]
            raise build_error("missing_symbol", missing_function(name, names)) from None
        message = f"`{normpath(origin)}` cannot be imported: {error_line(error)}"
        folder = unpack(kernel.files) if scope else None
        raise build_error("import", message, own_traceback(error), folder) from None
    if not callable(found):
        raise build_error("missing_symbol", f"`{name}` is a {type(found).__name__}, not a function")
    return found


class PythonProgram(ArrayProgram):
    takes_far = True

    def __init__(self, kernel: Kernel) -> None:
        self._entries = load_entries(kernel)

    def to_device(self, array: Array) -> Array:
        return array

    def to_host(self, array: Any) -> Array:
        if not isinstance(array, np.ndarray | np.generic | int | float):
            raise TypeError(f"the entry returned a {type(array).__name__}, not a NumPy array")
        return np.asarray(array)

    def call(self, direction: Step, arrays: Sequence[Any], keywords: dict[str, Any]) -> Any:
        with np.errstate(all="ignore"):  # Overflows are asked for, and their results are judged.
            return self._entries[direction](*arrays, **keywords)


class PythonBackend(Backend):
    name = "python"
    convention = "array"
    aliases = ("numpy",)
    suffixes = (".py",)
    layouts = (*Backend.layouts, "far")
    loads_driver = False

    def unused_keys(self) -> tuple[str, ...]:
        return (*GRID_KEYS, *BUILD_KEYS)

    def versions(self) -> dict[str, str]:
        return {"numpy": np.__version__}

    def build(self, request: BuildRequest) -> PythonProgram:
        return PythonProgram(request.kernel)


BACKEND = PythonBackend()
