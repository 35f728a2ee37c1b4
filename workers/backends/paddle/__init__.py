"""Functions of PaddlePaddle tensors, in the dynamic or the static graph, on a CPU or a CUDA GPU."""

from workers.backends.base import ArrayProgram, BuildRequest
from workers.backends.framework import Framework, version_in
from workers.model.device import Device


class PaddleBackend(Framework):
    name = "paddle"
    aliases = ("paddlepaddle",)
    packages = imports = ("paddle",)
    precedence = 3
    distributions = ("paddlepaddle", "paddlepaddle-gpu")
    runs_on = ("cpu", "cuda")
    modes = ("dynamic", "static")
    layouts = ("contiguous", "offset", "transposed", "stepped", "broadcast")
    autodiff = True
    preload = ("paddle",)
    gpu_install = "install paddlepaddle-gpu for CUDA {} in its place"

    def __init__(self) -> None:
        # Importing a CUDA build starts the driver, and a child forked after that cannot use it.
        self.forkable = self.cuda_major() is None

    def cuda_major(self) -> int | None:
        return version_in("paddle", "version/__init__.py", "cuda_version")

    def environment(self, device: Device) -> dict[str, str]:
        return super().environment(device) | {
            "GLOG_minloglevel": "1",  # Its executor introduces itself.
            "FLAGS_new_executor_serial_run": "1",  # Otherwise each graph starts its own threads.
        }

    def compiles_per_shape(self, mode: str | None) -> bool:
        return mode == "static"

    def build(self, request: BuildRequest) -> ArrayProgram:
        from workers.backends.paddle.program import DynamicProgram, StaticProgram

        return (StaticProgram if request.variant.mode == "static" else DynamicProgram)(request)


BACKEND = PaddleBackend()
