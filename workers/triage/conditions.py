"""What a group's failures have in common, that the kernel's other cases lack."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from workers.model.case import DEFAULT_LAYOUT, Case
from workers.model.dtypes import Array, Dtype
from workers.ops.signature import ShapeError
from workers.triage.fresh import generated, resized, spread
from workers.triage.trials import Tensors, TrialRunner, admits, dtype_of, with_tensors
from workers.triage.triggers import LARGE_FROM

MAX_COMPARED = 1500
MAX_CONDITIONS = 2
MAX_GUESSES = 8
MAX_PROFILES = 3
MAX_CHANCE = 0.01
"""The highest probability that a condition which is reported holds for all failures by chance."""
MAX_KEPT = 0.95
"""A condition that more than this share of all cases meet says nothing."""
WIDTHS = (2, 3, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
SPOT_CHECKS = 6
LEAST_LIMIT = 32
"""An upper limit on a size below this is taken for a fault, and never suggested as `where`."""

Facts = dict[str, Any]

_SPECIAL: dict[str, Callable[[Array, Dtype], Array]] = {
    "NaN": lambda values, dtype: np.isnan(values),
    "-inf": lambda values, dtype: values == -np.inf,
    "infinite": lambda values, dtype: np.isinf(values),
    "NaN or infinite": lambda values, dtype: ~np.isfinite(values),
    "subnormal": lambda values, dtype: (values != 0) & (np.abs(values) < dtype.tiny),
}
_ORDINARY: dict[str, Callable[[Array, Dtype], Array]] = {
    "large": lambda values, dtype: np.abs(values) > LARGE_FROM,
    "zero": lambda values, dtype: values == 0,
    "negative": lambda values, dtype: values < 0,
}
"""What an example often lacks, and a kernel that was tried only on that may get wrong."""


@dataclass(frozen=True)
class Condition:
    axis: str
    text: str
    holds: Callable[[Any], bool]
    unless: str | None = None
    """For a size, the `where` expression that rules these cases out."""
    is_tail: bool = False


def common_conditions(trials: TrialRunner, failed: Sequence[Case]) -> list[Condition]:
    """Conditions that all the failures meet, checked on cases outside them. Raises `OutOfTime`."""
    matrix = trials.matrix
    failing = all_facts(trials, (*failed, trials.best))
    # An odd step, since directions alternate.
    compared = (matrix[at] for at in range(0, len(matrix), len(matrix) // MAX_COMPARED | 1))
    everything = all_facts(trials, compared)
    pools = [everything]
    for _ in range(MAX_GUESSES):
        chosen, shown = _guess(trials, failing, everything), []
        if chosen and len(pools) == 1:  # The suite's own shapes may fit a wrong guess.
            pools.append(all_facts(trials, resized(trials, failed)))
            if trials.kernel.axes.shapes:
                pools.append(all_facts(trials, generated(trials, trials.kernel)))
        contrary: list[Facts] = []
        for condition in chosen:
            others = [
                facts
                for pool in pools
                for facts in _spot_checks(trials, condition, chosen, failing, pool)
            ]
            results = [trials.run(facts["case"]) for facts in others]
            contrary += compress(others, map(trials.fails_alike, results))
            if any(result.status == "pass" for result in results):
                shown.append(condition)
        if not contrary:
            return shown
        failing = contrary + failing
    return []


def meets(trials: TrialRunner, case: Case, conditions: Sequence[Condition]) -> bool:
    facts = _facts(trials, case)
    return facts is not None and all(each.holds(facts[each.axis]) for each in conditions)


def all_facts(trials: TrialRunner, cases: Iterable[Case]) -> list[Facts]:
    known = (_facts(trials, case) for case in cases if case.direction == trials.best.direction)
    return [facts for facts in known if facts]


def _guess(trials: TrialRunner, failing: list[Facts], left: list[Facts]) -> list[Condition]:
    """Picks conditions greedily: each rules out the most cases that the earlier ones left."""
    chosen: list[Condition] = []
    while failing and left and len(chosen) < MAX_CONDITIONS:
        ranked = [
            (share, order, condition)
            for order, condition in enumerate(_candidates(trials, failing, left))
            if all(condition.holds(facts[condition.axis]) for facts in failing)
            and (share := _significant_share(trials, condition, failing, left)) is not None
        ]
        if not ranked:
            break
        chosen.append(best := min(ranked)[2])
        left = [facts for facts in left if best.holds(facts[best.axis])]
    return chosen


def _facts(trials: TrialRunner, case: Case) -> Facts | None:
    try:
        dims = trials.op.parsed.geometry(case.shape, case.attrs).dims
    except ShapeError:
        return None
    inputs = case.inputs if isinstance(case.inputs, str) else "custom"
    axes = {"inputs": "golden" if case.is_from_suite else inputs, "layout": case.layout}
    return {"case": case, "operands": case.shape.operands, **axes, **case.attrs, **dims}


def _candidates(
    trials: TrialRunner, failing: list[Facts], left: list[Facts]
) -> Iterator[Condition]:
    """The conditions to choose from. Of two that rule out the same cases, the earlier wins."""
    # Size gives a statistical check its power, whatever is wrong with the sampler.
    for dim in trials.op.parsed.dims if trials.failure.check != "distribution" else ():
        yield from size_conditions(dim, {f[dim] for f in failing}, {f[dim] for f in left})
    for name in trials.op.all_attrs:
        value = failing[0][name]
        text = str(value).lower() if isinstance(value, bool) else value
        yield Condition(name, f"{name} = {text}", value.__eq__)
    layout = failing[0]["layout"]
    if layout != DEFAULT_LAYOUT:
        yield Condition("layout", f"the layout is {layout}", layout.__eq__)
        yield Condition("layout", "the layout is not contiguous", DEFAULT_LAYOUT.__ne__)
    yield Condition("operands", "the inputs broadcast", bool)
    if len(profiles := sorted({facts["inputs"] for facts in failing})) <= MAX_PROFILES:
        text = f"the inputs are {' or '.join(f'`{name}`' for name in profiles)}"
        yield Condition("inputs", text, profiles.__contains__)


def size_conditions(dim: str, failing: set[int], seen: set[int]) -> Iterator[Condition]:
    least, most = min(failing), max(failing)
    if least == most:
        unless = f"{dim} != {least}" if least <= 1 else None
        yield Condition(dim, f"{dim} = {least}", least.__eq__, unless)
    for width in WIDTHS:
        text, unless = f"{dim} mod {width} != 0", f"{dim} % {width} == 0"
        yield Condition(dim, text, width.__rmod__, unless, True)  # type: ignore[arg-type]
    if below := [size for size in seen if size < least]:
        power = 1 << max(least - 1, 1).bit_length() - 1
        bound = power if max(below) <= power < least else least - 1
        limit = f"{dim} <= {bound}" if bound >= LEAST_LIMIT else None
        yield Condition(dim, f"{dim} > {bound}", bound.__lt__, limit)
    if any(size > most for size in seen):
        yield Condition(
            dim, f"{dim} <= {most}", most.__ge__, f"{dim} > {most}" if most < LEAST_LIMIT else None
        )
    for width in WIDTHS:
        multiples = range(0, max(seen | failing) + 1, width)
        yield Condition(dim, f"{dim} mod {width} = 0", multiples.__contains__)


def _significant_share(
    trials: TrialRunner, condition: Condition, failing: list[Facts], left: list[Facts]
) -> float | None:
    """The share of the cases that meet the condition. None if the match could well be chance."""
    share = sum(bool(condition.holds(facts[condition.axis])) for facts in left) / len(left)
    # Were it chance, cases that differ only in something else would still fail together.
    about_shape = condition.axis in (*trials.op.parsed.dims, "operands")
    shapes = len({facts["case"].shape.label for facts in failing})
    count = len(failing) - 1  # The last is the shrunk case.
    exact = count >= MAX_KEPT * share * len(left)
    independent = min(shapes, count) if about_shape else count
    if count == 1 and not (about_shape and failing[-1]["case"].values):
        return None  # One failure says something only about sizes, and only once it is shrunk.
    is_significant = 0 < share < MAX_KEPT and (exact or share**independent < MAX_CHANCE)
    return share if is_significant else None


def _spot_checks(
    trials: TrialRunner,
    condition: Condition,
    chosen: list[Condition],
    failing: list[Facts],
    everything: list[Facts],
) -> list[Facts]:
    """Cases that meet every condition but this one: cheap ones, and sizes beyond the failures."""
    outside = [
        facts
        for facts in everything
        if all(bool(each.holds(facts[each.axis])) != (each is condition) for each in chosen)
    ]
    outside.sort(key=lambda facts: trials.matrix.work(facts["case"]))
    checks = [*outside[:2], *spread(outside[: len(outside) // 2 + 1], SPOT_CHECKS)]
    if (axis := condition.axis) in trials.op.parsed.dims:
        sizes = [facts[axis] for facts in failing]
        least, most = min(sizes), max(sizes)
        above = sorted((f for f in outside if f[axis] > most), key=lambda f: f[axis])
        below = sorted((f for f in outside if f[axis] < least), key=lambda f: -f[axis])
        checks += [*spread(above, SPOT_CHECKS), *below[:1]]
        if condition.is_tail:  # The least multiple tells this width from twice that.
            width = min(filter(None, (facts[axis] for facts in outside)), default=0)
            checks = [*spread([f for f in outside if f[axis] == width], 2), *checks]
    return list({id(facts): facts for facts in checks}.values())


def needed_values(trials: TrialRunner, failed: Sequence[Case]) -> str | None:
    """The special values without which the failures pass. Raises `OutOfTime`."""
    candidates = [*_SPECIAL, *(_ORDINARY if trials.op.spec else ())]
    for case in (trials.best, *spread(failed, SPOT_CHECKS)):
        if not case.is_from_suite and (tensors := trials.tensors_of(case)):
            while candidates and not _passes_without(trials, case, tensors, candidates[0]):
                candidates.pop(0)
        elif case is trials.best:
            return None
        if not candidates:
            return None
    # A class that took over late has not been tried on the first cases.
    best = trials.tensors_of(trials.best) or {}
    is_needed = _passes_without(trials, trials.best, best, candidates[0])
    return f"an input is {candidates[0]}" if is_needed else None


def _passes_without(trials: TrialRunner, case: Case, tensors: Tensors, kind: str) -> bool:
    cleaned = dict(tensors)
    for name, array in tensors.items():
        dtype = dtype_of(trials.matrix, name)
        if dtype.kind != "float" or not trials.is_free(name):
            continue
        with np.errstate(all="ignore"):
            found = (_SPECIAL | _ORDINARY)[kind](array.astype(np.float64), dtype)
        domain = trials.allowed_values(case, name, array)
        if found.any() and (plain := [value for value in (1, 0) if admits(domain, value)]):
            cleaned[name] = array.copy()
            # Equal values, such as a row of ones, would hide many other faults as well.
            varied = 1 - np.flatnonzero(found) * 0.618 % 0.5 if kind in _ORDINARY else 1
            cleaned[name][found] = plain[0] * varied
    if all(cleaned[name] is tensors[name] for name in tensors):
        return False
    return trials.run(with_tensors(case, cleaned)).held
