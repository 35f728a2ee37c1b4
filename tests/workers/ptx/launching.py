"""Launches kernels on NumPy arrays, and wraps a few lines of PTX into a module."""

import struct

import numpy as np
import pytest

from workers.ptx import Fault, Module

REGISTERS = """
.reg .pred p<8>; .reg .b16 h<16>; .reg .b32 r<64>; .reg .b64 x<16>;
.reg .b32 tid, bid, lane; .reg .b64 a, b, own_a, own_b;
ld.param.u64 a, [first]; ld.param.u64 b, [second];
mov.u32 tid, %tid.x; mov.u32 bid, %ctaid.x; mov.u32 lane, %laneid;
mov.u32 r0, %ntid.x; mad.lo.u32 r0, bid, r0, tid;
mad.wide.u32 own_a, r0, 4, a; mad.wide.u32 own_b, r0, 4, b;
"""


def header(architecture=80):
    return f".version 8.4\n.target sm_{architecture}\n.address_size 64\n"


def entry(body, name="k", directives=""):
    """A kernel of two pointers, `a` and `b`. `own_a` and `own_b` point to the thread's words."""
    parameters = ".param .u64 first, .param .u64 second"
    return f".visible .entry {name}({parameters}) {directives} {{{REGISTERS}{body}\nret;\n}}\n"


def aligned(values, dtype=None):
    """A copy at an address like cudaMalloc's."""
    values = np.asarray(values, dtype)
    memory = np.zeros(values.nbytes + 256, np.uint8)
    copy = memory[-memory.ctypes.data % 256 :][: values.nbytes].view(values.dtype)
    copy[:] = values.ravel()
    return copy.reshape(values.shape)


def launch(module, name, grid, block, *arguments, shared=0, **options):
    """Arrays are labelled a, b, c… by position. Parameters that are left out are zero."""
    parameters, allocations = [], []
    for label, each in zip("abcdefghijklmnopqrstuvwxyz", arguments, strict=False):
        if isinstance(each, np.ndarray):
            allocations.append((each.ctypes.data, each.nbytes, label))
            each = struct.pack("Q", each.ctypes.data)
        elif not isinstance(each, bytes):
            each = struct.pack("f" if isinstance(each, float) else "i", each)
        parameters.append(each)
    parameters += [bytes(size) for size in module.kernels[name].sizes[len(parameters) :]]
    grid, block = ((each,) if isinstance(each, int) else each for each in (grid, block))
    return module.launch(name, grid, block, shared, parameters, allocations, **options)


def run(body, threads=32, blocks=1, a=None, b=None, before="", architecture=80, **options):
    """Runs `body`. Unless they are given, `a` counts from 1 and `b` is zero. Returns `b`."""
    count = threads * blocks
    a = aligned(np.arange(1, count + 1, dtype=np.uint32) if a is None else a)
    b = aligned(np.zeros(count, np.uint32) if b is None else b)
    module = Module(header(architecture) + before + entry(body))
    launch(module, "k", blocks, threads, a, b, **options)
    return b


def fault(*arguments, **options):
    """What `run` raises."""
    with pytest.raises(Fault) as caught:
        run(*arguments, **options)
    return caught.value
