"""Calling a Triton wrapper: a torch function whose memory is guarded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import triton

from workers.backends.base import BuildRequest
from workers.backends.torch.program import TorchProgram
from workers.backends.torch.tensors import copied_tensor
from workers.backends.triton.guards import Guards
from workers.backends.triton.interpreter import UNFAITHFUL_DTYPES, interpreting
from workers.dtypes import Array
from workers.results import Skipped


class TritonProgram(TorchProgram):
    def __init__(self, request: BuildRequest) -> None:
        self.interpreted = request.device.kind != "cuda"
        if self.interpreted:
            _require_interpreter(request)
        super().__init__(request)
        if not self.interpreted:
            triton.runtime.driver.active.get_current_target()  # This compiles its driver stub.
        self.guards = Guards(self.device, request.kernel.memory.overread)

    def to_device(self, array: Array) -> Any:
        label = f"the {list(array.shape)} input"
        return copied_tensor(array, partial(self.guards.allocate, label=label))

    @contextmanager
    def launching(self) -> Iterator[None]:
        self.guards.poison = self.poison
        kernel = self.request.kernel
        any_grid = kernel.axes.shapes is not None or bool(kernel.goldens)
        with (
            super().launching(),
            interpreting(self.guards, self.request.watch, any_grid)
            if self.interpreted
            else nullcontext(),
            nullcontext() if self.timing else self.guards,
        ):
            yield
        if not self.timing:
            self.guards.check_margins()

    def require_graph(self, tracked: Sequence[Any]) -> None:
        """Autograd sees the torch calls around a kernel, and would take them for all there is."""
        seen: set[Any] = set()
        nodes = [tensor.grad_fn for tensor in tracked]
        while nodes:
            node = nodes.pop()
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                return
            if node is not None and node not in seen:
                seen.add(node)
                nodes += [following for following, _ in node.next_functions]
        raise self.no_gradient("its kernels are not wrapped in a torch.autograd.Function")


def _require_interpreter(request: BuildRequest) -> None:
    if unfaithful := sorted(UNFAITHFUL_DTYPES.intersection(request.variant.dtypes.values())):
        raise Skipped(f"Triton's interpreter does not compute in {unfaithful[0]} as a GPU does")
    # Triton's own library of kernels is made for one or the other when it is imported.
    if isinstance(triton.language.zeros, triton.JITFunction):
        raise Skipped("with no GPU, set TRITON_INTERPRET=1 before Triton is imported")
