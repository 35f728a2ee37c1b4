"""Which parameters and variables an address is computed from.

An access whose address comes from one allocation must stay in it, even if another lies next to it.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from workers.ptx.syntax import Address, Instruction, names_in

Root = int | str
"""The offset of a 64-bit parameter of the kernel, or a variable's name."""
Origin = frozenset[Root]

UNKNOWN = "?"
"""A value from memory or from another lane, which may point anywhere."""

_FROM_ELSEWHERE = ("ld", "ldu", "atom", "shfl", "call")
_CARRY = {"mov", "add", "sub", "and", "or", "xor", "not", "neg", "selp", "slct", "min", "max"}
_CARRY |= {"cvta", "addc", "subc", "bfi", "lop3", "prmt"}
_SCALE = ("mul", "mad", "shl", "shr", "div", "rem", "bfe", "cvt")
"""What is scaled or widened is an index, wherever it comes from."""


def find_origins(
    instructions: Sequence[Instruction],
    root_of: Callable[[str], Root | None],
    parameters: Mapping[str, int],
) -> dict[str, set[Root]]:
    """The roots of each register, on any path."""
    roots: defaultdict[str, set[Root]] = defaultdict(set)
    flows: defaultdict[str, list[tuple[str, bool]]] = defaultdict(list)
    for each in instructions:
        name, operands = each.name, each.operands
        if name in _FROM_ELSEWHERE and operands:
            for index, target in enumerate(names_in(operands[0])):
                roots[target] |= _loaded(each, index, parameters)
        elif name in _CARRY or name in _SCALE:
            for position, operand in enumerate(operands[1:]):
                is_addend = name == "mad" and position == 2
                keeps = name in _CARRY or is_addend or each.opcode == "cvt.u32.u64"
                for source in names_in(operand):
                    flows[source] += [(target, keeps) for target in names_in(operands[0])]
    for source in flows:
        if (root := root_of(source)) is not None:
            roots[source].add(root)
    waiting = list(roots)
    while waiting:
        source = waiting.pop()
        for target, keeps in flows.get(source, ()):
            passed = roots[source] if keeps else roots[source] - {UNKNOWN}
            if not passed <= roots[target]:
                roots[target] |= passed
                waiting.append(target)
    return roots


def _loaded(load: Instruction, index: int, parameters: Mapping[str, int]) -> set[Root]:
    address = load.operands[-1]
    if not isinstance(address, Address) or address.base not in parameters:
        return {UNKNOWN}
    if load.opcode.endswith("64"):
        return {parameters[str(address.base)] + address.offset + 8 * index}
    return set() if ".v" not in load.opcode and not address.offset else {UNKNOWN}
