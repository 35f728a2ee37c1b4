"""The cases of one target: handed to workers in spans, and released as results in plan order.

A result waits for all earlier ones. Which cases are skipped after repeated timeouts therefore
depends neither on the number of workers nor on which of them answers first.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from orchestrator.events import ResultsArrived, Target
from orchestrator.run.placement import DeviceGroup
from orchestrator.run.selection import Build
from workers.model.device import Device
from workers.model.result import Failure, Result, Verdict

BATCH_SECONDS = 0.5
FIRST_BATCH = 16
MAX_BATCH = 4096
MIN_BATCH_SECONDS = 0.01
"""Less work than this is not worth a message."""
CASE_OVERHEAD_SECONDS = 2e-5
MAX_TIMEOUTS = 3
MAX_LOSSES = 3
"""How many workers a case may kill while it runs alone, before it is reported as a crash."""
WORKER_LOST = "worker_lost"
_COSTLY = {WORKER_LOST: "lost workers", "out_of_memory": "runaway allocations"}
"""The causes of a crash that take as long as a timeout, and count toward `MAX_TIMEOUTS`."""


class PlannedTarget(NamedTuple):
    """A target with its cases, and the devices that may run them."""

    target: Target
    build: Build
    group: DeviceGroup


class Span(NamedTuple):
    """A range of positions in a queue's `indices`."""

    start: int
    stop: int
    losses: int = 0
    """How many workers died with it. After the first, its cases go out one by one."""


@dataclass(slots=True)
class Batch:
    """Consecutive results that wait to be released."""

    stop: int
    device: Device | None
    results: list[Result]
    moved: dict[int, Device] = field(default_factory=dict)
    """By offset, the device that gave the final result, where that is another one."""
    repeats: int = 0
    """How many retries that may change these results are still out."""
    waited: int = 0
    """How many calls of `overdue` it has waited through."""


class CaseQueue:
    def __init__(
        self,
        planned: PlannedTarget,
        indices: Sequence[int],
        done: Iterable[int] = (),
        timeouts: int = 0,
    ) -> None:
        """`done` are the indices that need no run, ascending."""
        self.target, self.build, self.group = planned
        self.indices = indices
        self.skip_reason: str | None = None
        """Once set, the driver itself answers the cases that are not yet released."""
        self.repeats = True
        """Whether failures are retried."""
        self.repeated_crashes = self.repeated_failures = 0
        self.reference_key = self.build.reference_key
        self.workers = 0
        self._skip_device: Device | None = None
        self._timeouts = 0
        self._pending: list[Span] = []
        self._batches: dict[int, Batch] = {}
        self._released = 0
        self._seconds = 0.0
        self._timed = 0
        self._leave_out(done)
        self.waiting = sum(span.stop - span.start for span in self._pending)
        for _ in range(timeouts):
            self._count_timeout(None, "timeouts")

    @property
    def finished(self) -> bool:
        return self._released == len(self.indices)

    @property
    def is_open(self) -> bool:
        """Whether it has cases for a worker."""
        return self.waiting > 0 and not self.skip_reason

    @property
    def seconds_per_case(self) -> float:
        """An estimate. Before any result, the first batch is assumed to fill its time."""
        if not self._timed:
            return BATCH_SECONDS / FIRST_BATCH
        return self._seconds / self._timed + CASE_OVERHEAD_SECONDS

    def take(self, sharing: int, stretch: float = 1.0) -> Span:
        """The next cases: enough for one batch, but leaving some for `sharing` workers.

        A batch takes `stretch` times as long as usual.
        """
        each = self.seconds_per_case / stretch
        fair = max(self.waiting / sharing, MIN_BATCH_SECONDS / each)
        return self._take(max(1, int(min(BATCH_SECONDS / each, fair, MAX_BATCH))))

    def answer(self, span: Span, device: Device | None, results: list[Result]) -> Batch:
        """File the results of a prefix of the span. The rest waits for a worker again."""
        stop = span.start + len(results)
        if stop < span.stop:
            self.put_back(span._replace(start=stop))
        # Older batches count for less, since sizes change along a matrix.
        self._seconds = self._seconds / 2 + sum(result.seconds for result in results)
        self._timed = self._timed // 2 + len(results)
        self._batches[span.start] = batch = Batch(stop, device, results)
        return batch

    def lose(self, span: Span, device: Device, why: str) -> Batch | None:
        """The span's worker died. Returns the result of a case that is given up on."""
        if span.losses < MAX_LOSSES:
            self.put_back(span._replace(losses=span.losses + 1))
            return None
        message = f"The case took its worker down {MAX_LOSSES} times, and was given up on: {why}"
        failure = Failure("launch", WORKER_LOST, message)
        result = self.build.matrix.result(self.indices[span.start], Verdict("crash", failure))
        result.attempts = MAX_LOSSES
        return self.answer(span, device, [result])

    def errors(self, span: Span, failure: Failure | None) -> list[Result]:
        """The results of a span whose op did not load on its worker."""
        indices = self.indices[span.start : span.stop]
        return [self.build.matrix.result(index, Verdict("error", failure)) for index in indices]

    def skip_some(self) -> int:
        """Answers one batch of waiting cases as skips, and returns how many."""
        span = self._take(MAX_BATCH)
        self.answer(span, self._skip_device, self._skips(self.indices[span.start : span.stop]))
        return span.stop - span.start

    def release(self) -> Iterator[ResultsArrived]:
        """The results that nothing can change any more."""
        while (batch := self._batches.get(self._released)) and not batch.repeats:
            del self._batches[self._released]
            self._released = batch.stop
            self._cut_off(batch)
            yield from self._events(batch)

    def overdue(self) -> Iterator[ResultsArrived]:
        """The results that were already waiting at the last call, as they stand. Each is given
        once.
        """
        for batch in self._batches.values():
            batch.waited += 1
            if batch.waited == 2:
                yield from self._events(batch)

    def release_all(self) -> Iterator[ResultsArrived]:
        """For a run that stops: all that has arrived, whatever is missing before it."""
        for start in sorted(self._batches):
            batch = self._batches.pop(start)
            self._cut_off(batch)
            yield from self._events(batch)

    def _take(self, count: int) -> Span:
        span = heapq.heappop(self._pending)
        stop = min(span.stop, span.start + (1 if span.losses else count))
        if stop < span.stop:
            heapq.heappush(self._pending, span._replace(start=stop))
        self.waiting -= stop - span.start
        return span._replace(stop=stop)

    def put_back(self, span: Span) -> None:
        heapq.heappush(self._pending, span)
        self.waiting += span.stop - span.start

    def _leave_out(self, done: Iterable[int]) -> None:
        gaps: list[list[int]] = []
        at = 0
        for index in done:
            if at == len(self.indices) or self.indices[at] != index:
                at = bisect_left(self.indices, index)
            if gaps and gaps[-1][1] == at:
                gaps[-1][1] += 1
            else:
                gaps.append([at, at + 1])
            at += 1
        start = 0
        for gap_start, gap_stop in gaps:
            self._batches[gap_start] = Batch(gap_stop, None, [])
            if start < gap_start:
                self._pending.append(Span(start, gap_start))
            start = gap_stop
        if start < len(self.indices):
            self._pending.append(Span(start, len(self.indices)))

    def _cut_off(self, batch: Batch) -> None:
        """Turn whatever follows the last timeout that is allowed into skips."""
        for offset, result in enumerate(batch.results):
            if self.skip_reason:
                if result.note != self.skip_reason:
                    late = batch.results[offset:]
                    batch.results[offset:] = self._skips(each.index for each in late)
                return
            if result.failure and is_costly(result):
                self._count_timeout(batch.device, _COSTLY.get(result.failure.cause, "timeouts"))

    def _count_timeout(self, device: Device | None, what: str) -> None:
        self._timeouts += 1
        if self._timeouts == MAX_TIMEOUTS:
            self._skip_device = device
            self.skip_reason = f"not run after {MAX_TIMEOUTS} {what} of this kernel and dtype"

    def _skips(self, indices: Iterable[int]) -> list[Result]:
        matrix = self.build.matrix
        return [matrix.result(index, Verdict("skip", note=self.skip_reason)) for index in indices]

    def _events(self, batch: Batch) -> Iterator[ResultsArrived]:
        if batch.moved:
            offsets = range(len(batch.results))
            for device, run in groupby(offsets, lambda at: batch.moved.get(at, batch.device)):
                yield self._arrived(device, [batch.results[at] for at in run])
        elif batch.results:
            yield self._arrived(batch.device, batch.results)

    def _arrived(self, device: Device | None, results: list[Result]) -> ResultsArrived:
        """Listeners and the store see the emulated device, and only the scheduler the core."""
        shown = device and device.emulating(self.group.needs.emulator)
        return ResultsArrived(self.target, shown, results)


def is_costly(result: Result) -> bool:
    """Whether the case failed in a way that takes seconds every time."""
    if result.status == "crash" and result.failure:
        return result.failure.cause in _COSTLY
    return result.status == "timeout"
