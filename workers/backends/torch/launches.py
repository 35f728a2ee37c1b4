"""Sees whether a wrapper launches kernels of its own, and whether what it returns comes from them.

It keeps the memory that is known to owe nothing to a kernel: the inputs, and what torch computes
from them. Memory of unknown origin counts as a kernel's, so a right wrapper is never accused.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from workers.backends.base import Launches
from workers.model.result import Skipped

TO_HOST = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__"}
"""A value that leaves torch by one of these may come back in any tensor."""


class LaunchWatcher(TorchFunctionMode):  # type: ignore[misc]
    """Watches one call of a wrapper, and writes what it sees into `launches`."""

    def __init__(self, launches: Launches, inputs: Any, sees_stores: bool) -> None:
        super().__init__()
        self.launches = launches
        self._sees_stores = sees_stores
        self._plain = weakref.WeakSet(storages(inputs))
        self._addressed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lost_track = False
        self.read_only = set(self._plain)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **(kwargs or {}))
        begun = self.launches.begun
        made = function(*args, **(kwargs or {}))
        name, given = function.__name__, storages((args, kwargs))
        if name == "data_ptr":
            self.addressed(given)
        elif self.launches.begun > begun:  # A custom op, inside which this mode is off.
            self._written(given)
        elif self._is_plain(given):
            self._plain.update(storages(made))
        elif name in TO_HOST:
            self._lost_track = True
        elif name == "copy_" and args[0]._base is None and self._is_plain(given[1:]):
            self._plain.add(given[0])
        else:
            self._written(storages((made, args[0] if name == "__setitem__" else None)))
        return made

    def addressed(self, given: Iterable[Any]) -> None:
        """A kernel may have their addresses. Where stores are not seen, it may write to them."""
        (self._addressed.update if self._sees_stores else self._written)(given)

    def stored(self, address: int) -> None:
        for storage in self._addressed:
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                self._plain.discard(storage)
                return
        self._lost_track = True

    def _is_plain(self, given: Iterable[Any]) -> bool:
        return all(storage in self._plain for storage in given)

    def _written(self, written: Iterable[Any]) -> None:
        self._plain.difference_update(set(written) - self.read_only)

    def begin(self) -> None:
        self.launches.begun += 1
        if self.launches.stop_at_first:
            raise Skipped("it was stopped at its first launch")

    def launched(self, given: Iterable[Any]) -> None:
        """A kernel starts, with the addresses of this memory."""
        self.begin()
        self.launches.count += 1
        self.addressed(given)

    def returned(self, outputs: Any) -> None:
        derived = self._lost_track or not self._is_plain(storages(outputs))
        self.launches.used |= derived and self.launches.count > 0


def storages(value: Any) -> list[Any]:
    """The memory of the tensors in a value, however they are nested."""
    if isinstance(value, torch.Tensor):
        with torch._C.DisableTorchFunction():
            return [value.untyped_storage()] if torch._C._has_storage(value) else []
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [storage for item in value for storage in storages(item)]
    base = getattr(value, "base", None)  # Triton's descriptors and reinterpreted tensors have one.
    return storages(base) if isinstance(base, torch.Tensor) else []
