"""How a native launch sees each tensor: its rank, and which of its strides the launch takes."""

import math
from collections.abc import Iterable

from workers.backends.arguments import launch_expressions
from workers.model.case import Direction, Shape
from workers.model.kernel import Kernel
from workers.model.result import Skipped
from workers.ops.op import Op
from workers.ops.signature import Geometry, Sizes


class TensorViews:
    """Gives the shapes in which a native launch sees its tensors: usually the signature's.

    For an elementwise op, the rank is as high as the launch's `stride` and `shape` calls reach, and
    at least 1: lower ranks get leading ones, and higher ranks have their leading dims merged.
    """

    def __init__(self, kernel: Kernel, op: Op, direction: Direction) -> None:
        expressions = list(launch_expressions(kernel, direction))
        self._strides = {taken for expression in expressions for taken in expression.strides}
        axes = [axis for each in expressions for _, axis in each.strides | each.sizes]
        self._rank = max((axis + 1 if axis >= 0 else -axis for axis in axes), default=1)
        self._elementwise = op.parsed.form == "elementwise"
        self._primal_of = op.primal_of
        self._inplace = kernel.memory.inplace

    def free_axes(self, name: str, rank: int) -> frozenset[int]:
        """The axes whose stride the launch passes, and which may therefore have any stride."""
        aliases = {name, *(out for out, source in self._inplace.items() if source == name)}
        return frozenset(axis % rank for owner, axis in self._strides if owner in aliases and rank)

    def shapes(self, names: Iterable[str], shape: Shape, geometry: Geometry) -> dict[str, Sizes]:
        """The tensors' shapes, with size 1 on broadcast axes. Raises `Skipped`."""
        if not self._elementwise or (self._rank == 1 and shape.operands is None):
            return {name: geometry.shapes[name] for name in names}
        return {name: self._elementwise_shape(name, shape) for name in names}

    def _elementwise_shape(self, name: str, shape: Shape) -> Sizes:
        own = (shape.operands or {}).get(self._primal_of.get(name, name), shape.sizes)
        full, view = self._merged(shape.sizes, shape), self._merged(own, shape)
        free = self.free_axes(name, self._rank)
        broadcast = [axis for axis in range(self._rank) if view[axis] != full[axis]]
        # A kernel derives a stride that it is not given from the full sizes inside that axis.
        derived = set(range(self._rank - 1)) - free
        if broadcast and (
            any(view[axis] != 1 or axis not in free for axis in broadcast)
            or any(view[axis] > 1 for axis in derived)
        ):
            raise Skipped(f"broadcasting `{name}` needs its strides in `args`")
        return view

    def _merged(self, sizes: Sizes, shape: Shape) -> Sizes:
        padded = (1,) * (max(self._rank, len(shape.sizes)) - len(sizes)) + sizes
        split = len(padded) - self._rank + 1
        return (math.prod(padded[:split]), *padded[split:])


def can_broadcast(kernel: Kernel, op: Op, direction: Direction, shape: Shape) -> bool:
    read, written = op.read_and_written(direction)
    geometry = op.parsed.geometry(shape, op.default_attrs)
    try:
        TensorViews(kernel, op, direction).shapes([*read, *written], shape, geometry)
    except Skipped:
        return False
    return True
