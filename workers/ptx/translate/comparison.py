"""Comparisons and selections."""

from workers.ptx.syntax import TYPE_BITS
from workers.ptx.translate.floating import FLOATS, Format
from workers.ptx.translate.lanewise import Rule, rule
from workers.ptx.translate.opcode import Opcode
from workers.ptx.translate.rules import RuleMaker

SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INTEGER_SIGNS = SIGNS | {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_FLOAT_TESTS = {name: f"{{x}} {sign} {{y}}" for name, sign in SIGNS.items()} | {
    "ne": "({x} < {y}) | ({x} > {y})",
    "equ": "!(({x} < {y}) | ({x} > {y}))",
    "neu": "{x} != {y}",
    "ltu": "!({x} >= {y})",
    "leu": "!({x} > {y})",
    "gtu": "!({x} <= {y})",
    "geu": "!({x} < {y})",
    "num": "({x} == {x}) & ({y} == {y})",
    "nan": "({x} != {x}) | ({y} != {y})",
}
_JOINS = {"and": "&", "or": "|", "xor": "^"}
_ONES = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}


def _tests(opcode: Opcode, kind: str) -> list[str]:
    """One for each element of the type."""
    if kind not in FLOATS:
        return [f"(a {_INTEGER_SIGNS[opcode.one_of(_INTEGER_SIGNS)]} b)"]
    form, test = Format(kind, opcode.has("ftz")), _FLOAT_TESTS[opcode.one_of(_FLOAT_TESTS)]
    return [f"({test.format(x=form.value(a), y=form.value(b))})" for a, b in form.elements(2)]


def _joined(opcode: Opcode, kind: str, tests: list[str]) -> tuple[list[str], tuple[str, ...]]:
    if join := opcode.maybe(_JOINS):
        return [f"({test} {_JOINS[join]} c)" for test in tests], (kind, kind, "pred")
    return tests, (kind, kind)


def _set_predicates(opcode: Opcode) -> Rule:
    kind = opcode.type()
    tests = _tests(opcode, kind)
    tests, inputs = _joined(opcode, kind, [*tests, f"!{tests[0]}"][:2])
    return Rule(tuple(("pred", test) for test in tests), inputs)


def _set(opcode: Opcode) -> Rule:
    result, kind = opcode.type(), opcode.type()
    tests, inputs = _joined(opcode, kind, _tests(opcode, kind))
    true = _ONES.get(result.removesuffix("x2"), (1 << TYPE_BITS[result] // len(tests)) - 1)
    parts = (f"({test} ? {true << 16 * index:#x}u : 0)" for index, test in enumerate(tests))
    return rule(result, " | ".join(parts), *inputs)


def _select(opcode: Opcode) -> Rule:
    kind = opcode.type()
    return rule(kind, "c ? a : b", kind, kind, "pred")


def _select_by_sign(opcode: Opcode) -> Rule:
    kind, by = opcode.type(), opcode.one_of(("s32", "f32"))
    value = Format(by, opcode.has("ftz")).value("c") if by == "f32" else "c"
    return rule(kind, f"{value} >= 0 ? a : b", kind, kind, by)


RULES: dict[str, RuleMaker] = {
    "setp": _set_predicates,
    "set": _set,
    "selp": _select,
    "slct": _select_by_sign,
}
