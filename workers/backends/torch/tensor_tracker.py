"""Finds the memory that an emulated extension's kernels may touch."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from workers.backends.torch.launches import storages


class TensorTracker(TorchDispatchMode):  # type: ignore[misc]
    """Sees the tensors that C++ makes, which no function mode does."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: weakref.WeakSet[Any] = weakref.WeakSet()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(kwargs.get("device"), "type", None) == "cuda":
            kwargs = kwargs | {"device": torch.device("cpu")}
        with torch._C.DisableTorchFunction():
            made = op(*args, **kwargs)
            self.seen.update(storages(made))
        return made
