"""Launches a kernel that takes pointers and numbers, on guarded and poisoned memory."""

import math
from collections.abc import Sequence
from typing import Any

from workers.backends.base import Argument, NativeCall, NativeProgram, Region, Timer
from workers.calls.arena import Laid
from workers.calls.arguments import (
    argument_expressions,
    as_number,
    launch_expressions,
    read_and_written,
)
from workers.calls.caller import Caller, Tensors, Trial, check_unchanged
from workers.calls.layouts import dense
from workers.calls.views import Views
from workers.cases import Direction, Variant
from workers.dtypes import DTYPES
from workers.expressions import TensorFacts, parse
from workers.kernel import Kernel
from workers.ops.op import Op
from workers.problem import Problem
from workers.results import Failed, Failure
from workers.scope import dense_strides
from workers.watch import Watch

AROUND_OUTPUTS = 0xA5
"""Not what lies around the inputs, or copying past the end of both would go unseen."""


class _Plan:
    """What is the same for every launch of one direction."""

    def __init__(self, kernel: Kernel, op: Op, direction: Direction) -> None:
        self.launch = kernel.launch(direction) or kernel.forward
        self.arguments = argument_expressions(kernel, op, direction)
        self.views = Views(kernel, op, direction)
        expressions = [*self.arguments, *launch_expressions(kernel, direction)]
        named = {name for expression in expressions for name in expression.names}
        passed = {name for each in self.arguments for name in each.names - each.measured}
        read, written = read_and_written(op, direction)
        inplace = kernel.memory.inplace
        self.aliases = {name: inplace[name] for name in written if inplace.get(name) in read}
        self.written = [name for name in written if name in passed or name in self.aliases]
        self.buffers = [name for name in kernel.buffers if name in named]
        needed = named | {*self.aliases, *self.aliases.values()}
        outputs = [tensor.name for tensor in op.parsed.outputs]
        self.tensors = [name for name in dict.fromkeys(read + outputs + written) if name in needed]
        self.writable = {*self.aliases.values(), *kernel.memory.clobbers, *kernel.buffers}


class NativeCaller(Caller):
    usual_seconds = 5.0
    is_native = True

    def __init__(
        self, kernel: Kernel, variant: Variant, op: Op, program: NativeProgram, watch: Watch
    ) -> None:
        super().__init__(kernel, watch)
        self._program, self._op = program, op
        self._constants = kernel.constants(variant)
        self._align = max(kernel.memory.align, program.alignment)
        self._plans = {"forward": _Plan(kernel, op, "forward")}
        if kernel.backward:
            self._plans["backward"] = _Plan(kernel, op, "backward")
        self._dtypes = {name: DTYPES[dtype] for name, dtype in variant.dtypes.items()}
        first = self._dtypes[op.parsed.tensors[0].name]
        for name, buffer in kernel.buffers.items():
            self._dtypes[name] = DTYPES[buffer.dtype] if buffer.dtype else first

    def saved_for_backward(self) -> set[str]:
        forward, backward = self._plans["forward"], self._plans["backward"]
        return {*forward.written, *forward.buffers} & {*backward.tensors, *backward.buffers}

    def launch(
        self,
        problem: Problem,
        trial: Trial,
        direction: Direction,
        given: Tensors,
        random: dict[str, int],
    ) -> Tensors:
        plan = self._plans[direction]
        call, laid = self._prepare(problem, trial, direction, given, random)
        distinct = [each for name, each in laid.items() if name not in plan.aliases]
        self.begin(problem, distinct)
        try:
            self._program.launch(call)
        finally:
            self.end()
        shapes = problem.geometry.own_shapes
        produced = {name: laid[name].read().reshape(shapes[name]) for name in plan.written}
        if direction != problem.case.direction:
            produced |= {name: laid[name].read() for name in plan.buffers}
        for each in distinct:
            if each.name in given and each.name not in plan.writable:
                check_unchanged(each, given[each.name], each.bits)
            each.check_canaries()
        return produced

    def timer(self, problem: Problem, given: Tensors) -> Timer:
        trial, direction = Trial("padded", 0, 0), problem.case.direction
        return self._program.timer(
            self._prepare(problem, trial, direction, given, problem.random)[0]
        )

    def _prepare(
        self,
        problem: Problem,
        trial: Trial,
        direction: Direction,
        given: Tensors,
        random: dict[str, int],
    ) -> tuple[NativeCall, dict[str, Laid]]:
        plan, case, geometry = self._plans[direction], problem.case, problem.geometry
        if not plan.written:
            wanted = ", ".join(read_and_written(self._op, direction)[1])
            message = f"`args` of the {direction} launch passes none of its outputs ({wanted})"
            raise Failed(Failure("launch", "arguments", message), "error")
        scope: dict[str, Any] = {**self._constants, **case.attrs, **geometry.dims, **random}
        shapes = plan.views.shapes(plan.tensors, case.shape, geometry)
        for name in plan.buffers:
            shapes[name] = _sizes(self.kernel.buffers[name].shape, scope) or ()
        laid: dict[str, Laid] = {}
        regions: dict[str, Region] = {}
        for position, (name, shape) in enumerate(shapes.items()):
            if source := plan.aliases.get(name):
                self._check_alias(name, source, shapes)
                laid[name], regions[name] = laid[source], regions[source]
            else:
                laid[name] = each = self._lay(problem, trial, plan, position, name, shape, given)
                regions[name] = Region(each.image, each.start, each.address)
            form = laid[name].form
            strides = form.strides or dense_strides(shape)
            if case.shape.operands is not None:
                strides = tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True))
            scope[name] = TensorFacts(name, self._dtypes[name].size, shape, strides)
        args: list[Argument] = []
        for expression in plan.arguments:
            value = expression(scope)
            if isinstance(value, TensorFacts):
                args.append(regions[value.name])
            else:
                args.append(None if value is None else as_number(expression, value))
        launch = plan.launch
        grid, block = _sizes(launch.grid, scope), _sizes(launch.block, scope)
        shared = int(parse(launch.shared_memory)(scope)) if launch.shared_memory else 0
        return NativeCall(
            direction, args, grid, block, shared, problem.largest, geometry.shapes
        ), laid

    def _lay(
        self,
        problem: Problem,
        trial: Trial,
        plan: _Plan,
        position: int,
        name: str,
        shape: tuple[int, ...],
        given: Tensors,
    ) -> Laid:
        memory, dtype, data = self.kernel.memory, self._dtypes[name], given.get(name)
        is_read_only = data is not None and name not in plan.writable
        buffer = self.kernel.buffers.get(name)
        if buffer or problem.case.layout == "contiguous":
            form = dense(shape)
        else:
            free, fixed = plan.views.free_axes(name, len(shape)), 0
            while fixed in free:
                fixed += 1
            repeats = data if is_read_only else None
            form = self.form(problem, trial, position, shape, fixed, dtype.size, repeats)
        canary = AROUND_OUTPUTS if data is None else trial.around
        laid = Laid(
            self.arenas, name, dtype, form, trial.spot, canary, self._align, memory.overread
        )
        if data is None and trial.prefill:
            data = trial.prefill.get(name)
        if data is not None:
            laid.write(data)
        elif name in memory.accumulates or (buffer and buffer.init == "zero"):
            laid.fill(0)
        else:
            laid.fill(trial.poison)
        return laid

    def _check_alias(self, name: str, source: str, shapes: dict[str, tuple[int, ...]]) -> None:
        sizes = {(math.prod(shapes[each]), self._dtypes[each].size) for each in (name, source)}
        if len(sizes) > 1 or self._dtypes[name] is not self._dtypes[source]:
            message = f"`inplace` needs {name} and {source} to have the same size and dtype"
            raise Failed(Failure("launch", "arguments", message), "error")


def _sizes(texts: Sequence[str] | None, scope: dict[str, Any]) -> tuple[int, ...] | None:
    return tuple(int(parse(text)(scope)) for text in texts) if texts else None
