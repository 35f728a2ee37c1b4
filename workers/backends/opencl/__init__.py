"""OpenCL kernels, through pyopencl."""

import os
from importlib.util import find_spec

from workers.backends.base import Backend, BuildRequest, NativeProgram
from workers.model.device import Device
from workers.system.files import cache_dir


class OpenclBackend(Backend):
    name = "opencl"
    convention = "native"
    suffixes = (".cl",)
    runs_on = ("opencl",)
    preload = ("workers.backends.opencl.program",)  # No driver loads before a platform is named.

    def missing(self) -> str | None:
        if find_spec("pyopencl"):
            return None
        return "pip install pyopencl, and an OpenCL driver (for CPUs, Debian's pocl-opencl-icd)"

    def find_devices(self, node: str) -> list[Device]:
        from workers.backends.opencl.session import all_devices, describe

        return [describe(node, index, device) for index, device in enumerate(all_devices())]

    def versions(self) -> dict[str, str]:
        from importlib.metadata import version

        return {"pyopencl": version("pyopencl")}

    def environment(self, device: Device) -> dict[str, str]:
        return {
            "PYOPENCL_NO_CACHE": "1",  # Drivers keep a cache of their own.
            "POCL_CACHE_DIR": os.environ.get("POCL_CACHE_DIR") or str(cache_dir() / "pocl"),
        }

    def build(self, request: BuildRequest) -> NativeProgram:
        from workers.backends.opencl.program import build_program

        return build_program(request)


BACKEND = OpenclBackend()
