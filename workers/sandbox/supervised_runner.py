"""Runs one build's cases in a child, and gives each a result whatever the kernel does.

A crash may be the work of an earlier case, since a kernel can overrun its own heap and return. So
unless the child was new, or the same instruction has hit the same guard page in a new child before,
the case is run again alone before it is blamed.
"""

import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from workers.backends import find_backend
from workers.cases.matrix import Matrix
from workers.cases.scope import case_scope, why_left_out, xfail_rules
from workers.model.case import Case
from workers.model.device import Device
from workers.model.dtypes import DTYPES, Array
from workers.model.expressions import ExpressionError, Names
from workers.model.job import CacheState, Coverage, CoverageReport, LineState, Settings
from workers.model.kernel import Kernel
from workers.model.result import (
    FAILING,
    Expectation,
    Failure,
    MachineError,
    Result,
    Timing,
    Verdict,
)
from workers.model.watchdog import Phase
from workers.ops.signature import ShapeError
from workers.sandbox.client import Client, TaskOutcome
from workers.sandbox.exits import blame_earlier_cases, came_from_outside, verdict_on
from workers.sandbox.messages import (
    ChildExit,
    FetchInputs,
    LoadBuild,
    RunIndices,
    Task,
    TaskDone,
    TimeLaunch,
    TryCase,
)
from workers.sandbox.under_tools import ToolChecks
from workers.system.tracebacks import RAISED, error_line, own_traceback

QUICK_SHARE = 0.1
"""A launch that hung once, and then took less than this share of its limit, was not just slow."""


class OpUnavailable(Exception):
    """A user's op does not load on this node, so not even the cases' ids are known."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class SupervisedRunner:
    def __init__(
        self, client: Client, build: LoadBuild, device: Device, settings: Settings
    ) -> None:
        self.kernel, self.variant = build.kernel, build.variant
        self._client, self._build, self._device, self._settings = client, build, device, settings
        self.build_dir: str | None = None
        self.tools = ToolChecks(build.kernel, build.variant, device, settings)
        self._coverage: Coverage = {}
        self._places: set[str | None] = set()
        self._unbuilt: Verdict | None = None
        self._previous: str | None = None
        """The id of the last case that ended."""
        self._known_faults: set[Hashable] = set()
        """The guard-page faults that a new child has shown, and that therefore need no replay."""

    @cached_property
    def matrix(self) -> Matrix:
        """The build's cases, expanded only when needed here. Raises `OpUnavailable`."""
        try:
            return Matrix(self.kernel, self.variant, self._settings.effort)
        except MachineError:
            raise
        except RAISED as error:
            message = f"the op `{self.kernel.op}` does not load on {self._device.node}"
            message, trace = f"{message}: {error_line(error)}", own_traceback(error)
            raise OpUnavailable(Failure("build", "op", message, output=trace)) from None

    def run(self, indices: Sequence[int], seconds: float, fresh: bool) -> list[Result]:
        """Results for a prefix of `indices`, and for at least one."""
        results = self._run(indices, seconds, fresh)
        return (
            self._under_tools(self.kernel, results, None, insist=fresh) if self.tools else results
        )

    def _under_tools(
        self, kernel: Kernel, results: list[Result], only: Case | None, insist: bool
    ) -> list[Result]:
        """The results, with the tools' verdicts on those that held.

        Each keeps its own time. The tools' is mostly their start, and would shrink the batches.
        """
        held = {at: only or self.matrix[r.index] for at, r in enumerate(results) if r.held}
        seconds = sum(result.seconds for result in results)
        verdicts = self.tools.check(kernel, list(held.values()), seconds, insist)
        for (at, case), verdict in zip(held.items(), verdicts, strict=True):
            if verdict:
                results[at] = self._result(case, results[at].index, verdict, results[at].seconds)
        return results

    def _run(self, indices: Sequence[int], seconds: float, fresh: bool) -> list[Result]:
        results: list[Result] = []
        end = time.monotonic() + seconds
        while rest := list(indices[len(results) :]):
            outcome = self._perform(RunIndices(rest, end - time.monotonic()), fresh)
            fresh = False
            results += outcome.results
            rest = rest[len(outcome.results) :]
            if self._unbuilt:
                results += (self._unlaunched(self.matrix[at], at, self._unbuilt) for at in rest)
            elif outcome.ending and rest:
                index = rest[0]
                results.append(
                    self._resolve_exit(
                        outcome.ending, RunIndices([index]), self.matrix[index], index
                    )
                )
            if results and (time.monotonic() > end or results[-1].status == "timeout"):
                break
        return results

    def new_coverage(self, results: Sequence[Result]) -> CoverageReport | None:
        """The lines that the build's children have reached, if that has changed meanwhile."""
        if not (folder := self._build.coverage):
            return None
        backend, before = find_backend(self.kernel.backend), self._coverage
        self._coverage = backend.read_coverage(self.kernel, Path(folder), self.build_dir)
        self._places.update(each.failure.place for each in results if each.failure)
        for path, lines in self._coverage.items():
            # gcov may lose the last lines before a fault, and would then contradict its report.
            name = path.rpartition("/")[2]
            lines.update({n: LineState.REACHED for n in lines if f"{name}:{n}" in self._places})
        is_new = self._coverage and self._coverage != before
        return CoverageReport(self.kernel.name, self._coverage) if is_new else None

    def build_only(self, indices: Sequence[int]) -> list[Result]:
        self._perform(RunIndices([]))
        verdict = self._unbuilt or Verdict("built", note="compiled, and not launched")
        return [self._unlaunched(self.matrix[index], index, verdict) for index in indices]

    def attempt(self, trial: TryCase, with_tools: bool = False) -> Result:
        """Runs a candidate for shrinking. A timeout is not replayed, since time is short."""
        result = self._single(trial, trial.case, lambda ending: ending.why != "timeout")[0]
        if not with_tools:
            return result
        kernel = replace(self.kernel, memory=trial.memory or self.kernel.memory)
        return self._under_tools(kernel, [result], trial.case, insist=True)[0]

    def time(
        self, case: Case, seconds: float, cache: CacheState | None
    ) -> tuple[Result, Timing | None]:
        return self._single(TimeLaunch(case, seconds, cache), case, lambda ending: True)

    def inputs(self, case: Case) -> dict[str, bytes] | None:
        return self._perform(FetchInputs(case)).done.inputs

    def _perform(self, task: Task, fresh: bool = False) -> TaskOutcome:
        if self._unbuilt:
            return TaskOutcome([], TaskDone(), None)
        outcome = self._client.perform(self._build, task, fresh)
        if outcome.done.trouble:
            raise MachineError(outcome.done.trouble)
        self.build_dir = (outcome.ending or outcome.done).build_dir or self.build_dir
        if (ending := outcome.ending) and not ending.built:
            if not fresh and (ending.shared or came_from_outside(ending)):
                return self._perform(task, fresh=True)
            self._unbuilt = verdict_on(ending)
        elif outcome.done.unbuilt:
            self._unbuilt = outcome.done.unbuilt
        if ending and not ending.earlier and (fault_key := _guard_page_fault(ending)):
            self._known_faults.add(fault_key)
        if outcome.results:
            self._previous = outcome.results[-1].id
        return outcome

    def _single(
        self, task: TryCase | TimeLaunch, case: Case, replays: Callable[[ChildExit], bool]
    ) -> tuple[Result, Timing | None]:
        outcome = self._perform(task)
        if (ending := outcome.ending) and self._in_doubt(ending) and replays(ending):
            outcome = self._perform(task, fresh=True)
        if outcome.results:
            return outcome.results[0], outcome.done.timing
        if self._unbuilt:
            return self._unlaunched(case, -1, self._unbuilt), None
        assert outcome.ending
        return self._result(case, -1, verdict_on(outcome.ending), outcome.ending.seconds), None

    def _resolve_exit(self, ending: ChildExit, alone: RunIndices, case: Case, index: int) -> Result:
        """The result of the case that a child died on."""
        if not self._in_doubt(ending):
            return self._result(case, index, verdict_on(ending), ending.seconds)
        previous = self._previous
        again = self._perform(alone, fresh=True)
        if not again.results:
            verdict = self._unbuilt or verdict_on(again.ending or ending)
            result = self._result(case, index, verdict, (again.ending or ending).seconds)
        else:
            result = again.results[0]
            if result.held and (blame := self._blame(ending, result, previous)):
                result = self._result(case, index, blame, ending.seconds)
        result.attempts = 2
        return result

    def _blame(self, ending: ChildExit, replay: Result, previous: str | None) -> Verdict | None:
        """The verdict for an exit whose case passes alone. None if the kernel is not at fault."""
        if came_from_outside(ending) or ending.why == "size":
            return None
        if ending.why == "timeout":
            # Some back ends may have compiled during the first launch, and cached that.
            compiles = find_backend(self.kernel.backend).compiles_at_launch
            hung = not compiles and ending.phase == Phase.LAUNCH
            if not hung or replay.seconds > QUICK_SHARE * ending.limit:
                return None
            return replace(verdict_on(ending), intermittent=True, note="it returned on a repeat")
        if ending.report and verdict_on(ending).observed == "error":
            return None
        return blame_earlier_cases(ending, previous)

    def _unlaunched(self, case: Case, index: int, verdict: Verdict) -> Result:
        """A case that the suite leaves out is a skip, whether or not its kernel builds."""
        if self.kernel.skip or self.kernel.where:
            with suppress(ShapeError, ExpressionError):
                if reason := why_left_out(self.kernel, self._scope(case)):
                    verdict = Verdict("skip", note=reason)
        return self._result(case, index, verdict)

    def apply_xfail_rules(self, case: Case, result: Result) -> None:
        """Attaches the rule that covers a failure, or that a pass contradicts.

        The child has applied the rules with `elements`, since only it sees the outputs.
        """
        if result.status != "pass" and result.status not in FAILING:
            return
        with suppress(ShapeError, ExpressionError):
            rules = xfail_rules(self.kernel, self.matrix.op, case, self._scope(case))
            for rule, must_fail in rules:
                if failure := result.failure:
                    applies, is_last = not rule.elements and rule.expects(failure.check), False
                else:
                    applies, is_last = must_fail, rule.elements is None and case.example is None
                if applies:
                    result.expected = Expectation("rule", rule.reason)
                if applies or is_last:
                    return

    def _scope(self, case: Case) -> Names:
        return case_scope(self.kernel, self.variant, self.matrix.op, case, self._device, self._bits)

    def _bits(self, case: Case) -> dict[str, Array]:
        return {
            name: np.frombuffer(values, DTYPES[self.variant.dtypes[name]].bits)
            for name, values in (self.inputs(case) or {}).items()
        }

    def _result(self, case: Case, index: int, verdict: Verdict, seconds: float = 0.0) -> Result:
        return verdict.result(case, index, self.matrix.id(case), seconds)

    def _in_doubt(self, ending: ChildExit) -> bool:
        """Whether anything but the case in flight could have ended the child."""
        if ending.why == "timeout" or came_from_outside(ending):
            return True
        return bool(ending.earlier) and _guard_page_fault(ending) not in self._known_faults


def _guard_page_fault(ending: ChildExit) -> Hashable:
    """A key that is equal for faults of one instruction on one guard page; else None."""
    fault = ending.fault
    return (fault.code, fault.tensor) if fault and fault.tensor and fault.code else None
