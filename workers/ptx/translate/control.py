"""Branches, calls and returns.

A function has registers of its own, and a frame on each lane's stack in local memory. The frame
begins with its results and parameters. A function that may be entered again saves its registers
there around each call.
"""

from workers.ptx import native
from workers.ptx.errors import Unsupported
from workers.ptx.syntax import Function, Operand, Variable
from workers.ptx.translate.calls import Call, call_of
from workers.ptx.translate.emitter import Emitter, Handler, Operands, passing_offsets
from workers.ptx.translate.lanewise import rule
from workers.ptx.translate.memory import local_site, transfer
from workers.ptx.translate.opcode import Opcode
from workers.ptx.translate.steps import Argument, Late, Slot

_COPY = rule("u64", "a", "u64")


def begin_function(emitter: Emitter) -> None:
    program, function = emitter.program, emitter.function
    emitter.place(emitter.label(""))
    if function.is_kernel:
        if len(emitter.graph.bodies) > 1:
            emitter.compute(_COPY, [program.stack_pointer], [program.constant(0, 8)])
        return
    emitter.compute(_COPY, [emitter.return_step], [program.return_step])
    emitter.emit("ptx_check_stack", [program.stack_pointer, emitter.frame_bytes])
    _pass_registers(emitter, function.parameters, is_load=True)


def _in_frame(emitter: Emitter, is_load: bool, offset: int, kind: str, slot: Slot) -> None:
    transfer(emitter, is_load, local_site(emitter.in_frame(offset)), kind, [slot])


def _pass_registers(emitter: Emitter, variables: tuple[Variable, ...], is_load: bool) -> None:
    for each in variables:
        if each.space == "reg":
            _in_frame(
                emitter, is_load, emitter.frame[each.name], each.type, emitter.target(each.name)
            )


def _branch(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    opcode.has("uni")
    if opcode.name == "brx" and opcode.has("idx"):
        index, table = operands
        if table not in emitter.body.jump_tables:
            raise ValueError("it names no `.branchtargets`")
        labels = [emitter.label(name) for name in emitter.body.jump_tables[str(table)]]
        emitter.emit(
            "ptx_branch_by_index", [emitter.exact_source(index, "u32"), len(labels), *labels]
        )
    else:
        (target,) = operands
        emitter.emit("ptx_branch", [emitter.label(str(target))])
    opcode.done()


def _leave(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    opcode.has("uni")
    opcode.done()
    if opcode.name == "ret" and not emitter.function.is_kernel:
        _pass_registers(emitter, emitter.function.results, is_load=False)
        emitter.emit("ptx_return", [emitter.return_step])
    else:
        emitter.emit("ptx_trap" if opcode.name in ("trap", "brkpt") else "ptx_exit", [])


def _call(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    opcode.has("uni")
    opcode.done()
    call = call_of(operands)
    functions, targets = emitter.program.source.functions, emitter.graph.targets(call)
    after = emitter.skip_unless_guard()
    if targets:
        _call_with_body(emitter, call, [functions[name] for name in targets])
    elif call.target in _BUILT_IN:
        _call_built_in(emitter, call)
    elif call.target in functions:
        raise Unsupported(f"a call of `{call.target}`")
    else:
        emitter.emit("ptx_branch_by_index", [emitter.exact_source(call.target, "u32"), 0])
    emitter.place(after)


def _call_with_body(emitter: Emitter, call: Call, targets: list[Function]) -> None:
    program, count = emitter.program, len(call.results)
    passed = [
        emitter.body.variables.get(str(operand), formal)
        for operand, formal in zip(
            (*call.results, *call.arguments),
            (*targets[0].results, *targets[0].parameters),
            strict=True,
        )
    ]
    offsets = [emitter.frame_bytes + offset for offset in passing_offsets(passed)]

    def move(index: int, operand: Operand) -> None:
        is_result, variable = index < count, passed[index]
        if operand in emitter.frame and not emitter.is_register(operand):
            ends = (emitter.frame[str(operand)], offsets[index])
            to, source = ends if is_result else reversed(ends)
            emitter.emit("ptx_copy_in_stack", [program.stack_pointer, to, source, variable.size])
        else:
            slot = emitter.target(operand) if is_result else emitter.source(operand, variable.type)
            _in_frame(emitter, is_result, offsets[index], variable.type, slot)

    def save_or_restore(is_load: bool) -> None:
        for slot, offset in emitter.saved:
            _in_frame(emitter, is_load, offset, f"b{8 * slot.width}", slot)

    def move_stack_pointer(sign: str) -> None:
        inputs = [program.stack_pointer, program.constant(emitter.frame_bytes, 8)]
        emitter.compute(rule("u64", f"a {sign} b", "u64", "u64"), inputs[:1], inputs)

    emitter.emit("ptx_check_stack", [program.stack_pointer, offsets[-1]])
    for index, operand in enumerate(call.arguments, count):
        move(index, operand)
    save_or_restore(is_load=False)
    move_stack_pointer("+")
    back = Late()
    emitter.compute(_COPY, [program.return_step], [program.constant(back)])
    _jump_to_function(emitter, call, targets)
    emitter.place(back)
    move_stack_pointer("-")
    save_or_restore(is_load=True)
    for index, operand in enumerate(call.results):
        move(index, operand)


def _jump_to_function(emitter: Emitter, call: Call, targets: list[Function]) -> None:
    functions = emitter.program.source.functions
    if call.target in functions:
        emitter.emit("ptx_branch", [emitter.label("", call.target)])
        return
    table: list[Argument] = [-1] * (len(functions) + 1)
    for target in targets:
        table[emitter.program.variables.function_address(target.name)] = emitter.label(
            "", target.name
        )
    emitter.emit(
        "ptx_branch_by_index", [emitter.exact_source(call.target, "u32"), len(table), *table]
    )


_BUILT_IN = {"vprintf": ("ptx_printf", 2), "__assertfail": ("ptx_assertion_failed", 1)}
"""The step, and how many pointers it takes."""


def _call_built_in(emitter: Emitter, call: Call) -> None:
    code, count = _BUILT_IN[call.target]
    emitter.program.prints |= call.target == "vprintf"
    pointers = []
    for operand in call.arguments[:count]:
        if operand in emitter.frame:
            pointers.append(Slot(8))
            _in_frame(emitter, True, emitter.frame[str(operand)], "b64", pointers[-1])
        else:
            pointers.append(emitter.exact_source(operand, "b64"))
    first, *rest = pointers
    result = Slot(4)
    emitter.emit(code, [native.GENERIC, 0, first, 0, *rest, result], [result])
    for operand in call.results:
        if operand in emitter.frame:
            _in_frame(emitter, False, emitter.frame[str(operand)], "b32", result)
        else:
            emitter.compute(_COPY, emitter.targets(operand), [result])


def _nothing(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    """Time is not modelled, and a launch ends before the next begins."""


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(("bra", "brx"), _branch),
    **dict.fromkeys(("ret", "exit", "trap", "brkpt"), _leave),
    **dict.fromkeys(("nanosleep", "pmevent", "griddepcontrol"), _nothing),
    "call": _call,
}
