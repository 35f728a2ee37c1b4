"""Wrappers around Triton kernels: on a CUDA GPU, or in Triton's interpreter without one."""

from workers.backends.base import ArrayProgram, BuildRequest
from workers.backends.torch import TorchBackend
from workers.model.device import Device


class TritonBackend(TorchBackend):
    name = "triton"
    aliases = ()
    imports = ("triton",)
    precedence = 5
    packages = distributions = ("torch", "triton")
    runs_on = ("cuda",)
    without_device = "interpret"
    modes = ()

    def environment(self, device: Device) -> dict[str, str]:
        interpret = "0" if device.kind == "cuda" else "1"
        return super().environment(device) | {"TRITON_INTERPRET": interpret}

    def build(self, request: BuildRequest) -> ArrayProgram:
        from workers.backends.triton.program import TritonProgram

        return TritonProgram(request)


BACKEND = TritonBackend()
