"""Launches a kernel that takes pointers and numbers, on guarded and poisoned memory."""

from collections.abc import Hashable

from workers.backends.base import NativeProgram, Timer
from workers.calls.caller import Caller, LaunchConditions, Tensors, check_unchanged
from workers.calls.staging import LaunchPlan, LaunchPlanner
from workers.cases import Direction, Variant
from workers.judging.problem import CaseData
from workers.kernel import Kernel
from workers.ops.op import Op
from workers.ops.signature import Geometry
from workers.watch import Watchdog

AROUND_OUTPUTS = 0xA5
"""Not what lies around the inputs, or copying past the end of both would go unseen."""


class NativeCaller(Caller):
    usual_seconds = 5.0
    is_native = True

    def __init__(
        self, kernel: Kernel, variant: Variant, op: Op, program: NativeProgram, watch: Watchdog
    ) -> None:
        super().__init__(kernel, watch)
        self._program = program
        directions: list[Direction] = ["forward", "backward"] if kernel.backward else ["forward"]
        self._planners = {
            d: LaunchPlanner(kernel, variant, op, d, program.alignment) for d in directions
        }
        self._geometry: Geometry | None = None
        self._plans: dict[Hashable, LaunchPlan] = {}
        """Those of that geometry, since consecutive cases mostly differ in their values alone."""

    def saved_for_backward(self) -> set[str]:
        forward, backward = self._planners["forward"], self._planners["backward"]
        return {*forward.written, *forward.buffers} & {*backward.tensors, *backward.buffers}

    def launch(
        self,
        case_data: CaseData,
        conditions: LaunchConditions,
        direction: Direction,
        given: Tensors,
        random: dict[str, int],
    ) -> Tensors:
        planner = self._planners[direction]
        plan = self._filled(case_data, conditions, direction, given, random)
        self.begin(case_data, plan.placed)
        try:
            self._program.launch(plan.call)
        finally:
            self.end()
        shapes, guarded = case_data.geometry.own_shapes, plan.guarded
        produced = {name: guarded[name].read().reshape(shapes[name]) for name in planner.written}
        if direction != case_data.case.direction:
            produced |= {name: guarded[name].read() for name in planner.buffers}
        for each in plan.distinct:
            if each.name in given and each.name not in planner.writable:
                check_unchanged(each, given[each.name], each.bits)
            each.check_canaries()
        return produced

    def timer(self, case_data: CaseData, given: Tensors) -> Timer:
        conditions, direction = LaunchConditions("padded", 0, 0), case_data.case.direction
        return self._program.timer(
            self._filled(case_data, conditions, direction, given, case_data.random).call
        )

    def _filled(
        self,
        case_data: CaseData,
        conditions: LaunchConditions,
        direction: Direction,
        given: Tensors,
        random: dict[str, int],
    ) -> LaunchPlan:
        planner, layout = self._planners[direction], case_data.case.layout
        if self._program.copies:  # Without canaries, an overrun would reach the device's heap.
            conditions = conditions._replace(guard_side="padded")
        if case_data.geometry is not self._geometry or random or layout == "broadcast":
            self._geometry, self._plans = case_data.geometry, {}
        key = (direction, layout, conditions.guard_side, conditions.turn)
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans[key] = planner.plan(
                self.arenas, case_data, conditions, given, random
            )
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
