"""CUDA kernels, through NVIDIA's bindings. A CPU worker only compiles them, or emulates."""

from contextlib import suppress
from types import MappingProxyType
from typing import Any

from workers.backends.arguments import c_parameters
from workers.backends.base import Backend, BuildRequest, CheckingTool, NativeProgram
from workers.backends.build import libc_names
from workers.backends.cuda import libcuda
from workers.backends.cuda.emulation import emulator_for
from workers.backends.cuda.gpus import GPU, may_have_gpus
from workers.model.device import Device, Emulator
from workers.model.kernel import Kernel

SANITIZER = "compute-sanitizer"
PARTS = ("nvrtc", "cudart", "cccl")
"""The toolkit's parts whose headers are needed. Each comes from its own wheel or a toolkit."""


class CudaBackend(Backend):
    name = "cuda"
    structs = "any"
    convention = "native"
    suffixes = (".cu",)
    layouts = (*Backend.layouts, "far")
    # NVRTC may come from a toolkit instead.
    distributions = ("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
    runs_on = ("cuda",)
    device_kinds = (GPU,)
    declared_parameters = staticmethod(c_parameters)
    without_device = "build"
    emulates = (GPU.name,)
    optional_tools = MappingProxyType({"--sanitize": SANITIZER})
    preload = ("workers.backends.cuda.program",)  # The driver loads only at its first call.

    def missing(self) -> str | None:
        # PyTorch's CUDA builds bring some of these parts, which is no broken installation.
        with suppress(ImportError, RuntimeError):
            from cuda.pathfinder import find_nvidia_header_directory

            if "cuda-bindings" in self.versions() and all(map(find_nvidia_header_directory, PARTS)):
                return None
        extra = f"cuda{libcuda.usable_major() or ''}"
        return f"pip install '.[{extra}]' in a checkout, for cuda-bindings, NVRTC and its headers"

    def self_test(self) -> str | None:
        from workers.backends.cuda import nvrtc

        return nvrtc.self_test() or (nvrtc.driver_mismatch() if libcuda.list_gpus() else None)

    def emulator(self, name: str, kernel: Kernel) -> Emulator | None:
        return emulator_for(kernel)

    def tools(self, kernel: Kernel) -> tuple[str | None, ...]:
        compilers = (None,) if kernel.compiler in (None, "nvrtc") else (None, kernel.compiler)
        return (*compilers, SANITIZER) if kernel.sanitize else compilers

    def missing_tool(self, tool: str) -> str | None:
        """A node without a card has no use for the sanitizer, so that it is not broken there."""
        is_idle = tool == SANITIZER and not may_have_gpus()
        return self.missing() or (self.test_tool(tool) if is_idle else None)

    def test_tool(self, tool: str) -> str | None:
        from workers.backends.cuda.nvcc import find_nvcc

        advice = "install the CUDA toolkit, or set CUDA_HOME to it"
        return None if find_nvcc(tool) else f"there is no `{tool}`: {advice}"

    def tool_identity(self, kernel: Kernel, keep: bool = False) -> str:
        from workers.backends.cuda.nvcc import identity

        return identity(kernel, keep) if kernel.compiler not in (None, "nvrtc") else ""

    def prepare(self, kernel: Kernel) -> None:
        self.tool_identity(kernel, keep=True)

    def cannot_sanitize(self, kernel: Kernel) -> str | None:
        return None

    def checking_tools(self, kernel: Kernel, device: Device) -> list[CheckingTool]:
        if not kernel.sanitize or device.kind != GPU.name:
            return []
        from workers.backends.cuda import compute_sanitizer

        return compute_sanitizer.tools()

    def repro_facts(self, kernel: Kernel, entry: str) -> dict[str, Any]:
        return {"renamed": libc_names.PREFIX + entry}

    def build(self, request: BuildRequest) -> NativeProgram:
        from workers.backends.cuda.program import build_program

        return build_program(request)


BACKEND = CudaBackend()
