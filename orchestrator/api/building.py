"""`build`: one kernel as a callable, with inputs and expected outputs, for an outside tuner."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np
from msgspec.structs import replace

from orchestrator.api.checking import CheckFailed
from orchestrator.api.kernels import KernelSource, device_for, documented_errors, make_kernel
from orchestrator.errors import UsageError
from orchestrator.suite.mistakes import MistakeError
from orchestrator.suite.shapes import from_inputs
from workers.backends import emulators_of
from workers.model.case import Case, Scalar
from workers.model.dtypes import DTYPES, Array, round_to
from workers.model.job import CacheState, Settings
from workers.model.result import CaseEnded, Failed, Timing
from workers.model.watchdog import Watchdog
from workers.ops.op import Op
from workers.runner.runner import Runner
from workers.runner.timing import time_case

Outputs = Array | tuple[Array, ...]


class BuiltKernel:
    """A kernel loaded in this process. With several outputs, each `Outputs` is a tuple."""

    def __init__(self, runner: Runner, case: Case) -> None:
        self._runner, self._case = runner, case
        case_data = runner.case_data(case)
        self.inputs: tuple[Array, ...] = tuple(array.copy() for array in case_data.inputs.values())
        self.attrs: Mapping[str, Scalar] = case.attrs
        expected = case_data.expected.values()
        self.expected = _one_or_all([round_to(each.value, each.dtype) for each in expected])
        """The reference, rounded to the outputs' dtypes. Empty for a sampler."""
        self.allowed = _one_or_all([each.allowed for each in expected])
        """The error that each element may have."""
        self.build_dir = runner.program.build_dir

    @documented_errors()
    def __call__(self, *inputs: Any) -> Outputs:
        """Launches it once on these inputs, of any shape, and returns what it wrote."""
        op, variant = self._runner.op, self._runner.variant
        names = [tensor.name for tensor in op.parsed.inputs]
        if len(inputs) != len(names):
            raise TypeError(f"{op.name} takes {', '.join(names)}, but got {len(inputs)} arrays")
        arrays = {
            name: round_to(np.asarray(array), DTYPES[variant.dtypes[name]])
            for name, array in zip(names, inputs, strict=True)
        }
        case = replace(self._case, values={name: array.tobytes() for name, array in arrays.items()})
        shapes = {name: array.shape for name, array in arrays.items()}
        try:
            if list(shapes.values()) != [array.shape for array in self.inputs]:
                case = replace(case, shape=from_inputs(shapes, op))
            return _one_or_all(list(self._runner.launch(case).values()))
        except MistakeError as mistake:
            raise ValueError(str(mistake)) from None
        except CaseEnded as ended:
            raise _failure(ended) from None

    def check(self) -> None:
        """Raises `CheckFailed` unless it passes every check on `inputs`."""
        __tracebackhide__ = True
        with documented_errors():
            result = self._runner.run(self._case)
        if result.status != "pass":
            raise CheckFailed(result.failure.message if result.failure else str(result.reason), [])

    @documented_errors()
    def time(self, seconds: float = 1.0, cache: CacheState | None = None) -> Timing:
        """Seconds per launch on `inputs`, as `orchestrate bench` takes them, after a `check`."""
        if cache not in (None, *get_args(CacheState)):
            raise UsageError(f'`cache` is "warm" or "cold", not {cache!r}')
        self.check()
        try:
            return time_case(self._runner, self._case, seconds, 0.0, Watchdog(), cache)
        except CaseEnded as ended:
            raise _failure(ended) from None


@documented_errors()
def build(
    kernel: KernelSource,
    op: str | Op,
    *,
    shape: Any,
    dtype: Any = None,
    inputs: Any = "normal",
    seed: int = 0,
    device: str | None = None,
    **keys: Any,
) -> BuiltKernel:
    """Builds a function or a source file for one case. Raises `CheckFailed` if it does not build.

    `keys` are those of a suite's [[kernel]] table, such as `defines` and `attrs`.
    """
    dtypes = None if dtype is None else [dtype]
    one = {"shapes": [shape], "dtypes": dtypes, "inputs": [inputs], "directions": ["forward"]}
    described = make_kernel(kernel, op, {"layouts": ["contiguous"], **keys, **one})
    if len(described.variants) > 1:
        raise UsageError("`build` makes one build: give it one mode")
    chosen = device_for(described, device).emulating(next(iter(emulators_of(described)), None))
    try:
        runner = Runner(described, described.variants[0], chosen, Settings(seed))
        return BuiltKernel(runner, runner.matrix[0])
    except CaseEnded as ended:
        raise _failure(ended) from None


def _failure(ended: CaseEnded) -> CheckFailed:
    output = ended.failure.output if isinstance(ended, Failed) else ""
    return CheckFailed(f"{ended}\n{output}".strip(), [])


def _one_or_all(arrays: Sequence[Array]) -> Outputs:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)
