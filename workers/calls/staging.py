"""Lays out a native launch: where each tensor lies, and the arguments that follow from that."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from workers.backends.base import Argument, NativeCall, Region
from workers.calls.arena import Arenas, GuardedTensor
from workers.calls.arguments import (
    argument_expressions,
    as_number,
    launch_expressions,
    read_and_written,
)
from workers.calls.caller import LaunchConditions, Tensors, choose_layout
from workers.calls.layouts import MemoryLayout, dense
from workers.calls.views import TensorViews
from workers.cases import Direction, Variant
from workers.dtypes import DTYPES
from workers.expressions import TensorFacts, parse
from workers.judging.problem import CaseData
from workers.kernel import Kernel
from workers.ops.op import Op
from workers.ops.signature import Sizes
from workers.results import Failed, Failure
from workers.scope import dense_strides
from workers.watch import TensorSpan


class LaunchPlan(NamedTuple):
    """It depends on no tensor's values, so it serves every case of a shape."""

    call: NativeCall
    guarded: dict[str, GuardedTensor]
    """An in-place output is the same object as its input."""
    distinct: list[GuardedTensor]
    placed: list[TensorSpan]


class LaunchPlanner:
    """For one direction of one build."""

    def __init__(
        self, kernel: Kernel, variant: Variant, op: Op, direction: Direction, alignment: int
    ) -> None:
        self._kernel, self._direction = kernel, direction
        self._launch = kernel.launch(direction) or kernel.forward
        self._arguments = argument_expressions(kernel, op, direction)
        self._views = TensorViews(kernel, op, direction)
        self._constants = kernel.constants(variant)
        self._align = max(kernel.memory.align, alignment)
        self._dtypes = {name: DTYPES[dtype] for name, dtype in variant.dtypes.items()}
        first = self._dtypes[op.parsed.tensors[0].name]
        for name, buffer in kernel.buffers.items():
            self._dtypes[name] = DTYPES[buffer.dtype] if buffer.dtype else first

        expressions = [*self._arguments, *launch_expressions(kernel, direction)]
        named = {name for expression in expressions for name in expression.names}
        passed = {name for each in self._arguments for name in each.names - each.measured}
        read, self._outputs = read_and_written(op, direction)
        inplace = kernel.memory.inplace
        self._aliases = {name: inplace[name] for name in self._outputs if inplace.get(name) in read}
        needed = named | {*self._aliases, *self._aliases.values()}
        forward = [tensor.name for tensor in op.parsed.outputs]
        self.tensors = [n for n in dict.fromkeys(read + forward + self._outputs) if n in needed]
        self.written = [name for name in self._outputs if name in passed or name in self._aliases]
        """A kernel need not produce every gradient."""
        self.buffers = [name for name in kernel.buffers if name in named]
        self.writable = {*self._aliases.values(), *kernel.memory.clobbers, *kernel.buffers}
        self.zeroed = {*kernel.memory.accumulates}
        self.zeroed |= {name for name in self.buffers if kernel.buffers[name].init == "zero"}

    def plan(
        self,
        arenas: Arenas,
        case_data: CaseData,
        conditions: LaunchConditions,
        given: Tensors,
        random: Mapping[str, int],
    ) -> LaunchPlan:
        if not self.written:
            raise _misfit(f"`args` passes no output: there are {', '.join(self._outputs)}")
        case, geometry, overread = case_data.case, case_data.geometry, self._kernel.memory.overread
        scope: dict[str, Any] = {**self._constants, **case.attrs, **geometry.dims, **random}
        shapes = self._views.shapes(self.tensors, case.shape, geometry)
        for name in self.buffers:
            shapes[name] = _sizes(self._kernel.buffers[name].shape, scope) or ()
        guarded: dict[str, GuardedTensor] = {}
        regions: dict[str, Region] = {}
        for position, (name, shape) in enumerate(shapes.items()):
            dtype = self._dtypes[name]
            if source := self._aliases.get(name):
                if (
                    dtype is not self._dtypes[source]
                    or math.prod(shape) != guarded[source].bits.size
                ):
                    raise _misfit(f"`inplace` needs {name} and {source} to match in size and dtype")
                guarded[name], regions[name] = guarded[source], regions[source]
            else:
                form = self._form(case_data, conditions, position, name, shape, given)
                guarded[name] = each = GuardedTensor(
                    arenas, name, dtype, form, conditions.guard_side, self._align, overread
                )
                regions[name] = Region(each.image, each.start, each.address)
            strides = guarded[name].form.strides or dense_strides(shape)
            if case.shape.operands is not None:
                strides = tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True))
            scope[name] = TensorFacts(name, dtype.size, shape, strides)
        distinct = [each for name, each in guarded.items() if name not in self._aliases]
        call = self._call(case_data, scope, regions)
        return LaunchPlan(call, guarded, distinct, [each.placed for each in distinct])

    def _form(
        self,
        case_data: CaseData,
        conditions: LaunchConditions,
        position: int,
        name: str,
        shape: Sizes,
        given: Tensors,
    ) -> MemoryLayout:
        if case_data.case.layout == "contiguous" or name in self._kernel.buffers:
            return dense(shape)
        # What a kernel assumes of a stride that it is not given follows from the inner ones.
        passed, free = self._views.free_axes(name, len(shape)), 0
        while free in passed:
            free += 1
        data = None if name in self.writable else given.get(name)
        step = max(self._kernel.memory.align // self._dtypes[name].size, 1)
        return choose_layout(case_data.case.layout, conditions, position, shape, free, step, data)

    def _call(
        self, case_data: CaseData, scope: dict[str, Any], regions: dict[str, Region]
    ) -> NativeCall:
        args: list[Argument] = []
        for expression in self._arguments:
            value = expression(scope)
            if isinstance(value, TensorFacts):
                args.append(regions[value.name])
            else:
                args.append(None if value is None else as_number(expression, value))
        launch, shapes = self._launch, case_data.geometry.shapes
        grid, block = _sizes(launch.grid, scope), _sizes(launch.block, scope)
        shared = int(parse(launch.shared_memory)(scope)) if launch.shared_memory else 0
        return NativeCall(self._direction, args, grid, block, shared, case_data.largest, shapes)


def _sizes(texts: Sequence[str] | None, scope: dict[str, Any]) -> Sizes | None:
    return tuple(int(parse(text)(scope)) for text in texts) if texts else None


def _misfit(message: str) -> Failed:
    return Failed(Failure("launch", "arguments", message), "error")
