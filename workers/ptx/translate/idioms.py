"""Loads that are written as plain or volatile, but that a right kernel uses as atomic ones."""

from collections import defaultdict
from collections.abc import Sequence

from workers.ptx.syntax import Instruction, names_in

_WINDOW = 16


def atomic_loads(statements: Sequence[Instruction | str]) -> set[int]:
    """The `id` of each load that polls a flag, or that only guesses what an atomic will find."""
    instructions = [each for each in statements if isinstance(each, Instruction)]
    atomics = [each for each in instructions if each.opcode.startswith(("atom.", "red."))]
    retested = {
        each.operands[each.name == "atom"]
        for each in atomics
        if {"cas", "min", "max"} & set(each.opcode.split(".")) and len(each.operands) > 1
    }
    found = _expected_values(instructions, atomics)
    for index, each in enumerate(statements):
        if not isinstance(each, Instruction) or not each.opcode.startswith("ld."):
            continue
        is_candidate = ".volatile" in each.opcode or retested.intersection(each.operands[1:2])
        if is_candidate and _decides_branch(each, statements[index + 1 : index + _WINDOW]):
            found.add(id(each))
    return found


def _expected_values(instructions: list[Instruction], atomics: list[Instruction]) -> set[int]:
    """The loads of the value that a compare-and-swap loop first expects."""
    swaps = [each for each in atomics if ".cas" in each.opcode and len(each.operands) > 2]
    waiting = [name for each in swaps for name in names_in(each.operands[2])]
    writers = defaultdict(list)
    for each in instructions if waiting else ():
        for name in names_in(each.operands[:1]) if each.name in ("ld", "mov", "cvt") else ():
            writers[name].append(each)
    found = set()
    while waiting:
        for writer in writers.pop(waiting.pop(), ()):
            if writer.name == "ld":
                found.add(id(writer))
            else:
                waiting += names_in(writer.operands[1:])
    return found


def _decides_branch(load: Instruction, following: Sequence[Instruction | str]) -> bool:
    derived = set(names_in(load.operands[:1]))
    for each in following:
        if isinstance(each, str):
            return False
        if each.guard and each.guard.lstrip("!") in derived:
            return True
        if each.name != "st" and derived.intersection(names_in(each.operands[1:])):
            derived.update(names_in(each.operands[0]))
    return False
