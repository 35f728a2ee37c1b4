"""Decides which worker does which job.

The scheduler has no I/O and no clock: the session feeds it pool events and takes its jobs and run
events, so tests and the simulation drive the very same code. It holds these invariants:

- A worker has at most one job. The job ends in one of `answered`, `refused`, `replaced` or `gone`.
- Every case of a queue is waiting, out with one worker, or answered. A lost job's cases go back to
  waiting, so no case is lost and none is answered twice.
- A result is released only when no retry can change it any more.
- The cost of a step grows with the workers and queues that changed, not with the cluster.
  So a worker that finds no job sleeps, and new work looks for a sleeper that suits it.

A free worker takes a follow-up job if one suits it, because retries hold back results. Otherwise it
takes cases from the queue that `choose_queue` picks.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count

from msgspec.structs import replace

from orchestrator.events import Event, Notice, ResultsArrived, Target, WorkerChanged
from orchestrator.run.case_queue import BATCH_SECONDS, MAX_BATCH, MAX_LOSSES, Batch, CaseQueue
from orchestrator.run.follow_ups import WaitingFollowUps
from orchestrator.run.placement import BUILT_ONLY, DeviceGroup, Hardware
from orchestrator.run.retries import Retry
from orchestrator.run.worker_table import (
    AssignedCases,
    FollowUpJob,
    GroupQueue,
    WorkerState,
    WorkerTable,
    choose_queue,
    expected_workers,
)
from workers.model.device import Device
from workers.model.job import Diagnose, Job, Reply, RunCases, TimeCase

ANSWER_SECONDS = 1.5 * BATCH_SECONDS
"""A worker whose batch takes longer than estimated answers early, with what it has."""
WORKERS_AT_USUAL_BATCH = 1000
"""Beyond this many, batches grow in step, so that the driver gets no more answers a second."""
_DOING = {RunCases: "repeating ", Diagnose: "shrinking ", TimeCase: "timing "}


class Scheduler:
    def __init__(self, hardware: Hardware, workers: int | None, build_only: bool = False) -> None:
        self._table = WorkerTable(hardware, workers)
        self._build_only = build_only
        self._queues: dict[CaseQueue, None] = {}
        self._touched: dict[CaseQueue, None] = {}
        """The queues that may have results to release."""
        self._follow_ups = WaitingFollowUps(self._table)
        self._unoffered: dict[FollowUpJob, None] = {}
        """The follow-ups for which no sleeper has been sought."""
        self._reopened: dict[GroupQueue, None] = {}
        """The groups that may have cases for their sleepers."""
        self._repeating: dict[FollowUpJob, CaseQueue] = {}
        """For each retry, the queue whose results wait for it."""
        self._ranks = count()
        self._events: list[Event] = []
        self._notices: set[Notice] = set()
        self._shown: dict[WorkerState, str] = {}
        self._is_assigned = True
        self._asked = False

    # Work comes in.

    def add(self, queues: Iterable[CaseQueue]) -> None:
        """Queues are started in the order in which they are added."""
        for queue in queues:
            self._queues[queue] = self._touched[queue] = None
            if queue.is_open:
                self._table.queue_of(queue.group).unstarted.append((next(self._ranks), queue))
                self._demand(queue.group, queue.waiting)

    def ask(self, follow_up: FollowUpJob) -> None:
        self._offer(follow_up)
        self._asked = True
        self._demand(follow_up.group, 1)

    def _offer(self, follow_up: FollowUpJob) -> None:
        self._follow_ups.add(follow_up)
        self._unoffered[follow_up] = None

    def _demand(self, group: DeviceGroup, jobs: int) -> None:
        work = self._table.queue_of(group)
        if work.demand < len(self._table.hardware.at(group)):
            self._is_assigned = False
        work.demand += jobs

    # Pool events come in.

    def hardware_changed(self) -> None:
        self._is_assigned = False

    def ready(self, device: Device) -> None:
        if (worker := self._table.workers.get(device)) and worker.state != "ready":
            self._table.release(worker)

    def delayed(self, device: Device) -> None:
        """The worker waits for a resource that another job holds, so another device may take its
        place.
        """
        if worker := self._table.workers.get(device):
            self.replaced(device, "its worker died")
            self._table.take_off_idle(worker)
            worker.state, self._is_assigned = "delayed", False

    def answered(self, device: Device, reply: Reply) -> None:
        task = self._table.release(self._table.workers[device])
        if isinstance(task, FollowUpJob):
            self._close(task)
            task.then(device, reply)
        elif task is not None:
            queue, span = task
            results = reply.results or queue.errors(span, reply.failure)
            self._retry(queue, queue.answer(span, device, results), device)

    def replaced(self, device: Device, why: str) -> None:
        """The worker died with its job, which goes back in the queue."""
        task = self._table.release(self._table.workers[device])
        if isinstance(task, FollowUpJob):
            task.losses += 1
            if task.losses < MAX_LOSSES:
                self._offer(task)
            else:
                self._close(task)
                task.give_up(why)
        elif task is not None:
            self._retry(task.queue, task.queue.lose(task.span, device, why), device)

    def refused(self, device: Device, why: str) -> None:
        """The worker's machine cannot do its job, which goes back in the queue with no blame."""
        task = self._table.release(self._table.workers[device])
        if isinstance(task, FollowUpJob):
            self._offer(task)
        elif task is not None:
            task.queue.put_back(task.span)
            self._touched[task.queue] = None
        self.gone(device, why)

    def gone(self, device: Device, why: str) -> None:
        self._is_assigned = False
        if worker := self._table.workers.get(device):
            self.replaced(device, why)
            self._table.remove(worker)
            self._shown.pop(worker, None)
            self._events.append(WorkerChanged(device, "lost", why))

    # Decisions go out.

    def workers_to_start(self) -> list[Device]:
        """The devices that now need a worker."""
        if self._is_assigned:
            return []
        self._is_assigned = True
        started = self._table.assign_workers()
        self._follow_ups.refile()
        self._events += [WorkerChanged(device, "starting") for device in started]
        return started

    def dispatch(self) -> list[tuple[Device, Job]]:
        self._asked = False
        self._release()
        table, jobs = self._table, []
        exhausted: set[GroupQueue] = set()
        for worker in list(table.awake):
            if table.may_start(worker) and (job := self._next_job(worker, exhausted)):
                jobs.append((worker.device, job))
                continue
            self._show(worker, None)
            if not table.is_at_limit:
                table.put_to_sleep(worker)
        # At the limit of `-j`, the rest is left for a later step.
        for follow_up in list(self._unoffered):
            if follow_up in self._follow_ups and table.is_at_limit:
                continue
            del self._unoffered[follow_up]
            if follow_up in self._follow_ups and (sleeper := table.sleeper_for(follow_up)):
                jobs.append((sleeper.device, self._begin(sleeper, follow_up)))
        for work in list(self._reopened):
            while sleeper := next(filter(table.may_start, work.asleep), None):
                if not (job := self._next_cases(sleeper, exhausted)):
                    break
                jobs.append((sleeper.device, job))
            if not table.is_at_limit:
                del self._reopened[work]
        return jobs

    def events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def overdue(self) -> Iterator[ResultsArrived]:
        """Results that a retry has held back for a while, to be stored as provisional."""
        for work in self._table.groups.values():
            for queue in work.started:
                yield from queue.overdue()

    def abandon(self) -> None:
        """Release every result that has arrived, and forget all other work."""
        for queue in self._queues:
            self._events += queue.release_all()
        self._table.forget_work()
        self._follow_ups.clear()
        for work in (self._queues, self._touched, self._unoffered, self._repeating):
            work.clear()

    @property
    def finished(self) -> bool:
        return not (self._queues or self._follow_ups or self._table.awaited)

    @property
    def has_pending_decisions(self) -> bool:
        """Whether another step is due even if no pool event arrives."""
        return bool(self._touched) or self._asked or not self._is_assigned

    def stranded(self) -> list[Target]:
        """The targets with work left, if there is no worker for any of it."""
        if self._table.busy or self.has_pending_decisions:
            return []
        left = [(follow_up.target, follow_up.group) for follow_up in self._follow_ups]
        left += [(queue.target, queue.group) for queue in self._queues if queue.waiting]
        if any(self._table.queue_of(group).devices for _, group in left):
            return []
        return list({target.number: target for target, _ in left}.values())

    def _release(self) -> None:
        touched, self._touched = self._touched, {}
        skipped = 0
        for queue in touched:
            self._events += queue.release()
            if queue.is_open:
                work = self._table.queue_of(queue.group)
                self._reopened[work] = None
                if queue in work.started:
                    work.by_urgency.offer(queue)
            if queue.skip_reason and queue.waiting:
                if skipped < MAX_BATCH:  # A few at a time: there may be millions.
                    skipped += queue.skip_some()
                self._touched[queue] = None
            elif queue.finished:
                self._queues.pop(queue, None)
                if queue.group in self._table.groups:
                    self._table.groups[queue.group].started.pop(queue, None)

    def _next_job(self, worker: WorkerState, exhausted: set[GroupQueue]) -> Job | None:
        if follow_up := self._follow_ups.first_for(worker):
            return self._begin(worker, follow_up)
        return self._next_cases(worker, exhausted)

    def _begin(self, worker: WorkerState, follow_up: FollowUpJob) -> Job:
        self._follow_ups.remove(follow_up)
        self._table.occupy(worker, follow_up)
        self._show(worker, follow_up.target, _DOING[type(follow_up.job)])
        return replace(follow_up.job, emulator=follow_up.group.needs.emulator)

    def _next_cases(self, worker: WorkerState, exhausted: set[GroupQueue]) -> Job | None:
        queue = choose_queue(worker, exhausted)
        self._table.move(worker, queue)
        if queue is None:
            return None
        stretch = max(len(self._table.workers) / WORKERS_AT_USUAL_BATCH, 1.0)
        span = queue.take(expected_workers(queue, self._table.queue_of(queue.group)), stretch)
        self._table.occupy(worker, AssignedCases(queue, span))
        target = queue.target
        self._show(worker, target)
        indices = list(queue.indices[span.start : span.stop])
        build_only = self._build_only or target.note == BUILT_ONLY
        about = target.kernel_index, target.variant, indices, stretch * ANSWER_SECONDS, build_only
        return RunCases(*about, emulator=queue.group.needs.emulator)

    def _retry(self, queue: CaseQueue, batch: Batch | None, device: Device) -> None:
        self._touched[queue] = None
        if batch and queue.repeats and not queue.skip_reason:
            not_passed = [at for at, result in enumerate(batch.results) if result.status != "pass"]
            if not_passed:
                ask = partial(self._repeat, queue)
                Retry(queue, batch, self._table, ask, self._tell_once).begin(not_passed, [device])

    def _repeat(self, queue: CaseQueue, follow_up: FollowUpJob) -> None:
        self._offer(follow_up)
        self._repeating[follow_up] = queue

    def _close(self, follow_up: FollowUpJob) -> None:
        if queue := self._repeating.pop(follow_up, None):
            self._touched[queue] = None

    def _tell_once(self, notice: Notice) -> None:
        if notice not in self._notices:
            self._notices.add(notice)
            self._events.append(notice)

    def _show(self, worker: WorkerState, target: Target | None, verb: str = "") -> None:
        doing = verb + target.label if target else ""
        if self._shown.get(worker) != doing:
            self._shown[worker] = doing
            event = WorkerChanged(worker.device, "busy" if doing else "idle", doing, target)
            self._events.append(event)
