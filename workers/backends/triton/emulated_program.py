"""A Triton wrapper on the emulated GPU: the path of a real one, with CPU tensors."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

import triton

from workers.backends.base import BuildRequest, Configurations
from workers.backends.torch.emulated_program import EmulatedTorchProgram
from workers.backends.triton.emulated_driver import EmulatedDriver
from workers.backends.triton.program import compiled_launches
from workers.model.result import Skipped


class EmulatedTritonProgram(EmulatedTorchProgram):
    configurations: Configurations

    def __init__(self, request: BuildRequest) -> None:
        if not isinstance(triton.language.zeros, triton.JITFunction):
            raise Skipped("to emulate, TRITON_INTERPRET must be unset when Triton is imported")
        self.configurations = Configurations()
        super().__init__(request)

    @cached_property
    def _driver(self) -> EmulatedDriver:
        return EmulatedDriver(self.emulated, self.memory_with, self.configurations)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        with self._driver.active(), super().standing_in():
            yield

    def reporting_launches(self) -> AbstractContextManager[object]:
        return compiled_launches(self.watcher)
