"""Launches a kernel that takes pointers and numbers, on guarded and poisoned memory.

Placing the tensors and evaluating `args` do not depend on the values, so they are done once,
as a `LaunchPlan`, for consecutive cases of one shape. Plans share the arenas and overlap in them,
so each launch rewrites every canary, input and output.

Outputs are poisoned, never left as they were: the previous launch's right answer would hide an
element that this one skips. `runner/case_run.py` chooses the bytes: NaN spreads through arithmetic,
and a large number of either sign survives a maximum or minimum that drops NaN.
"""

import math
from collections.abc import Hashable, Sequence
from itertools import cycle
from typing import Any, NamedTuple

from workers.backends.arguments import argument_expressions, argument_nesting, as_number
from workers.backends.base import (
    Argument,
    DeviceTimer,
    Launches,
    NativeCall,
    NativeProgram,
    Region,
    TimedCall,
    Timer,
)
from workers.cases.views import TensorViews
from workers.launch.arena import Arenas, GuardedTensor, place
from workers.launch.caller import Caller, Judge, LaunchRequest, Tensors, check_unchanged
from workers.launch.stopwatch import Stopwatch
from workers.model.case import Direction, Variant
from workers.model.dtypes import DTYPES
from workers.model.expressions import TensorFacts, parse
from workers.model.kernel import Kernel, Step
from workers.model.result import Failed, Failure
from workers.model.watchdog import TensorSpan, Watchdog
from workers.ops.op import Op
from workers.ops.signature import Geometry, Sizes
from workers.oracle.case_data import CaseData

AROUND_OUTPUTS = 0xA5
"""The outputs' canary. It differs from the inputs', or copying past both ends would go unseen."""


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

    def plan(self, arenas: Arenas, request: LaunchRequest) -> LaunchPlan:
        case_data, conditions, _, given, random = request
        if not self.written:
            raise _bad_arguments(f"`args` passes no output: there are {', '.join(self._outputs)}")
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
                    raise _bad_arguments(
                        f"`inplace` needs {name} and {source} to match in size and dtype"
                    )
                guarded[name], regions[name] = guarded[source], regions[source]
            else:
                layout = self._views.layout(
                    case, conditions.turn, position, name, shape, dtype.size, given
                )
                guarded[name] = each = place(
                    arenas, name, dtype, layout, conditions.guard_side, self._align, overread
                )
                regions[name] = Region(each.image, each.start, each.address)
            scope[name] = self._views.facts(case, name, dtype.size, shape, guarded[name].layout)
        distinct = [each for name, each in guarded.items() if name not in self._aliases]
        spans = [each.span for each in distinct]
        parts = [part for each in distinct for part in each.parts]
        memory: dict[str, Any] = {
            "guard_side": conditions.guard_side,
            "tensors": parts,
            "overread": overread,
            "poison": conditions.poison,
        }
        call, setup = self._call(self._direction, case_data, scope, regions), None
        if self._has_setup:
            named = {name for each in self._arguments["setup"] for name in each.names}
            threads = max((math.prod(shapes[name]) for name in named & shapes.keys()), default=1)
            setup = self._call("setup", case_data, scope, regions)._replace(
                threads=threads, **memory
            )
        return LaunchPlan(call._replace(**memory), guarded, distinct, spans, setup)

    def _call(
        self, step: Step, case_data: CaseData, scope: dict[str, Any], regions: dict[str, Region]
    ) -> NativeCall:
        args: list[Argument] = []
        for expression in self._arguments[step]:
            value = expression(scope)
            if isinstance(value, TensorFacts):
                args.append(regions[value.name])
            else:
                args.append(None if value is None else as_number(expression, value))
        launch = self._kernel.launch(step) or self._kernel.forward
        grid, block = _sizes(launch.grid, scope), _sizes(launch.block, scope)
        shared = int(parse(launch.shared_memory)(scope)) if launch.shared_memory else 0
        sizes = case_data.largest, case_data.geometry.shapes
        return NativeCall(step, args, grid, block, shared, *sizes, nesting=self._nesting[step])


def _sizes(texts: Sequence[str] | None, scope: dict[str, Any]) -> Sizes | None:
    return tuple(int(parse(text)(scope)) for text in texts) if texts else None


def _bad_arguments(message: str) -> Failed:
    return Failed(Failure("launch", "arguments", message), "error")


class NativeCaller(Caller):
    usual_seconds = 5.0
    is_native = True

    def __init__(
        self, kernel: Kernel, variant: Variant, op: Op, program: NativeProgram, watchdog: Watchdog
    ) -> None:
        super().__init__(kernel, watchdog)
        self._program = program
        self.arenas, self.slowdown = Arenas(program.map_memory), program.slowdown
        directions: list[Direction] = ["forward", "backward"] if kernel.backward else ["forward"]
        self._planners = {
            d: LaunchPlanner(kernel, variant, op, d, program.alignment) for d in directions
        }
        self._geometry: Geometry | None = None
        self._plans: dict[Hashable, LaunchPlan] = {}
        """The plans for `_geometry`, which stands for one shape with its attrs."""

    def saved_for_backward(self) -> set[str]:
        forward, backward = self._planners["forward"], self._planners["backward"]
        return {*forward.written, *forward.buffers} & {*backward.tensors, *backward.buffers}

    def launch(self, request: LaunchRequest) -> Tensors:
        case_data, _, direction, given, _ = request
        planner, plan = self._planners[direction], self._set_up(request)
        self._begin(case_data, plan.spans)
        try:
            self._program.launch(plan.call)
        finally:
            self._end()
        if (count := self._program.count_launches(plan.call)) is not None:
            self.launches = Launches(is_seen=True, begun=count, count=count, used=count > 0)
        shapes, guarded = case_data.geometry.own_shapes, plan.guarded
        produced = {name: guarded[name].read().reshape(shapes[name]) for name in planner.written}
        if direction != case_data.case.direction:
            produced |= {name: guarded[name].read() for name in planner.buffers}
        for each in plan.distinct:
            if each.name in given and each.name not in planner.writable:
                check_unchanged(each, given[each.name], each.bits)
            each.check_canaries()
        return produced

    def timer(self, requests: Sequence[LaunchRequest], judge: Judge, stopwatch: Stopwatch) -> Timer:
        """The inputs change between batches, and the last launch of each batch is judged."""
        if not self._program.times_in_place:
            timer = self._program.timer(self._set_up(requests[0]).call)
            return lambda launches: stopwatch.measure(timer, launches)
        planner, turns = self._planners[requests[0].direction], cycle(enumerate(requests))
        shapes = requests[0].case_data.geometry.own_shapes
        is_repeatable = not (planner.writable or planner.zeroed or self.kernel.setup)
        # Draws with equal arguments share a timer, and so their addresses on a device.
        calls: dict[Hashable, TimedCall] = {}

        def batch(launches: int) -> float:
            position, request = next(turns)
            plan = self._set_up(request)
            key = tuple(arg.address if isinstance(arg, Region) else arg for arg in plan.call.args)
            if key not in calls:
                calls[key] = self._program.timed_call(plan.call)
            timer, upload, download = calls[key]
            upload()
            seconds = stopwatch.measure(timer, launches)
            if is_repeatable or not (isinstance(timer, DeviceTimer) and timer.launched_more):
                download()
                outputs = {n: plan.guarded[n].read().reshape(shapes[n]) for n in planner.written}
                judge(position, outputs)
            return seconds

        return batch if is_repeatable else lambda launches: sum(batch(1) for _ in range(launches))

    def _set_up(self, request: LaunchRequest) -> LaunchPlan:
        """Fills the tensors, and runs the kernel's `setup` on them if it has one."""
        plan = self._filled(request)
        if plan.setup is None:
            return plan
        with self._in_setup(request.case_data, plan.spans):
            self._program.launch(plan.setup)
            for each in plan.distinct:
                if each.layout.strides is None:  # The check wipes a strided tensor.
                    each.check_canaries()
        return plan

    def _filled(self, request: LaunchRequest) -> LaunchPlan:
        """Finds or makes the plan, and writes canaries, inputs and poison into its tensors."""
        case_data, conditions, direction, given, random = request
        planner, layout = self._planners[direction], case_data.case.layout
        if self._program.copies:  # Without canaries, an overrun would reach the device's heap.
            conditions = conditions._replace(guard_side="padded")
            request = request._replace(conditions=conditions)
        # A seed is among the arguments, and broadcast strides depend on the values.
        if case_data.geometry is not self._geometry or random or layout == "broadcast":
            self._geometry, self._plans = case_data.geometry, {}
        key = (direction, layout, conditions.guard_side, conditions.turn, conditions.poison)
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans[key] = planner.plan(self.arenas, request)
        for guarded in plan.distinct:
            data = given.get(guarded.name)
            guarded.surround(AROUND_OUTPUTS if data is None else conditions.around)
            if data is None and conditions.prefill:
                data = conditions.prefill.get(guarded.name)
            if data is None:
                guarded.fill(0 if guarded.name in planner.zeroed else conditions.poison)
            else:
                guarded.write(data)
        return plan
