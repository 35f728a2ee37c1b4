"""Reads an instruction's operands."""

import ast
import operator
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from workers.ptx.syntax import Address, Operand, Single

NAME = r"[A-Za-z_$%][\w$]*"
_NAME = re.compile(rf"!?{NAME}(?:\.\w+)?")
_OFFSET = re.compile(rf"({NAME})\s*([-+].*)?", re.DOTALL)
_ELEMENT = re.compile(rf"({NAME})\[0\]")
_PIECE = re.compile(r"\s*(\{[^}]*\}|\[[^\]]*\]|\([^()]*\)(?=\s*(?:,|$))|[^,]+)\s*,?")
_INTEGER = re.compile(r"\b(0[xX][\da-fA-F]+|0[bB][01]+|(?<![.\d])\d+(?![.\deE]))U?")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}


def parse_operands(text: str) -> tuple[Operand, ...]:
    """Raises `ValueError`."""
    if not (text := text.strip()):
        return ()
    pieces = _PIECE.findall(text) if "{" in text or "(" in text else text.split(",")
    return tuple(parse_operand(piece.strip()) for piece in pieces)


@lru_cache(maxsize=1 << 15)
def parse_operand(text: str) -> Operand:
    if text == "WARP_SZ":
        return 32
    if _NAME.fullmatch(text):
        return text
    if text[:1] + text[-1:] == "[]":
        inside = parse_operand(text[1:-1].strip())
        if isinstance(inside, str | int):
            return Address(inside, 0) if isinstance(inside, str) else Address(None, inside)
        if isinstance(inside, Address):
            return inside
        raise ValueError(text)
    if text[:1] + text[-1:] == "{}" or re.fullmatch(rf"\(\s*(?:{NAME}[^()]*)?\)", text):
        return parse_operands(text[1:-1])
    if re.fullmatch(rf"{NAME}\s*\|\s*{NAME}", text):
        return tuple(name.strip() for name in text.split("|"))
    if found := _OFFSET.fullmatch(text):
        return Address(found[1], parse_integer(found[2]))
    if found := _ELEMENT.fullmatch(text):
        return Address(found[1], 0)
    return parse_number(text)


def parse_number(text: str) -> int | float | Single:
    if found := re.fullmatch(r"(-?)0[fF]([\da-fA-F]{8})", text):
        return Single(int(found[2], 16) ^ bool(found[1]) << 31)
    if found := re.fullmatch(r"(-?)0[dD]([\da-fA-F]{16})", text):
        bits = int(found[2], 16) ^ bool(found[1]) << 63
        return float(memoryview(bits.to_bytes(8, "little")).cast("d")[0])
    if re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?", text):
        return float(text)
    return parse_integer(text)


def parse_integer(text: str) -> int:
    """A literal or a constant expression, as in C."""
    if text.isdecimal() and text[0] != "0":
        return int(text)
    python = _INTEGER.sub(lambda found: re.sub(r"^0(?=\d)", "0o", found[1]), " ".join(text.split()))
    try:
        return _evaluate(ast.parse(python, mode="eval").body)
    except (SyntaxError, KeyError, ZeroDivisionError):
        raise ValueError(text) from None


def _evaluate(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.UnaryOp(op, operand):
            return int(_OPERATORS[type(op)](_evaluate(operand)))
        case ast.BinOp(left, op, right):
            return int(_OPERATORS[type(op)](_evaluate(left), _evaluate(right)))
    raise KeyError(node)
