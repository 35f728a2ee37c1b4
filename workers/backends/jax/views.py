"""An array that lies inside another's buffer. JAX has no views, but it imports one by DLPack."""

import ctypes
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from workers.model.dtypes import Array

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def view_into(memory: Any, start: int, like: Array) -> Any:
    """A dense array of `like`'s shape and dtype, `start` bytes into `memory`, which it keeps alive.

    It is `memory`'s own export, with another description.
    """
    sample = jax.device_put(np.zeros(1, like.dtype), memory.device).__dlpack__()
    capsule, shape = memory.__dlpack__(), (ctypes.c_int64 * like.ndim)(*like.shape)
    tensor, typed = (_DLTensor.from_address(_pointer_in(c, b"dltensor")) for c in (capsule, sample))
    tensor.data += start
    tensor.ndim, tensor.dtype, tensor.shape, tensor.strides = like.ndim, typed.dtype, shape, None
    export = SimpleNamespace(
        __dlpack__=lambda **_: capsule, __dlpack_device__=memory.__dlpack_device__
    )
    return jax.dlpack.from_dlpack(export)
