"""The node's OpenCL devices, and this process's context on one of them."""

from contextlib import suppress
from functools import cache
from typing import Any

import pyopencl as cl

from workers.model.device import Device
from workers.model.result import Skipped


def all_devices() -> list[Any]:
    devices = []
    with suppress(cl.Error):  # Having no platform, or one with no device, is an error to OpenCL.
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                devices += platform.get_devices()
    return [device for device in devices if device.available and device.compiler_available]


def describe(node: str, index: int, device: Any) -> Device:
    # A CPU's global memory is the host's, which also holds the references.
    is_cpu = device.type & cl.device_type.CPU
    memory = device.max_mem_alloc_size if is_cpu else device.global_mem_size
    features = frozenset(device.extensions.split())
    return Device(node, "opencl", index, device.name.strip(), memory, features)


def status_name(error: Any) -> str:
    return f"CL_{cl.status_code.to_string(error.code, '%d')}"


class OpenclContext:
    def __init__(self, device: Any) -> None:
        self.device = device
        self.context = cl.Context([device])
        self.queue = cl.CommandQueue(
            self.context, properties=cl.command_queue_properties.PROFILING_ENABLE
        )
        self.extensions = frozenset(device.extensions.split())
        self.is_pocl = device.platform.name == "Portable Computing Language"


@cache
def open_session(index: int) -> OpenclContext:
    devices = all_devices()
    if index >= len(devices):
        raise Skipped(f"this machine has no OpenCL device {index}")
    return OpenclContext(devices[index])
