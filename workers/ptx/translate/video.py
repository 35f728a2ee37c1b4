"""The video instructions, which work on the bytes or halves of a word."""

from workers.ptx.syntax import Operand
from workers.ptx.translate.comparison import SIGNS
from workers.ptx.translate.emitter import Emitter, Handler, Operands
from workers.ptx.translate.lanewise import rule
from workers.ptx.translate.opcode import Opcode

_TYPES = ("u32", "s32")
_FORMULAS = {
    "vadd": "{x} + {y}",
    "vsub": "{x} - {y}",
    "vabsdiff": "{x} < {y} ? {y} - {x} : {x} - {y}",
    "vmin": "{x} < {y} ? {x} : {y}",
    "vmax": "{x} > {y} ? {x} : {y}",
    "vavrg": "({x} + {y} + ({x} + {y} >= 0)) >> 1",
    "vshl": "{x} << {y}",
    "vshr": "{x} >> {y}",
    "vset": "",
}
_SECONDS = {"add": "{x} + {y}", "min": _FORMULAS["vmin"], "max": _FORMULAS["vmax"]}
_PARTS = {"": (32, 0), "h0": (16, 0), "h1": (16, 16), **{f"b{i}": (8, 8 * i) for i in range(4)}}


def _part(name: str, kind: str, bits: int, at: int) -> str:
    return f"(s64)({kind[0]}{bits})({name} >> {at})"


def _selected(opcode: Opcode, operand: Operand) -> tuple[Operand, tuple[int, int]]:
    """The operand without its selector, and the size and place of the part selected."""
    if not isinstance(operand, str):
        return operand, _PARTS[""]
    name, _, selector = operand.partition(".")
    if selector not in _PARTS or (selector and opcode.name[-1] in "24"):
        raise opcode.unsupported()
    return name, _PARTS[selector]


def _video(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    name = opcode.name.rstrip("24")
    count = int(opcode.name.removeprefix(name) or 1)
    to = "u32" if name == "vset" else opcode.one_of(_TYPES)
    first, second = opcode.one_of(_TYPES), opcode.one_of(_TYPES)
    formula = _FORMULAS[name] or f"{{x}} {SIGNS[opcode.one_of(SIGNS)]} {{y}}"
    saturates, then = opcode.has("sat"), opcode.maybe(_SECONDS)
    amount = "{y}"
    if name in ("vshl", "vshr"):
        amount = (
            "({y} < 32 ? {y} : 32)" if opcode.one_of(("clamp", "wrap")) == "clamp" else "({y} & 31)"
        )
    opcode.done()
    names, parts = zip(*(_selected(opcode, each) for each in operands), strict=True)
    (bits, place), a, b, *_ = parts
    if count > 1:
        bits = 32 // count
    values = []
    for at in range(0, bits * count, bits):
        x = _part("a", first, *(a if count == 1 else (bits, at)))
        y = amount.format(y=_part("b", second, *(b if count == 1 else (bits, at))))
        value = f"({formula.format(x=x, y=y)})"
        low = -(1 << bits - 1) if to == "s32" else 0
        values.append(f"clamp({value}, {low}ll, {low + (1 << bits) - 1}ll)" if saturates else value)
    if then:
        result = _SECONDS[then].format(x=f"({' + '.join(values)})", y=f"(s64)({to})c")
    else:
        ones = (1 << bits) - 1
        placed = [f"({value} & {ones}) << {place + bits * i}" for i, value in enumerate(values)]
        result = " | ".join(placed + [f"(c & ~{ones << place}u)"] * (bits * count < 32))
    inputs = [emitter.source(each, "b32") for each in (*names[1:], 0)[:3]]
    emitter.compute(rule("u32", result, "u32", "u32", "u32"), emitter.targets(names[0]), inputs)


HANDLERS: dict[str, Handler] = {
    f"{name}{count}": _video for name in _FORMULAS for count in ("", "2", "4")
}
