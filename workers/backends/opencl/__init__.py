"""OpenCL kernels, through pyopencl."""

import re
from importlib.util import find_spec

from workers.backends.arguments import c_parameters
from workers.backends.base import Backend, BuildRequest, NativeProgram
from workers.backends.opencl import oclgrind, pocl_cache
from workers.model.device import Device, DeviceKind, Emulator
from workers.model.kernel import Kernel

# It has no selector, because hiding cards would renumber the devices.
OPENCL_DEVICE = DeviceKind(
    "opencl",
    "no OpenCL device was found: install a driver (for CPUs, Debian's pocl-opencl-icd)",
    listed_features=("cl_khr_fp",),
    features=frozenset({"cl_khr_fp16", "cl_khr_fp64"}),
    other_features=r"(?!cl_[hkr]{2,3}_[fp]{1,2}\d*$)(cl|cles|clvk)_[a-z0-9]+_\w+",
)


class OpenclBackend(Backend):
    name = "opencl"
    structs = "numbers"
    convention = "native"
    suffixes = (".cl",)
    distributions = ("pyopencl",)
    runs_on = ("opencl",)
    device_kinds = (OPENCL_DEVICE,)
    emulates = (oclgrind.EMULATOR.name,)
    preload = ("workers.backends.opencl.program",)  # No driver loads before a platform is named.

    def missing(self) -> str | None:
        if find_spec("pyopencl"):
            return None
        return "pip install pyopencl, and an OpenCL driver (for CPUs, Debian's pocl-opencl-icd)"

    def self_test(self) -> str | None:
        pocl_cache.remove_damaged()
        return None

    def emulator(self, name: str, kernel: Kernel) -> Emulator | None:
        return oclgrind.EMULATOR

    def emulator_tools(self, name: str, kernel: Kernel | None) -> tuple[str | None, ...]:
        return (oclgrind.TOOL,)

    def missing_tool(self, tool: str) -> str | None:
        return oclgrind.missing() or (None if find_spec("pyopencl") else "pip install pyopencl")

    def find_devices(self, node: str) -> list[Device]:
        from workers.backends.opencl.driver import all_devices, describe

        return [describe(node, index, device) for index, device in enumerate(all_devices())]

    def declared_parameters(self, kernel: Kernel, entry: str) -> list[str] | None:
        declared = c_parameters(kernel, entry)  # `args` leaves out the `__local` ones.
        return declared and [text for text in declared if not re.search(r"\b(__)?local ", text)]

    def environment(self, device: Device) -> dict[str, str]:
        return (oclgrind.environment() if device.emulator else {}) | {
            "PYOPENCL_NO_CACHE": "1",  # Drivers keep a cache of their own.
            "POCL_CACHE_DIR": str(pocl_cache.folder()),
        }

    def build(self, request: BuildRequest) -> NativeProgram:
        from workers.backends.opencl.program import build_program

        return build_program(request)


BACKEND = OpenclBackend()
