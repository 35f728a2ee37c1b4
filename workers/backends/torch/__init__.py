"""Functions of torch tensors, eager or through `torch.compile`, on a CPU or a CUDA GPU."""

import os
from importlib import import_module

from workers.backends.base import ArrayProgram, BuildRequest
from workers.backends.cuda.emulation import emulator_for
from workers.backends.cuda.gpus import GPU
from workers.backends.framework import Framework, version_in
from workers.backends.torch.extensions import builds_cuda_extension
from workers.model.device import Device, Emulator
from workers.model.kernel import Kernel
from workers.system.files import cache_dir


class TorchBackend(Framework):
    name = "torch"
    aliases: tuple[str, ...] = ("pytorch",)
    imports = ("torch",)
    precedence = 1  # Kernels of the other frameworks import it too.
    packages: tuple[str, ...] = ("torch",)
    distributions: tuple[str, ...] = ("torch",)
    runs_on: tuple[str, ...] = ("cpu", "cuda")
    modes: tuple[str, ...] = ("eager", "compiled")
    layouts = ("contiguous", "offset", "transposed", "stepped", "broadcast", "far")
    autodiff = True
    loads_driver = False
    emulates = (GPU.name,)
    preload = ("torch",)
    gpu_install = "install torch's build for CUDA {}, from pytorch.org/get-started"

    def cuda_major(self) -> int | None:
        return version_in("torch", "version.py", "cuda")

    def environment(self, device: Device) -> dict[str, str]:
        generated = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or str(cache_dir() / "inductor")
        return super().environment(device) | {
            "TORCHINDUCTOR_CACHE_DIR": generated,
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # Otherwise each worker starts a process pool.
        }

    def emulator(self, name: str, kernel: Kernel) -> Emulator | None:
        return emulator_for(kernel) if builds_cuda_extension(kernel) else None

    def prepare(self, kernel: Kernel) -> None:
        if kernel.axes.directions != ("forward",):  # Autograd would import it in every child.
            import_module("torch.fx.experimental.symbolic_shapes")

    def compiles_per_shape(self, mode: str | None) -> bool:
        return mode == "compiled"

    def build(self, request: BuildRequest) -> ArrayProgram:
        from workers.backends.torch.program import TorchProgram

        if request.device.emulator:
            from workers.backends.torch.emulated_program import EmulatedTorchProgram

            return EmulatedTorchProgram(request)
        return TorchProgram(request)


BACKEND = TorchBackend()
