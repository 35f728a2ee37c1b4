"""The search for tuning parameters: which configurations to try, and how they rank."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice, product, zip_longest

from orchestrator.errors import UsageError
from orchestrator.events import Searched
from orchestrator.performance.timing_session import ROUNDS, TimedCase, TimingState, timed_cases_of
from orchestrator.reports.tally import combine
from orchestrator.run.case_queue import PlannedTarget
from orchestrator.run.selection import Build
from orchestrator.run.tuned import broken_restriction
from workers.model.case import Scalar
from workers.model.kernel import Kernel
from workers.model.result import Timing

MAX_EXHAUSTIVE = 10_000
"""Configurations that are tried without a `--budget`."""
MAX_LISTED = 200_000
"""A space with more points, restrictions aside, is sampled and never listed."""
STEP = 8
"""Configurations tried before a search looks again at which are the fastest."""

Point = tuple[int, ...]
"""For each parameter, a position in its list of values."""


class Space:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._lengths = [len(values) for values in kernel.tune.values()]
        self.default: Point = (0,) * len(self._lengths)
        self.points: list[Point] | None = None
        """All that the restrictions allow, unless there are too many to list."""
        if math.prod(self._lengths) <= MAX_LISTED:
            self.points = list(filter(self.allows, product(*map(range, self._lengths))))

    def params(self, point: Point) -> dict[str, Scalar]:
        pairs = zip(self.kernel.tune.items(), point, strict=True)
        return {name: values[at] for (name, values), at in pairs}

    def allows(self, point: Point) -> bool:
        return broken_restriction(self.kernel, self.params(point)) is None

    def shuffled(self, rng: random.Random) -> Iterator[Point]:
        if self.points is not None:
            return iter(rng.sample(self.points, len(self.points)))
        draws = (tuple(map(rng.randrange, self._lengths)) for _ in range(MAX_LISTED))
        return filter(self.allows, draws)

    def neighbours(self, point: Point) -> list[Point]:
        """Those that differ in one parameter, nearest first."""
        moves = [(axis, to) for axis, length in enumerate(self._lengths) for to in range(length)]
        moves.sort(key=lambda move: abs(move[1] - point[move[0]]))
        moved = ((*point[:axis], to, *point[axis + 1 :]) for axis, to in moves)
        return [other for other in moved if other != point and self.allows(other)]


class SearchOrder:
    """Everything, if the budget allows. Otherwise half at random, and half next to the fastest."""

    def __init__(self, space: Space, budget: int | None, seed: int) -> None:
        size = math.inf if space.points is None else len(space.points)
        if budget is None and size > MAX_EXHAUSTIVE:
            raise UsageError(
                f"{space.kernel.name} has more than {MAX_EXHAUSTIVE:,} configurations: say how "
                "many to try with --budget, or add `restrictions`"
            )
        self.space, self._budget = space, budget or int(size)
        self._exhaustive = size <= self._budget
        self._random = space.shuffled(random.Random(seed))
        self.tried: dict[Point, None] = {}

    def propose(self, fastest: Iterable[Point]) -> list[Point]:
        """The next ones to try, given the fastest so far for each case. Empty at the end."""
        if not self.tried:
            rest = self.space.points if self._exhaustive else self._random
            count = self._budget if self._exhaustive else math.ceil(self._budget / 2)
            return self._take(chain([self.space.default], rest or ()), count)
        near = chain.from_iterable(zip_longest(*map(self.space.neighbours, fastest)))
        count = min(STEP, self._budget - len(self.tried))
        return self._take(filter(None, near), count) or self._take(self._random, count)

    def stop(self) -> None:
        self._budget = len(self.tried)

    def _take(self, candidates: Iterable[Point], count: int) -> list[Point]:
        taken = []
        for point in islice((point for point in candidates if point not in self.tried), count):
            self.tried[point] = None
            taken.append(point)
        return taken


FINALISTS = 3
"""The fastest few are timed again, since the first of many noisy times is partly the luckiest."""

Entries = dict[Point, TimedCase]


class TuningSearch:
    def __init__(self, build: Build, search: SearchOrder, findings: TimingState) -> None:
        self.build, self.search, self._findings = build, search, findings
        self._races: dict[tuple[str, str], Entries] = defaultdict(dict)
        """By device model and case."""

    def enter(self, point: Point, planned: PlannedTarget) -> None:
        for trial in timed_cases_of(planned):
            self._races[planned.target.slot, trial.case_id][point] = trial

    def untimed(self) -> list[TimedCase]:
        return [
            trial
            for entries in self._races.values()
            for trial in entries.values()
            if self._is_standing(trial) and not self._rounds(trial)
        ]

    def leaders(self) -> list[Point]:
        """Whatever the later checks say of them, so that a resumed search takes the same path."""
        return [point for entries in self._races.values() for point in self._ranked(entries)[:1]]

    def finalists(self) -> list[TimedCase]:
        """With the default configuration, which the winner is measured against."""
        return [trial for entries in self._races.values() for trial in self._finalists(entries)]

    def outcomes(self, verified: set[int]) -> Iterator[Searched]:
        """`verified` are the numbers of the targets that passed every case."""
        for (_, case_id), entries in self._races.items():
            if all(map(self._was_skipped, entries.values())):
                continue
            default = entries.get(self.search.space.default) or next(iter(entries.values()))
            times = [
                (combine(rounds), trial)
                for trial in self._finalists(entries)
                if trial.planned.target.number in verified
                and len(rounds := self._rounds(trial)) >= ROUNDS
            ]
            best, winner = min(times, key=lambda pair: pair[0].median, default=(None, default))
            usual = next((timing for timing, trial in times if trial is default), None)
            case = winner.planned.build.matrix[winner.position]
            described = case_id, case.shape.sizes, case.direction
            yield Searched(winner.planned.target, *described, len(entries), best, usual)

    def _finalists(self, entries: Entries) -> list[TimedCase]:
        is_rejected, default = self._findings.is_rejected, self.search.space.default
        ranked = [p for p in self._ranked(entries) if not is_rejected(entries[p].planned.target)]
        return [entries[p] for at, p in enumerate(ranked) if at < FINALISTS or p == default]

    def _ranked(self, entries: Entries) -> list[Point]:
        """By the first round alone, which is all that most of them have."""
        times = {
            point: rounds[0].median
            for point, trial in entries.items()
            if self._is_standing(trial) and (rounds := self._rounds(trial))
        }
        return sorted(times, key=times.__getitem__)

    def _is_standing(self, trial: TimedCase) -> bool:
        findings = self._findings
        return trial.key in findings.passed and trial.planned.target.number not in findings.failed

    def _was_skipped(self, trial: TimedCase) -> bool:
        findings = self._findings
        return trial.key not in findings.passed and not findings.is_rejected(trial.planned.target)

    def _rounds(self, trial: TimedCase) -> list[Timing]:
        return self._findings.timings.rounds(*trial.key)
