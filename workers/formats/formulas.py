"""The formulas of a declaration, evaluated on arrays, on magnitudes or on intervals."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from .elements import Array

Operations = Mapping[Any, Callable[..., Any]]
"""What each kind of syntax node, or each function's name, does."""
Range = tuple[Any, Any]

ARITHMETIC: Operations = {
    ast.Constant: float,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: np.divide,
    ast.USub: operator.neg,
}
RULES: Operations = {**ARITHMETIC, "min": np.minimum, "max": np.maximum}
MAGNITUDES: Operations = {**ARITHMETIC, ast.Sub: operator.add, ast.USub: operator.pos}
"""On absolute values, these give Σ|terms| of the formula multiplied out."""
POSITIONS: Operations = {
    **ARITHMETIC,
    ast.Constant: int,
    ast.Div: np.true_divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.IfExp: np.where,
}
ROUNDINGS_OF_A_STEP = 3
"""A quotient may be a product with an approximate reciprocal."""


@lru_cache(maxsize=1024)
def _tree(text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        raise ValueError(f"`{text}` is not a formula: {error.msg}") from None


@lru_cache(maxsize=1024)
def names_in(text: str) -> frozenset[str]:
    nodes = ast.walk(_tree(text))
    return frozenset(node.id for node in nodes if isinstance(node, ast.Name)) - {"min", "max"}


def evaluate(text: str, names: Mapping[str, Any], operations: Operations = RULES) -> Any:
    """Raises `ValueError` for a part that `operations` lacks."""

    def value(node: ast.expr) -> Any:
        key: Any = None
        parts: list[ast.expr] = []
        match node:
            case ast.Name():
                return names[node.id]
            case ast.Constant(value=int() | float()):
                return operations[ast.Constant](node.value)
            case ast.UnaryOp():
                key, parts = type(node.op), [node.operand]
            case ast.BinOp():
                key, parts = type(node.op), [node.left, node.right]
            case ast.Compare(ops=[test]):
                key, parts = type(test), [node.left, *node.comparators]
            case ast.IfExp():
                key, parts = ast.IfExp, [node.test, node.body, node.orelse]
            case ast.Call(func=ast.Name(id=key), args=[_, _], keywords=[]):
                parts = node.args
        if key not in operations:
            raise ValueError(f"`{ast.unparse(node)}` is not allowed in `{text}`")
        return operations[key](*map(value, parts))

    with np.errstate(all="ignore"):
        return value(_tree(text))


def intervals(unit: float) -> Operations:
    """Operations on (low, high) that hold every result of arithmetic with this unit roundoff."""

    def rounded(low: Array, high: Array) -> Range:
        reach = ROUNDINGS_OF_A_STEP * unit
        return low - np.abs(low) * reach, high + np.abs(high) * reach

    def product(a: Range, b: Range, apply: Callable[..., Any] = np.multiply) -> Range:
        ends = np.broadcast_arrays(*(apply(x, y) for x in a for y in b))
        low, high = np.min(ends, axis=0), np.max(ends, axis=0)
        is_exact = _is_power_of_two(b) or (apply is np.multiply and _is_power_of_two(a))
        return (low, high) if is_exact else rounded(low, high)

    def quotient(a: Range, b: Range) -> Range:
        low, high = product(a, b, np.divide)
        is_defined = (b[0] > 0) | (b[1] < 0)
        return np.where(is_defined, low, -np.inf), np.where(is_defined, high, np.inf)

    return {
        ast.Constant: lambda number: (float(number),) * 2,
        ast.Add: lambda a, b: rounded(a[0] + b[0], a[1] + b[1]),
        ast.Sub: lambda a, b: rounded(a[0] - b[1], a[1] - b[0]),
        ast.Mult: product,
        ast.Div: quotient,
        ast.USub: lambda a: (-a[1], -a[0]),
        "min": lambda a, b: (np.minimum(a[0], b[0]), np.minimum(a[1], b[1])),
        "max": lambda a, b: (np.maximum(a[0], b[0]), np.maximum(a[1], b[1])),
    }


def _is_power_of_two(x: Range) -> bool:
    return type(x[0]) is float and x[0] == x[1] and abs(math.frexp(x[0])[0]) == 0.5
