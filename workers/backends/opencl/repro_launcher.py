"""Builds an OpenCL kernel and launches it through pyopencl."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

WIDEST_SCALAR = 8


def load(case: Any, folder: Path) -> Any:
    devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    device = next((d for d in devices if d.name.strip() == case["device"]["model"]), devices[0])
    context = cl.Context([device])
    queue = cl.CommandQueue(context)
    os.chdir(folder)
    paths = ["orchestrate_prelude.cl", *case["sources"]]
    source = "".join(f'#include "{folder / path}"\n' for path in paths)
    program = cl.Program(context, source).build(["-cl-kernel-arg-info", *case["options"], "-I."])
    # PoCL renames a kernel that is named like a built-in function.
    names = (case["entry"], f"_cl_{case['entry']}")
    kernel = cl.Kernel(program, next(n for n in program.kernel_names.split(";") if n in names))
    spaces = [
        kernel.get_arg_info(position, cl.kernel_arg_info.ADDRESS_QUALIFIER)
        for position in range(kernel.num_args)
    ]

    def launch(how: Any, arguments: list[Any]) -> None:
        tensors = {each for each in arguments if each is not None and not np.isscalar(each)}
        # A CPU device works in the host's memory, and so meets its unreadable pages.
        buffers = {
            each: cl.Buffer(context, cl.mem_flags.USE_HOST_PTR, hostbuf=each.image[each.start :])
            for each in tensors
            if each.start < each.image.size
        }
        values = [buffers.get(each) if each in tensors else each for each in arguments]
        if "nest" in how:
            nested = how["nest"](values, lambda v: np.ctypeslib.as_ctypes_type(v.dtype)(v.item()))
            values = [bytes(each) if hasattr(each, "_fields_") else each for each in nested]
        for position, space in enumerate(spaces):
            if space == cl.kernel_arg_address_qualifier.LOCAL:
                size = how["shared"] or WIDEST_SCALAR * math.prod(how["block"])
                values.insert(position, cl.LocalMemory(size))
        items = [groups * size for groups, size in zip(how["grid"], how["block"], strict=True)]
        if all(items):
            kernel(queue, items, how["block"], *values)
        for tensor, buffer in buffers.items():
            cl.enqueue_copy(queue, tensor.image[tensor.start :], buffer)

    return launch
