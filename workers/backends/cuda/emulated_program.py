"""A native CUDA kernel on the emulated GPU, which works on the host's tensors where they lie."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workers import ptx
from workers.backends.base import BuildRequest, GuardSide, NativeCall, Region, Timer
from workers.backends.cuda.driver import c_values
from workers.backends.cuda.emulated_gpu import EmulatedGpu
from workers.backends.device.extent import Extent, LaunchLimits
from workers.backends.device.program import Allocation, DeviceFunction, DeviceProgram, Parameter
from workers.model.kernel import Step
from workers.ptx import limits


class InPlace(Allocation):
    def __init__(self, region: Region, _: GuardSide) -> None:
        self.pointer = region.address

    def upload(self) -> None: ...

    def download(self) -> None: ...

    def free(self) -> None: ...


class EmulatedFunction(DeviceFunction):
    def timer(self, arguments: Sequence[Any], extent: Extent) -> Timer:
        raise NotImplementedError("the runner times no emulated kernel")


class EmulatedKernel(EmulatedFunction):
    """A `__global__` function."""

    def __init__(
        self,
        gpu: EmulatedGpu,
        module: ptx.Module,
        name: str,
        symbol: str,
        parameters: Sequence[Parameter],
    ) -> None:
        self.name, self.parameters = name, parameters
        self._gpu, self._module, self._symbol = gpu, module, symbol
        with gpu.engine():
            declared = module.static_shared_bytes(symbol)
        self.limits = LaunchLimits(
            threads=module.max_threads(symbol),
            block=limits.MAX_BLOCK,
            grid=limits.MAX_GRID,
            shared_memory=limits.max_shared_bytes(module.architecture) - declared,
            declares_shared_memory=declared > 0,
        )

    def run(self, arguments: Sequence[Any], extent: Extent) -> None:
        values = list(map(bytes, c_values(arguments)))
        self._gpu.launch(self._module, self._symbol, *extent, values, self._gpu.tensors())


class EmulatedHostFunction(EmulatedFunction):
    """A host function, which launches through the stand-in runtime."""

    def __init__(self, name: str, function: Callable[..., None]) -> None:
        self.name, self._function = name, function

    def run(self, arguments: Sequence[Any], extent: Extent) -> None:
        self._function(*c_values(arguments))


class EmulatedProgram(DeviceProgram):
    takes_far = True

    def __init__(
        self,
        request: BuildRequest,
        entries: Mapping[Step, EmulatedFunction],
        gpu: EmulatedGpu,
        build_dir: str,
    ) -> None:
        super().__init__(request, entries, InPlace, build_dir, copies=False)
        self._gpu = gpu

    def launch(self, call: NativeCall) -> None:
        wholes = {each.name: each.address for each in call.tensors}
        self._gpu.tensors = lambda: [
            ptx.Allocation(address, nbytes, name, call.overread, whole=wholes[name])
            for name, address, nbytes, _ in call.tensors
        ]
        with self._gpu.calling(call.poison):
            super().launch(call)

    def count_launches(self, call: NativeCall) -> int | None:
        return self._gpu.launches
