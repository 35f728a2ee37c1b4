"""One case, from its first launch to its verdict.

The kernel is launched under several conditions. If the answers differ, further launches find out
which condition it depends on, so that a fault of memory is reported as one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from workers.backends.base import Timer
from workers.cases.layouts import SMALL_ELEMENTS, launch_turns
from workers.launch.arena import repeated, same_bits
from workers.launch.caller import Caller, LaunchConditions, LaunchRequest, Tensors
from workers.launch.stopwatch import Stopwatch
from workers.model.dtypes import round_to
from workers.model.job import Settings
from workers.model.result import Failed, Failure
from workers.oracle.case_data import CaseData
from workers.oracle.custom_checks import CustomCheck, check_custom
from workers.oracle.distribution import SamplerCheck
from workers.oracle.mismatch import MismatchReport
from workers.oracle.outputs import Accuracy, check_goldens, check_values
from workers.oracle.ulps import measure_ulps
from workers.runner.equal_bits import OtherOutputs, require_equal
from workers.runner.gaming import other_inputs, stale_failure
from workers.runner.known_elements import KnownElements, KnownFailure

PADDED = LaunchConditions("padded", poison=0xFF, around=0xFF)
"""0xFF bytes are NaN in every float type."""
AT_END = LaunchConditions("end", poison=0x5A, around=0x5A, turn=1)
"""0x5A bytes are a large number, for a kernel that ignores NaN or is meant to produce it."""
AT_START = LaunchConditions("start", poison=0xDA, around=0xDA, turn=2)
"""0xDA bytes are a large negative number, for a kernel that takes a minimum."""
REPEATS, SUSPECT_REPEATS = 3, 12
"""Further launches for `deterministic`; the second if the usual ones have differed."""
TIMED = LaunchConditions("padded", poison=0, around=0)


@dataclass(slots=True)
class CaseRun:
    case_data: CaseData
    caller: Caller
    checks: Sequence[CustomCheck]
    settings: Settings
    find_known: Callable[[CaseData], KnownElements | None]
    other_outputs: OtherOutputs | None = None
    given: Tensors = field(default_factory=dict)
    ulps_used: float | None = None

    def run(self) -> Accuracy:
        """Raises `CaseEnded`."""
        self.prepare()
        case = self.case_data.case
        if case.inputs != "example" or case.direction != "forward" or case.draw or case.values:
            return self._run()
        # A kernel that keeps its result then fails this very case, in whichever process it runs.
        others = other_inputs(self.case_data)
        earlier = self.caller.launch(LaunchRequest(self.case_data, PADDED, "forward", others, {}))
        try:
            return self._run()
        except Failed as failed:
            if failed.status != "fail" or isinstance(failed, KnownFailure):
                raise
            raise Failed(stale_failure(failed.failure, earlier, self._launch(PADDED))) from None

    def _run(self) -> Accuracy:
        all_conditions = self._conditions()
        first, *later = runs = [self._launch(conditions) for conditions in all_conditions]
        differing = [i for i, outputs in enumerate(later, 1) if not _same(first, outputs)]
        if differing:
            self._check_written(first, later[0])
        verdict, excused = None, None
        for position in (0, *differing):
            try:
                passed = self.judge(runs[position], in_full=position == 0)
                verdict = verdict or passed
            except Failed as failed:
                if failed.status != "fail":
                    raise
                better = (
                    self._explain(failed.failure, all_conditions[position]) if differing else None
                )
                failure = better or failed.failure
                # Poison is NaN, which a rule about lost NaNs might well cover.
                known = None if failure.check == "memory" else self.find_known(self.case_data)
                if known is None:
                    raise Failed(failure) from None
                excused = known.excuse(failure, runs[position], self.judge)
        self._check_accumulation(first)
        if self.caller.kernel.deterministic:
            self._check_repeats(first, bool(differing))
        if excused:
            raise excused
        if self.other_outputs and (other := self.caller.kernel.same_as):
            theirs = self.other_outputs(self.case_data)
            for position in (0, *differing):
                whose = f"from `{other.name}`"
                require_equal(self.case_data, runs[position], theirs, "same_as", whose)
        return verdict or Accuracy()

    def prepare(self) -> None:
        """Runs the forward launch first, if the backward one depends on it."""
        case_data = self.case_data
        self.given = case_data.inputs
        if case_data.case.direction == "forward":
            return
        saved = self.caller.saved_for_backward()
        if not saved and not case_data.op.distribution:
            return
        inputs = {tensor.name: self.given[tensor.name] for tensor in case_data.op.parsed.inputs}
        produced = self.caller.launch(
            LaunchRequest(case_data, PADDED, "forward", inputs, case_data.random)
        )
        self.given = self.given | {name: produced[name] for name in produced if name in saved}
        if case_data.op.distribution:
            case_data.drawn = {
                name: produced[name] for name in produced if name in case_data.dtypes
            }

    def _conditions(self) -> Sequence[LaunchConditions]:
        case_data = self.case_data
        turns = launch_turns(case_data.case, case_data.largest, self.caller.is_native)
        return [(PADDED, AT_END, AT_START)[turn] for turn in turns]

    def _launch(
        self, conditions: LaunchConditions, random: dict[str, int] | None = None
    ) -> Tensors:
        case_data = self.case_data
        direction = case_data.case.direction
        return self.caller.launch(
            LaunchRequest(case_data, conditions, direction, self.given, random or case_data.random)
        )

    def judge(self, outputs: Tensors, in_full: bool = True) -> Accuracy:
        case_data, case = self.case_data, self.case_data.case
        distribution = case_data.op.distribution if case.direction == "forward" else None
        if case.golden is not None:
            check_goldens(case_data, outputs, self.caller.kernel.goldens[case.golden])
        verdict = Accuracy() if distribution else self._check_values(outputs)
        if distribution and in_full and case.golden is None:
            verdict = self._judge_draws(outputs)
        if self.checks and case.golden is None:
            check_custom(case_data, outputs, self.checks)
        return verdict

    def _check_values(self, outputs: Tensors) -> Accuracy:
        limit = self.caller.kernel.numerics.max_ulps
        if limit is None or self.case_data.case.direction != "forward":
            return check_values(self.case_data, outputs)
        used = measure_ulps(self.case_data, outputs, limit)
        self.ulps_used = max(self.ulps_used or 0.0, used.most)
        accuracy = check_values(self.case_data, outputs)
        if used.broken:
            raise used.broken
        return accuracy

    def _check_repeats(self, first: Tensors, is_suspect: bool) -> None:
        """Launches again at the same addresses, since alignment may rightly choose another path.

        The poison changes, and with it the order in which an emulator runs threads.
        """
        poisons = (AT_END.poison, AT_START.poison, PADDED.poison)
        for turn in range(SUSPECT_REPEATS if is_suspect else REPEATS):
            again = self._launch(
                self._conditions()[0]._replace(poison=poisons[turn % len(poisons)])
            )
            require_equal(self.case_data, again, first, "nondeterministic", "in an earlier launch")

    def _judge_draws(self, outputs: Tensors) -> Accuracy:
        case_data, shapes = self.case_data, self.case_data.geometry.shapes

        def shaped(tensors: Tensors) -> Tensors:
            return {name: array.reshape(shapes[name]) for name, array in tensors.items()}

        def redraw(seed: int, offset: int) -> Tensors:
            return shaped(self._launch(PADDED, {"seed": seed, "offset": offset}))

        sizes = {name: array.size for name, array in outputs.items()}
        if not any(sizes.values()):
            return Accuracy()
        distributions = case_data.distributions()
        check = SamplerCheck(case_data.values(), distributions, redraw)
        check.judge(shaped(outputs), self.settings.false_alarm)
        if case_data.case.inputs in case_data.op.searched:
            check.search(case_data.largest, self.settings.effort)
        judged = sum(d.judged(sizes[d.output]) for d in distributions if sizes.get(d.output))
        return Accuracy(judged=judged, unjudged=sum(sizes.values()) - judged)

    def _passes(self, conditions: LaunchConditions) -> bool:
        try:
            self.judge(self._launch(conditions))
        except Failed as failed:
            if failed.status != "fail":
                raise
            return False
        return True

    def _check_written(self, first: Tensors, second: Tensors) -> None:
        for name, array in first.items():
            dtype = self.case_data.dtypes[name]
            untouched = array.view(dtype.bits) == repeated(PADDED.poison, dtype.size)
            untouched &= second[name].view(dtype.bits) == repeated(AT_END.poison, dtype.size)
            if not untouched.any():
                continue
            # Adding to either poison changes nothing, but adding to zero does.
            if not self._launch(PADDED._replace(poison=0))[name].view(dtype.bits)[untouched].any():
                report = MismatchReport(self.case_data, name, array.reshape(-1))
                raise report.unwritten(np.flatnonzero(untouched))

    def _explain(self, failure: Failure, conditions: LaunchConditions) -> Failure | None:
        """A more precise failure, if the output depends on memory that it must not read."""
        name = failure.tensor or "the output"
        if self.case_data.op.distribution:
            return None
        if self._passes(conditions):
            note = "right when launched again, so state or a race is at work"
            return replace(failure, pattern="; ".join(filter(None, (note, failure.pattern))))
        if self._passes(conditions._replace(poison=0)):
            cause = "reads_output"
            words = f"{name} depends on what its memory held before, and is right only after zeros"
        elif self._passes(conditions._replace(around=0)):
            cause, words = "reads_outside", f"{name} depends on memory outside the inputs"
        else:
            return None
        message = f"{words}: {failure.message}"
        return replace(failure, check="memory", cause=cause, message=message, pattern=None)

    def _check_accumulation(self, outputs: Tensors) -> None:
        """An output under `accumulates` must keep some of what it held."""
        case_data, accumulates = self.case_data, self.caller.kernel.memory.accumulates
        if not accumulates or case_data.case.inputs != "normal" or not self.caller.is_native:
            return
        if (
            case_data.largest > SMALL_ELEMENTS
            or min(case_data.geometry.dims.values(), default=0) < 2
        ):
            return
        prefill = {
            name: round_to(np.full(array.shape, 64), case_data.dtypes[name])
            for name, array in outputs.items()
            if name in accumulates
        }
        again = self._launch(PADDED._replace(prefill=prefill)) if prefill else {}
        for name in prefill:
            before = outputs[name].astype(np.float64)
            if np.abs(before).max(initial=0) < 256 and same_bits(outputs[name], again[name]):
                message = f"{name} is overwritten, although `accumulates` says that it is added to"
                raise Failed(Failure("memory", "overwrites", message, name))


def judged_timer(runs: Sequence[CaseRun], stopwatch: Stopwatch) -> Timer:
    """Times launches on several draws of one case, and raises `Failed` if one is wrong."""
    requests, judged = [], dict[int, Tensors]()
    for run in runs:
        run.prepare()
        data = run.case_data
        requests.append(LaunchRequest(data, TIMED, data.case.direction, run.given, data.random))

    def judge(position: int, outputs: Tensors) -> None:
        if position in judged and _same(outputs, judged[position]):
            return
        run = runs[position]
        try:
            with np.errstate(all="ignore"):
                run.judge(outputs, in_full=False)
        except Failed as failed:
            if not run.find_known(run.case_data):
                message = f"a timed launch on other values is wrong: {failed.failure.message}"
                raise Failed(replace(failed.failure, message=message), failed.status) from None
        judged[position] = {name: array.copy() for name, array in outputs.items()}

    return runs[0].caller.timer(requests, judge, stopwatch)


def _same(first: Tensors, second: Tensors) -> bool:
    return all(same_bits(array, second[name]) for name, array in first.items())
