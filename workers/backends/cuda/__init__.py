"""CUDA kernels, through NVIDIA's bindings. A CPU worker compiles them and launches nothing."""

from contextlib import suppress

from workers.backends.base import Backend, BuildRequest, NativeProgram
from workers.model.device import Device

PARTS = ("nvrtc", "cudart", "cccl")
"""Each comes from its own wheel or from a toolkit."""


class CudaBackend(Backend):
    name = "cuda"
    convention = "native"
    suffixes = (".cu",)
    runs_on = ("cuda",)
    without_device = "build"
    preload = ("workers.backends.cuda.program",)  # The driver loads only at its first call.

    def missing(self) -> str | None:
        # PyTorch's CUDA builds bring some of these parts, which is no broken installation.
        with suppress(ImportError, RuntimeError):
            from cuda.pathfinder import find_nvidia_header_directory

            if "cuda-bindings" in self.versions() and all(map(find_nvidia_header_directory, PARTS)):
                return None
        return "pip install '.[cuda]' in a checkout, for cuda-bindings, NVRTC and its headers"

    def self_test(self) -> str | None:
        from workers.backends.cuda import nvrtc

        return nvrtc.self_test()

    def find_devices(self, node: str) -> list[Device]:
        from workers.backends.cuda.driver import find_gpus

        return find_gpus(node)

    def versions(self) -> dict[str, str]:
        from importlib.metadata import PackageNotFoundError, version

        found = {}
        with suppress(PackageNotFoundError):  # NVRTC may come from a toolkit instead.
            for name in ("cuda-bindings", "nvidia-cuda-nvrtc"):
                found[name] = version(name)
        return found

    def build(self, request: BuildRequest) -> NativeProgram:
        from workers.backends.cuda.program import build_program

        return build_program(request)


BACKEND = CudaBackend()
