"""Translates a kernel to steps: C functions that each do an instruction for a whole warp."""

from workers.ptx.errors import InvalidPtx, Unsupported
from workers.ptx.lines import line_of
from workers.ptx.syntax import Instruction, Source
from workers.ptx.translate import (
    comparison,
    control,
    conversion,
    floating,
    integer,
    matrix,
    memory,
    movement,
    synchronisation,
    video,
)
from workers.ptx.translate.calls import CallGraph
from workers.ptx.translate.emitter import Emitter, Handler
from workers.ptx.translate.opcode import Opcode
from workers.ptx.translate.program import Program
from workers.ptx.translate.rules import by_rule
from workers.ptx.variables import Variables

_HANDLERS: dict[str, Handler] = {
    **by_rule(integer.RULES, floating.RULES, comparison.RULES, conversion.RULES),
    **movement.HANDLERS,
    **video.HANDLERS,
    **memory.HANDLERS,
    **synchronisation.HANDLERS,
    **matrix.HANDLERS,
    **control.HANDLERS,
}


def translate(source: Source, variables: Variables, kernel: str) -> Program:
    graph = CallGraph(source, kernel)
    program = Program(source, variables, source.functions[kernel])
    # Lanes at earlier steps run first, so those in a call catch up with those that skipped it.
    for name in graph.callees_first():
        emitter = Emitter(program, graph, source.functions[name])
        control.begin_function(emitter)
        for statement in emitter.statements:
            if isinstance(statement, str):
                emitter.place(emitter.label(statement))
            else:
                _translate_one(emitter, statement)
        emitter.finish()
    program.link(graph.stack_bytes(program.frames))
    return program


def _translate_one(emitter: Emitter, instruction: Instruction) -> None:
    opcode = Opcode(instruction.opcode)
    try:
        if opcode.name not in _HANDLERS:
            raise opcode.unsupported()
        try:
            emitter.begin(instruction)
            _HANDLERS[opcode.name](emitter, opcode, instruction.operands)
        except ValueError as error:  # Too many operands or too few, or one of the wrong kind.
            opcode.done()  # A form that we do not know may have other operands.
            where = f"line {instruction.line} of the PTX"
            raise InvalidPtx(f"`{opcode.text}` on {where} has wrong operands: {error}") from None
    except Unsupported as error:
        raise Unsupported(error.what, line_of(instruction, emitter.program.source.files)) from None
