"""Launches a CUDA kernel through the driver's C interface.

A build by nvcc is made anew with kernel/build.sh. A build by NVRTC is loaded from
kernel/kernel.cubin; kernel/build.sh has its options.
"""

import ctypes
import json
import subprocess
from pathlib import Path
from typing import Any

import numpy as np


def call(name: str, *arguments: Any) -> None:
    driver = ctypes.CDLL("libcuda.so.1")
    if status := driver[name](*arguments):
        text = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(text))
        raise SystemExit(f"FAILED: {name} returned {(text.value or b'').decode()} ({status})")


def load(case: Any, folder: Path) -> Any:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    is_cubin = (folder / "kernel.cubin").exists()
    run = global_function(case, folder) if is_cubin else host_function(case, folder)

    def launch(how: Any, arguments: list[Any]) -> None:
        copies = {}
        for tensor in {each for each in arguments if each is not None and not np.isscalar(each)}:
            copies[tensor] = copy = ctypes.c_uint64()
            call("cuMemAlloc_v2", ctypes.byref(copy), ctypes.c_size_t(tensor.image.size + 1))
            call("cuMemcpyHtoD_v2", copy, *host_memory(tensor))
        run(how, [c_value(each, copies) for each in arguments])
        call("cuCtxSynchronize")
        for tensor, copy in copies.items():
            address, size = host_memory(tensor)
            call("cuMemcpyDtoH_v2", address, copy, size)

    return launch


def global_function(case: Any, folder: Path) -> Any:
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    symbol = json.loads((folder / "symbols.json").read_text())[-1 if case["backward"] else 0]
    call("cuModuleLoadData", ctypes.byref(module), (folder / "kernel.cubin").read_bytes())
    call("cuModuleGetFunction", ctypes.byref(function), module, symbol.encode())
    max_dynamic_shared_size = 8

    def run(how: Any, values: list[Any]) -> None:
        sizes = [*[*how["grid"], 1, 1][:3], *[*how["block"], 1, 1][:3]]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        if how["shared"]:
            call("cuFuncSetAttribute", function, max_dynamic_shared_size, how["shared"])
        if all(sizes):
            call("cuLaunchKernel", function, *sizes, how["shared"], None, addresses, None)

    return run


def host_function(case: Any, folder: Path) -> Any:
    subprocess.run(["sh", "-e", "build.sh"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "kernel.so"))
    entry = getattr(library, case["renamed"], None) or library[case["entry"]]
    return lambda how, values: entry(*values)


def host_memory(tensor: Any) -> tuple[Any, Any]:
    return ctypes.c_void_p(tensor.image.ctypes.data), ctypes.c_size_t(tensor.image.size)


def c_value(argument: Any, copies: dict[Any, Any]) -> Any:
    if hasattr(argument, "dtype"):
        return np.ctypeslib.as_ctypes_type(argument.dtype)(argument.item())
    return ctypes.c_void_p(argument and copies[argument].value + argument.start)
