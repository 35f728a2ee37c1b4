"""One search: of one kernel and dtype, with a ranking for each timed case on each device model."""

from collections import defaultdict
from collections.abc import Iterator

from orchestrator.events import Searched
from orchestrator.performance.lab import ROUNDS, TimedCase, TimingState, timed_cases_of
from orchestrator.performance.space import Point, SearchOrder
from orchestrator.reports.rounds import combine
from orchestrator.run.plan import PlannedTarget
from orchestrator.run.selection import Build
from workers.results import Timing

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
