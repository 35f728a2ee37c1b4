"""From a group of failures to its fix: the smallest case, what they share, and a hint."""

from collections.abc import Sequence
from itertools import chain

from workers.model.case import Case
from workers.model.job import Diagnose, Reply
from workers.model.result import Diagnosis, Fault
from workers.sandbox.supervised_runner import SupervisedRunner
from workers.triage.conditions import Condition, common_conditions, needed_values
from workers.triage.hints import explaining_keys, offset_hint, where_hint
from workers.triage.labels import describe
from workers.triage.prototype import parameter_mismatch
from workers.triage.separation import Part, separate
from workers.triage.shrinking import shrink
from workers.triage.trials import TrialRunner

MAX_STARTS = 3
"""How many of the failed cases are tried, to see the failure again."""
SHRINK_SHARE = 0.5
PATTERN_SHARE = 0.5
KEYS_SHARE = 0.6
"""Each stage gets this share of the time that is left. A hint of `where` gets the rest."""


def diagnose(runner: SupervisedRunner, job: Diagnose) -> Reply:
    """The reply has no diagnosis if the failure does not repeat."""
    matrix = runner.matrix
    order = sorted(range(len(job.indices)), key=lambda at: matrix.work(matrix[job.indices[at]]))
    failed = [matrix[job.indices[at]] for at in order]
    trials = TrialRunner(runner, job.seconds, job.hangs)
    starts = sorted(failed, key=_is_poor_start)[:MAX_STARTS]
    if not any(map(trials.start, starts)):
        return Reply()
    parts = separate(trials.again(), failed, [job.places[at] for at in order if job.places])
    faults = [fault for part in parts if (fault := _fault(trials.again(), part, job))]
    if len(faults) > 1:
        return Reply(diagnosis=faults[0].diagnosis, faults=tuple(faults))
    return Reply(diagnosis=_explain(trials.again(), failed, job.is_alone))


def _fault(trials: TrialRunner, part: Part, job: Diagnose) -> Fault | None:
    starts = sorted(part.cases, key=_is_poor_start)
    part.narrow(trials)
    with trials.share(1.0):
        # One that shows another fault too would mislead.
        for case in chain(filter(trials.is_unmixed, starts), starts):
            example = trials.observe(case) if part.alone else trials.run(case)
            if trials.fails_alike(example):
                break
        else:
            return None
        if not trials.start(part.alone or case):
            return None
        ids = tuple(map(trials.matrix.id, part.cases))
        failed = [*filter(None, [part.alone]), *part.cases]
        return Fault(ids, example, _explain(trials, failed, False, part.sizes))
    return None


def _explain(
    trials: TrialRunner, failed: Sequence[Case], is_alone: bool, known: Condition | None = None
) -> Diagnosis:
    """`known` is a condition that has been tried already."""
    with trials.share(SHRINK_SHARE):
        shrink(trials)
    conditions: list[Condition] = []
    values, hint = None, parameter_mismatch(trials.matrix, trials.best)
    with trials.share(PATTERN_SHARE):
        conditions = [known] if known else common_conditions(trials, failed)
        values = needed_values(trials, failed)
    if not hint and all(case.shape.operands for case in (trials.best, *failed)):
        hint = "If the kernel's inputs always have equal shapes, declare `broadcast = false`."
    shapes = [each.unless for each in conditions if each.unless]
    with trials.share(KEYS_SHARE if shapes else 1.0):
        hint = hint or offset_hint(trials) or explaining_keys(trials, failed)
    with trials.share(1.0):
        hint = hint or next(filter(None, (where_hint(trials, s, is_alone) for s in shapes)), None)
    if values:
        conditions = [condition for condition in conditions if condition.axis != "inputs"]
    parts = [condition.text for condition in conditions] + ([values] if values else [])
    pattern = f"only when {' and '.join(parts)}" if parts else None
    label = describe(trials.matrix, trials.best)
    return Diagnosis(trials.best, label, trials.failure, pattern, hint)


def _is_poor_start(case: Case) -> tuple[bool, bool]:
    """A suite's own case cannot shrink, and an empty or scalar one often has a cause of its own."""
    return case.is_from_suite, not case.shape.sizes or 0 in case.shape.sizes
