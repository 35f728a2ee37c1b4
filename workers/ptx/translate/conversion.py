"""`cvt`."""

from workers.ptx.syntax import TYPE_BITS
from workers.ptx.translate.floating import ROUNDINGS, Format
from workers.ptx.translate.integer import INTEGERS
from workers.ptx.translate.lanewise import Rule, rule
from workers.ptx.translate.opcode import Opcode
from workers.ptx.translate.rules import RuleMaker

_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_ROUNDINGS = ROUNDINGS | {"rna": "NEAREST_AWAY"}
_NARROW = {
    "f16": "5, 10, 0x7bff",
    "bf16": "8, 7, 0x7f7f",
    "tf32": "8, 10, 0x3fbff",
    "e4m3": "4, 3, 0x7e",
    "e5m2": "5, 2, 0x7b",
}
"""The bits of the exponent and of the fraction, and the largest finite value."""


def _range(kind: str) -> tuple[int, int]:
    bits = int(kind[1:])
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if kind[0] == "s" else (0, (1 << bits) - 1)


def _between_integers(opcode: Opcode, to: str, source: str) -> Rule:
    value = "a"
    if opcode.has("sat"):
        (low, high), (lowest, highest) = _range(to), _range(source)
        value = (
            f"a > {high}{'u' * (source[0] != 's')} ? {high} : {value}" if highest > high else "a"
        )
        value = f"a < {low} ? {low} : {value}" if lowest < low else value
    return rule(to, value, source)


def _to_integer(opcode: Opcode, to: str, source: Format) -> Rule:
    opcode.has("sat")  # It always saturates.
    whole = source.call(_TO_WHOLE[opcode.one_of(_TO_WHOLE)], source.value("a"))
    low, high = _range(to)
    nan = 1 << TYPE_BITS[to] - 1 if source.kind == "f64" or TYPE_BITS[to] == 64 else 0
    via = to if TYPE_BITS[to] >= 32 else "s32"
    value = (
        f"({{ {source.c_type} x = {whole}; x != x ? ({via}){nan}u : x >= {high + 1}.0f ? "
        f"({via}){high}u : ({via})(x > {low}.0f ? x : {low}.0f); }})"
    )
    return rule(to, value, source.kind)


def _to_float(opcode: Opcode, to: Format, source: Format) -> Rule:
    rounding = _ROUNDINGS[opcode.maybe(_ROUNDINGS) or "rn"]
    is_finite = opcode.has("satfinite")
    limit = {"sat": "SATURATE", "relu": "RECTIFY", None: ""}[opcode.maybe(("sat", "relu"))]
    is_pair = to.kind != to.element
    inputs = [source.kind] * (2 if is_pair and source.kind == source.element else 1)
    if source.kind in INTEGERS:
        exact = "odd_double(a < 0 ? -(u64)a : a, a < 0)" if TYPE_BITS[source.kind] == 64 else "a"
        values = [exact if to.element in _NARROW else f"({to.c_type})a"]
    elif len(inputs) == 2:
        values = [source.value("b"), source.value("a")]
    elif source.kind != source.element:
        half = TYPE_BITS[source.kind] // 2
        values = [source.value(f"a & {(1 << half) - 1}"), source.value(f"a >> {half}")]
    else:
        values = [source.value("a")]
    if len(values) != 1 + is_pair or source.kind == "tf32":
        raise opcode.unsupported()
    if whole := opcode.maybe(_TO_WHOLE):
        values = [source.call(_TO_WHOLE[whole], value) for value in values]
    values = [f"{limit}({value})" for value in values]
    if to.element not in _NARROW:
        return rule(to.kind, to.bits(values[0]), *inputs)._replace(rounding=rounding)
    fits_float = source.kind != "f64" and not (
        source.kind in INTEGERS and source.kind[1:] in "3264"
    )
    is_usual = to.element in ("f16", "bf16") and rounding == "NEAREST" and not is_finite
    if is_usual and fits_float:
        parts = [to.bits(value) for value in values]
    else:
        parts = [f"narrow({x}, {_NARROW[to.element]}, {rounding}, {is_finite:d})" for x in values]
    text = f" | {1 << TYPE_BITS[to.kind] // 2} * ".join(parts) + " << 13" * (to.kind == "tf32")
    return rule(to.kind, text, *inputs)._replace(is_costly=not (is_usual and fits_float))


def _pack(opcode: Opcode) -> Rule:
    opcode.one_of(("sat",))
    to = opcode.one_of([f"{kind}{bits}" for kind in "us" for bits in (2, 4, 8, 16)])
    opcode.one_of(("s32",))
    bits, (low, high) = int(to[1:]), _range(to)
    a, b = (f"(clamp({name}, {low}, {high}) & {(1 << bits) - 1})" for name in "ab")
    if opcode.has("b32"):
        return rule("u32", f"c << {2 * bits} | {a} << {bits} | {b}", "s32", "s32", "b32")
    return rule("u32", f"{a} << {bits} | {b}", "s32", "s32")


def _convert(opcode: Opcode) -> Rule:
    if opcode.has("pack"):
        return _pack(opcode)
    kinds = opcode.type(), opcode.type()
    flushes = opcode.has("ftz")
    to, source = (Format(kind, flushes and kind == "f32") for kind in kinds)
    if to.kind not in INTEGERS:
        return _to_float(opcode, to, source)
    if source.kind in INTEGERS:
        return _between_integers(opcode, to.kind, source.kind)
    return _to_integer(opcode, to.kind, source)


RULES: dict[str, RuleMaker] = {"cvt": _convert}
