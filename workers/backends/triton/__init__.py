"""Wrappers around Triton kernels: on a CUDA GPU, emulated, or in Triton's interpreter."""

from workers.backends.base import ArrayProgram, BuildRequest
from workers.backends.cuda.emulation import emulator_for
from workers.backends.torch import TorchBackend
from workers.model.device import Device, Emulator
from workers.model.kernel import Kernel


class TritonBackend(TorchBackend):
    name = "triton"
    aliases = ()
    imports = ("triton",)
    precedence = 5
    packages = distributions = ("torch", "triton")
    runs_on = ("cuda",)
    without_device = "interpret"
    modes = ()

    def emulator(self, name: str, kernel: Kernel) -> Emulator | None:
        return emulator_for(kernel)

    def environment(self, device: Device) -> dict[str, str]:
        interpret = "0" if device.apparent_kind == "cuda" else "1"
        return super().environment(device) | {"TRITON_INTERPRET": interpret}

    def build(self, request: BuildRequest) -> ArrayProgram:
        from workers.backends.triton.compiler_key import keep_compiler_key
        from workers.backends.triton.program import TritonProgram

        keep_compiler_key()
        if request.device.emulator:
            from workers.backends.triton.emulated_program import EmulatedTritonProgram

            return EmulatedTritonProgram(request)
        return TritonProgram(request)


BACKEND = TritonBackend()
