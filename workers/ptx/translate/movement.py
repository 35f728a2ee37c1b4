"""Moves between registers, and between address spaces."""

from workers.ptx.native import LOCAL_WINDOW, SHARED_WINDOW
from workers.ptx.syntax import TYPE_BITS, Address, Operand
from workers.ptx.translate.emitter import Emitter, Handler, Operands, width_of
from workers.ptx.translate.lanewise import NAMES, Rule, rule
from workers.ptx.translate.opcode import Opcode
from workers.ptx.translate.steps import Slot

_WINDOWS = {"shared": SHARED_WINDOW, "shared::cta": SHARED_WINDOW, "local": LOCAL_WINDOW}
_SPACES = (*_WINDOWS, "global", "const", "param", "param::entry")


def copy(emitter: Emitter, target: Operand, source: Slot, kind: str) -> None:
    if not emitter.alias(target, source, kind):
        emitter.compute(rule(kind, "a", kind), [emitter.target(target)], [source])


def _move(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    kind = opcode.type()
    opcode.done()
    target, source = (x[0] if isinstance(x, tuple) and len(x) == 1 else x for x in operands)
    pieces = target if isinstance(target, tuple) else source if isinstance(source, tuple) else ()
    if not pieces:
        if isinstance(source, str) and source in emitter.program.source.declarations:
            slot = emitter.pointer(Address(source, 0), width_of(kind)).base
        else:
            slot = emitter.source(source, kind)
        copy(emitter, target, slot, kind)
        return
    bits = TYPE_BITS[kind] // len(pieces)
    piece = f"b{bits}"
    if piece not in TYPE_BITS:
        raise opcode.unsupported()
    if pieces is target:
        how = Rule(tuple((piece, f"a >> {bits * i}") for i in range(len(pieces))), (kind,))
        emitter.compute(how, emitter.targets(target), [emitter.source(source, kind)])
    else:
        parts = (f"(u{TYPE_BITS[kind]}){NAMES[i]} << {bits * i}" for i in range(len(pieces)))
        how = rule(kind, " | ".join(parts), *[piece] * len(pieces))
        emitter.compute(how, emitter.targets(target), [emitter.source(p, piece) for p in pieces])


def _convert_address(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    sign = "-" if opcode.has("to") else "+"
    window = _WINDOWS.get(opcode.one_of(_SPACES))
    opcode.one_of(("u64",))
    opcode.done()
    target, source = operands
    slot = emitter.source(source, "u64")
    if window is None:
        copy(emitter, target, slot, "u64")
    else:
        emitter.compute(
            rule("u64", f"a {sign} {window:#x}", "u64"), emitter.targets(target), [slot]
        )


def _is_in_space(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    space = opcode.one_of((*_WINDOWS, "global"))
    opcode.done()
    target, source = operands
    test = "!IN_WINDOW(a, SHARED_WINDOW) & !IN_WINDOW(a, LOCAL_WINDOW)"
    test = f"IN_WINDOW(a, {_WINDOWS[space]:#x})" if space in _WINDOWS else test
    how = rule("pred", f"({test})", "u64")
    emitter.compute(how, emitter.targets(target), [emitter.source(source, "u64")])


HANDLERS: dict[str, Handler] = {"mov": _move, "cvta": _convert_address, "isspacep": _is_in_space}
