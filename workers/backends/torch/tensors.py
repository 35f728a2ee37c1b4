"""NumPy arrays to torch tensors and back, with their strides, alignment and narrow dtypes."""

from collections.abc import Callable
from typing import Any

import torch

from workers.backends.framework import flatten_view, require_array
from workers.dtypes import DTYPES, Array

VECTOR_BYTES = 64
"""A tensor starts as far from a multiple of this as its array does."""

Allocate = Callable[[int, Any], Any]
"""Takes a count of elements and a torch dtype, and returns a flat tensor."""


def to_tensor(array: Array, allocate: Allocate) -> Any:
    memory, strides = flatten_view(array)
    lead = _elements_off_alignment(array)
    flat = allocate(lead + memory.size, getattr(torch, array.dtype.name))[lead:]
    writable = memory if memory.flags.writeable else memory.copy()
    _as_integers(flat).copy_(torch.from_numpy(writable))
    return flat.as_strided(array.shape, strides)


def _elements_off_alignment(array: Array) -> int:
    """NumPy aligns to 16 bytes, so only a start that is off even that was put there on purpose."""
    address = array.ctypes.data
    return address % VECTOR_BYTES // array.itemsize if address % 16 else 0


def to_array(tensor: Any) -> Array:
    require_array(tensor, torch.Tensor, "torch.Tensor")
    tensor = tensor.detach().resolve_neg().cpu()
    dtype = DTYPES.get(str(tensor.dtype).removeprefix("torch."))
    array: Array = _as_integers(tensor).numpy().view(dtype.numpy) if dtype else tensor.numpy()
    return array


def _as_integers(tensor: Any) -> Any:
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
