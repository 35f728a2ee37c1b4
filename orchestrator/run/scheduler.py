"""Who does what next. It has no I/O and no clock, so it can be tested and simulated.

A free worker takes a follow-up job if one suits it, and otherwise cases: see `choosing.py`.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count

from orchestrator.events import Event, Notice, ResultsArrived, Target, WorkerChanged
from orchestrator.run.backlog import BATCH_SECONDS, MAX_BATCH, MAX_LOSSES, Backlog, Batch
from orchestrator.run.choosing import choose_backlog, expected_workers
from orchestrator.run.crew import Cases, Crew, Errand, Hand, Lane
from orchestrator.run.placement import BUILT_ONLY, Hardware, Place
from orchestrator.run.repeats import Review
from workers.cases import variant_label
from workers.devices import Device
from workers.jobs import Diagnose, Job, Reply, RunCases, TimeCase

ANSWER_SECONDS = 1.5 * BATCH_SECONDS
"""A worker whose batch turns out long answers with what it has."""
_DOING = {RunCases: "repeating ", Diagnose: "shrinking ", TimeCase: "timing "}


class Scheduler:
    def __init__(self, hardware: Hardware, workers: int | None, build_only: bool = False) -> None:
        self._crew = Crew(hardware, workers)
        self._build_only = build_only
        self._backlogs: dict[Backlog, None] = {}
        self._touched: dict[Backlog, None] = {}
        self._errands: dict[Errand, None] = {}
        self._repeating: dict[Errand, Backlog] = {}
        self._ranks = count()
        self._events: list[Event] = []
        self._notices: set[Notice] = set()
        self._shown: dict[Hand, str] = {}
        self._staffed = True
        self._asked = False

    # Work comes in.

    def add(self, backlogs: Iterable[Backlog]) -> None:
        """Backlogs are begun in the order in which they are added."""
        for backlog in backlogs:
            self._backlogs[backlog] = self._touched[backlog] = None
            if backlog.is_open:
                self._crew.lane(backlog.place).untouched.append((next(self._ranks), backlog))
                self._demand(backlog.place, backlog.waiting)

    def ask(self, errand: Errand) -> None:
        self._errands[errand] = None
        self._asked = True
        self._demand(errand.place, 1)

    def _demand(self, place: Place, jobs: int) -> None:
        lane = self._crew.lane(place)
        if lane.demand < len(self._crew.hardware.at(place)):
            self._staffed = False
        lane.demand += jobs

    # News comes in.

    def hardware_changed(self) -> None:
        self._staffed = False

    def ready(self, device: Device) -> None:
        if (hand := self._crew.hands.get(device)) and hand.state != "ready":
            self._crew.relieve(hand)

    def delayed(self, device: Device) -> None:
        if hand := self._crew.hands.get(device):
            self.replaced(device, "its worker died")
            del self._crew.idle[hand]
            hand.state, self._staffed = "delayed", False

    def answered(self, device: Device, reply: Reply) -> None:
        task = self._crew.relieve(self._crew.hands[device])
        if isinstance(task, Errand):
            self._close(task)
            task.then(device, reply)
        elif task is not None:
            backlog, span = task
            results = reply.results or backlog.errors(span, reply.failure)
            self._review(backlog, backlog.answer(span, device, results), device)

    def replaced(self, device: Device, why: str) -> None:
        """The worker died with its job, which goes back in the queue."""
        task = self._crew.relieve(self._crew.hands[device])
        if isinstance(task, Errand):
            task.losses += 1
            if task.losses < MAX_LOSSES:
                self._errands[task] = None
            else:
                self._close(task)
                task.give_up(why)
        elif task is not None:
            self._review(task.backlog, task.backlog.lose(task.span, device, why), device)

    def gone(self, device: Device, why: str) -> None:
        self._staffed = False
        if hand := self._crew.hands.get(device):
            self.replaced(device, why)
            self._crew.dismiss(hand)
            self._shown.pop(hand, None)
            self._events.append(WorkerChanged(device, "lost", why))

    # Decisions go out.

    def vacancies(self) -> list[Device]:
        """The devices that now need a worker."""
        if self._staffed:
            return []
        self._staffed = True
        hired = self._crew.restaff()
        self._events += [WorkerChanged(device, "starting") for device in hired]
        return hired

    def dispatch(self) -> list[tuple[Device, Job]]:
        self._asked = False
        self._release()
        jobs = []
        exhausted: set[Lane] = set()
        for hand in list(self._crew.idle):
            job = self._next_job(hand, exhausted) if self._crew.may_start(hand) else None
            if job is None:
                self._show(hand, "")
            else:
                jobs.append((hand.device, job))
        return jobs

    def events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def overdue(self) -> Iterator[ResultsArrived]:
        """Results that have been kept waiting, for the store alone."""
        for lane in self._crew.lanes.values():
            for backlog in lane.begun:
                yield from backlog.overdue()

    def abandon(self) -> None:
        """Release every result that has arrived, and forget all other work."""
        for backlog in self._backlogs:
            self._events += backlog.release_all()
        self._crew.forget_work()
        for work in (self._backlogs, self._touched, self._errands, self._repeating):
            work.clear()

    @property
    def finished(self) -> bool:
        return not (self._backlogs or self._errands or self._crew.awaited)

    @property
    def has_chores(self) -> bool:
        """Whether there is more to decide without any news."""
        return bool(self._touched) or self._asked or not self._staffed

    def stranded(self) -> list[Target]:
        """The targets with work left, if there is no worker for any of it."""
        if self._crew.busy or self.has_chores:
            return []
        left = [(errand.target, errand.place) for errand in self._errands]
        left += [(backlog.target, backlog.place) for backlog in self._backlogs if backlog.waiting]
        if any(self._crew.lane(place).devices for _, place in left):
            return []
        return list({target.number: target for target, _ in left}.values())

    def _release(self) -> None:
        touched, self._touched = self._touched, {}
        skipped = 0
        for backlog in touched:
            self._events += backlog.release()
            if backlog.skip_reason and backlog.waiting:
                if skipped < MAX_BATCH:  # A few at a time: there may be millions.
                    skipped += backlog.skip_some()
                self._touched[backlog] = None
            elif backlog.finished:
                self._backlogs.pop(backlog, None)
                if backlog.place in self._crew.lanes:
                    self._crew.lanes[backlog.place].begun.pop(backlog, None)

    def _next_job(self, hand: Hand, exhausted: set[Lane]) -> Job | None:
        if errand := next((e for e in self._errands if self._crew.suits(hand, e)), None):
            del self._errands[errand]
            self._crew.occupy(hand, errand)
            self._show(hand, _DOING[type(errand.job)] + _label(errand.target))
            return errand.job
        backlog = choose_backlog(hand, exhausted)
        self._crew.move(hand, backlog)
        if backlog is None:
            return None
        span = backlog.take(expected_workers(backlog, self._crew.lane(backlog.place)))
        self._crew.occupy(hand, Cases(backlog, span))
        target = backlog.target
        self._show(hand, _label(target))
        indices = list(backlog.indices[span.start : span.stop])
        build_only = self._build_only or target.note == BUILT_ONLY
        return RunCases(target.kernel_index, target.variant, indices, ANSWER_SECONDS, build_only)

    def _review(self, backlog: Backlog, batch: Batch | None, device: Device) -> None:
        self._touched[backlog] = None
        if batch and backlog.repeats and not backlog.skip_reason:
            odd = [at for at, result in enumerate(batch.results) if result.status != "pass"]
            if odd:
                ask = partial(self._repeat, backlog)
                Review(backlog, batch, self._crew, ask, self._tell_once).begin(odd, [device])

    def _repeat(self, backlog: Backlog, errand: Errand) -> None:
        self._errands[errand] = None
        self._repeating[errand] = backlog

    def _close(self, errand: Errand) -> None:
        if backlog := self._repeating.pop(errand, None):
            self._touched[backlog] = None

    def _tell_once(self, notice: Notice) -> None:
        if notice not in self._notices:
            self._notices.add(notice)
            self._events.append(notice)

    def _show(self, hand: Hand, doing: str) -> None:
        if self._shown.get(hand) != doing:
            self._shown[hand] = doing
            self._events.append(WorkerChanged(hand.device, "busy" if doing else "idle", doing))


def _label(target: Target) -> str:
    return variant_label(target.kernel, target.variant)
