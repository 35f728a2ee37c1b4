"""PTX as the parser reads it."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

TYPE_BITS = {f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)} | {
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), 16),
    **dict.fromkeys(("f32", "tf32", "f16x2", "bf16x2", "pred"), 32),
    "f64": 64,
}


@dataclass(frozen=True, slots=True)
class Single:
    """A float32 literal, which PTX writes as its bits."""

    bits: int


@dataclass(frozen=True, slots=True)
class Address:
    """A register or variable, if any, plus an offset."""

    base: str | None
    offset: int


Operand: TypeAlias = "str | int | float | Single | Address | tuple[Operand, ...]"
"""A name, with `!` in front if it is negated; a number; an address; or a vector, list or pair."""

Position: TypeAlias = tuple[int, int, int]
"""A file's number, a line and a column."""


@dataclass(slots=True)
class Instruction:
    opcode: str
    operands: tuple[Operand, ...]
    guard: str | None
    line: int
    """In the PTX."""
    source: tuple[Position, ...]
    """Where it comes from, and then the calls through which that was inlined."""
    is_merged: bool = False
    """The compiler gave it no line of its own, so `source` is that of the one before it."""

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def results(self) -> list[str]:
        """The registers that it may write."""
        first = self.operands[0] if self.operands else ()
        return [] if isinstance(first, Address) else names_in(first)


class Variable(NamedTuple):
    name: str
    space: str
    type: str
    length: int
    """In elements. 0 for an array whose size the launch gives."""
    alignment: int
    initial: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return self.length * TYPE_BITS[self.type] // 8


@dataclass
class Body:
    """Names that are declared in inner braces have been made unique."""

    statements: list[Instruction | str] = field(default_factory=list)
    """A string is a label."""
    registers: dict[str, str] = field(default_factory=dict)
    """The type of each."""
    variables: dict[str, Variable] = field(default_factory=dict)
    jump_tables: dict[str, tuple[str, ...]] = field(default_factory=dict)


class Function(NamedTuple):
    name: str
    is_kernel: bool
    results: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    directives: dict[str, tuple[int, ...]]
    """Such as `maxntid`."""
    text: str | None
    """The body, which is parsed only when it is needed. None if it is defined elsewhere."""
    line: int


class Source(NamedTuple):
    """One module."""

    architecture: int
    from_llvm: bool
    files: dict[int, str]
    functions: dict[str, Function]
    declarations: dict[str, str]
    """The text of each variable. NVRTC declares thousands that nothing uses."""


class Signature(NamedTuple):
    """Where a kernel's parameters lie in the bytes that a launch passes."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.offsets[-1] + self.sizes[-1] if self.sizes else 0


def aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def signature_of(parameters: tuple[Variable, ...]) -> Signature:
    offsets, end = [], 0
    for parameter in parameters:
        offsets.append(aligned(end, parameter.alignment))
        end = offsets[-1] + parameter.size
    return Signature(tuple(offsets), tuple(parameter.size for parameter in parameters))


def names_in(operand: Operand) -> list[str]:
    if isinstance(operand, str):
        return [operand.lstrip("!")]
    if isinstance(operand, tuple):
        return [name for item in operand for name in names_in(item)]
    return [operand.base] if isinstance(operand, Address) and operand.base else []
