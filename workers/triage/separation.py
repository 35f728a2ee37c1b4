"""Tells apart the faults behind failures that look alike.

One fault often shows in many ways, so failures are parted only on evidence: one part needs
something, such as a NaN or a stride, that the other does without, and occurs where the other
does not.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

from workers.model.case import Case
from workers.model.result import Observed
from workers.triage.conditions import Condition, common_conditions, meets
from workers.triage.fresh import spread
from workers.triage.shrinking import TIED_TO_THEIR_DATA, shrink
from workers.triage.size_pairs import either_condition
from workers.triage.trials import TrialRunner
from workers.triage.triggers import INFINITE, LARGE, LAYOUT, NAN, PLAIN, SUBNORMAL, Triggers

SAMPLED = 6
"""How many failures of each profile and layout are looked into, to see whether there are parts."""
SAMPLED_WORK = 2**17
ORDER = (PLAIN, LAYOUT, LARGE, NAN, INFINITE, SUBNORMAL)


@dataclass
class Part:
    """The failures of one fault, the cheapest first."""

    cases: list[Case] = field(default_factory=list)
    own: frozenset[str] = frozenset()
    """The triggers of this fault. Empty if it is told from others by `place` or by size."""
    triggers: Triggers = field(default_factory=Triggers)
    place: str | None = None
    sizes: Condition | None = None
    other_sizes: Condition | None = None
    """The sizes at which this fault shows, and those at which another does."""
    alone: Case | None = None
    """A failure at none of the other sizes, which the run may not have had."""

    def narrow(self, trials: TrialRunner) -> None:
        """Makes only this fault's failures count."""
        trials.place = self.place
        if other := self.other_sizes:
            trials.recount = lambda case: "skip" if meets(trials, case, [other]) else None
            trials.is_unmixed = lambda case: not meets(trials, case, [other])
        elif self.own:
            trials.recount = partial(self._recount, trials)
            trials.is_unmixed = lambda case: self.triggers.suspected(trials, case) <= self.own

    def _recount(self, trials: TrialRunner, case: Case) -> Observed | None:
        needed = self.triggers.needed(trials, case)
        if needed & self.own or (not needed and PLAIN in self.own):
            return None
        return "pass" if needed - {PLAIN} else "skip"  # A plain failure hides this fault.


def separate(trials: TrialRunner, failed: Sequence[Case], places: Sequence[str]) -> list[Part]:
    """The parts, if there are several. `places` has each case's source line, if it crashed."""
    if trials.failure.check in TIED_TO_THEIR_DATA:
        return []
    if len(set(places)) > 1:
        return _by_place(trials, failed, places)
    parts = _by_trigger(trials.again(), failed) or _by_size(trials.again(), failed)
    return parts if parts and _fail_in_any_order(trials.again(), failed) else []


def _fail_in_any_order(trials: TrialRunner, failed: Sequence[Case]) -> bool:
    """A kernel that keeps state between calls seems to need whatever was taken out of a case."""
    cheapest = list({case.shape.label: case for case in failed}.values())[:SAMPLED]
    with trials.share(1.0):
        return all(trials.fails_alike(trials.observe(case)) for case in cheapest)
    return False


def _by_trigger(trials: TrialRunner, failed: Sequence[Case]) -> list[Part]:
    triggers, needed = Triggers(), {}
    alike = defaultdict(list)
    for at, case in enumerate(failed):
        alike[_data(case)].append(at)
    if len(alike) < 2 and failed[0].inputs == "normal":
        return []
    with trials.share(0.5):
        samples = [_sample(trials, failed, positions) for positions in alike.values()]
        for _, at in sorted(pair for sample in samples for pair in enumerate(sample)):
            needed[at] = triggers.needed(trials, failed[at])
    seen = {name: [failed[at] for at in sorted(needed) if name in needed[at]] for name in ORDER}
    seen = {name: cases for name, cases in seen.items() if cases}
    if len(_families(seen)) < 2:
        return []
    conditions = _plain_conditions(trials, triggers, seen[PLAIN]) if PLAIN in seen else []
    if conditions is None or len(families := _independent(trials, seen, conditions)) < 2:
        return []
    with trials.share(1.0):
        for at, case in enumerate(failed):
            needed[at] = triggers.needed(trials, case)
    parts = [Part(own=own, triggers=triggers) for own in families]
    fitting = {at: [part for part in parts if part.own & each] for at, each in needed.items()}
    counts = Counter(part.own for each in fitting.values() for part in each)
    # A case that shows two faults counts for the rarer, which might otherwise get none.
    chosen = {at: min(each, key=lambda p: counts[p.own]) for at, each in fitting.items() if each}
    usual = {_data(failed[at]): part for at, part in chosen.items() if PLAIN not in part.own}
    for at, case in enumerate(failed):
        is_plain = bool(conditions) and meets(trials, case, conditions)
        guess = parts[0] if is_plain else usual.get(_data(case), parts[0])
        chosen.get(at, guess).cases.append(case)
    return [part for part in parts if part.cases]


def _data(case: Case) -> Hashable:
    return repr(case.inputs), case.layout


def _sample(trials: TrialRunner, failed: Sequence[Case], positions: list[int]) -> Sequence[int]:
    cheap = [at for at in positions if trials.matrix.work(failed[at]) <= SAMPLED_WORK]
    return spread(cheap or positions[:1], SAMPLED)


def _families(seen: dict[str, list[Case]]) -> list[frozenset[str]]:
    """The triggers that one fault usually has together, as fast maths has NaN and subnormals."""
    families = [{PLAIN}, {LAYOUT}, {LARGE}, {NAN, SUBNORMAL}]
    families[2 if LARGE in seen or NAN not in seen else 3].add(INFINITE)
    return [frozenset(family) for family in families if family & seen.keys()]


def _plain_conditions(
    trials: TrialRunner, triggers: Triggers, plain: list[Case]
) -> list[Condition] | None:
    """The sizes and attrs to which the plain failures are confined. None if time ran out."""
    part = Part(plain, frozenset([PLAIN]), triggers)
    trials.best = next((case for case in plain if all(case.shape.sizes or [0])), plain[0])
    part.narrow(trials)
    with trials.share(0.4):
        shrink(trials)
    with trials.share(0.7):
        found = common_conditions(trials, plain)
        return [each for each in found if each.axis not in ("inputs", "layout")]
    return None


def _independent(
    trials: TrialRunner, seen: dict[str, list[Case]], conditions: list[Condition]
) -> list[frozenset[str]]:
    """The families, with those that the plain fault may explain joined to it."""
    first, *others = families = _families(seen)
    if PLAIN not in first:
        return families
    kept = []
    for family in others:
        cases = [case for name in family for case in seen.get(name, ())]
        if LAYOUT in family and all(case.shape.operands for case in seen[PLAIN]):
            is_apart = False  # A broadcast is a matter of strides too.
        elif conditions:
            is_apart = not all(meets(trials, case, conditions) for case in cases)
        else:
            is_elementwise = trials.op.parsed.form == "elementwise"
            is_apart = LAYOUT in family or (NAN in family and NAN in seen and is_elementwise)
        if is_apart:
            kept.append(family)
        else:
            first |= family
    return [first, *kept]


def _by_place(trials: TrialRunner, failed: Sequence[Case], places: Sequence[str]) -> list[Part]:
    """Parts accesses out of bounds by line, unless they are the lines of one unrolled loop."""
    with trials.share(1.0):
        if not any(each.is_tail for each in common_conditions(trials, failed)):
            parts = {place: Part(place=place) for place in places}
            for case, place in zip(failed, places, strict=True):
                parts[place].cases.append(case)
            return list(parts.values())
    return []


def _by_size(trials: TrialRunner, failed: Sequence[Case]) -> list[Part]:
    """Parts two faults at different sizes, such as a missing tail and a narrow index."""
    found = None
    with trials.share(1.0):
        found = either_condition(trials, failed)
    if not found:
        return []
    # A limit is only as exact as the failures that are known, so the least one is sought.
    search = trials.again()
    Part(other_sizes=found[0][0]).narrow(search)
    search.best = found[1][1]
    with search.share(0.5):
        shrink(search)
    trials = trials.again()
    with trials.share(1.0):
        if found := either_condition(trials, [*failed, search.best]):
            (first, first_alone), (second, second_alone) = found
            # A case that shows both counts for the second, which might otherwise get none.
            later = [case for case in failed if meets(trials, case, [second])]
            earlier = [case for case in failed if not meets(trials, case, [second])]
            if earlier and later:
                return [
                    Part(earlier, sizes=first, other_sizes=second, alone=first_alone),
                    Part(later, sizes=second, other_sizes=first, alone=second_alone),
                ]
    return []
