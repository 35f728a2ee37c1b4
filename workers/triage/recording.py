"""Writes down how a case would be launched, as plain data, without launching it."""

from collections.abc import Sequence
from typing import Any, NoReturn

from workers.backends.base import ArrayProgram, NativeCall, NativeProgram, Number, Region
from workers.launch.arena import GuardedTensor
from workers.launch.arrays import ArrayCaller
from workers.launch.caller import LaunchConditions, LaunchRequest, Tensors
from workers.launch.native import LaunchPlan, NativeCaller
from workers.model.case import Direction
from workers.model.dtypes import Array
from workers.model.watchdog import Watchdog
from workers.oracle.case_data import CaseData
from workers.runner.runner import Runner

JsonObject = dict[str, Any]


class _Recorded(BaseException):
    """Ends a launch before the kernel runs. No caller takes it for the kernel's error."""

    def __init__(self, arguments: Sequence[Any], **facts: Any) -> None:
        self.arguments, self.facts = arguments, facts


class _NativeRecorder(NativeProgram):
    def __init__(self, real: NativeProgram) -> None:
        self._real, self.alignment, self.copies = real, real.alignment, real.copies

    def launch(self, call: NativeCall) -> NoReturn:
        raise _Recorded(call.args, **self._real.launch_facts(call))


class _ArrayRecorder(ArrayProgram):
    def __init__(self, real: ArrayProgram) -> None:
        self._real = real

    def to_device(self, array: Array) -> Array:
        return array

    def to_host(self, array: Any) -> NoReturn:
        raise AssertionError("nothing is launched, so nothing comes back")

    def call(self, direction: Direction, arrays: Sequence[Any], keywords: JsonObject) -> NoReturn:
        raise _Recorded(arrays, **self._real.launch_facts(direction, keywords))

    def differentiate(
        self,
        inputs: Sequence[Any],
        upstream: Sequence[Any | None],
        wanted: Sequence[int],
        keywords: JsonObject,
    ) -> NoReturn:
        facts = self._real.launch_facts("forward", keywords)
        raise _Recorded([*inputs, *upstream], **facts, wanted=wanted, inputs=len(inputs))


class _RecordingNativeCaller(NativeCaller):
    guarded: list[GuardedTensor]

    def _filled(self, *arguments: Any, **keywords: Any) -> LaunchPlan:
        plan = super()._filled(*arguments, **keywords)
        self.guarded = list(plan.distinct)
        return plan


class _RecordingArrayCaller(ArrayCaller):
    guarded: list[GuardedTensor]

    def _guard(self, *arguments: Any, **keywords: Any) -> dict[str, GuardedTensor]:
        guarded = super()._guard(*arguments, **keywords)
        self.guarded = list(guarded.values())
        return guarded


def record_launch(
    runner: Runner, case_data: CaseData, given: Tensors, conditions: LaunchConditions
) -> JsonObject:
    """The keys are those that `repro_script.py` reads. Raises `CaseEnded`."""
    context = (runner.kernel, runner.variant, runner.op)
    caller: _RecordingNativeCaller | _RecordingArrayCaller
    if isinstance(runner.program, NativeProgram):
        caller = _RecordingNativeCaller(*context, _NativeRecorder(runner.program), Watchdog())
    else:
        caller = _RecordingArrayCaller(*context, _ArrayRecorder(runner.program), Watchdog())
    try:
        caller.launch(
            LaunchRequest(case_data, conditions, case_data.case.direction, given, case_data.random)
        )
    except _Recorded as recorded:
        names = {each.address: each.name for each in caller.guarded}
        return {
            "spot": conditions.guard_side,
            "tensors": {each.name: _placement(each, given) for each in caller.guarded},
            "arguments": [_argument(value, names) for value in recorded.arguments],
            **recorded.facts,
        }
    raise AssertionError("a recorder ends every launch")


def _placement(guarded: GuardedTensor, given: Tensors) -> JsonObject:
    lowest, span = guarded.span.address, guarded.span.nbytes
    before = lowest - (guarded.address - guarded.start)
    placement = {
        "dtype": guarded.dtype.name,
        "shape": guarded.bits.shape,
        "strides": guarded.bits.strides,
        "start": guarded.start,
        "bytes": guarded.image.size,
        "canary": int(guarded.image[0 if before else -1]) if guarded.image.size > span else 0,
    }
    if guarded.name not in given:
        placement["fill"] = int(guarded.bits.flat[0]) & 0xFF if guarded.bits.size else 0
    return placement


def _argument(value: Any, names: dict[int, str]) -> Any:
    """A tensor's name, a C type with its number, or a plain value."""
    if isinstance(value, Region):
        return {"tensor": names[value.address]}
    if isinstance(value, Number):
        return {"type": value.ctype, "value": value.value}
    if hasattr(value, "ctypes"):
        return {"tensor": names[value.ctypes.data]}
    return value
