"""The floating-point instructions whose results the PTX ISA defines exactly."""

import math
import operator
from functools import partial

from tests.workers.ptx import exact
from tests.workers.ptx.instruction_table import Row, bits_in
from tests.workers.ptx.integer_rows import clamp

MODES = ("rn", "rz", "rm", "rp")


def elementwise(kind, function):
    """Applies a function of bits to each half of a pair."""
    if not kind.endswith("x2"):
        return function
    half = bits_in(kind) // 2
    return lambda *bits: [function(*((x >> at) % 2**half for x in bits)) for at in (0, half)]


def finish(kind, value, words):
    """Rounds as the opcode's modifiers say."""
    mode = next((word for word in words if word in (*MODES, "rna")), "rn")
    if "sat" in words:
        value = min(value, 1) if value > 0 else 0
    if "relu" in words and value <= 0:
        value = 0
    return exact.encode(kind, value, mode, "ftz" in words, "satfinite" in words)


def extreme(choose, words, a, b):
    if "xorsign" in words:
        sign = math.copysign(1, a) * math.copysign(1, b)
        return sign * extreme(choose, set(words) - {"xorsign"}, abs(a), abs(b))
    numbers = [x for x in (a, b) if x == x]
    if len(numbers) < (2 if "NaN" in words else 1):
        return exact.NAN
    return choose(numbers, key=lambda x: (x, math.copysign(1, x)))


def arithmetic(opcode):
    name, *words, kind = opcode.split(".")
    element = kind.removesuffix("x2")
    mode = next((word for word in words if word in MODES), "rn")
    count, function = {
        "add": (2, lambda a, b: exact.fused(a, 1.0, b, mode)),
        "sub": (2, lambda a, b: exact.fused(a, 1.0, -b, mode)),
        "mul": (2, exact.product),
        "fma": (3, partial(exact.fused, mode=mode)),
        "mad": (3, partial(exact.fused, mode=mode)),
        "div": (2, exact.quotient),
        "rcp": (1, partial(exact.quotient, 1.0)),
        "sqrt": (1, exact.root),
        "abs": (1, abs),
        "neg": (1, operator.neg),
        "min": (2, partial(extreme, min, words)),
        "max": (2, partial(extreme, max, words)),
    }[name]

    def expected(*bits):
        inputs = (exact.decode(element, each, "ftz" in words) for each in bits)
        return finish(element, function(*inputs), words)

    return Row(opcode, kind, f"{kind} " * count, elementwise(kind, expected))


def wide_opcodes():
    for kind in ("f32", "f64"):
        for name in ("add", "sub", "mul", "fma", "div", "rcp", "sqrt"):
            yield from (f"{name}.{mode}.{kind}" for mode in MODES)
        yield from (f"{name}.{kind}" for name in ("abs", "neg", "min", "max", "mad.rn"))
    for name in ("add", "mul", "fma.rn", "div.rn", "sqrt.rn", "abs", "neg", "min", "max.NaN"):
        yield f"{name}.ftz.f32"
    yield from ("add.sat.f32", "mul.rz.ftz.sat.f32", "fma.rn.sat.f32", "min.NaN.f32")
    yield from ("min.xorsign.abs.f32", "max.NaN.xorsign.abs.f32")


def narrow_opcodes():
    for kind in ("f16", "f16x2", "bf16", "bf16x2"):
        names = ["fma.rn", "fma.rn.relu", "abs", "neg", "min", "max", "max.NaN"]
        if kind[0] == "f":
            names += ["add", "sub.rn", "mul", "add.sat", "mul.ftz", "fma.rn.ftz.sat"]
        yield from (f"{name}.{kind}" for name in names)


def compare(name, a, b):
    if a != a or b != b:
        return name == "nan" or name.endswith("u")
    return name == "num" or (name != "nan" and getattr(operator, name[:2])(a, b))


def comparisons():
    ordered = ["eq", "ne", "lt", "le", "gt", "ge"]
    for kind in ("f32", "f64", "f16"):
        names = [*ordered, *(f"{name}u" for name in ordered), "num", "nan"]
        for name in names if kind == "f32" else ("ne", "ltu"):

            def holds(a, b, name=name, kind=kind):
                return compare(name, exact.decode(kind, a), exact.decode(kind, b))

            yield Row(f"setp.{name}.{kind}", "pred", f"{kind} {kind}", holds)
    single, half, flushed = (
        partial(exact.decode, "f32"),
        partial(exact.decode, "f16"),
        partial(exact.decode, "f32", flush=True),
    )
    yield Row("setp.eq.ftz.f32", "pred", "f32 f32", lambda a, b: flushed(a) == flushed(b))
    yield Row("set.lt.u32.f32", "u32", "f32 f32", lambda a, b: -(single(a) < single(b)))
    yield Row("set.lt.f16.f16", "f16", "f16 f16", lambda a, b: 0x3C00 * (half(a) < half(b)))
    for result, true in (("f16x2", 0x3C00), ("u32", 0xFFFF)):
        expected = elementwise("f16x2", lambda a, b, true=true: true * (half(a) >= half(b)))
        yield Row(f"set.ge.{result}.f16x2", "f16x2", "f16x2 f16x2", expected)
    pairs = "f16x2 f16x2"
    yield Row(
        "setp.gt.f16x2 p1|D, A, B;", "pred", pairs, lambda a, b: half(a >> 16) > half(b >> 16)
    )
    yield Row("slct.b32.f32", "b32", "b32 b32 f32", lambda a, b, c: a if single(c) >= 0 else b)
    yield Row("copysign.f32", "b32", "f32 f32", lambda a, b: a >> 31 << 31 | b % 2**31)
    yield Row("copysign.f64", "b64", "f64 f64", lambda a, b: a >> 63 << 63 | b % 2**63)
    for kind, smallest in (("f32", 2.0**-126), ("f64", 2.0**-1022)):
        classes = {
            "finite": math.isfinite,
            "infinite": math.isinf,
            "number": lambda x: x == x,
            "notanumber": math.isnan,
            "normal": lambda x, smallest=smallest: x == 0 or smallest <= abs(x) < math.inf,
            "subnormal": lambda x, smallest=smallest: 0 < abs(x) < smallest,
        }
        for name, test in classes.items():
            yield Row(
                f"testp.{name}.{kind}",
                "pred",
                kind,
                lambda a, t=test, k=kind: t(exact.decode(k, a)),
            )


WHOLE = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}


def conversion(opcode):
    _, *words, to, source = opcode.split(".")
    to_element, element = to.removesuffix("x2"), source.removesuffix("x2")
    whole = next((WHOLE[word] for word in words if word in WHOLE), None)

    def one(a):
        value = a if element[0] in "su" else exact.decode(element, a, "ftz" in words)
        if whole and math.isfinite(value):
            value = math.copysign(whole(value), value)
        if to[0] in "su":
            if value != value:
                return 1 << bits_in(to) - 1 if "64" in to + source else 0
            return int(clamp(value, to))
        bits = finish(to_element, value, [w for w in words if w != "ftz" or to == "f32"])
        return bits and bits << 13 * (to == "tf32")

    if to != to_element and source == element:
        return Row(opcode, to, f"{source} {source}", lambda a, b: [one(b), one(a)])
    return Row(opcode, to, source, elementwise(source, one))


def conversion_opcodes():
    for mode in MODES:
        yield from (f"cvt.{mode}.{pair}" for pair in ("f32.f64", "f16.f32", "f16.f64", "f16.s32"))
        yield from (f"cvt.{mode}.f32.{source}" for source in ("s32", "u32", "s64", "u64"))
        yield from (f"cvt.{mode}.f64.{source}" for source in ("s64", "u64"))
        yield from (f"cvt.{mode}i.{kind}.{kind}" for kind in ("f32", "f64", "f16"))
        yield f"cvt.{mode}i.s32.f32"
    for to in ("u8", "s8", "u16", "s16", "u32", "s32", "u64", "s64"):
        yield from (f"cvt.rzi.{to}.{source}" for source in ("f32", "f64"))
    for words in ("rn", "rz", "rn.relu", "rn.satfinite"):
        yield from (f"cvt.{words}.{to}.f32" for to in ("bf16", "bf16x2", "f16x2"))
    for small in ("e4m3x2", "e5m2x2"):
        yield from (f"cvt.rn.satfinite.{small}.{source}" for source in ("f32", "f16x2"))
        yield from (f"cvt.rn.satfinite.relu.{small}.f32", f"cvt.rn.f16x2.{small}")
    yield from ("cvt.f32.f16", "cvt.f32.bf16", "cvt.f64.f32", "cvt.f64.f16", "cvt.rna.tf32.f32")
    yield from ("cvt.sat.f32.f32", "cvt.ftz.f32.f32", "cvt.ftz.f64.f32", "cvt.rn.ftz.f32.f64")
    yield from ("cvt.rpi.ftz.s32.f32", "cvt.rni.s32.f16", "cvt.rzi.u64.f16", "cvt.rn.sat.f16.f32")
    yield from ("cvt.rn.f16.u16", "cvt.rn.f16.s64", "cvt.rn.f32.s8", "cvt.rn.f64.u32")


TABLES = {
    "float and double": list(map(arithmetic, wide_opcodes())),
    "half and bfloat16": list(map(arithmetic, narrow_opcodes())),
    "float comparisons": list(comparisons()),
    "float conversions": list(map(conversion, conversion_opcodes())),
}
