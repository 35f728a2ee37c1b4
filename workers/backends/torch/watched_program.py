"""Calls a torch function that launches kernels of its own: guards its memory, and counts them."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from workers.backends.base import Arrays, BuildRequest, far_parts
from workers.backends.torch.guards import GuardedAllocator
from workers.backends.torch.launches import LaunchWatcher
from workers.backends.torch.program import TorchProgram, copied_tensor, shared_tensor
from workers.model.dtypes import Array
from workers.model.kernel import Step


class WatchedProgram(TorchProgram):
    interpreted = False
    """Whether each store of its kernels is seen."""

    def __init__(self, request: BuildRequest) -> None:
        super().__init__(request)
        self.copies = False  # Its own guards surround the inputs.
        self.guards = GuardedAllocator(self.device, request.kernel.memory.overread)

    def reporting_launches(self) -> AbstractContextManager[object]:
        """Surrounds a call, during which `watcher` must be told of each launch."""
        return nullcontext()

    def to_device(self, array: Array) -> Any:
        label = f"the {list(array.shape)} input"
        if parts := far_parts(array):
            return self.guards.shared(shared_tensor(array), parts, label)
        return copied_tensor(array, partial(self.guards.allocate, label=label))

    def call(self, direction: Step, arrays: Arrays, keywords: dict[str, Any]) -> Any:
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
        with super().launching(), self.reporting_launches(), ExitStack() as stack:
            if not self.timing:
                stack.enter_context(self.guards)
                stack.enter_context(self.watcher)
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
