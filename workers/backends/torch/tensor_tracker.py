"""Follows an emulated kernel's torch code into C++ and custom ops, to find the memory it owns."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from workers.backends.torch.emulated_cuda import ClaimsCuda
from workers.backends.torch.launches import storages

UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class TensorTracker(TorchDispatchMode):  # type: ignore[misc]
    """Sees the tensors that C++ makes, which no function mode does, and poisons the empty ones."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self.poison = 0xFF

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if key := _own_kernel(op):
            # Calling the op would leave both modes off, and choose its kernel for the CPU.
            with self, ClaimsCuda():
                return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)
        if getattr(kwargs.get("device"), "type", None) == "cuda":
            kwargs = kwargs | {"device": torch.device("cpu")}
        with torch._C.DisableTorchFunction():
            made = op(*args, **kwargs)
            if op.overloadpacket.__name__ in UNINITIALISED and made.is_cpu:
                made.untyped_storage().fill_(self.poison)
            self.seen.update(storages(made))
        return made


def _own_kernel(op: Any) -> Any:
    """The dispatch key of the kernel that a GPU would run, if the op is a user's."""
    if op.namespace in ("aten", "prim", "prims", "profiler"):
        return None
    keys = torch._C.DispatchKey
    if op.has_kernel_for_dispatch_key(keys.CUDA):
        return keys.CUDA
    return keys.CPU if op.has_kernel_for_dispatch_key(keys.CompositeExplicitAutograd) else None
