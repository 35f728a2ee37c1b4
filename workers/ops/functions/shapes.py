"""Chooses the values of a function's dims to try, among those that its reference accepts."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations, cycle
from typing import Literal

from workers.model.case import GRID_LIMIT
from workers.ops.functions.dims import Dim
from workers.ops.functions.probing import Observation, Prober
from workers.ops.functions.work import TooMuchWork
from workers.ops.signature import Sizes

Role = Literal["given", "probe", "quick", "edge", "empty", "large"]

PROBE_WORK = 2**19
"""A larger example is halved until it costs about this much."""
MOST_WORK = 2**23
"""Of any other shape, unless even the smallest is near that."""
TOTAL_WORK = 2**28
"""Of all the calls that choose shapes."""
HALVING_GAIN = 0.9
"""A dim is halved no further once that leaves more than this share of the work."""
KEPT_SIZE = 8
STEPS = (1, 2, 3, 4, 8, 16, 32, 64, 128, 256)

SMALL = (3, 5, 2, 4)
QUICK_SIZES = (1, 2, 17, 65, 257, 1025, 4099)
EDGE_SIZES = (3, 7, 8, 15, 16, 31, 32, 33, 63, 64, 100, 127, 128, 129, 200, 255, 513, 2049)
LONG_SIZES = (32_771, 100_003)
QUICK_MIXES = ((1,), (9, 7, 5, 3), (17, 33, 19, 3), (32,), (67, 131, 69, 2))
EDGE_MIXES = ((2,), (8,), (16,), (64,), (35, 67, 37, 2), (131, 67, 133, 1), (128, 64, 128, 1))
LONG_STEPS = (1_027, 4_099, 66_003)
PAIR_STEPS = (67, 259, 1_027)
"""The last is wanted. Those before it show how fast the work grows."""
MOST_PAIRS, LARGE_PAIRS = 10, 3
LARGE_WORK = 2**24
"""Of one such shape, and four times that of all."""
PROBE_MIXES = ((11, 37, 9, 3), (7, 3, 5, 2))


class ShapeSearch:
    def __init__(self, prober: Prober, dims: Sequence[Dim]) -> None:
        self._prober, self._dims = prober, dims
        self.example = tuple(dim.size for dim in dims)
        self.observed = {self.example: prober.example}
        """Every shape that the reference has accepted."""
        self.steps = (1,) * len(dims)
        self._limit, self._spent = math.inf, 0
        for at, size in enumerate(self.example):
            self._accepts(_with(self.example, at, 2 * size), real=False)
        self.reduced = self._halved()
        """The example's shape, or one like it that costs less."""

    def variables(self, sizes: Sizes) -> dict[str, int]:
        return {
            name: factor * size + offset
            for dim, size in zip(self._dims, sizes, strict=True)
            for name, (factor, offset) in dim.members.items()
        }

    def _accepts(self, sizes: Sizes, real: bool = True) -> Observation | None:
        """Raises `TooMuchWork`."""
        if real and self._spent > TOTAL_WORK:
            raise TooMuchWork
        seen = self._prober.accepts(self.variables(sizes), self._limit if real else None)
        if seen:
            self.observed[sizes] = seen
            self._spent += seen.work * (real and not self._prober.stays_on_meta)
        return seen

    def _halved(self) -> Sizes:
        sizes, open_dims = self.example, set(range(len(self._dims)))
        while open_dims and (work := self.observed[sizes].work) > PROBE_WORK:
            at = max(sorted(open_dims), key=sizes.__getitem__)
            quarter = sizes[at] // 4 if sizes[at] >= 8 * KEPT_SIZE else 0
            for size in filter(None, (quarter, sizes[at] // 2)):
                seen = self._accepts(smaller := _with(sizes, at, size), real=False)
                if seen and not _is_like(seen, self.observed[sizes]):
                    continue
                if seen and (size >= KEPT_SIZE or seen.work < HALVING_GAIN * work):
                    sizes = smaller
                    break
            else:
                open_dims.remove(at)
        return sizes

    def choose(self) -> dict[Sizes, Role]:
        """The shapes to try, the most telling first."""
        self._limit = max(MOST_WORK, 4 * self.observed[self.reduced].work)
        self.steps = tuple(map(self._step, range(len(self._dims))))
        chosen: dict[Sizes, Role] = {self.example: "given"}
        chosen.setdefault(self.reduced, "probe")
        for sizes, role in self._candidates():
            seen = self.observed[sizes]
            # A NaN that the example lacks marks a size without meaning, as for a variance of one.
            if role == "empty" or not seen.has_nan or self.observed[self.reduced].has_nan:
                chosen.setdefault(sizes, role)
        return chosen

    def _step(self, at: int) -> int:
        """The multiple that a dim needs. Tiny sizes cannot tell, since a size of 1 broadcasts."""
        start = self.reduced[at] * (2 if self.reduced[at] < KEPT_SIZE else 1)
        with suppress(TooMuchWork):
            for step in (step for step in STEPS if self.reduced[at] % step == 0):
                odd = self._accepts(_with(self.reduced, at, start + step))
                even = odd and self._accepts(_with(self.reduced, at, start + 2 * step))
                # Halves, as in a rotary embedding, may be unequal for the reference and no kernel.
                halved = self.observed[self.reduced].counter.halved
                if odd and even and odd.counter.halved >= min(even.counter.halved, halved):
                    return step if self.example[at] % step == 0 else 1
        return 1

    def _candidates(self) -> Iterator[tuple[Sizes, Role]]:
        if probe := next(filter(None, map(self._mixed, PROBE_MIXES)), None):
            yield probe, "probe"
        small = self._mixed(SMALL) or self.reduced
        for at in range(len(self._dims)):
            if moved := self._moved(self.reduced, at, self.reduced[at] + 1):
                yield moved, "quick"
        yield from ((sizes, "quick") for sizes in map(self._mixed, QUICK_MIXES) if sizes)
        longest = [math.inf] * len(self._dims)
        sweeps: dict[Role, Sizes] = {"quick": QUICK_SIZES, "edge": EDGE_SIZES + LONG_SIZES}
        for role, sizes in sweeps.items():
            for size in sizes:
                for at in (at for at, most in enumerate(longest) if size < most):
                    if moved := self._moved(small, at, size):
                        yield moved, role
                        # The work grows at least as fast as it has so far.
                        growth = self.observed[moved].work - self.observed[small].work
                        if size >= QUICK_SIZES[-2] and growth > 0:
                            longest[at] = min(longest[at], moved[at] * self._limit / growth)
                    elif size > self.example[at]:
                        longest[at] = size
            for at in range(len(self._dims)) if role == "quick" else ():
                with suppress(TooMuchWork):
                    if self._accepts(empty := _with(small, at, 0)):
                        yield empty, "empty"
        yield from ((sizes, "edge") for sizes in map(self._mixed, EDGE_MIXES) if sizes)
        self._limit, self._spent = LARGE_WORK, TOTAL_WORK - 4 * LARGE_WORK
        yield from ((sizes, "large") for sizes in self._large(self._mixed((2,)) or small))

    def _large(self, thin: Sizes) -> Iterator[Sizes]:
        """Each dim past a grid's limit, and then two dims large together."""
        positions = range(len(thin))
        for at in positions:
            lengths = (s[at] for s, seen in self.observed.items() if seen.work <= MOST_WORK // 2)
            if max(lengths, default=0) <= GRID_LIMIT:
                grown = self._grown(thin, [at], LONG_STEPS)
                if len(grown) < len(LONG_STEPS) and (ones := self._mixed((1,))):
                    grown = self._grown(ones, [at], LONG_STEPS)
                yield from grown[len(LONG_STEPS) - 1 :]
        for number, pair in enumerate(list(combinations(positions, 2))[::-1][:MOST_PAIRS]):
            yield from self._grown(thin, pair, PAIR_STEPS[: 3 if number < LARGE_PAIRS else 2])[1:]

    def _grown(self, start: Sizes, positions: Sequence[int], steps: Sizes) -> list[Sizes]:
        """The shapes with these dims at each size in turn, until the next would cost too much."""
        found = [start]
        for size in steps:
            if len(found) > 2:
                before, last = (self.observed[each].counter.peak for each in found[-2:])
                lengths = [each[positions[0]] for each in found[-2:]]
                power = math.log(last / before) / math.log(max(lengths[1] / lengths[0], 2))
                if last * (size / lengths[1]) ** power > LARGE_WORK / 2:
                    break
            sizes: Sizes | None = start
            for at in positions:
                sizes = sizes and self._moved(sizes, at, size)
            if not sizes:
                break
            found.append(sizes)
        return found[1:]

    def _moved(self, sizes: Sizes, at: int, wanted: int) -> Sizes | None:
        """The shape with one dim at the nearest size from `wanted` on that is accepted."""
        multiples = (self.steps[at] * times for times in (1, 2, 4, 8))
        with suppress(TooMuchWork):
            for size in dict.fromkeys(_rounded_up(wanted, each) for each in multiples):
                if self._accepts(moved := _with(sizes, at, size)):
                    return moved
        return None

    def _mixed(self, pattern: Sizes) -> Sizes | None:
        """The shape that is nearest to a repeating pattern of sizes."""
        wanted = tuple(map(_rounded_up, cycle(pattern), self.steps))
        try:
            if self._accepts(wanted):
                return wanted
        except TooMuchWork:
            return None
        sizes = self.reduced
        for at in sorted(range(len(wanted)), key=lambda at: wanted[at] / sizes[at]):
            sizes = self._moved(sizes, at, wanted[at]) or sizes
        return sizes


def _is_like(smaller: Observation, larger: Observation) -> bool:
    """Halves stay equal, and groups stay large enough for a norm's output to say something."""
    new, old = smaller.counter, larger.counter
    return new.halved >= old.halved and new.group >= min(old.group, KEPT_SIZE)


def _with(sizes: Sizes, at: int, size: int) -> Sizes:
    return (*sizes[:at], size, *sizes[at + 1 :])


def _rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step
