"""From a group of failures to its fix: the smallest case, what they share, and a hint."""

from collections.abc import Sequence

from workers.model.case import Case
from workers.model.result import Diagnosis
from workers.sandbox.supervised_runner import SupervisedRunner
from workers.triage.conditions import Condition, common_conditions, needed_values
from workers.triage.hints import explaining_keys
from workers.triage.labels import describe
from workers.triage.prototype import parameter_mismatch
from workers.triage.shrinking import shrink
from workers.triage.trials import TrialRunner

MAX_STARTS = 3
"""How many of the failed cases are tried, to see the failure again."""
SHRINK_SHARE = 0.5
PATTERN_SHARE = 0.4
"""Each stage gets this share of the time that is left. Hints get the rest."""


def diagnose(
    runner: SupervisedRunner, indices: Sequence[int], seconds: float, hangs: bool
) -> Diagnosis | None:
    """None if the failure does not repeat."""
    matrix = runner.matrix
    failed = sorted((matrix[index] for index in indices), key=matrix.work)
    trials = TrialRunner(runner, seconds, hangs)
    starts = sorted(failed, key=_is_poor_start)
    if not any(trials.start(case) for case in starts[:MAX_STARTS]):
        return None
    with trials.share(SHRINK_SHARE):
        shrink(trials)
    conditions: list[Condition] = []
    values, hint = None, parameter_mismatch(matrix, trials.best)
    with trials.share(PATTERN_SHARE):
        conditions = common_conditions(trials, indices)
        values = needed_values(trials, failed)
    with trials.share(1.0):
        hint = hint or explaining_keys(trials, failed)
    if values:
        conditions = [condition for condition in conditions if condition.axis != "inputs"]
    if hint is None and (shapes := [each.unless for each in conditions if each.unless]):
        hint = f'If the kernel is not meant for these shapes, declare `where = ["{shapes[0]}"]`.'
    parts = [condition.text for condition in conditions] + ([values] if values else [])
    pattern = f"only when {' and '.join(parts)}" if parts else None
    return Diagnosis(trials.best, describe(matrix, trials.best), trials.failure, pattern, hint)


def _is_poor_start(case: Case) -> tuple[bool, bool]:
    """A suite's own case cannot shrink, and an empty or scalar one often has a cause of its own."""
    return case.is_from_suite, not case.shape.sizes or 0 in case.shape.sizes
