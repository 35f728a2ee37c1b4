"""The CUDA driver: checked calls, the node's GPUs, and this process's context."""

from functools import cache
from typing import Any

from cuda.bindings import driver as api

from workers.backends.device.errors import launch_error
from workers.model.device import Device
from workers.model.result import DeviceLost, Failure, Skipped

NAME_BYTES = 256
ARCHITECTURES = (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
SUCCESS = api.CUresult.CUDA_SUCCESS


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
    """After a sticky error every call fails, which is surer than a list of such errors."""
    is_open = open_gpu.cache_info().currsize > 0
    return is_open and api.cuCtxSynchronize()[0] != SUCCESS


def attribute(gpu: Any, name: str) -> int:
    key = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", key, gpu))


def architecture(gpu: Any) -> int:
    """90 for sm_90."""
    major, minor = (attribute(gpu, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return 10 * major + minor


def features(own: int) -> frozenset[str]:
    """`cuda` is any GPU, `sm_80` that one or a later, and `sm_90a` that one and no other."""
    implied = {f"sm_{number}" for number in (*ARCHITECTURES, own) if number <= own}
    return frozenset({"cuda"} | implied | ({f"sm_{own}a"} if own >= 90 else set()))


def major_version() -> int:
    """Of the newest CUDA that the driver supports."""
    return int(call("cuDriverGetVersion")) // 1000


def find_gpus(node: str) -> list[Device]:
    try:
        (status,) = api.cuInit(0)
    except RuntimeError:  # The driver's library is not installed.
        return []
    if status in (api.CUresult.CUDA_ERROR_NO_DEVICE, api.CUresult.CUDA_ERROR_STUB_LIBRARY):
        return []
    call("cuInit", 0)  # Any other failure is a broken driver, which is worth its message.
    return [_describe(node, index) for index in range(call("cuDeviceGetCount"))]


def _describe(node: str, index: int) -> Device:
    gpu = call("cuDeviceGet", index)
    model = call("cuDeviceGetName", NAME_BYTES, gpu).partition(b"\0")[0].decode()
    memory = int(call("cuDeviceTotalMem", gpu))
    return Device(node, "cuda", index, model, memory, features(architecture(gpu)))


@cache
def open_gpu(index: int) -> Any:
    """Make that GPU's primary context current, which is the one that the runtime API uses too."""
    call("cuInit", 0)
    # A worker is shown its own GPU alone, which makes that one number 0.
    gpu = call("cuDeviceGet", index if call("cuDeviceGetCount") > 1 else 0)
    call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", gpu))
    return gpu
