"""Turns builds into targets and case queues, and again whenever new hardware joins."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from orchestrator.errors import UsageError
from orchestrator.events import Event, ResultsArrived, Target, TargetsAdded
from orchestrator.run.case_queue import CaseQueue, PlannedTarget, is_costly
from orchestrator.run.placement import (
    EMULATED,
    DeviceGroup,
    Hardware,
    device_needs,
    why_unsanitized,
)
from orchestrator.run.selection import Build
from orchestrator.store import StoredRun
from workers.backends import emulators_of
from workers.model.case import Variant
from workers.model.device import CPU
from workers.ops import family_names

NOWHERE = ""
"""The slot of a build that no device can run. Its target is emptied if such a device joins."""

Split = Callable[[Build, str], list[Build]]
"""Shares a build's cases out among the configurations that were tuned for a device model."""


class TargetTable:
    """Numbers the targets: each build, in each slot that can run it."""

    def __init__(
        self, hardware: Hardware, stored: Iterable[Target] = (), split: Split | None = None
    ) -> None:
        """`stored` are the targets of the run that this one resumes. They keep their numbers."""
        self._hardware = hardware
        self._known: dict[bytes, dict[tuple[str, str | None, int], Target]] = {}
        """Each build's targets, by slot, note and tuned configuration."""
        self._split = split
        self._parts: dict[tuple[bytes, str], list[Build]] = {}
        self._next_number = 0
        for target in stored:
            whole = replace(target.variant, params={}) if split else target.variant
            slots = self._known.setdefault(_key(target.kernel_index, whole), {})
            part = sum(key[:2] == (target.slot, target.note) for key in slots) if split else 0
            slots[target.slot, target.note, part] = target
            self._next_number = max(self._next_number, target.number + 1)

    def place(self, build: Build) -> list[PlannedTarget]:
        """The build's targets on the hardware known so far."""
        key = _key(build.kernel_index, build.variant)
        known = self._known.setdefault(key, {})
        for slot, note in self._slots(build, placed=any(slot for slot, *_ in known)):
            for number, part in enumerate(self._parts_of(build, key, slot)):
                if (slot, note, number) not in known:
                    known[slot, note, number] = self._new_target(part, slot, note)
        if len(known) > 1 and (NOWHERE, None, 0) in known:
            known[NOWHERE, None, 0] = replace(known[NOWHERE, None, 0], cases=0)
        planned = []
        for (slot, note, number), target in known.items():
            part = self._parts_of(build, key, slot)[number]
            group = DeviceGroup(device_needs(build.kernel, note, slot), slot)
            planned.append(PlannedTarget(target, part, group))
        return planned

    def _parts_of(self, build: Build, key: bytes, slot: str) -> list[Build]:
        if self._split is None:
            return [build]
        if (key, slot) not in self._parts:
            self._parts[key, slot] = self._split(build, slot)
        return self._parts[key, slot]

    def _slots(self, build: Build, placed: bool) -> list[tuple[str, str | None]]:
        hardware, kernel = self._hardware, build.kernel
        found: list[tuple[str, str | None]]
        found = [(slot, None) for slot in hardware.slots(device_needs(kernel))]
        if emulated := hardware.emulated_slots(kernel):
            if any(each.kind != CPU.name for each in emulators_of(kernel)):
                # It is written for another kind of device, so a core's own verdict is of no use.
                slots = hardware.slots(device_needs(kernel))
                found = [each for each in found if any(d.kind != CPU.name for d in slots[each[0]])]
            return [*found, *((slot, EMULATED) for slot in emulated)]
        if placed:
            return found
        note = hardware.cpu_fallback(kernel)
        if note and (slots := hardware.slots(device_needs(kernel, note))):
            # The CPU is not what is being tested, so one slot is enough.
            found.append((next(iter(slots)), note))
        return found or [(NOWHERE, None)]

    def _new_target(self, build: Build, slot: str, note: str | None) -> Target:
        self._next_number += 1
        kernel = build.kernel
        described = kernel.name, build.matrix.op.name, kernel.backend, build.variant
        number, family = self._next_number - 1, family_names().get(kernel.op, "")
        return Target(
            number,
            build.kernel_index,
            *described,
            slot,
            len(build.indices),
            note,
            family,
            bool(kernel.function),
            kernel.sanitize and bool(slot) and not why_unsanitized(kernel, note),
        )


def _key(kernel_index: int, variant: Variant) -> bytes:
    return msgpack.encode((kernel_index, variant), order="sorted")


MAX_EARLY_CASES = 64
"""How many of a target's last failures are run ahead of everything else."""


class ResumeState:
    """A listener that learns from a resumed run's stored events which cases are done."""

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
                self._seconds[run.targets[number].label] += round(seconds * 1000)
            for target, _, result in run.failures(per_target=MAX_EARLY_CASES):
                self._failed[target.label][result.index] = result.id
                if is_costly(result):
                    self._hung.add(target.label)

    def ordered(self, builds: Sequence[Build]) -> Iterator[Build]:
        """Builds that can share references stay together."""
        groups: dict[bytes, list[Build]] = defaultdict(list)
        for build in builds:
            groups[build.reference_key].append(build)
        for group in sorted(groups.values(), key=self._urgency):
            yield from sorted(group, key=lambda build: self._urgency([build]))

    def early_cases(self, build: Build) -> list[int]:
        """The cases that failed last time, or none if one hung: timeouts count in plan order."""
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


class CheckRequest(NamedTuple):
    """The arguments of one `Session.check`."""

    builds: Sequence[Build]
    only: DeviceGroup | None
    order: RunOrder
    repeats: bool


class Planner:
    """Makes the case queues of the builds that a session was asked to check."""

    def __init__(
        self,
        hardware: Hardware,
        stored: Iterable[Target],
        split: Split | None,
        emit: Callable[[Event], None],
    ) -> None:
        self.planned: dict[int, PlannedTarget] = {}
        self.progress = ResumeState()
        self.checks: list[CheckRequest] = []
        """The requests under way. Hardware that joins gets its share of them."""
        self._hardware, self._emit = hardware, emit
        self._announced = {target.number: target for target in stored}
        self._plan = TargetTable(hardware, self._announced.values(), split)
        self._queued: set[int] = set()

    def place(self, builds: Sequence[Build], only: DeviceGroup | None) -> list[PlannedTarget]:
        """The builds' targets. New and changed ones are announced."""
        found = [each for build in builds for each in self._plan.place(build)]
        found = [each for each in found if only in (None, each.group)]
        self.planned.update((each.target.number, each) for each in found)
        targets = (each.target for each in found)
        if changed := tuple(t for t in targets if self._announced.get(t.number) != t):
            self._announced.update((target.number, target) for target in changed)
            self._emit(TargetsAdded(changed))
        return [each for each in found if each.target.cases or not each.build.indices]

    def queues(self, check: CheckRequest) -> list[CaseQueue]:
        """The work that is not queued yet, with the cases that failed last time in front."""
        early, rest = [], []
        for planned in self._unqueued(check, nowhere=False):
            resumed = planned.target.number in self.progress.done
            first = [] if resumed else check.order.early_cases(planned.build)
            early += [CaseQueue(planned, first)] if first else []
            rest.append(self.progress.queue(planned, left_out=first))
        for queue in (*early, *rest):
            queue.repeats = check.repeats
        return early + rest

    def close(self) -> list[CaseQueue]:
        """Queues of skips for the builds that found no device. Until now, one might have joined."""
        checks, self.checks = self.checks, []
        skips = []
        for check in checks:
            for planned in self._unqueued(check, nowhere=True):
                skips.append(self.progress.queue(planned))
                absent = "; ".join(self._hardware.absent_emulators(planned.build.kernel))
                skips[-1].skip_reason = absent or self._hardware.why_not(planned.group.needs)
        return skips

    def _unqueued(self, check: CheckRequest, nowhere: bool) -> list[PlannedTarget]:
        found = [
            each
            for each in self.place(check.builds, check.only)
            if (each.target.slot == NOWHERE) == nowhere and each.target.number not in self._queued
        ]
        self._queued.update(each.target.number for each in found)
        return found
