"""The configurations of a kernel, and the order in which a search tries them."""

import math
import random
from collections.abc import Iterable, Iterator
from itertools import chain, islice, product, zip_longest

from orchestrator.errors import UsageError
from workers.cases import Scalar
from workers.expressions import ExpressionError, parse
from workers.kernel import Kernel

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


def broken_restriction(kernel: Kernel, params: dict[str, Scalar]) -> str | None:
    """One that cannot be evaluated, as when it divides by a parameter of 0, is not met."""
    for restriction in kernel.restrictions:
        try:
            if not parse(restriction)(kernel.defines | params):
                return restriction
        except ExpressionError:
            return restriction
    return None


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
