"""Steps, and the registers and labels that they refer to before those have their numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

from workers.ptx.syntax import Instruction


@dataclass(eq=False, slots=True)
class Late:
    """A number that is known only when all is translated, such as that of a label's step."""

    value: int = -1


@dataclass(eq=False, slots=True)
class Slot:
    """A register of 32 lanes, each of `width` bytes. Its value is its offset among the warp's."""

    width: int
    value: int = -1
    is_preset: bool = False


Argument = int | Late | Slot


@dataclass(slots=True)
class Step:
    code: str
    """The body of a C function, or the name of one in the runtime."""
    arguments: Sequence[Argument]
    outputs: Sequence[Slot]
    """The arguments that it writes without reading."""
    guard: Slot | None
    negated: bool
    instruction: Instruction
    block: int
    """Steps with the same number run one after another, with no way in between them."""


def assign_offsets(steps: Sequence[Step], end: int) -> int:
    """Places the registers of one function from `end` on, and returns the new end.

    Those that live within one block share places, which keeps a large kernel in the cache.
    """
    last_use: dict[Slot, int] = {}
    home: dict[Slot, int | None] = {}
    used = []
    for index, step in enumerate(steps):
        slots = [s for s in (*step.arguments, step.guard) if isinstance(s, Slot) and s.value < 0]
        for slot in slots:
            if slot not in home:
                is_set = step.guard is None and slot in step.outputs and slots.count(slot) == 1
                home[slot] = step.block if is_set else None
            elif home[slot] != step.block:
                home[slot] = None
            last_use[slot] = index
        used.append(slots)
    free: dict[int, list[int]] = {4: [], 8: []}
    for index, slots in enumerate(used):
        for slot in slots:
            if slot.value >= 0:
                continue
            if home[slot] is not None and free[slot.width]:
                slot.value = free[slot.width].pop()
            else:
                slot.value, end = end, end + 32 * slot.width
        for slot in slots:
            if last_use[slot] == index and home[slot] is not None:
                home[slot] = None
                free[slot.width].append(slot.value)
    return end
