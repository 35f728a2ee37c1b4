"""Shares a limited number of bytes out among the folds of a large run.

In order, room goes to: one test case for each fold; the details of one case for each cause; the id
of every failure; a test case for every failure; and the details that a small file has.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from orchestrator.reports.junit.elements import ELEMENTS, classname, escaped, quoted, size
from orchestrator.reports.junit.folds import Allowance, Fold, fair_share
from workers.model.result import FAILING

SuiteKey = tuple[str, str]
"""A kernel and a slot."""
Folds = Mapping[SuiteKey, Mapping[tuple[int, Hashable], Fold]]
Examples = Iterable[tuple[SuiteKey, str, str]]
"""The suite, name and details of some failures."""

OTHER_DEVICES = "other devices"
TARGETS_KEPT = (math.inf, 512, 128, 32, 8, 1)
"""How many targets of a cause keep their own fold, in the order in which this is tried."""
FOLDS_SHARE = 0.8
EXAMPLES_SHARE = 0.2
"""The most of the room that the first two claims on it may take."""


class Plan(NamedTuple):
    suites: dict[SuiteKey, list[Fold]]
    allowance: Allowance
    details: dict[SuiteKey, dict[str, str]]

    def test_cases(self, key: SuiteKey) -> Iterator[tuple[str, str]]:
        """Each of a suite's test cases, after the element that it counts as."""
        for fold in self.suites[key]:
            for case in fold.test_cases(self.allowance, _tag(key), self.details.get(key, {})):
                yield ELEMENTS[fold.status], case


def fitted(folds: Folds, examples: tuple[Examples, Examples], room: int, suite_bytes: int) -> Plan:
    """`examples` are all that a small file has, and one for each cause."""
    for passing, failing in ((math.inf, math.inf), *((0, kept) for kept in TARGETS_KEPT)):
        suites = _merged(folds, passing, failing)
        tagged = [(fold, _tag(key)) for key, found in suites.items() for fold in found]
        least = sum(suite_bytes + _tag(key) + size(quoted(key[1])) for key in suites)
        least += sum(fold.least_bytes(tag) for fold, tag in tagged)
        if least <= room * FOLDS_SHARE:
            break
    room -= least
    ids = [fold.id_bytes for fold, _ in tagged if fold.batches]
    own = [fold.unfolding_bytes(tag) for fold, tag in tagged if fold.batches]
    messages = sum(fold.message_bytes for fold, _ in tagged)
    details, taken = _details(examples[0], room - sum(ids) - sum(own) - messages)
    if taken is not None:
        return Plan(suites, Allowance(room, room, bodies=True), details)
    share = int(room * EXAMPLES_SHARE)
    details, taken = _details(examples[1], share)
    room -= share if taken is None else taken
    return Plan(suites, Allowance(fair_share(ids, room), fair_share(own, room - sum(ids))), details)


def _merged(folds: Folds, passing: float, failing: float) -> dict[SuiteKey, list[Fold]]:
    """Keeps so many of a kernel's folds of each status or cause, and counts the rest in one.

    It takes hundreds of slots, as with `--spread each`, for the folds themselves to be too many.
    """
    suites: dict[SuiteKey, list[Fold]] = defaultdict(list)
    seen: Counter[Hashable] = Counter()
    others: dict[tuple[str, Hashable], Fold] = {}
    for (kernel, slot), found in folds.items():
        for (_, kind), fold in sorted(found.items(), key=lambda item: item[0][0]):
            seen[kernel, kind] += 1
            if seen[kernel, kind] <= (failing if fold.status in FAILING else passing):
                suites[kernel, slot].append(fold)
            else:
                others[kernel, kind] = fold.counted_with(others.get((kernel, kind)))
    for (kernel, _), fold in others.items():
        suites[kernel, OTHER_DEVICES].append(fold)
    return suites


def _details(examples: Examples, room: int) -> tuple[dict[SuiteKey, dict[str, str]], int | None]:
    """The details that fit, and their size if all do."""
    found: dict[SuiteKey, dict[str, str]] = defaultdict(dict)
    taken = 0
    for key, name, details in examples:
        if (taken := taken + size(escaped(details))) > room:
            break
        found[key][name] = details
    return found, taken if taken <= room else None


def _tag(key: SuiteKey) -> int:
    return size(f"classname={quoted(classname(*key, with_slot=True))} ")
