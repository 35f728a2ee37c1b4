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
            copies[tensor] = copy = allocate(device.value, tensor.image.size, how["spot"])
            call("cuMemcpyHtoD_v2", copy, *host_memory(tensor))
        values = [c_value(each, copies) for each in arguments]
        run(how, how["nest"](values, lambda value: value) if "nest" in how else values)
        call("cuCtxSynchronize")
        for tensor, copy in copies.items():
            address, size = host_memory(tensor)
            call("cuMemcpyDtoH_v2", address, copy, size)

    return launch


def allocate(device: int, count: int, guard_side: str) -> Any:
    """Memory whose start or end touches addresses that are reserved but not mapped."""
    address, size_t, wide = ctypes.c_uint64(), ctypes.c_size_t, ctypes.c_uint64
    if guard_side == "padded":
        call("cuMemAlloc_v2", ctypes.byref(address), size_t(count + 1))
        return address
    pinned, on_device, read_write = 1, 1, 3
    kind = (ctypes.c_int * 8)(pinned, 0, on_device, device)  # A CUmemAllocationProp.
    granule, memory = size_t(), wide()
    call("cuMemGetAllocationGranularity", ctypes.byref(granule), kind, 0)
    size, guard = (count // granule.value + 1) * granule.value, 8 * granule.value
    reserved = size_t(size + 2 * guard)
    call("cuMemAddressReserve", ctypes.byref(address), reserved, granule, wide(0), wide(0))
    start = wide(address.value + guard)
    call("cuMemCreate", ctypes.byref(memory), size_t(size), kind, wide(0))
    call("cuMemMap", start, size_t(size), size_t(0), memory, wide(0))
    access = (ctypes.c_int * 3)(on_device, device, read_write)  # A CUmemAccessDesc.
    call("cuMemSetAccess", start, size_t(size), access, size_t(1))
    return wide(start.value + (size - count if guard_side == "end" else 0))


def global_function(case: Any, folder: Path) -> Any:
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    position = 1 if "is_setup" in case else -1 if case["backward"] else 0
    symbol = json.loads((folder / "symbols.json").read_text())[position]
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
