"""Default grids and blocks, as the manual's tables give them."""

import math

import pytest

from workers.backends.base import BuildRequest, NativeCall
from workers.backends.device.extent import GridPlanner, LaunchLimits
from workers.model.case import Shape
from workers.model.kernel import Kernel, Launch
from workers.model.result import Failed
from workers.model.watchdog import Watchdog
from workers.ops import find_op

CUDA = LaunchLimits(1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535), 48 * 1024)
OPENCL = CUDA._replace(exact_blocks=(64, 8, 1))
SHARING = OPENCL._replace(declares_shared_memory=True)


def plan(limits, op_name, sizes, grid=None, block=None, shared_memory=0):
    """`grid` has the value of each of its expressions."""
    op = find_op(op_name, {})
    variant = op.variant("float32")
    kernel = Kernel(
        name="k",
        op=op_name,
        backend="cuda",
        forward=Launch("k", grid=grid and tuple(grid)),
        variants=(variant,),
        defines={"TILE": 8},
    )
    shapes = op.geometry(Shape(sizes), op.default_attrs | {"axis": 1}).shapes
    threads = max(map(math.prod, shapes.values()))
    counts = grid and tuple(grid.values())
    call = NativeCall("forward", [], counts, block, shared_memory, threads, shapes)
    return GridPlanner(
        BuildRequest(kernel, variant, op, None, Watchdog()), "forward", limits
    ).extent(call)


@pytest.mark.parametrize(
    ("limits", "op", "sizes", "given", "grid", "block"),
    [
        (CUDA, "relu6", (257,), {}, (2,), (256,)),
        (CUDA._replace(threads=128), "relu6", (257,), {}, (3,), (128,)),
        (OPENCL, "relu6", (24,), {}, (3,), (8,)),
        (OPENCL, "relu6", (257,), {}, (257,), (1,)),
        (OPENCL, "relu6", (257,), {"block": (32,)}, (9,), (32,)),
        (OPENCL, "relu6", (64,), {"grid": {"n": 64}}, (64,), (1,)),
        (OPENCL, "relu6", (9,), {"grid": {"cdiv(n, 2 * TILE)": 1}}, (1,), (16,)),
        (OPENCL, "relu6", (9,), {"grid": {"cdiv(n, 4096)": 1}}, (1,), (1,)),
        (OPENCL, "softmax", (9, 3), {"grid": {"cdiv(m, k)": 3}}, (3,), (1,)),
        (SHARING, "softmax", (9, 1000), {}, (9,), (256,)),
        (SHARING, "sum", (3, 0, 5), {"block": (32,)}, (15,), (32,)),
        (CUDA, "softmax", (9, 1000), {"block": (32,), "shared_memory": 128}, (9,), (32,)),
        (CUDA, "softmax", (9, 2), {"block": (32,)}, (9,), (32,)),
        (CUDA, "matmul", (17, 99, 5), {"block": (4, 8)}, (2, 3), (4, 8)),
        (CUDA, "matmul", (17, 99, 5), {"grid": {"n": 5, "m": 17}}, (5, 17), (256, 1)),
    ],
)
def test_defaults(limits, op, sizes, given, grid, block):
    extent = plan(limits, op, sizes, **given)

    assert (extent.grid, extent.block) == (grid, block)


def test_an_empty_launch_is_not_held_to_the_limits():
    assert plan(CUDA, "relu6", (0,)).is_empty
    assert plan(CUDA, "softmax", (3, 0), block=(0,)).is_empty
    assert plan(CUDA, "softmax", (0, 2000), grid={"m": 0}, block=(2000,)).is_empty


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"grid": {"n - 9": -4}}, "grid of `k` is -4 along x"),
        ({"block": (1, 1, 65)}, "65 along z; this device takes 1 to 64"),
        ({"block": (1, 1, 1, 1)}, "has 4 axes"),
        ({"shared_memory": 2**20}, "it can have 0 to 49,152"),
    ],
)
def test_what_the_device_would_refuse_is_named(given, words):
    with pytest.raises(Failed, match=words):
        plan(CUDA, "relu6", (5,), **given)
