"""Accesses that look like faults by the letter, but that right kernels make."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from workers.ptx.syntax import Instruction, names_in

_WINDOW = 16
_UNCACHED = re.compile(r"\.(volatile|cg)\.")
_TESTS = re.compile(r"set|testp|slct|call|atom\S*\.(?:cas|min|max)")
_FLOAT_SUM = re.compile(r"(add|sub|fma)\..*f\d\d")
_KEEPS_SUM = ("mov", "cvt", "selp", "mul", "div", "rcp", "sqrt", "rsqrt", "neg", "max", "lg2")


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
        is_candidate = _UNCACHED.search(each.opcode) or retested.intersection(each.operands[1:2])
        if is_candidate and _decides_branch(each, statements[index + 1 : index + _WINDOW]):
            found.add(id(each))
    return found


def volatile_data(instructions: Sequence[Instruction]) -> set[int]:
    """The `id` of each volatile load that is surely no flag, since nothing tests its value.

    Unlike a flag, such data needs a fence before the atomic that announces it.
    """
    loads = [each for each in instructions if each.opcode.startswith("ld.volatile")]
    readers = _readers(instructions if loads else ())

    def is_data(load: Instruction) -> bool:
        waiting, seen = load.results, set()
        while waiting:
            seen.add(name := waiting.pop())
            for reader in readers[name]:
                # Another thread or function may test an integer that is passed on.
                is_passed_on = reader.name == "st" and ".global" not in reader.opcode
                if _TESTS.match(reader.opcode) or (is_passed_on and ".f" not in load.opcode):
                    return False
                waiting += set(reader.results) - seen
        return True

    return {id(load) for load in loads if is_data(load)}


def observing_atomics(instructions: Sequence[Instruction]) -> set[int]:
    """The `id` of each atomic whose result is used, so that it can tell what came before it."""
    atomics = [each for each in instructions if each.name == "atom"]
    readers = _readers(instructions if atomics else ())
    return {id(each) for each in atomics if any(readers[name] for name in each.results)}


def stores_of_sums(instructions: Sequence[Instruction]) -> set[int]:
    """The `id` of each store of a float that comes from a butterfly sum.

    All lanes get that sum, but where a product is fused into it, each rounds it in its own way.
    """
    shuffles = (each for each in instructions if each.opcode.startswith("shfl.sync.bfly"))
    waiting = [(name, False) for each in shuffles for name in names_in(each.operands[:1])[:1]]
    readers = _readers(instructions if waiting else ())
    found, seen = set(), set()
    while waiting:
        name, is_sum = waiting.pop()
        for reader in () if (name, is_sum) in seen else readers[name]:
            adds = _FLOAT_SUM.match(reader.opcode) is not None
            if reader.name == "st" and is_sum:
                found.add(id(reader))
            elif adds or reader.name in _KEEPS_SUM:
                waiting += [(result, is_sum or adds) for result in names_in(reader.operands[0])]
        seen.add((name, is_sum))
    return found


def merged_stores(statements: Sequence[Instruction | str], writes: Mapping[str, int]) -> set[int]:
    """The `id` of each store that the compiler may have made from those of several branches.

    A thread that returns early comes to such a store as if it had gone round a barrier.
    """
    found: set[int] = set()
    joined: set[str] = set()  # What this block has computed from a value that branches choose.
    for each in statements:
        if isinstance(each, str):
            joined = set()
            continue
        is_store = each.name in ("st", "atom", "red")
        sources = names_in(each.operands[each.name not in ("st", "red") :])
        is_joined = any(name in joined or writes.get(name, 0) > 1 for name in sources)
        if is_store and (is_joined or each.is_merged):
            found.add(id(each))
        elif is_joined:
            joined.update(each.results)
    return found


def _readers(instructions: Sequence[Instruction]) -> Mapping[str, list[Instruction]]:
    """The instructions that have each register among their sources."""
    readers = defaultdict(list)
    for each in instructions:
        for name in names_in(each.operands[1:]):
            readers[name].append(each)
    return readers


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
