"""Running candidate cases within a budget, and keeping the last that fails in the same way."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress

from msgspec import msgpack

from workers.backends import find_backend
from workers.cases import Case
from workers.dtypes import DTYPES
from workers.expressions import ExpressionError
from workers.kernel import MemoryContract, Numerics
from workers.process.messages import TryCase
from workers.process.session import SupervisedRunner
from workers.results import Failure, Result
from workers.scope import supports

HANG_SECONDS = {"native": 0.15, "array": 0.5}
"""While a hang is looked into, a tiny launch that takes this long counts as one."""
HANG_OPERATIONS = 200_000
"""For each so many operations, a launch gets as long again."""


class OutOfTime(Exception):
    """Ends a stage of the diagnosis. What it has found so far stands."""


class TrialRunner:
    best: Case
    failure: Failure
    """That of `best`."""

    def __init__(self, session: SupervisedRunner, seconds: float, hangs: bool) -> None:
        self.session, self.matrix = session, session.matrix
        self.kernel, self.op = session.kernel, session.matrix.op
        self._seconds = seconds
        self._end = self._stage_end = 0.0
        self._kind: Hashable = None
        self._rejected: set[int] = set()
        self._hangs = hangs
        for name in session.variant.dtypes.values():
            _ = DTYPES[name].numpy  # Some take an import, which is no part of the budget.

    def start(self, case: Case) -> bool:
        """Whether it fails. If so, that is the way in which all later cases must fail."""
        result = self._attempt(TryCase(case))
        if result.failure is None or result.failure.check == "build":
            return False
        self.best, self.failure, self._kind = case, result.failure, _kind(result)
        self._hangs = result.status == "timeout"
        self._end = time.monotonic() + self._seconds  # A hang may have taken longer than that.
        return True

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
        return self._attempt(TryCase(case, numerics, memory))

    def fails_alike(self, result: Result) -> bool:
        return _kind(result) == self._kind

    def supports(self, case: Case) -> bool:
        try:
            return supports(self.kernel, self.matrix.variant, self.op, case)
        except ExpressionError:
            return False

    def _check_time(self) -> None:
        if time.monotonic() > self._stage_end:
            raise OutOfTime

    def _attempt(self, trial: TryCase) -> Result:
        if self._hangs:
            least = HANG_SECONDS[find_backend(self.kernel.backend).convention]
            seconds = least * (1 + self.matrix.work(trial.case) // HANG_OPERATIONS)
            trial = TryCase(trial.case, trial.numerics, trial.memory, seconds)
        result = self.session.attempt(trial)
        if result.status == "xfail":  # Only known elements are wrong, and we look for others.
            result.status, result.failure = "pass", None
        return result


def _kind(result: Result) -> Hashable:
    failure = result.failure
    return failure and (result.status, failure.check, failure.cause, failure.tensor)
