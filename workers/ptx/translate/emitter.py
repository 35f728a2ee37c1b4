"""The translation of one function: its registers, its frame, and its steps as they are added."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from workers.ptx import native
from workers.ptx.errors import InvalidPtx, Unsupported
from workers.ptx.literals import bits_of
from workers.ptx.syntax import (
    TYPE_BITS,
    Address,
    Function,
    Instruction,
    Operand,
    Single,
    Variable,
    aligned,
)
from workers.ptx.translate import idioms, layout, special
from workers.ptx.translate.calls import CallGraph
from workers.ptx.translate.lanewise import Rule, lanewise_code, rule
from workers.ptx.translate.opcode import Opcode
from workers.ptx.translate.origins import UNKNOWN, Origin, Root, find_origins
from workers.ptx.translate.program import Program
from workers.ptx.translate.steps import Argument, Late, Slot, Step, assign_offsets

Operands = tuple[Operand, ...]
Handler = Callable[["Emitter", Opcode, Operands], None]

FRAME_ALIGNMENT = 32
CARRY = "%@carry"


class Pointer(NamedTuple):
    base: Slot
    offset: int
    space: int | None = None
    """That of the variable which it names, if it names one."""


def passing_offsets(variables: Sequence[Variable]) -> list[int]:
    """Where results and parameters lie at the start of a callee's frame, and then their end."""
    offsets = [0]
    for variable in variables:
        offsets.append(aligned(offsets[-1] + variable.size, 16))
    return offsets


def width_of(kind: str) -> int:
    return 8 if TYPE_BITS[kind] == 64 else 4


class Emitter:
    def __init__(self, program: Program, graph: CallGraph, function: Function) -> None:
        self.program, self.graph, self.function = program, graph, function
        self.body = graph.bodies[function.name]
        self.statements = layout.ordered(self.body, function.line)
        instructions = [each for each in self.statements if isinstance(each, Instruction)]
        self.instruction = instructions[0]
        self.atomic_loads = idioms.atomic_loads(self.statements)
        self.volatile_data = idioms.volatile_data(instructions)
        self.observing_atomics = idioms.observing_atomics(instructions)
        self.stores_of_sums = idioms.stores_of_sums(instructions)
        self.writes = Counter(name for each in instructions for name in each.results)
        """At most how many instructions write each register."""
        self.merged_stores = idioms.merged_stores(self.statements, self.writes)
        self.return_step = Slot(4)
        self._types = self.body.registers | {CARRY: "u32"}
        self._slots: dict[str, Slot] = {}
        self._steps: list[Step] = []
        self._guard: Slot | None = None
        self._negated = False
        self._block = 0

        self.kernel_parameters: dict[str, int] = {}
        self.frame: dict[str, int] = {}
        """The offset of each local variable, and of each parameter of a call."""
        self.frame_bytes = 0
        self._lay_out_frame()
        self._roots = find_origins(instructions, self._root_of, self.kernel_parameters)

    def _lay_out_frame(self) -> None:
        function = self.function
        if function.is_kernel:
            names = (parameter.name for parameter in function.parameters)
            self.kernel_parameters = dict(zip(names, self.program.signature.offsets, strict=True))
        else:
            passed = (*function.results, *function.parameters)
            *offsets, self.frame_bytes = passing_offsets(passed)
            self.frame = {each.name: offset for each, offset in zip(passed, offsets, strict=True)}
            self._types |= {each.name: each.type for each in passed if each.space == "reg"}
        for variable in self.body.variables.values():
            if variable.space in ("local", "param"):
                self.frame[variable.name] = aligned(self.frame_bytes, variable.alignment)
                self.frame_bytes = self.frame[variable.name] + variable.size
        self.saved: list[tuple[Slot, int]] = []
        """The registers that a call could overwrite, and where in the frame they are kept."""
        if self.graph.is_recursive(function.name):
            names = (name for name in self._types if name in self.writes or name in self.frame)
            slots = [self.return_step, *map(self.target, names)]
            start = aligned(self.frame_bytes, 8)
            self.saved = [(slot, start + 8 * index) for index, slot in enumerate(slots)]
            self.frame_bytes = start + 8 * len(slots)
        if len(self.graph.bodies) > 1:
            self.frame_bytes = aligned(self.frame_bytes, FRAME_ALIGNMENT)
        self.program.frames[function.name] = self.frame_bytes

    # Steps.

    def begin(self, instruction: Instruction) -> None:
        """The steps that follow come from this instruction, and have its guard."""
        self.instruction, guard = instruction, instruction.guard
        self._guard = self.target(guard.lstrip("!")) if guard else None
        self._negated = guard is not None and guard[0] == "!"

    def emit(self, code: str, arguments: Sequence[Argument], outputs: Sequence[Slot] = ()) -> None:
        guard, negated = self._guard, self._negated
        step = Step(code, arguments, outputs, guard, negated, self.instruction, self._block)
        self._steps.append(step)

    def compute(self, how: Rule, outputs: Sequence[Slot], inputs: Sequence[Slot]) -> None:
        slots = (*outputs, *inputs)
        self.emit(lanewise_code(how, tuple([slot.width for slot in slots])), slots, outputs)

    def computed(self, how: Rule, *inputs: Slot) -> Slot:
        result = Slot(width_of(how.outputs[0][0]))
        self.compute(how, [result], inputs)
        return result

    def label(self, name: str, function: str | None = None) -> Late:
        return self.program.labels.setdefault((function or self.function.name, name), Late())

    def place(self, label: Late) -> None:
        label.value = len(self.program.steps) + len(self._steps)
        self._block += 1

    def skip_unless_guard(self) -> Late:
        """Turns the guard into a branch to a label, which the caller places."""
        after = Late()
        if self._guard is not None:
            self._negated = not self._negated
            self.emit("ptx_branch", [after])
            self._guard, self._negated = None, False
        return after

    def finish(self) -> None:
        self.program.register_bytes = assign_offsets(self._steps, self.program.register_bytes)
        self.program.steps += self._steps

    # Operands.

    def is_register(self, operand: Operand) -> bool:
        return isinstance(operand, str) and operand in self._types

    def target(self, operand: Operand) -> Slot:
        if not isinstance(operand, str):
            raise ValueError("a register is needed")
        if (slot := self._slots.get(operand)) is not None:
            return slot
        if operand == "_":
            return self.program.sink
        if operand not in self._types:
            raise ValueError(f"`{operand}` is not a register")
        slot = self._slots[operand] = Slot(width_of(self._types[operand]))
        return slot

    def targets(self, operand: Operand) -> list[Slot]:
        return [self.target(each) for each in as_tuple(operand)]

    def alias(self, operand: Operand, preset: Slot, kind: str) -> bool:
        """Lets a register be a preset, with no step, if it never holds anything else."""
        if not isinstance(operand, str) or not preset.is_preset or operand in self._slots:
            return False
        declared = self._types.get(operand)
        if self.writes[operand] != 1 or not declared or TYPE_BITS[declared] != TYPE_BITS[kind]:
            return False
        if preset.width == width_of(kind):
            self._slots[operand] = preset
        return operand in self._slots

    def source(self, operand: Operand, kind: str) -> Slot:
        if isinstance(operand, str):
            if operand in self._types:
                return self._slots.get(operand) or self.target(operand)
            return self._named_source(operand, kind)
        if isinstance(operand, int | float | Single):
            return self.program.constant(bits_of(operand, kind), width_of(kind))
        if isinstance(operand, Address):
            base, offset, _ = self.pointer(operand)
            addend = self.source(offset, "u64")
            return (
                self.computed(rule("u64", "a + b", "u64", "u64"), base, addend) if offset else base
            )
        if len(operand) != 1:
            raise ValueError("a vector stands where one value should")
        return self.source(operand[0], kind)

    def exact_source(self, operand: Operand, kind: str) -> Slot:
        """For a step of the runtime, which takes registers of one width."""
        slot = self.source(operand, kind)
        return slot if slot.width == width_of(kind) else self.computed(rule(kind, "a", kind), slot)

    def exact_targets(self, operand: Operand, width: int = 4) -> list[Slot]:
        slots = self.targets(operand)
        if any(slot.width != width and slot is not self.program.sink for slot in slots):
            raise ValueError(f"its results have {8 * width} bits")
        return slots

    def _named_source(self, name: str, kind: str) -> Slot:
        if name[0] == "!":
            return self.computed(rule("pred", "!a", "pred"), self.source(name[1:], "pred"))
        if (slot := special.special_register(self.program, name)) is not None:
            return slot
        if name in special.CLOCKS:
            now = Slot(8)
            self.emit("ptx_clock", [now], [now])
            return self.computed(rule("u64", f"a >> {special.CLOCKS[name]}", "u64"), now)
        if name in self.program.source.functions:
            return self.program.constant(self.program.variables.function_address(name), 8)
        return self.source(Address(name, 0), kind)

    def pointer(self, operand: Operand, width: int = 8) -> Pointer:
        if not isinstance(operand, Address):
            raise ValueError("an address is needed")
        program, name, offset = self.program, operand.base, operand.offset
        if name is None:
            return Pointer(self.source(offset, "u64"), 0)
        if name in self._types:
            if -(2**31) <= offset < 2**31:
                return Pointer(self.target(name), offset)
            far = rule("u64", "a + b", "u64", "u64")
            return Pointer(self.computed(far, self.target(name), self.source(offset, "u64")), 0)
        if name in self.frame:
            return self.in_frame(self.frame[name] + offset)
        if name in self.kernel_parameters:
            base = program.launch_fact(special.PARAMETERS_ADDRESS, 8)
            return Pointer(base, self.kernel_parameters[name] + offset, native.GLOBAL)
        variable = self._variable(name)
        if variable is None:
            if name[0] == "%":
                raise Unsupported(f"the register `{name}`")
            raise InvalidPtx(f"`{name}` on line {self.instruction.line} of the PTX is not declared")
        if variable.space == "shared":
            start = program.shared_offset(self._key(name), variable)
            return Pointer(program.constant(start, width), offset, native.SHARED)
        if variable.space not in ("global", "const"):
            raise Unsupported(f"a .{variable.space} variable of the module")
        address = program.variables.allocation(variable._replace(name=self._key(name))).address
        return Pointer(program.constant(address, 8), offset, native.GLOBAL)

    def in_frame(self, offset: int) -> Pointer:
        program = self.program
        base = program.constant(0, 8) if self.function.is_kernel else program.stack_pointer
        return Pointer(base, offset, native.LOCAL)

    def _variable(self, name: str) -> Variable | None:
        return self.body.variables.get(name) or self.program.variables.declared(name)

    def _key(self, name: str) -> str:
        """Tells apart the variables of one name in two functions."""
        return f"{name}@{self.function.name}" if name in self.body.variables else name

    def _root_of(self, name: str) -> Root | None:
        if name in self.frame or name in self.kernel_parameters or name.startswith("%reserved"):
            return UNKNOWN
        if name in self._types:
            return None
        is_variable = name in self.body.variables or name in self.program.source.declarations
        return self._key(name) if is_variable else None

    def origin(self, operand: Operand) -> Origin:
        name = operand.base if isinstance(operand, Address) else None
        if name is None:
            return frozenset()
        root = self._root_of(name)
        return frozenset(self._roots.get(name, ()) if root is None else [root])


def as_tuple(operand: Operand) -> Operands:
    return operand if isinstance(operand, tuple) else (operand,)


def integer(operand: Operand) -> int:
    if not isinstance(operand, int):
        raise ValueError("a constant is needed")
    return operand
