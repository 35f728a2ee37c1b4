"""Functions of JAX arrays, primitive by primitive or through `jax.jit`, on a CPU or a CUDA GPU."""

from importlib.util import find_spec

from workers.backends.base import ArrayProgram, BuildRequest
from workers.backends.cuda.libcuda import CUDA_MAJORS
from workers.backends.framework import Framework
from workers.model.device import Device


class JaxBackend(Framework):
    name = "jax"
    packages = imports = ("jax",)
    precedence = 2
    distributions = ("jax", "jaxlib")
    runs_on = ("cpu", "cuda")
    modes = ("eager", "jit")
    layouts = ("contiguous",)
    autodiff = True
    preload = ("jax",)
    gpu_install = "pip install 'jax[cuda{}]'"

    def cuda_major(self) -> int | None:
        return next((major for major in CUDA_MAJORS if find_spec(f"jax_cuda{major}_plugin")), None)

    def environment(self, device: Device) -> dict[str, str]:
        return super().environment(device) | {
            "JAX_PLATFORMS": "cuda" if device.kind == "cuda" else "cpu",
            "NPROC": "1",  # The size of XLA's thread pools.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }

    def compiles_per_shape(self, mode: str | None) -> bool:
        return True  # Eager calls compile too, one primitive at a time.

    def build(self, request: BuildRequest) -> ArrayProgram:
        from workers.backends.jax.program import JaxProgram

        return JaxProgram(request)


BACKEND = JaxBackend()
