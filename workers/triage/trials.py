"""Runs candidate cases within a time budget, and gives their inputs as editable arrays."""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy

import numpy as np
from msgspec import msgpack
from msgspec.structs import replace

from workers.backends import find_backend
from workers.cases.inputs import narrowed
from workers.cases.matrix import Matrix
from workers.cases.scope import supports
from workers.model.case import Case
from workers.model.dtypes import DTYPES, Array, Dtype
from workers.model.expressions import ExpressionError
from workers.model.kernel import MemoryContract, Numerics
from workers.model.result import Failure, Observed, Result, Verdict
from workers.ops.functions.op import FunctionOp
from workers.ops.op import Domain
from workers.sandbox.messages import TryCase
from workers.sandbox.supervised_runner import SupervisedRunner

HANG_SECONDS = {"native": 0.15, "array": 0.5}
"""While a hang is looked into, a tiny launch that takes this long counts as one."""
HANG_OPERATIONS = 200_000
"""A launch gets `HANG_SECONDS` again for each so many operations."""
SECONDS_WITH_TOOLS = 30.0
"""For a diagnosis in which each trial starts a checking tool."""

MAX_ELEMENTS = 2**20
"""Inputs with more than this are never sent between processes."""

Tensors = dict[str, Array]


class OutOfTime(Exception):
    """Ends a stage of the diagnosis. What it has found so far stands."""


class TrialRunner:
    """Runs candidates, and keeps in `best` the last that fails in the same way as the first."""

    best: Case
    failure: Failure
    """The failure of `best`."""

    def __init__(self, runner: SupervisedRunner, seconds: float, hangs: bool) -> None:
        self.runner, self.matrix = runner, runner.matrix
        self.kernel, self.op = runner.kernel, runner.matrix.op
        self._seconds = seconds
        self._end = self._stage_end = 0.0
        self._kind: Hashable = None
        self._rejected: set[int] = set()
        self._hangs = hangs
        self._with_tools = False
        self.place: str | None = None
        """If set, only a crash at this line fails alike."""
        self.recount: Callable[[Case], Observed | None] = lambda case: None
        """What a case counts as if it fails alike, but by another fault."""
        self.is_unmixed: Callable[[Case], bool] = lambda case: True
        """Whether no other fault has a part in a case's failure."""
        for name in runner.variant.dtypes.values():
            _ = DTYPES[name].numpy  # Some take an import, which is no part of the budget.
        if isinstance(self.op, FunctionOp) and self.op.spec.derived:
            _ = self.op.loaded.reference  # So does the measuring of new shapes.

    def start(self, case: Case) -> bool:
        """Runs the case. If it fails, later candidates must fail in the same way to count."""
        result = self._attempt(TryCase(case))
        if result.held and self.runner.tools and not self._with_tools:
            self._with_tools = True  # They take seconds, so only if nothing else shows the fault.
            result = self._attempt(TryCase(case))
        if result.failure is None or result.failure.check == "build":
            return False
        self.best, self.failure, self._kind = case, result.failure, _kind(result)
        self._hangs = result.status == "timeout"
        if self._with_tools:
            self._seconds = max(self._seconds, SECONDS_WITH_TOOLS)
        self._end = time.monotonic() + self._seconds  # A hang may have taken longer than that.
        return True

    def again(self) -> "TrialRunner":
        """A copy that has all of its time left."""
        other = copy(self)
        other._rejected, other._end = set(), time.monotonic() + self._seconds
        return other

    @contextmanager
    def share(self, part: float) -> Iterator[None]:
        """A stage that may take this part of the time that is left."""
        now = time.monotonic()
        self._stage_end = now + part * (self._end - now)
        with suppress(OutOfTime):
            yield

    def improve(self, case: Case) -> bool:
        """Makes a simpler case the best, if the kernel supports it and it fails alike."""
        self._check_time()
        key = hash(msgpack.encode(case))
        if case == self.best or key in self._rejected or not self.supports(case):
            return False
        result = self.run(case)
        if not self.fails_alike(result):
            self._rejected.add(key)
            return False
        assert result.failure
        self.best, self.failure = case, result.failure
        return True

    def run(
        self, case: Case, numerics: Numerics | None = None, memory: MemoryContract | None = None
    ) -> Result:
        """Raises `OutOfTime`."""
        self._check_time()
        result = self._attempt(TryCase(case, numerics, memory))
        if numerics is None and self.fails_alike(result) and (other := self.recount(case)):
            return Verdict(other).result(case, result.index, result.id)
        return result

    def observe(self, case: Case) -> Result:
        """The case's result, whichever fault is behind it. Raises `OutOfTime`."""
        self._check_time()
        return self._attempt(TryCase(case))

    def fails_alike(self, result: Result) -> bool:
        place = result.failure and result.failure.place
        return _kind(result) == self._kind and self.place in (None, place)

    def supports(self, case: Case) -> bool:
        try:
            return supports(self.kernel, self.matrix.variant, self.op, case)
        except ExpressionError:
            return False

    def tensors_of(self, case: Case) -> Tensors | None:
        """The case's inputs. None if they are too large, or cannot be generated."""
        if sum(map(math.prod, own_shapes(self.matrix, case).values())) > MAX_ELEMENTS:
            return None
        values = case.values or self.runner.inputs(case)
        return as_tensors(self.matrix, case, values) if values else None

    def is_free(self, name: str) -> bool:
        """Whether each of an input's elements may be chosen alone, unlike indices and offsets."""
        return self.op.domains.get(name, Domain()).make is None

    def can_crop(self, name: str) -> bool:
        """Whether a slice of an input suits a smaller shape, which a slice of offsets does not."""
        return self.op.parsed.form == "elementwise" or self.is_free(name)

    def allowed_values(self, case: Case, name: str, current: Array) -> Domain:
        dtype = dtype_of(self.matrix, name)
        domain = narrowed(self.op.domains.get(name, Domain()), name, self.kernel.numerics, dtype)
        low, high = domain.low, domain.high
        if dtype.kind != "float":
            limits = np.iinfo(dtype.numpy) if dtype.kind == "int" else None
            low, high = (
                max(low, limits.min if limits else 0),
                min(high, limits.max if limits else 1),
            )
        if not isinstance(case.inputs, str) and name in case.inputs and current.size:
            # The suite chose this distribution, and may promise nothing outside it.
            wide = current.astype(np.float64)
            low, high = max(low, np.fmin.reduce(wide, None)), min(high, np.fmax.reduce(wide, None))
        whole = domain.whole or dtype.kind != "float"
        return Domain(low, high, whole=whole, divisor=domain.divisor and dtype.kind != "float")

    def _check_time(self) -> None:
        if time.monotonic() > self._stage_end:
            raise OutOfTime

    def _attempt(self, trial: TryCase) -> Result:
        if self._hangs:
            least = HANG_SECONDS[find_backend(self.kernel.backend).convention]
            seconds = least * (1 + self.matrix.work(trial.case) // HANG_OPERATIONS)
            trial = TryCase(trial.case, trial.numerics, trial.memory, seconds)
        result = self.runner.attempt(trial, self._with_tools)
        if result.expected:  # Only known elements are wrong, and the search is for others.
            return Verdict("pass").result(trial.case, result.index, result.id, result.seconds)
        return result


def _kind(result: Result) -> Hashable:
    failure = result.failure
    return failure and (result.status, failure.kind)


def own_shapes(matrix: Matrix, case: Case) -> dict[str, tuple[int, ...]]:
    shapes = matrix.op.geometry(case.shape, case.attrs).own_shapes
    return {name: shapes[name] for name in matrix.op.read_and_written(case.direction)[0]}


def dtype_of(matrix: Matrix, name: str) -> Dtype:
    return DTYPES[matrix.variant.dtypes[name]]


def as_tensors(matrix: Matrix, case: Case, values: Mapping[str, bytes]) -> Tensors:
    return {
        name: np.frombuffer(values[name], dtype_of(matrix, name).numpy).reshape(shape)
        for name, shape in own_shapes(matrix, case).items()
    }


def with_tensors(case: Case, tensors: Tensors) -> Case:
    return replace(case, values={name: array.tobytes() for name, array in tensors.items()})


def admits(domain: Domain, value: float) -> bool:
    if not domain.low <= value <= domain.high or (domain.divisor and value == 0):
        return False
    return not domain.whole or float(value).is_integer()
