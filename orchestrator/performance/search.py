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
"""The most configurations that are tried without a `--budget`."""
MAX_LISTED = 200_000
"""A space with more points, restrictions aside, is sampled and never listed."""
STEP = 8
"""Configurations tried before a search looks again at which are the fastest."""

Point = tuple[int, ...]
"""A configuration: for each parameter, a position in its list of values."""

FINALISTS = 3
"""How many of the fastest are timed again: the best of many noisy times is partly luck."""

Candidates = dict[Point, TimedCase]


class Space:
    """The configurations of a kernel's `tune` parameters."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._lengths = [len(values) for values in kernel.tune.values()]
        self.default: Point = (0,) * len(self._lengths)
        self.points: list[Point] | None = None
        """Every point that the restrictions allow, unless there are too many to list."""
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
        """The allowed points that differ in one parameter, nearest first."""
        moves = [(axis, to) for axis, length in enumerate(self._lengths) for to in range(length)]
        moves.sort(key=lambda move: abs(move[1] - point[move[0]]))
        moved = ((*point[:axis], to, *point[axis + 1 :]) for axis, to in moves)
        return [other for other in moved if other != point and self.allows(other)]


class SearchOrder:
    """Proposes every point if the budget allows; else half at random, and half near the fastest."""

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
        """The next points to try, given the fastest so far for each case. Empty at the end."""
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


class TuningSearch:
    """Ranks the configurations of one build, separately for each device model and timed case."""

    def __init__(self, build: Build, order: SearchOrder, state: TimingState) -> None:
        self.build, self.order, self._state = build, order, state
        self._candidates: dict[tuple[str, str], Candidates] = defaultdict(dict)
        """The configurations tried, by device model and case id."""

    def add(self, point: Point, planned: PlannedTarget) -> None:
        for case in timed_cases_of(planned):
            self._candidates[planned.target.slot, case.case_id][point] = case

    def untimed(self) -> list[TimedCase]:
        cases = (case for each in self._candidates.values() for case in each.values())
        return [case for case in cases if self._passed_screening(case) and not self._rounds(case)]

    def fastest(self) -> list[Point]:
        """The best point of each case. Later checks are ignored, so a resumed search repeats it."""
        return [point for each in self._candidates.values() for point in self._ranked(each)[:1]]

    def finalists(self) -> list[TimedCase]:
        """The fastest few of each case, and the default, which the winner is measured against."""
        return [case for each in self._candidates.values() for case in self._finalists(each)]

    def outcomes(self, verified: set[int]) -> Iterator[Searched]:
        """Yields each case's winner. `verified` numbers the targets that passed every case."""
        for (_, case_id), candidates in self._candidates.items():
            if all(map(self._was_skipped, candidates.values())):
                continue
            default = candidates.get(self.order.space.default) or next(iter(candidates.values()))
            times = [
                (combine(rounds), case)
                for case in self._finalists(candidates)
                if case.planned.target.number in verified
                and len(rounds := self._rounds(case)) >= ROUNDS
            ]
            best, winner = min(times, key=lambda pair: pair[0].median, default=(None, default))
            usual = next((timing for timing, case in times if case is default), None)
            timed = winner.planned.build.matrix[winner.position]
            described = case_id, timed.shape.sizes, timed.direction
            yield Searched(winner.planned.target, *described, len(candidates), best, usual)

    def _finalists(self, candidates: Candidates) -> list[TimedCase]:
        rejected, default = self._state.is_rejected, self.order.space.default
        ranked = [p for p in self._ranked(candidates) if not rejected(candidates[p].planned.target)]
        return [candidates[p] for at, p in enumerate(ranked) if at < FINALISTS or p == default]

    def _ranked(self, candidates: Candidates) -> list[Point]:
        """Sorts points by their first round alone, which is all that most of them have."""
        times = {
            point: rounds[0].median
            for point, case in candidates.items()
            if self._passed_screening(case) and (rounds := self._rounds(case))
        }
        return sorted(times, key=times.__getitem__)

    def _passed_screening(self, case: TimedCase) -> bool:
        number = case.planned.target.number
        return case.key in self._state.passed and number not in self._state.failed

    def _was_skipped(self, case: TimedCase) -> bool:
        state = self._state
        return case.key not in state.passed and not state.is_rejected(case.planned.target)

    def _rounds(self, case: TimedCase) -> list[Timing]:
        return self._state.timings.rounds(*case.key)
