"""What earlier work says about a target: which cases are done, and which to run first."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from orchestrator.errors import UsageError
from orchestrator.events import Event, ResultsArrived, Target
from orchestrator.run.backlog import CaseQueue, is_costly
from orchestrator.run.plan import PlannedTarget
from orchestrator.run.selection import Build
from orchestrator.store import StoredRun
from workers.cases import variant_label

MAX_EARLY_CASES = 64
"""Per target."""


class ResumeState:
    """Listens to the replay of a run that is resumed."""

    def __init__(self) -> None:
        self.done: dict[int, array[int]] = defaultdict(lambda: array("I"))
        self.timeouts: Counter[int] = Counter()

    def handle(self, event: Event) -> None:
        if isinstance(event, ResultsArrived):
            number = event.target.number
            self.done[number].extend(result.index for result in event.results)
            self.timeouts[number] += sum(map(is_costly, event.results))

    def queue(self, planned: PlannedTarget, left_out: Sequence[int] = ()) -> CaseQueue:
        number = planned.target.number
        done = self.done.pop(number, None) or left_out
        return CaseQueue(planned, planned.build.indices, done, self.timeouts[number])


class RunOrder:
    """The order that the previous run suggests: its failures first, then the slowest."""

    def __init__(self, run: StoredRun | None = None) -> None:
        self._seconds: Counter[str] = Counter()
        self._failed: dict[str, dict[int, str]] = defaultdict(dict)
        self._hung: set[str] = set()
        if run is None:
            return
        with suppress(UsageError):  # An unreadable history only costs the ordering.
            for number, seconds in run.seconds().items():
                self._seconds[_label(run.targets[number])] += round(seconds * 1000)
            for target, _, result in run.failures(per_target=MAX_EARLY_CASES):
                self._failed[_label(target)][result.index] = result.id
                if is_costly(result):
                    self._hung.add(_label(target))

    def ordered(self, builds: Sequence[Build]) -> Iterator[Build]:
        """Builds that can share references stay together."""
        groups: dict[bytes, list[Build]] = defaultdict(list)
        for build in builds:
            groups[build.reference_key].append(build)
        for group in sorted(groups.values(), key=self._urgency):
            yield from sorted(group, key=lambda build: self._urgency([build]))

    def early_cases(self, build: Build) -> list[int]:
        """Its cases that failed. None after a timeout: those must be met in plan order."""
        if build.label in self._hung or build.label not in self._failed:
            return []
        return sorted(
            index
            for index, case_id in self._failed[build.label].items()
            if index in build.indices and build.case_id(index) == case_id
        )

    def _urgency(self, builds: list[Build]) -> tuple[bool, int]:
        failed = any(build.label in self._failed for build in builds)
        return not failed, -sum(self._seconds[build.label] for build in builds)


def _label(target: Target) -> str:
    return variant_label(target.kernel, target.variant)
