"""CUDA kernels, through NVIDIA's bindings. A CPU worker compiles them and launches nothing."""

from contextlib import suppress
from typing import Any

from workers.backends.arguments import c_parameters
from workers.backends.base import Backend, BuildRequest, NativeProgram
from workers.backends.build import libc_names
from workers.backends.cuda.architectures import ARCHITECTURES
from workers.model.device import Device, DeviceKind
from workers.model.kernel import Kernel
from workers.system.environment import VISIBLE_GPUS

PARTS = ("nvrtc", "cudart", "cccl")
"""The toolkit's parts whose headers are needed. Each comes from its own wheel or a toolkit."""
GPU = DeviceKind(
    "cuda",
    "no CUDA GPU was found: it needs an NVIDIA card and its driver",
    resource="GPU",
    shares_cores=False,
    selector=VISIBLE_GPUS,
    listed_features=("sm_",),
    features=frozenset({"cuda", "sm_90a", *(f"sm_{number}" for number in ARCHITECTURES)}),
    other_features=r"sm_(88|1\d\da?)",
)


class CudaBackend(Backend):
    name = "cuda"
    convention = "native"
    suffixes = (".cu",)
    distributions = ("cuda-bindings", "nvidia-cuda-nvrtc")  # NVRTC may come from a toolkit instead.
    runs_on = ("cuda",)
    device_kinds = (GPU,)
    declared_parameters = staticmethod(c_parameters)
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

    def repro_facts(self, kernel: Kernel, entry: str) -> dict[str, Any]:
        return {"renamed": libc_names.PREFIX + entry}

    def build(self, request: BuildRequest) -> NativeProgram:
        from workers.backends.cuda.program import build_program

        return build_program(request)


BACKEND = CudaBackend()
