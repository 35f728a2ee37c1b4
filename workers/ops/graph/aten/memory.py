"""The exact values and errors of torch tensors, kept beside their storages.

Views of one storage see the same arrays, so views and in-place ops need no rules of their own. A
storage with no entry holds exact values, as a constant or an index does.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from workers.model.dtypes import DTYPES, Array, Dtype
from workers.ops.graph.algebra.bounded import Bounded, Errors, spread

OURS = {getattr(torch, name): dtype for name, dtype in DTYPES.items()}
THEIRS = {dtype: theirs for theirs, dtype in OURS.items()}


def to_array(tensor: Any) -> Array:
    """A copy in float64, int64 or bool."""
    wide = torch.float64 if tensor.is_floating_point() else torch.int64
    kept = tensor.dtype == torch.bool or tensor.is_complex()
    array: Array = tensor.detach().to(tensor.dtype if kept else wide, copy=True).numpy(force=True)
    return array


def to_tensor(array: Array, dtype: Dtype | None = None) -> Any:
    narrowed = array.astype(np.float64) if array.dtype == np.longdouble else array
    tensor = torch.from_numpy(np.require(narrowed, requirements=("C", "W")))
    return tensor if dtype is None else tensor.to(THEIRS[dtype], copy=True)


@dataclass(slots=True)
class _Entry:
    """Flat arrays with one element for each of a storage's."""

    dtype: Any
    value: Array
    errors: Errors | None = None
    if_scaled: Array | None = None
    rivals: Any = None
    terms: int = 0
    is_borrowed: bool = False
    """Whether the arrays are still those of a rule's result, which a write must not change."""


def _flat(part: Array) -> Array:
    """A view may be one of another storage's arrays, which later writes change."""
    return part.ravel() if part.base is None else part.flatten()


def _view(flat: Array, tensor: Any) -> Array:
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), flat.dtype)
    size = flat.itemsize
    strides = [stride * size for stride in tensor.stride()]
    return np.ndarray(
        tuple(tensor.shape), flat.dtype, flat, tensor.storage_offset() * size, strides
    )


class Memory:
    def __init__(self) -> None:
        self._entries: WeakKeyDictionary[Any, _Entry] = WeakKeyDictionary()

    def has(self, tensor: Any) -> bool:
        return tensor.untyped_storage() in self._entries

    def read(self, tensor: Any) -> Bounded:
        entry, dtype = self._entries.get(tensor.untyped_storage()), OURS.get(tensor.dtype)
        held = dtype if dtype and dtype.kind == "float" else None
        if entry is None:
            return Bounded(to_array(tensor), None, held)
        if entry.dtype != tensor.dtype:  # The bits of another type.
            return Bounded(to_array(tensor)).unknown_at(entry.errors is not None)
        whole = Bounded(entry.value, entry.errors, held, entry.if_scaled, terms=entry.terms)
        result = whole.rearranged(lambda flat: _view(flat, tensor))
        if entry.rivals and tensor.numel() == entry.value.size and tensor.is_contiguous():
            result.rivals = entry.rivals
        if result.errors and 0 in tensor.stride():
            sizes = [n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
            return result.shared(int(np.prod(sizes)))
        return result

    def write(self, tensor: Any, x: Bounded, is_new: bool) -> None:
        """Records the tensor's value. `is_new` says that nothing else lies in its storage."""
        storage, value = tensor.untyped_storage(), x.value
        if value.shape != tensor.shape and value.size == tensor.numel():
            x = x.reshaped(tuple(tensor.shape))
        if not tensor.is_floating_point():
            # Python and the ops that follow must see the exact choice, not the rounded run's.
            tensor.data.copy_(to_tensor(x.value))
            x = Bounded(to_array(tensor), x.errors, None, x.if_scaled, x.rivals)
        entry, count = self._entries.get(storage), storage.nbytes() // tensor.element_size()
        is_whole = is_new and tensor.numel() == count and tensor.is_contiguous()
        if is_whole and x.value.dtype == np.float64 and x.shape == tensor.shape and count:
            kept = x.rearranged(lambda part: _flat(spread(part, x.shape)))
            about = kept.errors, kept.if_scaled, x.rivals, x.terms
            self._entries[storage] = _Entry(tensor.dtype, kept.value, *about, is_borrowed=True)
            return
        if entry and entry.is_borrowed:
            own = Bounded(entry.value, entry.errors, None, entry.if_scaled).rearranged(np.array)
            entry.value, entry.errors, entry.if_scaled = own.value, own.errors, own.if_scaled
            entry.is_borrowed = False
        if entry is None or entry.dtype != tensor.dtype or entry.value.size != count:
            if not tensor.is_floating_point() and x.errors is None and x.if_scaled is None:
                self._entries.pop(storage, None)
                return
            if is_new:
                flat = np.zeros(count, np.float64 if tensor.is_floating_point() else x.value.dtype)
            else:
                flat = to_array(tensor.detach().as_strided((count,), (1,), 0))
            entry = self._entries[storage] = _Entry(tensor.dtype, flat)
        _view(entry.value, tensor)[...] = x.value
        if x.errors and not entry.errors:
            entry.errors = Errors(*np.zeros((3, count)))
        for flat, part in zip(entry.errors or (), x.errors or (0, 0, 0), strict=False):
            _view(flat, tensor)[...] = part
        if x.if_scaled is not None and entry.if_scaled is None:
            entry.if_scaled = np.zeros(count)
        if entry.if_scaled is not None:
            _view(entry.if_scaled, tensor)[...] = 0 if x.if_scaled is None else x.if_scaled
        entry.terms = x.terms if tensor.numel() == count else max(entry.terms, x.terms)
        entry.rivals = x.rivals if is_new and tensor.is_contiguous() else None
