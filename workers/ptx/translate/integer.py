"""Integer arithmetic, logic and bit fields."""

from collections.abc import Callable

from workers.ptx.syntax import TYPE_BITS
from workers.ptx.translate.lanewise import Rule, rule
from workers.ptx.translate.opcode import Opcode
from workers.ptx.translate.rules import RuleMaker

INTEGERS = frozenset(f"{kind}{bits}" for kind in "bus" for bits in (8, 16, 32, 64))
_S32_RANGE = "-0x80000000ll, 0x7fffffff"


def _wide(kind: str) -> str:
    """A C type that holds the product of two."""
    if TYPE_BITS[kind] == 64:
        return "__int128" if kind[0] == "s" else "unsigned __int128"
    return f"{'s' if kind[0] == 's' else 'u'}{2 * TYPE_BITS[kind]}"


def _with_carry(opcode: Opcode, kind: str, left: str, sign: str, right: str, count: int) -> Rule:
    """`left` plus or minus `right`. The forms whose names end in c take in the carry too."""
    reads, writes = opcode.name.endswith("c"), opcode.has("cc")
    bits = TYPE_BITS[kind]
    carry = f" {sign} {'abcd'[count]}" * reads
    outputs = [(kind, f"{left} {sign} {right}{carry}")]
    if writes:
        exact = f"({_wide(f'u{bits}')})(u{bits})({left}) {sign} (u{bits}){right}{carry}"
        outputs.append(("u32", f"({exact}) >> {bits} & 1"))
    inputs = (kind,) * count + ("u32",) * reads
    return Rule(tuple(outputs), inputs, reads_carry=reads, writes_carry=writes)


def _add(opcode: Opcode, kind: str) -> Rule:
    sign = "+" if opcode.name.startswith("add") else "-"
    if kind == "s32" and opcode.has("sat"):
        return rule(kind, f"clamp((s64)a {sign} b, {_S32_RANGE})", kind, kind)
    return _with_carry(opcode, kind, "a", sign, "b", 2)


def _multiply(opcode: Opcode, kind: str) -> Rule:
    bits, adds = TYPE_BITS[kind], opcode.name.startswith("mad")
    part = opcode.one_of(("lo", "hi", "wide"))
    product = f"({_wide(kind)})a * b"
    if opcode.name.endswith("24"):
        a, b = (f"(({kind[0]}32)({name} << 8) >> 8)" for name in "ab")
        product = f"(({kind[0]}64){a} * {b} >> {16 * (part == 'hi')})"
    elif part == "wide":
        wide = f"{kind[0]}{2 * bits}"
        if wide not in TYPE_BITS:
            raise opcode.unsupported()
        return rule(wide, product + " + c" * adds, kind, kind, *[wide] * adds)
    else:
        product = f"({product} >> {bits})" if part == "hi" else "a * b"
    if not adds:
        return rule(kind, product, kind, kind)
    if kind == "s32" and part == "hi" and opcode.has("sat"):
        return rule(kind, f"clamp((s64)(s32){product} + c, {_S32_RANGE})", kind, kind, kind)
    return _with_carry(opcode, kind, product, "+", "c", 3)


def _divide(opcode: Opcode, kind: str) -> Rule:
    """Division by zero gives all ones, as on a card."""
    if TYPE_BITS[kind] == 64:
        quotient = "(b == -1 ? -a : a / b)" if kind[0] == "s" else "(a / b)"
    else:  # A double holds the quotient closely enough, and unlike integers it is vectorised.
        whole = "s32" if kind[0] == "s" else "u32"
        quotient = f"({whole})((double)a / (b == 0 || b == -1ll ? 1 : b))"
        quotient = f"(b == -1 ? -a : {quotient})" if kind[0] == "s" else quotient
    result = quotient if opcode.name == "div" else f"a - {quotient} * b"
    return rule(kind, f"b ? {result} : -1", kind, kind)


def _shift(opcode: Opcode, kind: str) -> Rule:
    bits = TYPE_BITS[kind]
    if opcode.name == "shr" and kind[0] == "s":
        return rule(kind, f"a >> (b < {bits} ? b : {bits - 1})", kind, "u32")
    shifted = f"a {'<<' if opcode.name == 'shl' else '>>'} (b & {bits - 1})"
    return rule(kind, f"b < {bits} ? {shifted} : 0", kind, "u32")


def _limited(opcode: Opcode, name: str) -> str:
    is_clamped = opcode.one_of(("clamp", "wrap")) == "clamp"
    return f"({name} < 32 ? {name} : 32)" if is_clamped else f"({name} & 31)"


def _funnel_shift(opcode: Opcode, kind: str) -> Rule:
    amount = _limited(opcode, "c")
    moved = f"<< {amount} >> 32" if opcode.one_of(("l", "r")) == "l" else f">> {amount}"
    return rule(kind, f"((u64)b << 32 | a) {moved}", kind, kind, "u32")


def _find_bit(opcode: Opcode, kind: str) -> Rule:
    bits = "(a < 0 ? ~a : a)" if kind[0] == "s" else "a"
    position = f"(63 - __builtin_clzll({bits}))"
    if opcode.has("shiftamt"):
        position = f"{TYPE_BITS[kind] - 1} - {position}"
    return rule("u32", f"{bits} ? {position} : -1", kind)


def _extract(opcode: Opcode, kind: str) -> Rule:
    function = "extract_from_word" if TYPE_BITS[kind] == 32 else "extract_bits"
    return rule(kind, f"{function}(a, b & 255, c & 255, {kind[0] == 's':d})", kind, "u32", "u32")


def _extend(opcode: Opcode, kind: str) -> Rule:
    return rule(
        kind, f"extract_bits(a, 0, {_limited(opcode, 'b')}, {kind[0] == 's':d})", kind, "u32"
    )


def _bit_mask(opcode: Opcode, kind: str) -> Rule:
    length = _limited(opcode, "b")
    return rule(kind, f"low_bits({length}) << {length.replace('b', 'a')}", kind, kind)


_SELECTORS = {
    "f4e": 0x6543_5432_4321_3210,
    "b4e": 0x0123_7012_6701_5670,
    "rc8": 0x3333_2222_1111_0000,
    "ecl": 0x3333_3222_3211_3210,
    "ecr": 0x3210_2210_1110_0000,
    "rc16": 0x3232_1010_3232_1010,
}


def _permute(opcode: Opcode, kind: str) -> Rule:
    mode = opcode.maybe(_SELECTORS)
    selector = f"{_SELECTORS[mode]:#x}ull >> 16 * (c & 3)" if mode else "c"
    return rule(kind, f"permute(a, b, {selector})", kind, kind, kind)


def _dot_product(opcode: Opcode, kind: str) -> Rule:
    other = opcode.one_of(("u32", "s32"))
    count = int(opcode.name[2])
    first = 2 * (count == 2 and opcode.one_of(("lo", "hi")) == "hi")
    bits = 32 // count
    terms = (
        f"({kind[0]}{bits})(a >> {bits * i}) * ({other[0]}8)(b >> {8 * (first + i)})"
        for i in range(count)
    )
    return rule("u32", f"c + {' + '.join(terms)}", "u32", "u32", "u32")


def _plain(expression: str, *inputs: str, result: str = "") -> Callable[[Opcode, str], Rule]:
    """An empty name stands for the opcode's type."""

    def make(_: Opcode, kind: str) -> Rule:
        text = expression.format(bits=TYPE_BITS[kind])
        return rule(result or kind, text, *(each or kind for each in inputs))

    return make


_MAKERS: dict[str, Callable[[Opcode, str], Rule]] = {
    **dict.fromkeys(("add", "addc", "sub", "subc"), _add),
    **dict.fromkeys(("mul", "mad", "madc", "mul24", "mad24"), _multiply),
    **dict.fromkeys(("div", "rem"), _divide),
    **dict.fromkeys(("shl", "shr"), _shift),
    **dict.fromkeys(("dp4a", "dp2a"), _dot_product),
    "shf": _funnel_shift,
    "bfind": _find_bit,
    "szext": _extend,
    "bmsk": _bit_mask,
    "prmt": _permute,
    "sad": _plain("c + (a < b ? b - a : a - b)", "", "", ""),
    "abs": _plain("a < 0 ? -a : a", ""),
    "neg": _plain("-a", ""),
    "min": _plain("a < b ? a : b", "", ""),
    "max": _plain("a > b ? a : b", "", ""),
    "and": _plain("a & b", "", ""),
    "or": _plain("a | b", "", ""),
    "xor": _plain("a ^ b", "", ""),
    "not": _plain("~a", ""),
    "cnot": _plain("!a", ""),
    "lop3": _plain("look_up(a, b, c, d)", "", "", "", ""),
    "popc": _plain("__builtin_popcountll(a)", "", result="u32"),
    "clz": _plain("a ? __builtin_clzll(a) - 64 + {bits} : {bits}", "", result="u32"),
    "brev": _plain("reverse_bits(a) >> (64 - {bits})", ""),
    "fns": _plain("nth_set_bit(a, b, c)", "", "u32", "s32"),
    "bfe": _extract,
    "bfi": _plain("insert_bits(a, b, c & 255, d & 255)", "", "", "u32", "u32"),
}


def _make(opcode: Opcode) -> Rule | None:
    if opcode.name in ("and", "or", "xor", "not") and opcode.has("pred"):
        return _MAKERS["cnot" if opcode.name == "not" else opcode.name](opcode, "pred")
    kind = opcode.maybe(INTEGERS)
    return _MAKERS[opcode.name](opcode, kind) if kind else None


RULES: dict[str, RuleMaker] = dict.fromkeys(_MAKERS, _make)
