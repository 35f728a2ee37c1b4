"""How a launch sees each tensor: its shape and its strides. Conditions see the same."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import cached_property

from workers.backends import find_backend
from workers.backends.arguments import argument_expressions, c_parameters, launch_expressions
from workers.cases.layouts import MemoryLayout, arrange, dense, dense_strides, spread_far
from workers.model.case import Case, Direction, Shape
from workers.model.dtypes import Array
from workers.model.expressions import TensorFacts
from workers.model.kernel import Kernel, Step
from workers.model.result import Skipped
from workers.ops.op import Op
from workers.ops.signature import Geometry, Sizes

_WIDE_TYPE = re.compile(r"64|\blong\b|size_t|ptrdiff_t|intptr_t")


def launch_rank(kernel: Kernel, step: Step) -> int:
    """How many axes the launch's `stride` and `shape` calls reach."""
    expressions = launch_expressions(kernel, step)
    axes = (axis for each in expressions for _, axis in each.strides | each.sizes)
    return max((axis + 1 if axis >= 0 else -axis for axis in axes), default=0)


def _strides_that_all_take(kernel: Kernel, op: Op, steps: Iterable[Step]) -> set[tuple[str, int]]:
    """A stride may vary only if each step that gets the tensor gets the stride too."""
    taken = {s: {t for e in launch_expressions(kernel, s) for t in e.strides} for s in steps}
    strides = set().union(*taken.values())
    for step, own in taken.items():
        passed = {n for e in argument_expressions(kernel, op, step) for n in e.names - e.measured}
        strides = {stride for stride in strides if stride in own or stride[0] not in passed}
    return strides


class TensorViews:
    """An array kernel sees a tensor's own shape, and a native one usually the signature's.

    For an elementwise op, a native launch's rank is as high as its `stride` and `shape` calls
    reach, and at least 1: lower ranks get leading ones, and higher ranks have their leading dims
    merged.
    """

    def __init__(self, kernel: Kernel, op: Op, direction: Direction) -> None:
        expressions = list(launch_expressions(kernel, direction))
        self._strides = {taken for expression in expressions for taken in expression.strides}
        self._rank = launch_rank(kernel, direction) or 1
        self.is_native = find_backend(kernel.backend).convention == "native"
        self._steps: list[Step] = [direction]
        if kernel.setup and direction == "forward" and self.is_native:
            self._steps.append("setup")
            self._strides = _strides_that_all_take(kernel, op, self._steps)
            self._rank = max(self._rank, launch_rank(kernel, "setup"))
            expressions += launch_expressions(kernel, "setup")
            expressions += argument_expressions(kernel, op, "setup")
        self._elementwise = op.parsed.form == "elementwise"
        self._primal_of = op.primal_of
        self._inplace, self._align = kernel.memory.inplace, kernel.memory.align
        self._kernel, self._op, self._buffers = kernel, op, kernel.buffers

        read, written = op.read_and_written(direction)
        self.aliases = {n: self._inplace[n] for n in written if self._inplace.get(n) in read}
        """Each in-place output, with the input whose memory it shares."""
        expressions += argument_expressions(kernel, op, direction)
        self.named = {name for expression in expressions for name in expression.names}
        saved = [t.name for t in op.parsed.outputs if t.name in self.named - {*written}]
        self.tensors = read + saved
        """The op's tensors that are laid out for the launch, in order."""
        overwritten = self._inplace.values()
        if self.is_native:
            needed = self.named | {*self.aliases, *self.aliases.values()}
            self.tensors = [name for name in self.tensors + written if name in needed]
            overwritten = self.aliases.values()
        self._writable = {*overwritten, *kernel.memory.clobbers, *kernel.buffers}

    def layout(
        self,
        case: Case,
        turn: int,
        position: int,
        name: str,
        shape: Sizes,
        itemsize: int,
        given: Mapping[str, Array],
    ) -> MemoryLayout:
        """Lays out the tensor at `position`, with a gap unlike its neighbours'."""
        if case.layout == "contiguous" or (self.is_native and name in self._buffers):
            return dense(shape)
        if case.layout != "broadcast" and turn % 2 and position % 2:
            return dense(shape)
        free = len(shape)
        if self.is_native:
            # A kernel derives a stride that it is not given from the axes inside it, so only the
            # outermost axes whose strides are all passed may vary.
            passed = self.free_axes(name, len(shape))
            free = next(axis for axis in range(len(shape) + 1) if axis not in passed)
        if case.layout == "far":
            most = math.inf if self._takes_wide_strides else 2**31 // itemsize
            return spread_far(shape, free, position + turn, most)
        gap = (1 + position + turn) * max(self._align // itemsize, 1)
        data = None if name in self._writable else given.get(name)
        return arrange(shape, case.layout, free, gap, data)

    @cached_property
    def _takes_wide_strides(self) -> bool:
        """Whether every stride arrives in 64 bits, both by `args` and by the C prototype."""
        return all(map(self._passes_wide_strides, self._steps))

    def _passes_wide_strides(self, step: Step) -> bool:
        arguments = argument_expressions(self._kernel, self._op, step)
        declared = ["int64_t stride"] * len(arguments)
        if self.is_native:
            launch = self._kernel.launch(step) or self._kernel.forward
            declared = c_parameters(self._kernel, launch.entry) or []
        return len(declared) == len(arguments) and all(
            _WIDE_TYPE.search(parameter.rpartition(" ")[0]) and "64" in (argument.cast or "64")
            for argument, parameter in zip(arguments, declared, strict=True)
            if argument.strides
        )

    def facts(
        self, case: Case, name: str, itemsize: int, shape: Sizes, layout: MemoryLayout
    ) -> TensorFacts:
        """What an expression learns about a tensor that is laid out so."""
        strides = layout.strides or dense_strides(shape)
        if self.is_native and case.shape.operands is not None:
            strides = tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True))
        return TensorFacts(name, itemsize, shape, strides)

    def free_axes(self, name: str, rank: int) -> frozenset[int]:
        """The axes whose stride the launch passes, and which may therefore have any stride."""
        aliases = {name, *(out for out, source in self._inplace.items() if source == name)}
        return frozenset(axis % rank for owner, axis in self._strides if owner in aliases and rank)

    def shapes(self, names: Iterable[str], shape: Shape, geometry: Geometry) -> dict[str, Sizes]:
        """The tensors' shapes, with size 1 on broadcast axes. Raises `Skipped`."""
        if not self.is_native:
            return {name: geometry.own_shapes[name] for name in names}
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
