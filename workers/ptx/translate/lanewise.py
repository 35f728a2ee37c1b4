"""The C for a step in which each lane computes by itself."""

from functools import cache
from typing import NamedTuple

from workers.ptx.syntax import TYPE_BITS

NAMES = "abcdefgh"


class Rule(NamedTuple):
    """The inputs are called a, b, c and so on. A float is its bits."""

    outputs: tuple[tuple[str, str], ...]
    """The type and the C expression of each."""
    inputs: tuple[str, ...]
    rounding: str = "NEAREST"
    is_costly: bool = False
    """It calls a function, so it skips the lanes that are switched off."""
    reads_carry: bool = False
    writes_carry: bool = False


def rule(kind: str, expression: str, *inputs: str) -> Rule:
    return Rule(((kind, expression),), inputs)


def c_type(kind: str) -> str:
    return f"{'s' if kind[0] == 's' else 'u'}{TYPE_BITS[kind]}"


def register(width: int, index: int) -> str:
    return f"REGISTER(u{8 * width}, {index})"


@cache
def lanewise_code(rule: Rule, widths: tuple[int, ...]) -> str:
    """The step's arguments are the outputs and then the inputs, with these widths."""
    count = len(rule.outputs)
    lines = [f"u{8 * w} *r{i} = {register(w, i)};" for i, w in enumerate(widths)]
    body = [f"{c_type(kind)} {NAMES[i]} = r{count + i}[l];" for i, kind in enumerate(rule.inputs)]
    body += [f"{c_type(kind)} v{i} = {text};" for i, (kind, text) in enumerate(rule.outputs)]
    body += [f"put_u{8 * widths[i]}(r{i}, l, mask, v{i});" for i in range(count)]
    loop = f"{'EACH_OF(mask, l)' if rule.is_costly else 'EACH_LANE'} {{ {' '.join(body)} }}"
    if rule.rounding != "NEAREST":
        loop = f"set_rounding({rule.rounding}); {loop} set_rounding(NEAREST);"
    return "\n".join([*lines, loop])
