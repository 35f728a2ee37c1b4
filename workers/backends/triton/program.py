"""Calling a Triton wrapper: a torch function whose memory is guarded."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import triton

from workers.backends.base import Arrays, BuildRequest
from workers.backends.torch.guards import GuardedAllocator
from workers.backends.torch.program import TorchProgram, copied_tensor
from workers.backends.triton.interpreter import UNFAITHFUL_DTYPES, interpreting, skip_libdevice
from workers.backends.triton.launches import LaunchWatcher
from workers.model.case import Direction
from workers.model.dtypes import Array
from workers.model.result import Skipped

INDUCTOR = "torch._inductor.runtime.triton_heuristics"
"""Loaded by code from `torch.compile`, which may launch a wrapper's kernels past Triton."""


class TritonProgram(TorchProgram):
    def __init__(self, request: BuildRequest) -> None:
        self.interpreted = request.device.apparent_kind != "cuda"
        if self.interpreted:
            _require_interpreter(request)
        super().__init__(request)
        if not self.interpreted:
            triton.runtime.driver.active.get_current_target()  # This compiles its driver stub.
        self.copies = False  # Its own guards surround the inputs.
        self.guards = GuardedAllocator(self.device, request.kernel.memory.overread)

    def to_device(self, array: Array) -> Any:
        label = f"the {list(array.shape)} input"
        return copied_tensor(array, partial(self.guards.allocate, label=label))

    def call(self, direction: Direction, arrays: Arrays, keywords: dict[str, Any]) -> Any:
        self._watch(arrays)
        returned = super().call(direction, arrays, keywords)
        self.watcher.returned(arrays if returned is None else returned)
        return returned

    def differentiate(
        self, inputs: Arrays, upstream: Arrays, wanted: Sequence[int], keywords: dict[str, Any]
    ) -> Arrays:
        self._watch([*inputs, *upstream])
        self.launches.stop_at_first, self._stop_in_backward = False, self.launches.stop_at_first
        return super().differentiate(inputs, upstream, wanted, keywords)

    def _watch(self, inputs: Arrays) -> None:
        self.launches.is_seen = True
        self.watcher = LaunchWatcher(self.launches, inputs, sees_stores=self.interpreted)
        memory = self.request.kernel.memory
        if memory.inplace or memory.clobbers:
            self.watcher.read_only.clear()

    @contextmanager
    def launching(self) -> Iterator[None]:
        self.guards.poison = self.poison
        kernel = self.request.kernel
        any_grid = kernel.axes.shapes is not None or bool(kernel.goldens)
        with super().launching(), ExitStack() as stack:
            if self.interpreted:
                watch = self.request.watch
                stack.enter_context(interpreting(self.guards, self.watcher, watch, any_grid))
            elif not self.timing:
                stack.enter_context(self.watcher.on_gpu())
            if not self.timing:
                stack.enter_context(self.guards)
                stack.enter_context(self.watcher)
            yield
        if not self.interpreted and not self.launches.count and INDUCTOR in sys.modules:
            self.launches.is_seen = False
        if not self.timing:
            self.guards.check_margins()

    def before_backward(self, tracked: Sequence[Any]) -> None:
        custom = list(_custom_nodes(tracked))
        # Autograd sees the torch calls around a kernel, and would take them for all there is.
        if not custom:
            raise self.no_gradient("its kernels are not wrapped in a torch.autograd.Function")
        if self.timing:
            return
        self.launches.begun = self.launches.count = 0  # Those were the forward's.
        self.launches.stop_at_first = self._stop_in_backward
        for node in custom:  # Torch leaves a function mode while its engine runs.
            node.register_prehook(self._enter_node)
            node.register_hook(self._leave_node)

    def _enter_node(self, *_: Any) -> None:
        self.guards.__enter__()
        self.watcher.__enter__()

    def _leave_node(self, gradients: Arrays, _: Arrays) -> None:
        self.watcher.__exit__(None, None, None)
        self.guards.__exit__(None, None, None)
        self.watcher.returned(gradients)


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
    skip_libdevice()
