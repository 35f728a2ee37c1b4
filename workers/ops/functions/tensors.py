"""The tensors of a reference's own framework, NumPy or torch, which is imported only if used."""

import sys
from typing import Any

import numpy as np

from workers.model.dtypes import DTYPES, Array, round_to
from workers.model.function import Framework


class BadReference(Exception):
    """A reference or its example cannot be used. The text tells the user why."""


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or bool(torch and torch.is_tensor(value))


def dtype_name(tensor: Any) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise BadReference(f"it has a tensor of {name}; the dtypes are {', '.join(DTYPES)}")
    return name


def is_float(tensor: Any) -> bool:
    return DTYPES[dtype_name(tensor)].kind == "float"


def to_numpy(tensor: Any) -> Array:
    """The values, with narrow floats as float32."""
    is_narrow = is_float(tensor) and DTYPES[dtype_name(tensor)].size < 4
    if isinstance(tensor, np.ndarray):
        return np.asarray(tensor, np.float32 if is_narrow else None)
    array: Array = (tensor.float() if is_narrow else tensor).numpy(force=True)
    return array


def from_numpy(array: Array, dtype: str, framework: Framework) -> Any:
    """A new tensor."""
    if framework == "numpy":
        return np.array(round_to(np.asarray(array), DTYPES[dtype]))
    torch = sys.modules["torch"]
    return torch.from_numpy(np.array(array)).to(getattr(torch, dtype))


def copied(tensor: Any, dtype: str) -> Any:
    if isinstance(tensor, np.ndarray):
        return from_numpy(tensor, dtype, "numpy")
    device = "meta" if tensor.is_meta else "cpu"
    return tensor.detach().to(device, getattr(sys.modules["torch"], dtype), copy=True)
