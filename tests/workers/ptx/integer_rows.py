"""The integer instructions, as the PTX ISA defines them."""

import operator
from functools import partial

from tests.workers.ptx.instruction_table import Row

SIZES = (16, 32, 64)
NUMBERS = [f"{sign}{size}" for sign in "us" for size in SIZES]
WORDS = ["u32", "s32", "u64", "s64"]


def limits(kind):
    size = int(kind[1:])
    return (-(2 ** (size - 1)), 2 ** (size - 1) - 1) if kind[0] == "s" else (0, 2**size - 1)


def clamp(value, kind):
    low, high = limits(kind)
    return min(max(value, low), high)


def wrap(value, kind):
    low, high = limits(kind)
    return (value - low) % (high - low + 1) + low


def bit(value, index):
    return value >> index & 1


def from_bits(size, choose):
    return sum(choose(index) << index for index in range(size))


def divide(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else -1


def arithmetic(kind):
    size, two, three = int(kind[1:]), f"{kind} {kind}", f"{kind} {kind} {kind}"
    binary = {
        "add": operator.add,
        "sub": operator.sub,
        "mul.lo": operator.mul,
        "mul.hi": lambda a, b: a * b >> size,
        "div": divide,
        "rem": lambda a, b: a - b * divide(a, b) if b else -1,
        "min": min,
        "max": max,
    }
    yield from (Row(f"{name}.{kind}", kind, two, expected) for name, expected in binary.items())
    yield Row(f"mad.lo.{kind}", kind, three, lambda a, b, c: a * b + c)
    yield Row(f"mad.hi.{kind}", kind, three, lambda a, b, c: (a * b >> size) + c)
    yield Row(f"sad.{kind}", kind, three, lambda a, b, c: abs(a - b) + c)
    yield Row(f"shr.{kind}", kind, f"{kind} count", lambda a, b: a >> min(b, size))
    if size < 64:
        wide = f"{kind[0]}{2 * size}"
        yield Row(f"mul.wide.{kind}", wide, two, operator.mul)
        yield Row(f"mad.wide.{kind}", wide, f"{two} {wide}", lambda a, b, c: a * b + c)
    if kind[0] == "s":
        yield Row(f"abs.{kind}", kind, kind, abs)
        yield Row(f"neg.{kind}", kind, kind, operator.neg)


def logic(size):
    kind, two = f"b{size}", f"b{size} b{size}"
    for name in ("and", "or", "xor"):
        yield Row(f"{name}.{kind}", kind, two, getattr(operator, f"__{name}__"))
    yield Row(f"not.{kind}", kind, kind, operator.invert)
    yield Row(f"cnot.{kind}", kind, kind, operator.not_)
    yield Row(f"shl.{kind}", kind, f"{kind} count", lambda a, b: a << min(b, size))
    yield Row(f"selp.{kind}", kind, f"{two} pred", lambda a, b, c: a if c else b)
    yield Row(f"slct.{kind}.s32", kind, f"{two} s32", lambda a, b, c: a if c >= 0 else b)
    if size > 16:
        yield Row(f"popc.{kind}", "u32", kind, int.bit_count)
        yield Row(f"clz.{kind}", "u32", kind, lambda a: size - a.bit_length())
        yield Row(f"brev.{kind}", kind, kind, lambda a: int(f"{a:0{size}b}"[::-1], 2))
        yield Row(f"bfi.{kind}", kind, f"{two} count count", partial(insert, size))


def insert(size, a, b, start, length):
    start, length = start % 256, length % 256
    return from_bits(size, lambda i: bit(a, i - start) if 0 <= i - start < length else bit(b, i))


def extract(kind, a, start, length):
    last, start, length = int(kind[1:]) - 1, start % 256, length % 256
    sign = bit(a, min(start + length - 1, last)) if kind[0] == "s" and length else 0
    return from_bits(64, lambda i: bit(a, start + i) if i < length and start + i <= last else sign)


def fields(kind):
    def top(a):
        return (~a if a < 0 else a).bit_length() - 1

    last = int(kind[1:]) - 1
    yield Row(f"bfe.{kind}", kind, f"{kind} count count", partial(extract, kind))
    yield Row(f"bfind.{kind}", "u32", kind, top)
    yield Row(f"bfind.shiftamt.{kind}", "u32", kind, lambda a: last - top(a) if top(a) >= 0 else -1)


def carries(size):
    kind, four = f"u{size}", f"u{size} " * 4
    start = f".reg .{kind} t;"
    for name, sign in (("add", 1), ("sub", -1)):
        yield Row(
            f"{start} {name}.cc.{kind} t, A, B; {name}c.cc.{kind} t, C, E; {name}c.{kind} D, t, 0;",
            kind,
            four,
            lambda a, b, c, e, sign=sign: (
                (whole := (c << size | a) + sign * (e << size | b) >> size) + (whole >> size)
            ),
        )
    yield Row(
        f"{start} mad.lo.cc.{kind} t, A, B, C; madc.hi.{kind} D, A, B, E;",
        kind,
        four,
        lambda a, b, c, e: a * b + (e << size | c) >> size,
    )


def permute(a, b, selectors):
    source = (b << 32 | a).to_bytes(8, "little")
    chosen = (255 * (source[s % 8] >> 7) if s & 8 else source[s] for s in selectors)
    return int.from_bytes(bytes(chosen), "little")


PERMUTATIONS = {
    "f4e": lambda c, i: c + i,
    "b4e": lambda c, i: (c - i) % 8,
    "rc8": lambda c, i: c,
    "ecl": max,
    "ecr": min,
    "rc16": lambda c, i: 2 * (c % 2) + i % 2,
}


def nth_set_bit(mask, base, offset):
    if offset == 0:
        return base if bit(mask, base) else -1
    places = [i for i in (range(base, 32) if offset > 0 else range(base, -1, -1)) if bit(mask, i)]
    return places[abs(offset) - 1] if len(places) >= abs(offset) else -1


def dot(kinds, size, first, a, b, c):
    left = [wrap(a >> at, f"{kinds[0]}{size}") for at in range(0, 32, size)]
    right = [wrap(b >> at, f"{kinds[1]}8") for at in range(8 * first, 32, 8)]
    return c + sum(map(operator.mul, left, right))


def words():
    two, three = "s32 s32", "s32 s32 s32"
    yield Row("add.sat.s32", "s32", two, lambda a, b: clamp(a + b, "s32"))
    yield Row("sub.sat.s32", "s32", two, lambda a, b: clamp(a - b, "s32"))
    yield Row("mad.hi.sat.s32", "s32", three, lambda a, b, c: clamp((a * b >> 32) + c, "s32"))
    for sign in "us":
        for part, shift in (("lo", 0), ("hi", 16)):

            def times(a, b, c=0, kind=f"{sign}24", shift=shift):
                return (wrap(a, kind) * wrap(b, kind) >> shift) + c

            yield Row(f"mul24.{part}.{sign}32", "s32", two, times)
            yield Row(f"mad24.{part}.{sign}32", "s32", three, times)
    for x, y in ("uu", "us", "su", "ss"):
        yield Row(f"dp4a.{x}32.{y}32", "s32", three, partial(dot, x + y, 8, 0))
        yield Row(f"dp2a.lo.{x}32.{y}32", "s32", three, partial(dot, x + y, 16, 0))
        yield Row(f"dp2a.hi.{x}32.{y}32", "s32", three, partial(dot, x + y, 16, 2))
    for mode, n in (("clamp", lambda c: min(c, 32)), ("wrap", lambda c: c % 32)):
        pair = "b32 b32 count"
        yield Row(f"shf.l.{mode}.b32", "b32", pair, lambda a, b, c, n=n: b << n(c) | a >> 32 - n(c))
        yield Row(f"shf.r.{mode}.b32", "b32", pair, lambda a, b, c, n=n: b << 32 - n(c) | a >> n(c))
        yield Row(f"bmsk.{mode}.b32", "b32", "count count", lambda a, b, n=n: 2 ** n(b) - 1 << n(a))
        for sign in "us":
            yield Row(
                f"szext.{mode}.{sign}32",
                "b32",
                "b32 count",
                lambda a, b, n=n, sign=sign: wrap(a, f"{sign}{n(b)}") if n(b) else 0,
            )
    bits = "b32 b32 b32"
    yield Row("prmt.b32", "b32", bits, lambda a, b, c: permute(a, b, nibbles(c)))
    for mode, pick in PERMUTATIONS.items():
        yield Row(
            f"prmt.b32.{mode}",
            "b32",
            bits,
            lambda a, b, c, pick=pick: permute(a, b, [pick(c % 4, i) for i in range(4)]),
        )
    yield Row("lop3.b32 D, A, B, C, 0xea;", "b32", bits, lambda a, b, c: a & b | c)
    yield Row(
        "lop3.b32 D, A, B, C, (0xf0 ^ 0xcc) & ~0xaa;", "b32", bits, lambda a, b, c: (a ^ b) & ~c
    )
    for offset in (0, 1, 3, -1, -2):
        text = f"and.b32 r1, B, 31; fns.b32 D, A, r1, {offset};"
        yield Row(text, "b32", "b32 count", lambda a, b, n=offset: nth_set_bit(a, b % 32, n))
    yield Row("mov.b64 D, {A, B};", "b64", "b32 b32", lambda a, b: b << 32 | a)
    yield Row("mov.b32 D, {A, B};", "b32", "b16 b16", lambda a, b: b << 16 | a)
    yield Row("mov.b64 {h0, _, D, h1}, A;", "b16", "b64", lambda a: a >> 32)
    yield Row("mov.b32 D, 5; @!B mov.b32 D, A;", "b32", "b32 pred", lambda a, b: 5 if b else a)
    yield Row("add.s64 D, A, -0x100000001;", "s64", "s64", lambda a: a - 2**32 - 1)
    for name in ("and", "or", "xor"):
        yield Row(f"{name}.pred", "pred", "pred pred", getattr(operator, f"__{name}__"))
    yield Row("not.pred", "pred", "pred", operator.not_)
    yield Row("mov.pred D, -1; and.pred D, D, A;", "pred", "pred", bool)


def nibbles(value):
    return [value >> at & 15 for at in range(0, 16, 4)]


def comparisons():
    for kind in NUMBERS:
        for name in ("eq", "ne", "lt", "le", "gt", "ge") if kind[1:] == "32" else ("lt", "ge"):
            yield Row(f"setp.{name}.{kind}", "pred", f"{kind} {kind}", getattr(operator, name))
    for name, same in (("lo", "lt"), ("ls", "le"), ("hi", "gt"), ("hs", "ge")):
        yield Row(f"setp.{name}.u32", "pred", "u32 u32", getattr(operator, same))
    inputs = "s32 s32 pred"
    yield Row("setp.lt.and.s32 p1|D, A, B, !C;", "pred", inputs, lambda a, b, c: a >= b and not c)
    yield Row("setp.lt.xor.s32", "pred", inputs, lambda a, b, c: (a < b) ^ c)
    yield Row("set.gt.or.u32.s32", "u32", inputs, lambda a, b, c: -(a > b or c))
    yield Row("set.eq.f32.s32", "f32", "s32 s32", lambda a, b: 0x3F800000 * (a == b))


def conversions():
    kinds = ["u8", "s8", *NUMBERS]
    for to in kinds:
        for source in (each for each in kinds if each != to):
            if to[1:] != source[1:] and "u16" not in (to, source):
                yield Row(f"cvt.{to}.{source}", to, source, lambda a: a)
            if any(clamp(end, to) != end for end in limits(source)) and source[1:] != "16":
                yield Row(f"cvt.sat.{to}.{source}", to, source, partial(clamp, kind=to))
    yield Row("cvt.s8.s32", "s32", "s32", partial(wrap, kind="s8"))  # Into a wider register.
    yield Row("cvt.s32.s8", "s32", "s32", partial(wrap, kind="s8"))
    yield Row(
        "cvt.pack.sat.s16.s32",
        "b32",
        "s32 s32",
        lambda a, b: clamp(a, "s16") << 16 | clamp(b, "s16") % 2**16,
    )
    yield Row(
        "cvt.pack.sat.u8.s32.b32",
        "b32",
        "s32 s32 b32",
        lambda a, b, c: c << 16 | clamp(a, "u8") << 8 | clamp(b, "u8"),
    )


def video():
    def parts(value, kind):
        return [wrap(value >> at, kind) for at in range(0, 32, int(kind[1:]))]

    def each(function, kind):
        size = int(kind[1:])
        return lambda a, b, _: sum(
            function(x, y) % 2**size << size * i
            for i, (x, y) in enumerate(zip(parts(a, kind), parts(b, kind), strict=True))
        )

    def distance(a, b, c):
        return c + sum(abs(x - y) for x, y in zip(parts(a, "u16"), parts(b, "u16"), strict=True))

    rows = {
        "vabsdiff4.u32.u32.u32": each(lambda x, y: abs(x - y), "u8"),
        "vabsdiff2.u32.u32.u32.add": distance,
        "vsub4.s32.s32.s32.sat": each(lambda x, y: clamp(x - y, "s8"), "s8"),
        "vadd2.u32.u32.u32.sat": each(lambda x, y: clamp(x + y, "u16"), "u16"),
        "vavrg4.s32.s32.s32": each(lambda x, y: divide(x + y + (1 if x + y > 0 else -1), 2), "s8"),
        "vset4.u32.u32.lt": each(operator.lt, "u8"),
        "vmax2.s32.s32.s32": each(max, "s16"),
        "vmin.s32.s32.s32.max": lambda a, b, c: max(min(a, b), c),
        "vshr.u32.u32.u32.clamp.add": lambda a, b, c: (a % 2**32 >> min(b % 2**32, 32)) + c,
        "vshl.u32.u32.u32.wrap.add D, A.b1, B.h0, C;": lambda a, b, c: (
            (parts(a, "u8")[1] << b % 32) + c
        ),
        "vadd.s32.s32.u32.sat D.h1, A.h0, B.b3, C;": lambda a, b, c: (
            clamp(parts(a, "s16")[0] + parts(b, "u8")[3], "s16") << 16 | c % 2**16
        ),
    }
    return [Row(text, "s32", "s32 s32 s32", expected) for text, expected in rows.items()]


TABLES = {
    "integer arithmetic": [row for kind in NUMBERS for row in arithmetic(kind)],
    "logic and bit fields": [
        *(row for size in SIZES for row in logic(size)),
        *(row for kind in WORDS for row in fields(kind)),
    ],
    "words and carries": [*words(), *carries(32), *carries(64), *video()],
    "integer comparisons and conversions": [*comparisons(), *conversions()],
}
