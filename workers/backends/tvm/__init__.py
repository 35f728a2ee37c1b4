"""TVM's tensor expressions, built with LLVM for this CPU and for each shape."""

from workers.backends.base import ArrayProgram, BuildRequest
from workers.backends.framework import Framework
from workers.model.device import Device


class TvmBackend(Framework):
    name = "tvm"
    packages = imports = ("tvm",)
    precedence = 4
    distributions = ("apache-tvm",)
    layouts = ("contiguous",)
    preload = ("tvm", "tvm.topi")

    def environment(self, device: Device) -> dict[str, str]:
        return super().environment(device) | {
            "TVM_NUM_THREADS": "1",
            "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",  # Importing TVM may otherwise compile an add-on.
        }

    def compiles_per_shape(self, mode: str | None) -> bool:
        return True

    def unused_keys(self) -> tuple[str, ...]:
        return (*super().unused_keys(), "setup")

    def build(self, request: BuildRequest) -> ArrayProgram:
        from workers.backends.tvm.program import TvmProgram

        return TvmProgram(request)


BACKEND = TvmBackend()
