"""The steps that `bench` and `tune` share: tracking which builds pass, and timing their cases."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from orchestrator.events import Event, ResultsArrived, Target, TargetsAdded, Timed
from orchestrator.reports.tally import Timings
from orchestrator.run.case_queue import PlannedTarget
from orchestrator.run.planner import NOWHERE
from orchestrator.run.selection import Build
from orchestrator.run.session import Session
from orchestrator.run.worker_table import FollowUpJob
from workers.model.device import Device
from workers.model.job import CacheState, Reply, TimeCase
from workers.model.result import FAILING, Timing, Verdict

ROUNDS = 3


class TimedCase(NamedTuple):
    """One case of a build, on one device model."""

    planned: PlannedTarget
    position: int
    """The case's index in the build's matrix."""

    @property
    def case_id(self) -> str:
        return self.planned.build.case_id(self.position)

    @property
    def key(self) -> tuple[int, str]:
        return self.planned.target.number, self.case_id

    def timed(self, device: Device, timing: Timing) -> Timed:
        shape = self.planned.build.matrix[self.position].shape.sizes
        return Timed(self.planned.target, device, self.case_id, shape, timing)


class TimingState:
    """Collects passes, failures and times from events. Replaying a stored run restores it."""

    def __init__(self) -> None:
        self.timings = Timings()
        self.passed: set[tuple[int, str]] = set()
        """The `TimedCase.key` of every case that passed."""
        self._targets: dict[tuple[int, str], Target] = {}
        self._answered: Counter[int] = Counter()
        self.failed: set[int] = set()
        """The numbers of the targets that failed."""
        self._rejected: set[str] = set()

    def handle(self, event: Event) -> None:
        match event:
            case TargetsAdded():
                for target in event.targets:
                    self._targets[target.kernel_index, _key_of(target)] = target
            case ResultsArrived(target, _, results):
                self._answered[target.number] += len(results)
                self.passed.update((target.number, r.id) for r in results if r.held)
                if any(result.status in FAILING - {"xpass"} for result in results):
                    self.reject(target)
            case Timed():
                self.timings.add(event)

    def reject(self, target: Target) -> None:
        self.failed.add(target.number)
        self._rejected.add(_key_of(target))

    def is_rejected(self, target: Target) -> bool:
        """Whether any case of this configuration has failed on this device model."""
        return _key_of(target) in self._rejected

    def passed_all(self, target: Target, checks: Iterable[Build]) -> bool:
        """Whether these builds ran to their end on the target's model, and none failed."""
        found = (self._targets.get((build.kernel_index, _key_of(target))) for build in checks)
        complete = all(each and self.is_complete(each) for each in found)
        return complete and not self.is_rejected(target)

    def is_complete(self, target: Target) -> bool:
        return self._answered[target.number] >= target.cases


def timed_cases_of(planned: PlannedTarget) -> Iterator[TimedCase]:
    return (TimedCase(planned, position) for position in planned.build.indices)


def timeable(session: Session, builds: Sequence[Build], state: TimingState) -> list[PlannedTarget]:
    """Returns the builds' targets on real devices, and skips the rest, such as interpreted ones."""
    found = []
    for planned in session.place(builds):
        target = planned.target
        if target.slot != NOWHERE and not target.note:
            found.append(planned)
        elif not state.is_complete(target):
            stand_in = f"not timed: there is no device for it, so it would be {target.note}"
            skip(session, planned, stand_in if target.note else session.why_not(planned))
    return found


def skip(session: Session, planned: PlannedTarget, reason: str) -> None:
    target, build, _ = planned
    results = [build.matrix.result(index, Verdict("skip", note=reason)) for index in build.indices]
    session.emit(ResultsArrived(target, None, results))


def time_each(
    session: Session,
    timed_cases: Iterable[TimedCase],
    seconds: float,
    cache: CacheState | None,
    then: Callable[[TimedCase, Device, Reply], None],
) -> None:
    """Times one round of each case. Each is judged again first, and has its device to itself."""
    for case in timed_cases:
        target, build, group = case.planned
        timed = build.matrix[case.position]
        job = TimeCase(target.kernel_index, target.variant, timed, seconds, cache=cache)
        give_up = partial(_give_up, session, case)
        session.ask(FollowUpJob(target, group, job, partial(then, case), give_up, alone=True))
    session.finish()


def _give_up(session: Session, case: TimedCase, why: str) -> None:
    session.incomplete.append(f"{case.case_id} could not be timed: {why}")


def _key_of(target: Target) -> str:
    """Identifies a configuration on a device model, whichever copy of the kernel the target is."""
    params = sorted(target.variant.params.items())
    return f"{target.label} {params} {target.slot}"
