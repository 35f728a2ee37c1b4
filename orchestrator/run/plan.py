"""Builds × device slots → targets, kept up to date as new kinds of hardware join."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from orchestrator.events import Target
from orchestrator.run.placement import Hardware, Place, need_of
from orchestrator.run.selection import Build
from workers.cases import Variant

NOWHERE = ""
"""The slot of a build that no device can run. Its target is emptied if such a device joins."""


class Planned(NamedTuple):
    target: Target
    build: Build
    place: Place


class Plan:
    def __init__(self, hardware: Hardware, stored: Iterable[Target] = ()) -> None:
        """`stored` are the targets of the run that this one resumes. They keep their numbers."""
        self._hardware = hardware
        self._known: dict[bytes, dict[tuple[str, str | None], Target]] = {}
        self._next_number = 0
        for target in stored:
            slots = self._known.setdefault(_key(target.kernel_index, target.variant), {})
            slots[target.slot, target.note] = target
            self._next_number = max(self._next_number, target.number + 1)

    def place(self, build: Build, purpose: int = 0) -> list[Planned]:
        """All of its targets, on the hardware so far. Each purpose has targets of its own."""
        key = _key(build.kernel_index, build.variant, purpose)
        known = self._known.setdefault(key, {})
        for slot, note in self._slots(build, placed=any(slot for slot, _ in known)):
            if (slot, note) not in known:
                known[slot, note] = self._new_target(build, slot, note)
        if len(known) > 1 and (NOWHERE, None) in known:
            known[NOWHERE, None] = replace(known[NOWHERE, None], cases=0)
        return [
            Planned(target, build, Place(need_of(build.kernel, target.note), target.slot))
            for target in known.values()
        ]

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
