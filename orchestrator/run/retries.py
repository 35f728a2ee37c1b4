"""Retries: a failure runs again, and a skip is offered to a device that differs.

| first | elsewhere | first device again | verdict                      |
|-------|-----------|--------------------|------------------------------|
| fails | fails     |                    | the kernel is wrong          |
| fails | passes    | passes             | flaky                        |
| fails | passes    | fails              | fails, and names the device  |

With no other hardware of the model, the second step is left out.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import islice

from orchestrator.events import Notice
from orchestrator.run.case_queue import BATCH_SECONDS, WORKER_LOST, Batch, CaseQueue, is_costly
from orchestrator.run.placement import device_label, same_hardware
from orchestrator.run.worker_table import FollowUpJob, SomeDevices, WorkerTable
from workers.backends import find_backend
from workers.model.device import Device
from workers.model.job import Reply, RunCases
from workers.model.result import Result

MORE_MEMORY = 1.25
"""A device of the same model differs if it has this many times the memory."""
ENOUGH_CRASHES = 10
"""After so many crashes of a build have repeated, further ones are believed at once."""
ENOUGH_FAILURES = 2
"""After so many failures of a Python kernel have repeated in a new process, none is started."""

RetryResults = Iterable[tuple[int, Result]]
"""Offsets into the batch, each with the result of its retry."""


class Retry:
    """Runs a batch's failures and skips again, and records in its results what that shows."""

    def __init__(
        self,
        queue: CaseQueue,
        batch: Batch,
        table: WorkerTable,
        ask: Callable[[FollowUpJob], None],
        tell: Callable[[Notice], None],
    ) -> None:
        self._queue, self._batch = queue, batch
        self._results = batch.results
        self._table, self._ask, self._tell = table, ask, tell

    def begin(self, offsets: list[int], tried: list[Device]) -> None:
        """The results at `offsets` come from the last device of `tried`; the earlier ones skipped
        them.
        """
        first = tried[-1]
        if _lost_its_worker(self._results[offsets[0]]):
            # It never gave a verdict, and the node may be what kills the workers.
            if others := self._same_model(first):
                self._again(offsets, others, partial(self._rerun_elsewhere, tried))
            return
        if failed := [at for at in offsets if _may_not_repeat(self._results[at])]:
            others = self._same_model(first)
            if not others:
                failed = [at for at in failed if not self._is_confirmed(self._results[at])]
            self._again(failed, others or [first], partial(self._repeated, first, None))
        skipped = [at for at in offsets if _was_left_out(self._results[at])]
        if skipped and (unlike := self._different(tried)):
            self._again(skipped, unlike, partial(self._rerun_elsewhere, tried))

    def _is_confirmed(self, result: Result) -> bool:
        """Whether one more try on the same hardware would cost more than it could tell."""
        if is_costly(result):  # The worker has tried it twice.
            return True
        enough = self._queue.repeated_crashes >= ENOUGH_CRASHES
        return result.status == "crash" and (result.attempts > 1 or enough)

    def _same_model(self, first: Device) -> Collection[Device]:
        def is_other(device: Device) -> bool:
            return not same_hardware(device, first) and self._table.has_worker(device)

        alike = self._table.hardware.able(self._queue.group.needs, first.model)
        return SomeDevices(alike, is_other)

    def _different(self, tried: list[Device]) -> Collection[Device]:
        def differs(device: Device) -> bool:
            return all(
                device.model != t.model or device.memory > MORE_MEMORY * t.memory for t in tried
            )

        work = self._table.queue_of(self._queue.group)
        return SomeDevices(work.devices, differs) if any(map(differs, work.sorts.values())) else ()

    def _repeated(
        self, first: Device, passed_on: Device | None, device: Device, outcomes: RetryResults
    ) -> None:
        doubtful = []
        for at, again in outcomes:
            result = self._results[at]
            result.attempts += again.attempts
            self._queue.repeated_crashes += again.status == "crash"
            self._queue.repeated_failures += again.failure is not None
            if again.held:
                if passed_on is None and not same_hardware(device, first):
                    doubtful.append(at)
                result.intermittent = True
                result.note = f"passed when repeated on {device_label(device)}"
            elif passed_on and again.failure and same_hardware(device, first):
                result.intermittent = again.intermittent
                result.note = (
                    f"failed twice on {device_label(first)} and passed on "
                    f"{device_label(passed_on)}, which is the same model: suspect the device"
                )
                where = first.node if first.kind == "cpu" else device_label(first)
                self._tell(Notice(f"{where} may be faulty: cases fail there and pass elsewhere"))
        self._again(doubtful, [first], partial(self._repeated, first, device))

    def _rerun_elsewhere(self, tried: list[Device], device: Device, outcomes: RetryResults) -> None:
        offsets = []
        for at, result in outcomes:
            self._results[at], self._batch.moved[at] = result, device
            offsets.append(at)
        if offsets:
            self.begin(offsets, [*tried, device])

    def _again(
        self,
        offsets: list[int],
        devices: Collection[Device],
        then: Callable[[Device, RetryResults], None],
    ) -> None:
        if not offsets:
            return

        def answered(device: Device, reply: Reply) -> None:
            then(device, zip(offsets, reply.results, strict=False))
            if reply.results:
                self._again(offsets[len(reply.results) :], devices, then)
            settle()

        def settle(_why: str = "") -> None:
            self._batch.repeats -= 1

        target = self._queue.target
        indices = [self._results[at].index for at in offsets]
        # A new process costs milliseconds where it is a fork, and seconds where it is not.
        backend = find_backend(target.backend)
        fresh = backend.forkable and all(each.kind == "cpu" for each in islice(devices, 1))
        if backend.convention == "array":  # It also imports the kernel anew, which may be slow.
            fresh &= self._queue.repeated_failures < ENOUGH_FAILURES
        job = RunCases(target.kernel_index, target.variant, indices, BATCH_SECONDS, fresh=fresh)
        self._batch.repeats += 1
        self._ask(FollowUpJob(target, self._queue.group, job, answered, settle, devices))


def _lost_its_worker(result: Result) -> bool:
    return result.failure is not None and result.failure.cause == WORKER_LOST


def _was_left_out(result: Result) -> bool:
    return result.status == "skip" and not result.held


def _may_not_repeat(result: Result) -> bool:
    if result.failure is None or result.failure.check == "build":
        return False
    if result.failure.cause == "sequence":  # The worker knows that it passes on its own.
        return False
    return result.status in ("fail", "crash", "timeout", "error")
