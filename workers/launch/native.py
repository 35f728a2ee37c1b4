"""Launches a kernel that takes pointers and numbers, on guarded and poisoned memory.

Plans overlap in the arenas, so each launch rewrites every canary, input and output.

Outputs are poisoned, never left as they were: the previous launch's right answer would hide an
element that this one skips. `runner/case_run.py` chooses the bytes: NaN spreads through arithmetic,
and a large number of either sign survives a maximum or minimum that drops NaN.
"""

from collections.abc import Hashable, Sequence
from itertools import cycle

from workers.backends.base import (
    DeviceTimer,
    Launches,
    NativeProgram,
    Region,
    TimedCall,
    Timer,
)
from workers.launch.arena import Arenas
from workers.launch.caller import Caller, Judge, LaunchRequest, Tensors, check_unchanged
from workers.launch.plans import LaunchPlan, LaunchPlanner, Outline
from workers.launch.stopwatch import Stopwatch
from workers.model.case import Direction, Variant
from workers.model.kernel import Kernel
from workers.model.watchdog import Watchdog
from workers.ops.op import Op
from workers.ops.signature import Geometry

AROUND_OUTPUTS = 0xA5
"""The outputs' canary. It differs from the inputs', or copying past both ends would go unseen."""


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
        self._outlines: dict[Hashable, Outline] = {}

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
        # A seed is among the arguments, and broadcast strides depend on the values.
        if case_data.geometry is not self._geometry or random or layout == "broadcast":
            self._geometry, self._plans, self._outlines = case_data.geometry, {}, {}
        key = (direction, layout, conditions.guard_side, conditions.turn, conditions.poison)
        plan = self._plans.get(key)
        if plan is None:
            strides = direction, layout, 0 if layout == "contiguous" else conditions.turn
            if (outline := self._outlines.get(strides)) is None:
                outline = self._outlines[strides] = planner.outline(request)
            plan = self._plans[key] = planner.placed(self.arenas, outline, conditions)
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
