"""Arithmetic in float, double, half and bfloat16, single or in pairs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from workers.ptx.syntax import TYPE_BITS
from workers.ptx.translate.lanewise import NAMES, Rule, rule
from workers.ptx.translate.opcode import Opcode
from workers.ptx.translate.rules import RuleMaker

FLOATS = ("f16", "bf16", "f32", "f64", "f16x2", "bf16x2")
ROUNDINGS = {"rn": "NEAREST", "rz": "TO_ZERO", "rm": "DOWN", "rp": "UP"}


@dataclass
class Format:
    """Writes C that goes between a type's bits and its value. Narrow types compute in float."""

    kind: str
    flushes: bool = False

    @property
    def element(self) -> str:
        return self.kind.removesuffix("x2")

    @property
    def c_type(self) -> str:
        return "double" if self.kind == "f64" else "float"

    @property
    def sign(self) -> str:
        return f"{1 << TYPE_BITS[self.element] - 1:#x}u"

    def call(self, function: str, *arguments: str) -> str:
        return f"__builtin_{function}{'' if self.kind == 'f64' else 'f'}({', '.join(arguments)})"

    def flushed(self, bits: str) -> str:
        return f"flush_{self.element}({bits})" if self.flushes else bits

    def value(self, bits: str) -> str:
        return f"from_{self.element}({self.flushed(bits)})"

    def bits(self, value: str) -> str:
        return self.flushed(f"to_{self.element}({value})")

    def elements(self, count: int) -> list[list[str]]:
        """For each element of the type, its bits in each of `count` inputs."""
        shapes = ("({} & 0xffff)", "({} >> 16)") if self.kind != self.element else ("{}",)
        return [[shape.format(name) for name in NAMES[:count]] for shape in shapes]

    def each(self, count: int, make: Callable[..., str]) -> Rule:
        """A rule that makes each element's bits from those of the inputs."""
        parts = [f"(u{max(TYPE_BITS[self.kind], 32)})({make(*e)})" for e in self.elements(count)]
        return rule(self.kind, " | 0x10000 * ".join(parts), *[self.kind] * count)


def _arithmetic(opcode: Opcode, form: Format) -> Rule:
    name = opcode.name
    rounding = ROUNDINGS[opcode.maybe(ROUNDINGS) or "rn"]
    is_narrow = TYPE_BITS[form.element] == 16
    if is_narrow and rounding != "NEAREST":
        raise opcode.unsupported()
    approximate = opcode.maybe(("approx", "full")) if name in ("div", "rcp", "sqrt") else None
    limit = {"sat": "SATURATE", "relu": "RECTIFY", None: ""}[opcode.maybe(("sat", "relu"))]
    fused = "odd_fma({}, {}, {})" if is_narrow else form.call("fma", "{}", "{}", "{}")
    formula = {
        "add": "{} + {}",
        "sub": "{} - {}",
        "mul": "{} * {}",
        "div": "approximate_quotient({}, {})" if approximate == "approx" else "{} / {}",
        "fma": fused,
        "mad": fused,
        "rcp": "1 / {}",
        "sqrt": form.call("sqrt", "{}"),
    }[name]

    def make(*inputs: str) -> str:
        return form.bits(f"{limit}({formula.format(*map(form.value, inputs))})")

    return form.each(formula.count("{}"), make)._replace(rounding=rounding)


_APPROXIMATE = {"lg2": "log2", "sin": "sin", "cos": "cos", "tanh": "tanh"}


def _approximate(opcode: Opcode, form: Format) -> Rule:
    opcode.one_of(("approx",))
    if opcode.name == "ex2":
        formula = "power_of_two({})"
    elif opcode.name == "rsqrt":
        formula = "1 / __builtin_sqrt({})"
    elif opcode.name in ("sin", "cos") and opcode.has("2pi"):  # The angle is in turns.
        formula = f"__builtin_{opcode.name}({2 * math.pi} * __builtin_remainder({{}}, 1))"
    else:
        formula = form.call(_APPROXIMATE[opcode.name], "{}")
    found = form.each(1, lambda a: form.bits(formula.format(form.value(a))))
    return found._replace(is_costly=opcode.name in _APPROXIMATE)


def _sign(opcode: Opcode, form: Format) -> Rule:
    if opcode.name == "copysign":
        return form.each(2, lambda a, b: f"({a} & {form.sign}) | ({b} & ~{form.sign})")
    change = "& ~" if opcode.name == "abs" else "^ "
    return form.each(1, lambda a: f"{form.flushed(a)} {change}{form.sign}")


def _extreme(opcode: Opcode, form: Format) -> Rule:
    keeps_nan, by_size = opcode.has("NaN"), opcode.has("xorsign") and opcode.has("abs")

    def make(a: str, b: str) -> str:
        x, y = (form.value(f"{bits} & ~{form.sign}" if by_size else bits) for bits in (a, b))
        best = f"{opcode.name}_{form.c_type}({x}, {y})"
        if keeps_nan:
            best = f"(({x} != {x}) | ({y} != {y}) ? {x} + {y} : {best})"
        if by_size:
            best = f"(({a} ^ {b}) & {form.sign} ? -{best} : {best})"
        return form.bits(best)

    return form.each(2, make)


_CLASSES = {
    "finite": "__builtin_isfinite({x})",
    "infinite": "__builtin_isinf({x}) != 0",
    "number": "{x} == {x}",
    "notanumber": "{x} != {x}",
    "normal": "__builtin_isnormal({x}) || {x} == 0",  # The ISA counts zero as normal.
    "subnormal": "__builtin_isfinite({x}) && !__builtin_isnormal({x}) && {x} != 0",
}


def _test(opcode: Opcode, form: Format) -> Rule:
    return rule("pred", _CLASSES[opcode.one_of(_CLASSES)].format(x=form.value("a")), form.kind)


_MAKERS: dict[str, Callable[[Opcode, Format], Rule]] = {
    **dict.fromkeys(("add", "sub", "mul", "div", "fma", "mad", "rcp", "sqrt"), _arithmetic),
    **dict.fromkeys(("ex2", "rsqrt", *_APPROXIMATE), _approximate),
    **dict.fromkeys(("abs", "neg", "copysign"), _sign),
    **dict.fromkeys(("min", "max"), _extreme),
    "testp": _test,
}


def _make(opcode: Opcode) -> Rule | None:
    kind = opcode.maybe(FLOATS)
    return _MAKERS[opcode.name](opcode, Format(kind, opcode.has("ftz"))) if kind else None


RULES: dict[str, RuleMaker] = dict.fromkeys(_MAKERS, _make)
