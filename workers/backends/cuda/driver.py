"""Calls the CUDA driver: opens a context, and launches on the default stream."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver as api

from workers.backends.base import Region
from workers.backends.device import launch_error
from workers.backends.device.extent import Extent, LaunchLimits
from workers.backends.device.program import Allocation, DeviceFunction, Parameter
from workers.model.result import DeviceLost, Failure, Skipped

SUCCESS = api.CUresult.CUDA_SUCCESS
ALLOCATION_ALIGNMENT = 256
"""What `cuMemAlloc` guarantees."""
DEFAULT_STREAM = 0


def call(function: str, *arguments: Any) -> Any:
    """Call the driver by name. Its bindings return a status, and then the result if any."""
    status, *results = getattr(api, function)(*arguments)
    if status == SUCCESS:
        return results[0] if results else None
    _, explanation = api.cuGetErrorString(status)
    text = f"{status.name} ({(explanation or b'no description').decode()})"
    if _context_is_lost():
        raise DeviceLost(Failure("launch", status.name, f"the GPU stopped the kernel with {text}"))
    if status == api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise Skipped("the GPU has too little free memory")
    raise launch_error(status.name, f"{function} failed with {text}")


def _context_is_lost() -> bool:
    """Whether a sticky error has hit. Trying a call is surer than a list of such errors."""
    is_open = open_gpu.cache_info().currsize > 0
    return is_open and api.cuCtxSynchronize()[0] != SUCCESS


def attribute(gpu: Any, name: str) -> int:
    key = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", key, gpu))


def architecture(gpu: Any) -> int:
    """The compute capability as a number: 90 for sm_90."""
    major, minor = (attribute(gpu, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return 10 * major + minor


@cache
def open_gpu(index: int) -> Any:
    """Make that GPU's primary context current, which is the one that the runtime API uses too."""
    call("cuInit", 0)
    # A worker is shown its own GPU alone, which makes that one number 0.
    gpu = call("cuDeviceGet", index if call("cuDeviceGetCount") > 1 else 0)
    call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", gpu))
    return gpu


class GpuAllocation(Allocation):
    """A GPU copy as misaligned as the host's, so `align` and the `offset` layout still apply."""

    def __init__(self, region: Region) -> None:
        self._image = region.image
        shift = (region.address - region.start) % ALLOCATION_ALIGNMENT
        self._block = call("cuMemAlloc", max(shift + self._image.nbytes, 1))
        self._copy = int(self._block) + shift
        self.pointer = self._copy + region.start

    def upload(self) -> None:
        call("cuMemcpyHtoD", self._copy, self._image.ctypes.data, self._image.nbytes)
        # The copy may return before it ends, and a host entry may use a stream that does not wait.
        call("cuCtxSynchronize")

    def download(self) -> None:
        call("cuMemcpyDtoH", self._image.ctypes.data, self._copy, self._image.nbytes)

    def free(self) -> None:
        api.cuMemFree(self._block)


def _c_values(arguments: Sequence[Any]) -> list[Any]:
    return [
        np.ctypeslib.as_ctypes_type(argument.dtype.name)(argument.item())
        if isinstance(argument, np.generic)
        else ctypes.c_void_p(argument)
        for argument in arguments
    ]


@cache
def _events() -> tuple[Any, Any]:
    return call("cuEventCreate", 0), call("cuEventCreate", 0)


def _elapsed(work: Callable[[], None]) -> float:
    start, end = _events()
    call("cuEventRecord", start, DEFAULT_STREAM)
    work()
    call("cuEventRecord", end, DEFAULT_STREAM)
    call("cuEventSynchronize", end)
    return float(call("cuEventElapsedTime", start, end)) / 1000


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
        self._enqueuer(arguments, extent, 1)()
        call("cuCtxSynchronize")

    def time(self, arguments: Sequence[Any], extent: Extent, launches: int) -> float:
        return _elapsed(self._enqueuer(arguments, extent, launches))

    def _enqueuer(
        self, arguments: Sequence[Any], extent: Extent, launches: int
    ) -> Callable[[], None]:
        shared = extent.shared_memory
        if shared > self._shared_allowed:  # A kernel has to ask for more than 48 KB.
            key = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", self._function, key, shared)
            self._shared_allowed = shared
        sizes = (*(*extent.grid, 1, 1)[:3], *(*extent.block, 1, 1)[:3])
        values = _c_values(arguments)

        def enqueue() -> None:
            addresses = np.array([ctypes.addressof(value) for value in values], np.uintp)
            for _ in range(launches):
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
        self._call(_c_values(arguments), 1)

    def time(self, arguments: Sequence[Any], extent: Extent, launches: int) -> float:
        values = _c_values(arguments)
        return _elapsed(lambda: self._call(values, launches))

    def _call(self, values: Sequence[Any], times: int) -> None:
        for _ in range(times):
            self._function(*values)
        error = self._take_error()
        call("cuCtxSynchronize")  # Waits for every stream, and reports a lost context first.
        if error:
            raise launch_error(error, f"a CUDA call or launch in `{self.name}` failed with {error}")
