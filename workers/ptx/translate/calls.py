"""Which functions a kernel can call, and how much stack that takes."""

from collections.abc import Mapping
from typing import NamedTuple

from workers.ptx.errors import InvalidPtx
from workers.ptx.parser import parse_body
from workers.ptx.syntax import Body, Instruction, Operand, Source

RECURSION_DEPTH = 512
MAX_STACK = 512 << 10


class Call(NamedTuple):
    results: tuple[Operand, ...]
    target: str
    arguments: tuple[Operand, ...]


def call_of(operands: tuple[Operand, ...]) -> Call:
    match operands if operands and isinstance(operands[0], tuple) else ((), *operands):
        case (tuple(results), str(target), tuple(arguments), *_):
            return Call(results, target, arguments)
        case (tuple(results), str(target), *_):
            return Call(results, target, ())
    raise InvalidPtx("a `call` names no function")


class CallGraph:
    def __init__(self, source: Source, kernel: str) -> None:
        self._source, self._kernel = source, kernel
        self.bodies: dict[str, Body] = {}
        self._callees: dict[str, list[str]] = {}
        self._order: list[str] = []
        self._visit(kernel)

    def targets(self, call: Call) -> list[str]:
        """The functions with bodies that a call may reach: by a pointer, any that it would fit."""
        functions = self._source.functions
        if call.target in functions:
            return [call.target] if functions[call.target].text is not None else []
        return [
            name
            for name, function in functions.items()
            if function.text is not None
            and not function.is_kernel
            and len(function.parameters) == len(call.arguments)
            and len(function.results) == len(call.results)
        ]

    def _visit(self, name: str) -> None:
        body = self.bodies[name] = parse_body(self._source.functions[name])
        self._callees[name] = [
            target
            for each in body.statements
            if isinstance(each, Instruction) and each.opcode.startswith("call")
            for target in self.targets(call_of(each.operands))
        ]
        for callee in self._callees[name]:
            if callee not in self.bodies:
                self._visit(callee)
        self._order.append(name)

    def callees_first(self) -> list[str]:
        return self._order

    def is_recursive(self, name: str) -> bool:
        seen, waiting = set(), list(self._callees[name])
        while waiting:
            if (callee := waiting.pop()) not in seen:
                seen.add(callee)
                waiting += self._callees[callee]
        return name in seen

    def stack_bytes(self, frames: Mapping[str, int]) -> int:
        needs: dict[str, int] = {}
        for name in self._order:
            own = frames[name] * (RECURSION_DEPTH if self.is_recursive(name) else 1)
            needs[name] = own + max((needs.get(each, 0) for each in self._callees[name]), default=0)
        return min(needs[self._kernel], MAX_STACK)
