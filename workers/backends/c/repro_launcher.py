"""Builds a C or C++ kernel with kernel/build.sh, and calls it through ctypes."""

import ctypes
import subprocess
from pathlib import Path
from typing import Any

import numpy as np


def load(case: Any, folder: Path) -> Any:
    subprocess.run(["sh", "-e", "build.sh"], cwd=folder, check=True)
    # Loading a library built with -ffast-math changes the floating-point mode, for NumPy too.
    libm = ctypes.CDLL("libm.so.6")
    ours, kernels = ctypes.create_string_buffer(256), ctypes.create_string_buffer(256)
    libm.fegetenv(ours)
    libraries = [ctypes.CDLL(str(folder / name)) for name in case["libraries"]]
    libm.fegetenv(kernels)
    libm.fesetenv(ours)
    names = (case["renamed"], case["entry"])
    entry = next(each[name] for each in libraries[::-1] for name in names if hasattr(each, name))

    def launch(how: Any, arguments: list[Any]) -> None:
        place = arguments.pop() if "returns" in how else None
        entry.restype = place and np.ctypeslib.as_ctypes_type(place.array.dtype)
        values = [c_value(argument) for argument in arguments]
        if "nest" in how:
            values = how["nest"](values, lambda value: value)
        libm.fesetenv(kernels)
        returned = entry(*values)
        libm.fesetenv(ours)
        if place:
            place.array[...] = returned

    return launch


def c_value(argument: Any) -> Any:
    if hasattr(argument, "dtype"):
        return np.ctypeslib.as_ctypes_type(argument.dtype)(argument.item())
    return ctypes.c_void_p(argument and argument.address)
