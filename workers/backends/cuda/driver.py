"""Calls the CUDA driver: opens a context, and launches on the default stream."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from cuda.bindings import driver as api

from workers.backends.base import Timer
from workers.backends.cuda.context import PrimaryContext
from workers.backends.cuda.timer import CudaTimer
from workers.backends.device import launch_error
from workers.backends.device.extent import Extent, LaunchLimits
from workers.backends.device.program import DeviceFunction, Parameter, c_value

DEFAULT_STREAM = 0
_context: PrimaryContext


@cache
def open_gpu(index: int) -> int:
    """Makes that GPU's primary context the one of every later call, and returns its handle."""
    global _context
    _context = PrimaryContext(index)
    return _context.gpu


def call(function: str, *arguments: Any) -> Any:
    """Call the driver by name. Its bindings return a status, and then the result if any."""
    status, *results = getattr(api, function)(*arguments)
    if status != api.CUresult.CUDA_SUCCESS:
        raise _context.error(function, int(status))
    return results[0] if results else None


def attribute(gpu: Any, name: str) -> int:
    key = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", key, gpu))


def architecture(gpu: Any) -> int:
    """The compute capability as a number: 90 for sm_90."""
    major, minor = (attribute(gpu, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return 10 * major + minor


def c_values(arguments: Sequence[Any]) -> list[Any]:
    return list(map(c_value, arguments))


class GpuKernel(DeviceFunction):
    """A `__global__` function of a loaded module."""

    def __init__(
        self, gpu: Any, module: Any, name: str, symbol: str, parameters: Sequence[Parameter]
    ) -> None:
        self.name, self.parameters = name, parameters
        self._function = call("cuModuleGetFunction", module, symbol.encode())
        shared = attribute(gpu, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        declared = self._attribute("SHARED_SIZE_BYTES")
        self.limits = LaunchLimits(
            threads=self._attribute("MAX_THREADS_PER_BLOCK"),
            block=tuple(attribute(gpu, f"MAX_BLOCK_DIM_{axis}") for axis in "XYZ"),
            grid=tuple(attribute(gpu, f"MAX_GRID_DIM_{axis}") for axis in "XYZ"),
            shared_memory=shared - declared,
            declares_shared_memory=declared > 0,
        )
        self._shared_allowed = self._attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES")

    def _attribute(self, name: str) -> int:
        key = getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        return int(call("cuFuncGetAttribute", key, self._function))

    def run(self, arguments: Sequence[Any], extent: Extent) -> None:
        self._enqueuer(arguments, extent)()
        call("cuCtxSynchronize")

    def timer(self, arguments: Sequence[Any], extent: Extent) -> Timer:
        return CudaTimer(_context, self._enqueuer(arguments, extent), DEFAULT_STREAM)

    def _enqueuer(self, arguments: Sequence[Any], extent: Extent) -> Callable[[], None]:
        shared = extent.shared_memory
        if shared > self._shared_allowed:  # A kernel has to ask for more than 48 KB.
            key = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", self._function, key, shared)
            self._shared_allowed = shared
        sizes = (*(*extent.grid, 1, 1)[:3], *(*extent.block, 1, 1)[:3])
        values = c_values(arguments)

        def enqueue() -> None:
            addresses = np.array([ctypes.addressof(value) for value in values], np.uintp)
            call("cuLaunchKernel", self._function, *sizes, shared, DEFAULT_STREAM, addresses, 0)

        return enqueue


class HostFunction(DeviceFunction):
    """A host function that gets device pointers, and launches through the runtime API."""

    def __init__(
        self, name: str, function: Callable[..., None], take_error: Callable[[], str | None]
    ) -> None:
        self.name = name
        self._function = function
        self._take_error = take_error

    def run(self, arguments: Sequence[Any], extent: Extent) -> None:
        self._enqueue(c_values(arguments))
        call("cuCtxSynchronize")

    def timer(self, arguments: Sequence[Any], extent: Extent) -> Timer:
        return CudaTimer(_context, partial(self._enqueue, c_values(arguments)), DEFAULT_STREAM)

    def _enqueue(self, values: Sequence[Any]) -> None:
        self._function(*values)
        if error := self._take_error():
            call("cuCtxSynchronize")  # A lost context is reported first.
            raise launch_error(error, f"a CUDA call or launch in `{self.name}` failed with {error}")
