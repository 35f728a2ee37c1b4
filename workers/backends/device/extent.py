"""The grid and block of a launch: the suite's own, checked against the device, or defaults."""

import ast
import math
from contextlib import suppress
from typing import NamedTuple

from workers.backends.base import BuildRequest, NativeCall
from workers.backends.device import launch_error
from workers.model.expressions import ExpressionError, Names, parse
from workers.model.kernel import Step
from workers.ops.signature import Sizes

DEFAULT_BLOCK = 256


class LaunchLimits(NamedTuple):
    """The limits on a launch of one kernel on one device."""

    threads: int
    """The most threads in one block."""
    block: Sizes
    grid: Sizes
    shared_memory: int
    """Bytes that a launch may add to what the kernel declares."""
    declares_shared_memory: bool = False
    required_block: Sizes | None = None
    exact_blocks: Sizes = ()
    """The block sizes to choose from where a launch with no block must have no spare thread.

    OpenCL promises that, so its kernels may do without a guard. The last one is 1.
    """


class Extent(NamedTuple):
    """The size of a launch. `grid` and `block` have the same number of axes."""

    grid: Sizes
    block: Sizes
    shared_memory: int

    @property
    def is_empty(self) -> bool:
        return 0 in self.grid or 0 in self.block


class GridPlanner:
    """Chooses the grid and block of each launch of one entry."""

    def __init__(self, request: BuildRequest, direction: Step, limits: LaunchLimits) -> None:
        launch = request.kernel.launch(direction) or request.kernel.forward
        self._name, self._limits, self._signature = launch.entry, limits, request.op.parsed
        constants = request.kernel.constants(request.variant)
        self._tile = tuple(_divisor(text, constants) for text in launch.grid or ())

    def extent(self, call: NativeCall) -> Extent:
        """The size of this launch. Raises `Failed` if the device would refuse it."""
        block = call.block or self._limits.required_block or self._default_block(call)
        grid = call.grid or self._default_grid(call, block)
        axes = max(len(grid), len(block))
        extent = Extent(_padded(grid, axes), _padded(block, axes), call.shared_memory)
        if not extent.is_empty:
            self._check(grid, block, call.shared_memory)
        return extent

    def _cooperates(self, call: NativeCall) -> bool:
        return self._limits.declares_shared_memory or call.shared_memory > 0

    def _default_block(self, call: NativeCall) -> Sizes:
        limits = self._limits
        largest = min(limits.threads, limits.block[0])
        fits = all(size <= limit for size, limit in zip(self._tile, limits.block, strict=False))
        if fits and 1 < math.prod(self._tile) <= limits.threads:
            return self._tile
        if self._cooperates(call) or not limits.exact_blocks:
            return (min(DEFAULT_BLOCK, largest),)
        if call.grid:
            return (1,)
        return (next(n for n in limits.exact_blocks if n <= largest and call.threads % n == 0),)

    def _default_grid(self, call: NativeCall, block: Sizes) -> Sizes:
        if 0 in block:
            return (0,)
        rows = self._rows(call)
        if rows is not None and self._cooperates(call):
            return (rows,)
        if math.prod(block[1:]) > 1:
            return _tiles(call.shapes[self._signature.outputs[0].name], block)
        blocks = -(-call.threads // block[0])
        # A block of the suite's may stand for a row, as it does where a warp reduces by shuffles.
        return (max(blocks, rows or 0) if call.block else blocks,)

    def _rows(self, call: NativeCall) -> int | None:
        """The number of rows, for an op that works along an axis. None for any other."""
        if self._signature.form not in ("rows", "axis"):
            return None
        before, _, *after = call.shapes[self._signature.tensors[0].name]
        return before * math.prod(after)

    def _check(self, grid: Sizes, block: Sizes, shared_memory: int) -> None:
        name, limits = self._name, self._limits
        _check_axes(name, "block", block, limits.block)
        if math.prod(block) > limits.threads:
            raise launch_error(
                "block",
                f"`{name}` is given blocks of {math.prod(block):,} threads; "
                f"its limit on this device is {limits.threads:,}",
            )
        if (required := limits.required_block) and _padded(block, 3) != _padded(required, 3):
            message = f"`{name}` requires block = {list(required)}, not {list(block)}"
            raise launch_error("block", message)
        _check_axes(name, "grid", grid, limits.grid)
        if not 0 <= shared_memory <= limits.shared_memory:
            raise launch_error(
                "shared_memory",
                f"`{name}` is given {shared_memory:,} bytes of shared memory; "
                f"on this device it can have 0 to {limits.shared_memory:,}",
            )


def _divisor(text: str, constants: Names) -> int:
    """The block size that a grid axis implies: 128 for `cdiv(n, 128)`, otherwise 1."""
    match ast.parse(text.strip(), mode="eval").body:
        case ast.Call(func=ast.Name(id="cdiv"), args=[_, divisor]):
            with suppress(ExpressionError):  # It depends on the case.
                return max(int(parse(ast.unparse(divisor))(constants)), 1)
    return 1


def _tiles(shape: Sizes, block: Sizes) -> Sizes:
    """Covers a tensor with x along its last axis. The block's last axis takes all that are left."""
    backwards = _padded(shape[::-1], len(block))
    sizes = (*backwards[: len(block) - 1], math.prod(backwards[len(block) - 1 :]))
    return tuple(-(-size // tile) for size, tile in zip(sizes, block, strict=True))


def _check_axes(name: str, key: str, sizes: Sizes, limits: Sizes) -> None:
    if len(sizes) > len(limits):
        raise launch_error(
            key, f"the {key} of `{name}` has {len(sizes)} axes; the limit is {len(limits)}"
        )
    for axis, size, limit in zip("xyz", sizes, limits, strict=False):
        if not 0 <= size <= limit:
            raise launch_error(
                key,
                f"the {key} of `{name}` is {size:,} along {axis}; this device takes 1 to {limit:,}",
            )


def _padded(sizes: Sizes, axes: int) -> Sizes:
    return (*sizes, *[1] * (axes - len(sizes)))
