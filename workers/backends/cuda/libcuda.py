"""Asks NVIDIA's driver library which GPUs there are. It needs only the standard library.

As a script it prints the extra that suits the driver, or nothing if there is no GPU. The Makefile
runs it so, before anything is installed.
"""

import ctypes
import signal
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

CUDA_MAJORS = (12, 13)
"""The versions of CUDA that have an extra, such as `cuda12`."""
STUB_LIBRARY, NO_DEVICE = 34, 100
PCI_BUS, PCI_DOMAIN, CAPABILITY_MAJOR, CAPABILITY_MINOR = 33, 50, 75, 76
NAME_BYTES = 256
SCRIPT_SECONDS = 120


class DriverError(Exception):
    pass


class Gpu(NamedTuple):
    model: str
    memory: int
    architecture: int
    """The compute capability as a number: 90 for sm_90."""
    pci_bus: tuple[int, int] | None
    """The domain and the bus."""


@cache
def library() -> Any:
    """None if it is not installed. Loading it touches no GPU and starts no thread."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def major_version() -> int:
    """The major version of the newest CUDA that the driver supports; 0 if there is no driver."""
    with suppress(DriverError):
        return integer("cuDriverGetVersion") // 1000 if library() else 0
    return 0


def usable_major() -> int | None:
    """The newest of `CUDA_MAJORS` that the driver runs."""
    return max((major for major in CUDA_MAJORS if major <= major_version()), default=None)


def list_gpus() -> list[Gpu]:
    """Starts the driver, which makes a later fork unsafe. Raises `DriverError`."""
    if not library() or library().cuInit(0) in (STUB_LIBRARY, NO_DEVICE):
        return []
    call("cuInit", 0)  # Any other failure is a broken driver, which is worth its message.
    return [_describe(integer("cuDeviceGet", at)) for at in range(integer("cuDeviceGetCount"))]


def _describe(gpu: int) -> Gpu:
    def attribute(key: int) -> int:
        return integer("cuDeviceGetAttribute", key, gpu)

    name, memory = ctypes.create_string_buffer(NAME_BYTES), ctypes.c_size_t()
    call("cuDeviceGetName", name, NAME_BYTES, gpu)
    call("cuDeviceTotalMem_v2", ctypes.byref(memory), gpu)
    pci_bus = None
    with suppress(DriverError):
        pci_bus = attribute(PCI_DOMAIN), attribute(PCI_BUS)
    architecture = 10 * attribute(CAPABILITY_MAJOR) + attribute(CAPABILITY_MINOR)
    return Gpu(name.value.decode(errors="replace"), memory.value, architecture, pci_bus)


def integer(function: str, *arguments: int) -> int:
    answer = ctypes.c_int()
    call(function, ctypes.byref(answer), *arguments)
    return answer.value


def call(function: str, *arguments: object) -> None:
    if status := getattr(library(), function)(*arguments):
        reason = describe_status(status)[1]
        raise DriverError(f"NVIDIA's driver fails in {function} with error {status} ({reason})")


def describe_status(status: int) -> tuple[str, str]:
    """Its name and its meaning."""
    name, text = ctypes.c_char_p(), ctypes.c_char_p()
    library().cuGetErrorName(status, ctypes.byref(name))
    library().cuGetErrorString(status, ctypes.byref(text))
    meaning = (text.value or b"no description").decode(errors="replace")
    return name.value.decode() if name.value else f"error {status}", meaning


if __name__ == "__main__":
    signal.alarm(SCRIPT_SECONDS)
    with suppress(DriverError):  # The run reports it.
        if list_gpus() and usable_major():
            print(f"cuda{usable_major()}")
