"""Calling a Triton wrapper, on a GPU or in the interpreter."""

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import triton
from triton.compiler import CompiledKernel

from workers.backends.base import BuildRequest
from workers.backends.framework import swapped
from workers.backends.torch.launches import LaunchWatcher, storages
from workers.backends.torch.watched_program import WatchedProgram
from workers.backends.triton.interpreter import UNFAITHFUL_DTYPES, interpreting, skip_libdevice
from workers.model.result import Skipped

INDUCTOR = "torch._inductor.runtime.triton_heuristics"
"""Loaded by code from `torch.compile`, which may launch a wrapper's kernels past Triton."""


class TritonProgram(WatchedProgram):
    def __init__(self, request: BuildRequest) -> None:
        self.interpreted = request.device.kind != "cuda"
        if self.interpreted:
            _require_interpreter(request)
        super().__init__(request)
        if not self.interpreted:
            triton.runtime.driver.active.get_current_target()  # This compiles its driver stub.

    def reporting_launches(self) -> AbstractContextManager[object]:
        if not self.interpreted:
            return nullcontext() if self.timing else compiled_launches(self.watcher)
        kernel = self.request.kernel
        any_grid = kernel.axes.shapes is not None or bool(kernel.goldens)
        return interpreting(self.guards, self.watcher, self.request.watch, any_grid)


@contextmanager
def compiled_launches(watcher: LaunchWatcher) -> Iterator[None]:
    """Triton asks a compiled kernel for this just before each launch, however that is made."""
    describe = CompiledKernel.launch_metadata

    def launch_metadata(kernel: Any, grid: Any, stream: Any, *args: Any) -> Any:
        kernel._init_handles()  # Raises if the kernel does not fit the GPU.
        if math.prod(grid):
            watcher.launched(storages(args))
        return describe(kernel, grid, stream, *args)

    with swapped(CompiledKernel, launch_metadata=launch_metadata):
        yield
    if not watcher.launches.count and INDUCTOR in sys.modules:
        watcher.launches.is_seen = False


def _require_interpreter(request: BuildRequest) -> None:
    if unfaithful := sorted(UNFAITHFUL_DTYPES.intersection(request.variant.dtypes.values())):
        raise Skipped(f"Triton's interpreter does not compute in {unfaithful[0]} as a GPU does")
    # Triton's own library of kernels is made for one or the other when it is imported.
    if isinstance(triton.language.zeros, triton.JITFunction):
        raise Skipped("with no GPU, set TRITON_INTERPRET=1 before Triton is imported")
    skip_libdevice()
