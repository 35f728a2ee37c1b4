"""NumPy arrays to torch tensors and back, with their strides, alignment and narrow dtypes."""

from collections.abc import Callable
from typing import Any

import torch

from workers.backends.framework import flatten_view, require_array
from workers.model.dtypes import DTYPES, Array

VECTOR_BYTES = 16
"""A copy starts as far from a multiple of this as its array does."""

Allocate = Callable[[int, Any, int], Any]
"""Makes a flat tensor from its size, its dtype, and how many elements it starts off alignment."""


def shared_tensor(array: Array) -> Any:
    """In the array's own memory, so that an extension in C++ meets its guard pages and canaries."""
    memory, strides = flatten_view(array)
    if not memory.size:
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
    flat = torch.from_numpy(memory if memory.flags.writeable else memory.copy())
    return flat.view(getattr(torch, array.dtype.name)).as_strided(array.shape, strides)


def copied_tensor(array: Array, allocate: Allocate) -> Any:
    memory, strides = flatten_view(array)
    lead = array.ctypes.data % VECTOR_BYTES // array.itemsize
    flat = allocate(memory.size, getattr(torch, array.dtype.name), lead)
    _as_integers(flat).copy_(shared_tensor(memory))
    return flat.as_strided(array.shape, strides)


def to_array(tensor: Any) -> Array:
    require_array(tensor, torch.Tensor, "torch.Tensor")
    tensor = tensor.detach().resolve_neg().cpu()
    dtype = DTYPES.get(str(tensor.dtype).removeprefix("torch."))
    array: Array = _as_integers(tensor).numpy().view(dtype.numpy) if dtype else tensor.numpy()
    return array


def _as_integers(tensor: Any) -> Any:
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
