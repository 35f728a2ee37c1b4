"""A module's `.global` and `.const` variables. Each gets memory when it is first asked for."""

import re

import numpy as np
from numpy.typing import NDArray

from workers.ptx import parser
from workers.ptx.allocations import Allocation
from workers.ptx.errors import InvalidPtx, Unsupported
from workers.ptx.literals import bits_of
from workers.ptx.operands import NAME, parse_integer, parse_number
from workers.ptx.syntax import TYPE_BITS, Source, Variable, aligned

_ALIGNMENT = 256
_POINTER = re.compile(rf"(?:(0[xX]\w+)\()?(?:generic\()?({NAME})\)?\s*([-+][^)]*)?\)?")


class Variables:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._memory: list[NDArray[np.uint8]] = []
        self.allocations: dict[str, Allocation] = {}

    def declared(self, name: str) -> Variable | None:
        text = self._source.declarations.get(name)
        return (
            next((v for v in parser.variables(text, 0) if v.name == name), None) if text else None
        )

    def function_address(self, name: str) -> int:
        """A function's address is its number in the module, counted from 1."""
        return list(self._source.functions).index(name) + 1

    def allocation(self, variable: Variable) -> Allocation:
        if variable.name in self.allocations:
            return self.allocations[variable.name]
        if not variable.length:
            raise Unsupported(f"`{variable.name}`, a variable of another module")
        alignment = max(variable.alignment, _ALIGNMENT)
        memory = np.zeros(variable.size + 2 * alignment, np.uint8)
        self._memory.append(memory)
        address = aligned(memory.ctypes.data, alignment)
        label, writable = plain_name(variable.name), variable.space != "const"
        allocation = Allocation(address, variable.size, label, writable=writable)
        self.allocations[variable.name] = allocation  # First, since its value may point to itself.
        values = [self._value(text, variable.type) for text in variable.initial[: variable.length]]
        content = np.array(values, f"u{TYPE_BITS[variable.type] // 8}").view(np.uint8)
        memory[address - memory.ctypes.data :][: content.size] = content
        return allocation

    def _value(self, text: str, kind: str) -> int:
        try:
            found = None if text.isdecimal() else _POINTER.fullmatch(text)
            if found is None:
                return bits_of(int(text) if text == "0" else parse_number(text), kind)
            address = self._address(found[2]) + parse_integer(found[3] or "0")
            mask = int(found[1], 16) if found[1] else -1  # Picks one byte, in a packed struct.
            return bits_of((address & mask) // (mask & -mask), kind)
        except ValueError:
            raise InvalidPtx(f"the initial value `{text}` cannot be read") from None

    def _address(self, name: str) -> int:
        if name in self._source.functions:
            return self.function_address(name)
        variable = self.declared(name)
        if variable is None or variable.space not in ("global", "const"):
            raise Unsupported(f"the address of `{name}` as an initial value")
        return self.allocation(variable).address


def plain_name(symbol: str) -> str:
    """The last identifier of a variable's mangled name, as its source spells it."""
    symbol = symbol.partition("@")[0]
    if symbol.startswith("_Z"):
        for found in re.finditer(r"(?=(\d+)([A-Za-z_]\w*))", symbol):
            name, rest = found[2][: int(found[1])], found[2][int(found[1]) :]
            before = symbol[found.start() - 1]
            if len(name) == int(found[1]) and re.fullmatch(r"E?(_\d+)?", rest) and before != "Z":
                return name
    return symbol
