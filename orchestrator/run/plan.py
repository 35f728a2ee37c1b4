"""Builds × device slots → targets, kept up to date as new kinds of hardware join."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from orchestrator.events import Target
from orchestrator.run.placement import DeviceGroup, Hardware, need_of
from orchestrator.run.selection import Build
from workers.cases import Variant

NOWHERE = ""
"""The slot of a build that no device can run. Its target is emptied if such a device joins."""

Split = Callable[[Build, str], list[Build]]
"""Shares a build's cases out among the configurations that were tuned for a device model."""


class PlannedTarget(NamedTuple):
    target: Target
    build: Build
    place: DeviceGroup


class TargetTable:
    def __init__(
        self, hardware: Hardware, stored: Iterable[Target] = (), split: Split | None = None
    ) -> None:
        """`stored` are the targets of the run that this one resumes. They keep their numbers."""
        self._hardware = hardware
        self._known: dict[bytes, dict[tuple[str, str | None, int], Target]] = {}
        """For each build, by slot, note and part."""
        self._split = split
        self._parts: dict[tuple[bytes, str], list[Build]] = {}
        self._next_number = 0
        for target in stored:
            whole = replace(target.variant, params={}) if split else target.variant
            slots = self._known.setdefault(_key(target.kernel_index, whole), {})
            part = sum(key[:2] == (target.slot, target.note) for key in slots) if split else 0
            slots[target.slot, target.note, part] = target
            self._next_number = max(self._next_number, target.number + 1)

    def place(self, build: Build, purpose: int = 0) -> list[PlannedTarget]:
        """All of its targets, on the hardware so far. Each purpose has targets of its own."""
        key = _key(build.kernel_index, build.variant, purpose)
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
            planned.append(
                PlannedTarget(target, part, DeviceGroup(need_of(build.kernel, note), slot))
            )
        return planned

    def _parts_of(self, build: Build, key: bytes, slot: str) -> list[Build]:
        if self._split is None:
            return [build]
        if (key, slot) not in self._parts:
            self._parts[key, slot] = self._split(build, slot)
        return self._parts[key, slot]

    def _slots(self, build: Build, placed: bool) -> list[tuple[str, str | None]]:
        slots = self._hardware.slots(need_of(build.kernel))
        if slots or placed:
            return [(slot, None) for slot in slots]
        note = self._hardware.stand_in(build.kernel)
        if note and (slots := self._hardware.slots(need_of(build.kernel, note))):
            # The CPU is not what is being tested, so one slot is enough.
            return [(next(iter(slots)), note)]
        return [(NOWHERE, None)]

    def _new_target(self, build: Build, slot: str, note: str | None) -> Target:
        self._next_number += 1
        kernel = build.kernel
        described = kernel.name, build.matrix.op.name, kernel.backend, build.variant
        cases = len(build.indices)
        return Target(self._next_number - 1, build.kernel_index, *described, slot, cases, note)


def _key(kernel_index: int, variant: Variant, purpose: int = 0) -> bytes:
    return msgpack.encode((kernel_index, variant, purpose), order="sorted")
