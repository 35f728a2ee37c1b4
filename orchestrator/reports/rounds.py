"""A case is timed in several rounds, some time apart. This makes one timing of them."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from orchestrator.events import Timed
from workers.model.result import Timing


def combine(rounds: Sequence[Timing]) -> Timing:
    """The middle median, in an interval that spans them all.

    Launches within a round share the machine's state, so one round's interval alone is too narrow.
    """
    medians = sorted(timing.median for timing in rounds)
    return replace(
        rounds[0],
        median=(medians[len(medians) // 2] + medians[(len(medians) - 1) // 2]) / 2,
        low=min(timing.low for timing in rounds),
        high=max(timing.high for timing in rounds),
        repeats=sum(timing.repeats for timing in rounds),
    )


class Timings:
    def __init__(self) -> None:
        self._rounds: dict[tuple[int, str], list[Timed]] = {}

    def add(self, timed: Timed) -> None:
        self._rounds.setdefault((timed.target.number, timed.case_id), []).append(timed)

    def rounds(self, target: int, case_id: str) -> list[Timing]:
        return [timed.timing for timed in self._rounds.get((target, case_id), ())]

    def __len__(self) -> int:
        return len(self._rounds)

    def __iter__(self) -> Iterator[Timed]:
        """One for each target and case."""
        for key, (first, *_) in self._rounds.items():
            yield replace(first, timing=combine(self.rounds(*key)))
