"""Calling a Triton wrapper: a torch function whose memory is guarded."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import triton

from workers.backends.base import BuildRequest
from workers.backends.torch.program import TorchProgram, copied_tensor
from workers.backends.triton.guards import GuardedAllocator
from workers.backends.triton.interpreter import UNFAITHFUL_DTYPES, interpreting
from workers.model.dtypes import Array
from workers.model.result import Skipped


class TritonProgram(TorchProgram):
    def __init__(self, request: BuildRequest) -> None:
        self.interpreted = request.device.kind != "cuda"
        if self.interpreted:
            _require_interpreter(request)
        super().__init__(request)
        if not self.interpreted:
            triton.runtime.driver.active.get_current_target()  # This compiles its driver stub.
        self.guards = GuardedAllocator(self.device, request.kernel.memory.overread)

    def to_device(self, array: Array) -> Any:
        label = f"the {list(array.shape)} input"
        return copied_tensor(array, partial(self.guards.allocate, label=label))

    @contextmanager
    def launching(self) -> Iterator[None]:
        self.guards.poison = self.poison
        kernel = self.request.kernel
        any_grid = kernel.axes.shapes is not None or bool(kernel.goldens)
        with super().launching(), ExitStack() as stack:
            if self.interpreted:
                stack.enter_context(interpreting(self.guards, self.request.watch, any_grid))
            if not self.timing:
                stack.enter_context(self.guards)
            yield
        if not self.timing:
            self.guards.check_margins()

    def before_backward(self, tracked: Sequence[Any]) -> None:
        custom = list(_custom_nodes(tracked))
        # Autograd sees the torch calls around a kernel, and would take them for all there is.
        if not custom:
            raise self.no_gradient("its kernels are not wrapped in a torch.autograd.Function")
        if self.timing:
            return
        for node in custom:  # Torch leaves a function mode while its engine runs.
            node.register_prehook(self._guard)
            node.register_hook(lambda *_: self.guards.__exit__(None, None, None))

    def _guard(self, *_: Any) -> None:
        self.guards.__enter__()


def _custom_nodes(tensors: Sequence[Any]) -> Iterator[Any]:
    seen: set[Any] = set()
    nodes = [tensor.grad_fn for tensor in tensors]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                yield node


def _require_interpreter(request: BuildRequest) -> None:
    if unfaithful := sorted(UNFAITHFUL_DTYPES.intersection(request.variant.dtypes.values())):
        raise Skipped(f"Triton's interpreter does not compute in {unfaithful[0]} as a GPU does")
    # Triton's own library of kernels is made for one or the other when it is imported.
    if isinstance(triton.language.zeros, triton.JITFunction):
        raise Skipped("with no GPU, set TRITON_INTERPRET=1 before Triton is imported")
