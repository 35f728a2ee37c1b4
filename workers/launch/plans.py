"""Turns a kernel's `args` and a case's shape into placed tensors and a call.

None of it depends on the values, so one `LaunchPlan` serves consecutive cases of one shape. Plans
share the arenas and overlap in them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from workers.backends.arguments import argument_expressions, argument_nesting, as_number
from workers.backends.base import NativeCall, Number, Region
from workers.cases.layouts import MemoryLayout
from workers.cases.views import TensorViews
from workers.launch.arena import Arenas, GuardedTensor, place
from workers.launch.caller import LaunchConditions, LaunchRequest
from workers.model.case import Direction, Variant
from workers.model.dtypes import DTYPES
from workers.model.expressions import TensorFacts, parse
from workers.model.kernel import Kernel, Step
from workers.model.result import Failed, Failure
from workers.model.watchdog import TensorSpan
from workers.ops.op import Op
from workers.ops.signature import Sizes


class EvaluatedStep(NamedTuple):
    step: Step
    args: list[str | Number | None]
    """A name stands for the pointer to that tensor."""
    launch: tuple[Sizes | None, Sizes | None, int, int]
    """The grid, the block, the shared memory and the threads of a `NativeCall`."""


class Outline(NamedTuple):
    """A plan without addresses. The launches of a case share one if their strides are the same."""

    layouts: dict[str, MemoryLayout]
    """An in-place output has none of its own."""
    steps: list[EvaluatedStep]
    """The launch, and then its setup if it has one."""
    shapes: dict[str, Sizes]


class LaunchPlan(NamedTuple):
    """A launch's arguments and placed tensors, ready to be filled with a case's values."""

    call: NativeCall
    guarded: dict[str, GuardedTensor]
    """An in-place output is the same object as its input."""
    distinct: list[GuardedTensor]
    """The same tensors, each once."""
    spans: list[TensorSpan]
    setup: NativeCall | None


class LaunchPlanner:
    """Makes the launch plans for one direction of one build."""

    def __init__(
        self, kernel: Kernel, variant: Variant, op: Op, direction: Direction, alignment: int
    ) -> None:
        self._kernel, self._direction = kernel, direction
        self._has_setup = kernel.setup is not None and direction == "forward"
        steps: list[Step] = [direction, "setup"] if self._has_setup else [direction]
        self._arguments = {step: argument_expressions(kernel, op, step) for step in steps}
        self._nesting = {step: argument_nesting(kernel, step) for step in steps}
        self._views = TensorViews(kernel, op, direction)
        self._constants = kernel.constants(variant)
        self._align = max(kernel.memory.align, alignment)
        self._dtypes = {name: DTYPES[dtype] for name, dtype in variant.dtypes.items()}
        first = self._dtypes[op.parsed.tensors[0].name]
        for name, buffer in kernel.buffers.items():
            self._dtypes[name] = DTYPES[buffer.dtype] if buffer.dtype else first

        named, self._aliases = self._views.named, self._views.aliases
        passed = {name for e in self._arguments[direction] for name in e.names - e.measured}
        self._outputs = op.read_and_written(direction)[1]
        self.tensors = self._views.tensors
        self.written = [name for name in self._outputs if name in passed or name in self._aliases]
        """The outputs that `args` passes. A kernel need not produce every gradient."""
        self.buffers = [name for name in kernel.buffers if name in named]
        self.writable = {*self._aliases.values(), *kernel.memory.clobbers, *kernel.buffers}
        self.zeroed = {*kernel.memory.accumulates}
        self.zeroed |= {name for name in self.buffers if kernel.buffers[name].init == "zero"}

    def outline(self, request: LaunchRequest) -> Outline:
        case_data, conditions, _, given, random = request
        if not self.written:
            raise _bad_arguments(f"`args` passes no output: there are {', '.join(self._outputs)}")
        case, geometry, views = case_data.case, case_data.geometry, self._views
        scope: dict[str, Any] = {**self._constants, **case.attrs, **geometry.dims, **random}
        shapes = views.shapes(self.tensors, case.shape, geometry)
        for name in self.buffers:
            shapes[name] = _sizes(self._kernel.buffers[name].shape, scope) or ()
        layouts: dict[str, MemoryLayout] = {}
        for position, (name, shape) in enumerate(shapes.items()):
            dtype = self._dtypes[name]
            if source := self._aliases.get(name):
                layout = layouts[source]
                if dtype is not self._dtypes[source] or math.prod(shape) != math.prod(layout.shape):
                    raise _bad_arguments(
                        f"`inplace` needs {name} and {source} to match in size and dtype"
                    )
            else:
                layout = layouts[name] = views.layout(
                    case, conditions.turn, position, name, shape, dtype.size, given
                )
            scope[name] = views.facts(case, name, dtype.size, shape, layout)
        steps = [self._evaluate(self._direction, scope, case_data.largest)]
        if self._has_setup:
            named = {name for each in self._arguments["setup"] for name in each.names}
            threads = max((math.prod(shapes[name]) for name in named & shapes.keys()), default=1)
            steps.append(self._evaluate("setup", scope, threads))
        return Outline(layouts, steps, geometry.shapes)

    def placed(self, arenas: Arenas, outline: Outline, conditions: LaunchConditions) -> LaunchPlan:
        side, overread = conditions.guard_side, self._kernel.memory.overread
        guarded: dict[str, GuardedTensor] = {}
        regions: dict[str, Region] = {}
        spans, parts = [], []
        for name, layout in outline.layouts.items():
            each = place(arenas, name, self._dtypes[name], layout, side, self._align, overread)
            guarded[name], regions[name] = each, Region(each.image, each.start, each.address)
            spans.append(each.span)
            parts += each.parts
        distinct = list(guarded.values())
        for name, source in self._aliases.items():
            guarded[name], regions[name] = guarded[source], regions[source]
        calls, memory = [], (side, parts, overread, conditions.poison)
        for step, values, launch in outline.steps:
            args = [regions[each] if isinstance(each, str) else each for each in values]
            calls.append(
                NativeCall(step, args, *launch, outline.shapes, *memory, self._nesting[step])
            )
        return LaunchPlan(calls[0], guarded, distinct, spans, calls[1] if calls[1:] else None)

    def _evaluate(self, step: Step, scope: dict[str, Any], threads: int) -> EvaluatedStep:
        args: list[str | Number | None] = []
        for expression in self._arguments[step]:
            value = expression(scope)
            if isinstance(value, TensorFacts):
                args.append(value.name)
            else:
                args.append(None if value is None else as_number(expression, value))
        launch = self._kernel.launch(step) or self._kernel.forward
        grid, block = _sizes(launch.grid, scope), _sizes(launch.block, scope)
        shared = int(parse(launch.shared_memory)(scope)) if launch.shared_memory else 0
        return EvaluatedStep(step, args, (grid, block, shared, threads))


def _sizes(texts: Sequence[str] | None, scope: dict[str, Any]) -> Sizes | None:
    return tuple(int(parse(text)(scope)) for text in texts) if texts else None


def _bad_arguments(message: str) -> Failed:
    return Failed(Failure("launch", "arguments", message), "error")
