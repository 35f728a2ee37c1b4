"""Writes down how a case would be launched, as plain data, without launching it."""

from collections.abc import Sequence
from typing import Any, NoReturn

from workers.backends.base import ArrayProgram, NativeCall, NativeProgram, Number, Region
from workers.backends.device.program import DeviceProgram
from workers.calls.arena import Laid
from workers.calls.arrays import ArrayCaller
from workers.calls.caller import Tensors, Trial
from workers.calls.native import NativeCaller
from workers.calls.staging import Stage
from workers.cases import Direction
from workers.dtypes import Array
from workers.judging.problem import Problem
from workers.judging.runner import Runner
from workers.watch import Watch

Record = dict[str, Any]


class _Recorded(BaseException):
    """Ends a launch before the kernel runs. No caller takes it for the kernel's error."""

    def __init__(self, arguments: Sequence[Any], **facts: Any) -> None:
        self.arguments, self.facts = arguments, facts


class _NativeRecorder(NativeProgram):
    def __init__(self, real: NativeProgram) -> None:
        self._real, self.alignment, self.copies = real, real.alignment, real.copies

    def launch(self, call: NativeCall) -> NoReturn:
        if isinstance(self._real, DeviceProgram):
            extent = self._real.extent(call)
            sizes = {"grid": extent.grid, "block": extent.block, "shared": extent.shared_memory}
            raise _Recorded(call.args, **sizes)
        raise _Recorded(call.args)


class _ArrayRecorder(ArrayProgram):
    def to_device(self, array: Array) -> Array:
        return array

    def to_host(self, array: Any) -> NoReturn:
        raise AssertionError("nothing is launched, so nothing comes back")

    def call(self, direction: Direction, arrays: Sequence[Any], keywords: Record) -> NoReturn:
        raise _Recorded(arrays, keywords=keywords)

    def differentiate(
        self,
        inputs: Sequence[Any],
        upstream: Sequence[Any | None],
        wanted: Sequence[int],
        keywords: Record,
    ) -> NoReturn:
        raise _Recorded([*inputs, *upstream], keywords=keywords, wanted=wanted, inputs=len(inputs))


class _NativeCaller(NativeCaller):
    laid: list[Laid]

    def _filled(self, *arguments: Any, **keywords: Any) -> Stage:
        stage = super()._filled(*arguments, **keywords)
        self.laid = list(stage.distinct)
        return stage


class _ArrayCaller(ArrayCaller):
    laid: list[Laid]

    def _lay(self, *arguments: Any, **keywords: Any) -> dict[str, Laid]:
        laid = super()._lay(*arguments, **keywords)
        self.laid = list(laid.values())
        return laid


def record_launch(runner: Runner, problem: Problem, given: Tensors, trial: Trial) -> Record:
    """The keys are those that `scripts/repro.py` reads. Raises `CaseEnded`."""
    context = (runner.kernel, runner.variant, runner.op)
    caller: _NativeCaller | _ArrayCaller
    if isinstance(runner.program, NativeProgram):
        caller = _NativeCaller(*context, _NativeRecorder(runner.program), Watch())
    else:
        caller = _ArrayCaller(*context, _ArrayRecorder(), Watch())
    try:
        caller.launch(problem, trial, problem.case.direction, given, problem.random)
    except _Recorded as recorded:
        names = {each.address: each.name for each in caller.laid}
        return {
            "spot": trial.spot,
            "tensors": {each.name: _placement(each, given) for each in caller.laid},
            "arguments": [_argument(value, names) for value in recorded.arguments],
            **recorded.facts,
        }
    raise AssertionError("a recorder ends every launch")


def _placement(laid: Laid, given: Tensors) -> Record:
    lowest, span = laid.placed.address, laid.placed.nbytes
    before = lowest - (laid.address - laid.start)
    placement = {
        "dtype": laid.dtype.name,
        "shape": laid.bits.shape,
        "strides": laid.bits.strides,
        "start": laid.start,
        "bytes": laid.image.size,
        "canary": int(laid.image[0 if before else -1]) if laid.image.size > span else 0,
    }
    if laid.name not in given:
        placement["fill"] = int(laid.bits.flat[0]) & 0xFF if laid.bits.size else 0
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
