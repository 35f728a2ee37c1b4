"""Launches a kernel that takes pointers and numbers, on guarded and poisoned memory."""

from collections.abc import Hashable

from workers.backends.base import NativeProgram, Timer
from workers.calls.caller import Caller, Tensors, Trial, check_unchanged
from workers.calls.staging import Stage, Stager
from workers.cases import Direction, Variant
from workers.judging.problem import Problem
from workers.kernel import Kernel
from workers.ops.op import Op
from workers.ops.signature import Geometry
from workers.watch import Watch

AROUND_OUTPUTS = 0xA5
"""Not what lies around the inputs, or copying past the end of both would go unseen."""


class NativeCaller(Caller):
    usual_seconds = 5.0
    is_native = True

    def __init__(
        self, kernel: Kernel, variant: Variant, op: Op, program: NativeProgram, watch: Watch
    ) -> None:
        super().__init__(kernel, watch)
        self._program = program
        directions: list[Direction] = ["forward", "backward"] if kernel.backward else ["forward"]
        self._stagers = {d: Stager(kernel, variant, op, d, program.alignment) for d in directions}
        self._geometry: Geometry | None = None
        self._stages: dict[Hashable, Stage] = {}
        """Those of that geometry, since consecutive cases mostly differ in their values alone."""

    def saved_for_backward(self) -> set[str]:
        forward, backward = self._stagers["forward"], self._stagers["backward"]
        return {*forward.written, *forward.buffers} & {*backward.tensors, *backward.buffers}

    def launch(
        self,
        problem: Problem,
        trial: Trial,
        direction: Direction,
        given: Tensors,
        random: dict[str, int],
    ) -> Tensors:
        stager = self._stagers[direction]
        stage = self._filled(problem, trial, direction, given, random)
        self.begin(problem, stage.placed)
        try:
            self._program.launch(stage.call)
        finally:
            self.end()
        shapes, laid = problem.geometry.own_shapes, stage.laid
        produced = {name: laid[name].read().reshape(shapes[name]) for name in stager.written}
        if direction != problem.case.direction:
            produced |= {name: laid[name].read() for name in stager.buffers}
        for each in stage.distinct:
            if each.name in given and each.name not in stager.writable:
                check_unchanged(each, given[each.name], each.bits)
            each.check_canaries()
        return produced

    def timer(self, problem: Problem, given: Tensors) -> Timer:
        trial, direction = Trial("padded", 0, 0), problem.case.direction
        return self._program.timer(
            self._filled(problem, trial, direction, given, problem.random).call
        )

    def _filled(
        self,
        problem: Problem,
        trial: Trial,
        direction: Direction,
        given: Tensors,
        random: dict[str, int],
    ) -> Stage:
        stager, layout = self._stagers[direction], problem.case.layout
        if self._program.copies:  # Without canaries, an overrun would reach the device's heap.
            trial = trial._replace(spot="padded")
        if problem.geometry is not self._geometry or random or layout == "broadcast":
            self._geometry, self._stages = problem.geometry, {}
        key = (direction, layout, trial.spot, trial.turn)
        stage = self._stages.get(key)
        if stage is None:
            stage = self._stages[key] = stager.stage(self.arenas, problem, trial, given, random)
        for laid in stage.distinct:
            data = given.get(laid.name)
            laid.surround(AROUND_OUTPUTS if data is None else trial.around)
            if data is None and trial.prefill:
                data = trial.prefill.get(laid.name)
            if data is None:
                laid.fill(0 if laid.name in stager.zeroed else trial.poison)
            else:
                laid.write(data)
        return stage
