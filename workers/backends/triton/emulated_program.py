"""A Triton wrapper on the emulated GPU: the path of a real one, with CPU tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton

from workers.backends.base import Arrays, BuildRequest, Configurations, ImageCopy, Region
from workers.backends.cuda.emulated_gpu import EmulatedGpu
from workers.backends.torch.emulated_cuda import EmulatedCuda
from workers.backends.torch.guards import GuardedAllocator
from workers.backends.triton.emulated_driver import EmulatedDriver
from workers.backends.triton.program import TritonProgram
from workers.model.dtypes import Array
from workers.model.result import Skipped


class EmulatedTritonProgram(TritonProgram):
    def __init__(self, request: BuildRequest) -> None:
        if not isinstance(triton.language.zeros, triton.JITFunction):
            raise Skipped("to emulate, TRITON_INTERPRET must be unset when Triton is imported")
        self._emulated = EmulatedGpu(request)
        self._cuda = EmulatedCuda(request.device, self._emulated.architecture)
        self.configurations = Configurations()
        guards = GuardedAllocator(torch.device("cpu"), request.kernel.memory.overread)
        self._driver = EmulatedDriver(self._emulated, guards, self.configurations)
        with self._driver.active(), self._cuda.shown():
            super().__init__(request)
        self.guards = guards
        # The engine checks every access, so inputs need not be misaligned to touch a guard page.
        self.copies = True

    def copy_image(self, array: Array, region: Region) -> ImageCopy:
        return ImageCopy(self.to_device(array), lambda: region.image)

    @contextmanager
    def launching(self) -> Iterator[None]:
        with (
            self._driver.active(),
            self._emulated.calling(self.poison),
            super().launching(),
            self._cuda.shown(),
        ):
            yield

    def _enter_node(self, *_: Any) -> None:
        super()._enter_node()
        self._cuda.mode.__enter__()

    def _leave_node(self, gradients: Arrays, others: Arrays) -> None:
        self._cuda.mode.__exit__(None, None, None)
        super()._leave_node(gradients, others)
