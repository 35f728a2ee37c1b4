"""Finds two conditions on sizes where no single one covers a group's failures."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import product
from operator import or_

from workers.model.case import DEFAULT_PROFILE, Case
from workers.triage.conditions import (
    MAX_GUESSES,
    SPOT_CHECKS,
    Condition,
    Facts,
    all_facts,
    meets,
    size_conditions,
)
from workers.triage.fresh import resized, spread
from workers.triage.trials import TrialRunner


def either_condition(
    trials: TrialRunner, failed: Sequence[Case]
) -> list[tuple[Condition, Case]] | None:
    """Two conditions on sizes that between them cover the failures. Raises `OutOfTime`.

    Each comes with a failure that meets it alone. Each must be enough to make most cases fail,
    since rare values turn up in large cases and by chance in some small ones.
    """
    plain = [case for case in failed if case.inputs == DEFAULT_PROFILE and all(case.shape.sizes)]
    plain = [
        case
        for case in plain
        if case.shape.sizes and case.values is None and not case.is_from_suite
    ]
    if not plain:
        return None
    fresh = _resized_facts(trials, plain[:1])
    failing = all_facts(trials, failed)
    # A larger case may fail for a second reason that the run's own sizes never showed alone.
    checks = [*spread(fresh, SPOT_CHECKS), *fresh[-3:]]
    for _ in range(MAX_GUESSES):
        contrary = [facts for facts in checks if trials.fails_alike(trials.run(facts["case"]))]
        failing += contrary
        if not (pair := _tightest_pair(trials, failing, fresh)):
            return None
        if beyond := [case for case in plain if not meets(trials, case, pair[:1])]:
            fresh = _resized_facts(trials, [plain[0], beyond[0]])
            pair = _tightest_pair(trials, failing, fresh) or pair
        regions = defaultdict(list)
        for facts in fresh:
            regions[tuple(bool(each.holds(facts[each.axis])) for each in pair)].append(facts)
        checks = [*spread(regions[False, False], 2 * SPOT_CHECKS)]
        if all(trials.run(facts["case"]).status == "pass" for facts in checks):
            alone = [_mostly_fail(trials, regions[key]) for key in ((True, False), (False, True))]
            found = [(each, case) for each, case in zip(pair, alone, strict=True) if case]
            return found if len(found) == len(pair) and len(checks) >= SPOT_CHECKS else None
    return None


def _resized_facts(trials: TrialRunner, models: Sequence[Case]) -> list[Facts]:
    cases = {case.shape.label: case for model in models for case in resized(trials, [model])}
    return all_facts(trials, sorted(cases.values(), key=trials.matrix.work))


def _tightest_pair(
    trials: TrialRunner, failing: list[Facts], fresh: list[Facts]
) -> tuple[Condition, Condition] | None:
    """Of the pairs that cover the failures, the one that the fewest cases meet.

    None if a single condition does as well.
    """
    dims = trials.op.parsed.dims
    sizes = list({tuple(facts[dim] for dim in dims): facts for facts in failing}.values())

    def covering(cases: list[Facts], among: list[Facts] = fresh) -> Iterator[Condition]:
        for dim in dims:
            seen = {facts[dim] for facts in (*among, *cases)}
            for each in size_conditions(dim, {facts[dim] for facts in cases}, seen):
                if each.unless and all(each.holds(facts[dim]) for facts in cases):
                    yield each

    choices: list[tuple[Condition, ...]] = [(each,) for each in covering(sizes)]
    smallest = next((facts for facts in sizes if all(facts[dim] for dim in dims)), sizes[0])
    for first in covering([smallest]):
        if rest := [facts for facts in sizes if not first.holds(facts[first.axis])]:
            among = [facts for facts in fresh if not first.holds(facts[first.axis])]
            choices += ((first, second) for second in covering(rest, among))
    # There are thousands of choices, so the cases with each size are kept as the bits of a number.
    having: dict[str, dict[int, int]] = {dim: defaultdict(int) for dim in dims}
    for (position, facts), dim in product(enumerate(fresh), dims):
        having[dim][facts[dim]] |= 1 << position

    @cache
    def meeting(each: Condition) -> int:
        return sum(bits for size, bits in having[each.axis].items() if each.holds(size))

    best = min(choices, key=lambda each: reduce(or_, map(meeting, each)).bit_count(), default=())
    return (best[0], best[1]) if len(best) > 1 else None


def _mostly_fail(trials: TrialRunner, region: list[Facts]) -> Case | None:
    """The cheapest failure, if at most one of some cases from all over the region passes."""
    cases = [facts["case"] for facts in spread(region, SPOT_CHECKS)]
    failed = [case for case in cases if trials.fails_alike(trials.run(case))]
    return failed[0] if len(failed) >= max(len(cases) - 1, min(len(cases), 2), 1) else None
