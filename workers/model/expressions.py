"""The small expression language of `args`, `grid`, `block`, `where` and `when`.

Python's parser reads the text, and only the node types listed here are turned into closures.
"""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

MAX_LENGTH = 1000
MAX_DEPTH = 50
MAX_SHIFT = 128

Names = Mapping[str, Any]
Evaluator = Callable[[Names], Any]

INTEGER_CASTS = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    "bool": (0, 1),
}
FLOAT_CASTS = {"float32": 3.4028234663852886e38, "float64": float("inf")}
CONSTANTS = {"null": None, "true": True, "false": False, "inf": float("inf")}


class ExpressionError(ValueError):
    """An expression is not in the language, or cannot be evaluated."""


class DoesNotFitError(ExpressionError):
    """A value is outside the range of its cast. The case is a skip."""


@dataclass(frozen=True, slots=True)
class TensorFacts:
    """What an expression can learn about a tensor. Strides count elements."""

    name: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Wrapped:
    """The value of `struct(...)` or `pointer(...)`, which only `args` has a use for."""


def _number(value: Any) -> Any:
    if not isinstance(value, int | float):
        raise TypeError("arithmetic needs numbers")
    return value


def _limited(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(left: Any, right: Any) -> Any:
        if abs(right) > MAX_SHIFT or abs(left) > 2**MAX_SHIFT:
            raise OverflowError(f"an exponent or shift can be at most {MAX_SHIFT}")
        return function(left, right)

    return apply


def _cast(name: str) -> Callable[[Any], Any]:
    def apply(value: Any) -> Any:
        if name in FLOAT_CASTS:
            fits = not FLOAT_CASTS[name] < abs(value) < float("inf")
            converted: float = float(value)
        else:
            low, high = INTEGER_CASTS[name]
            converted = int(_number(value))
            fits = low <= converted <= high
        if not fits:
            raise DoesNotFitError(f"{value} does not fit {name}")
        return converted

    return apply


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cdiv": lambda a, b: -(-a // b),
    "min": min,
    "max": max,
    "abs": abs,
    "isnan": math.isnan,
    "isinf": math.isinf,
    "next_power_of_2": lambda n: 1 << max(n - 1, 0).bit_length(),
    "sizeof": lambda tensor: tensor.itemsize,
    **{name: _cast(name) for name in (*INTEGER_CASTS, *FLOAT_CASTS)},
}
_METHODS = {"stride": "strides", "shape": "shape", "size": "shape"}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _limited(operator.pow),
    ast.LShift: _limited(operator.lshift),
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, within: item in within,
    ast.NotIn: lambda item, within: item not in within,
}


class Expression:
    """A parsed expression. Get one from `parse`, and call it with the values of its names."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.names: set[str] = set()
        self.integers: set[int] = set()
        """The integer literals, which are likely sizes for a shape that has to satisfy it."""
        self.strides: set[tuple[str, int]] = set()
        """Each tensor and axis whose stride is read."""
        self.sizes: set[tuple[str, int]] = set()
        """Each tensor and axis whose size is read."""
        self.measured: set[str] = set()
        """The tensors that it reads a stride, a size or the item size of."""
        self.wrapper: str | None = None
        """`struct` or `pointer`, if it is one of those around its `members`."""
        self.members: list[Expression] = []
        if len(text) > MAX_LENGTH:
            raise ExpressionError(
                f"an expression has {len(text):,} characters; the limit is {MAX_LENGTH:,}"
            )
        try:
            tree = ast.parse(text.strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            reason = getattr(error, "msg", "it cannot be parsed")
            raise ExpressionError(f"`{text}` is not an expression: {reason}") from None
        self._evaluate = self._wrap(tree) or self._compile(tree, 0)
        self.cast: str | None = None
        """The outermost cast, which is the C type of an argument."""
        match tree:
            case ast.Call(func=ast.Name(id=name)) if name in INTEGER_CASTS or name in FLOAT_CASTS:
                self.cast = name

    def __call__(self, names: Names) -> Any:
        try:
            return self._evaluate(names)
        except DoesNotFitError as error:
            raise DoesNotFitError(f"{self.text}: {error}") from None
        except KeyError as error:
            raise ExpressionError(f"`{self.text}` uses the unknown name {error}") from None
        except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
            raise ExpressionError(f"`{self.text}` cannot be evaluated: {error}") from None

    @property
    def leaves(self) -> list["Expression"]:
        """The tensors and numbers in it, in order: itself, unless it is a struct or a pointer."""
        return [leaf for each in self.members for leaf in each.leaves] if self.wrapper else [self]

    def _wrap(self, tree: ast.expr) -> Evaluator | None:
        """Reads a struct or a pointer. A list in it is an array, which is laid out as a struct."""
        match tree:
            case ast.Call(func=ast.Name(id="struct" | "pointer" as wrapper)):
                nodes = [*tree.args, *(keyword.value for keyword in tree.keywords)]
            case _:
                return None
        if not nodes or (wrapper == "pointer" and len(nodes) > 1):
            takes = "one argument" if wrapper == "pointer" else "its fields, in order"
            raise ExpressionError(f"`{self.text}`: {wrapper} takes {takes}")
        if _depth(tree) > MAX_DEPTH:
            raise ExpressionError(f"`{self.text}` is nested deeper than the limit of {MAX_DEPTH}")
        self.wrapper = wrapper
        for node in nodes:
            is_array = isinstance(node, ast.List)
            text = f"struct({ast.unparse(node)[1:-1]})" if is_array else ast.unparse(node)
            self.members.append(member := parse(text))
            for facts in ("names", "integers", "strides", "sizes", "measured"):
                getattr(self, facts).update(getattr(member, facts))

        def evaluate(names: Names) -> Wrapped:
            for leaf in self.leaves:
                if not isinstance(leaf(names), int | float | TensorFacts | None):
                    raise TypeError(f"`{leaf.text}` is not a number or a tensor")
            return Wrapped()

        return evaluate

    def _compile(self, node: ast.expr, depth: int) -> Evaluator:
        if depth > MAX_DEPTH:
            raise ExpressionError(f"`{self.text}` is nested deeper than the limit of {MAX_DEPTH}")

        def each(*nodes: ast.expr) -> list[Evaluator]:
            return [self._compile(child, depth + 1) for child in nodes]

        match node:
            case ast.Constant(value=int() | float() | str() as value):
                if isinstance(value, int):
                    self.integers.add(value)
                return lambda names: value
            case ast.Name(id=name) if name in CONSTANTS:
                return lambda names: CONSTANTS[name]
            case ast.Name(id=name):
                self.names.add(name)
                return operator.itemgetter(name)
            case ast.List(elts=elements) | ast.Tuple(elts=elements):
                items = each(*elements)
                return lambda names: tuple(item(names) for item in items)
            case ast.UnaryOp():
                unary, (operand,) = _OPERATORS[type(node.op)], each(node.operand)
                return lambda names: unary(operand(names))
            case ast.BinOp() if type(node.op) in _OPERATORS:
                binary, (left, right) = _OPERATORS[type(node.op)], each(node.left, node.right)
                return lambda names: binary(_number(left(names)), _number(right(names)))
            case ast.BoolOp():
                return _short_circuit(each(*node.values), stop_at=isinstance(node.op, ast.Or))
            case ast.Compare() if all(type(op) in _OPERATORS for op in node.ops):
                tests = [_OPERATORS[type(op)] for op in node.ops]
                sides = each(node.left, *node.comparators)
                links = list(zip(tests, sides, sides[1:], strict=False))
                return lambda names: all(test(a(names), b(names)) for test, a, b in links)
            case ast.IfExp():
                condition, then, otherwise = each(node.test, node.body, node.orelse)
                return lambda names: then(names) if condition(names) else otherwise(names)
            case ast.Call(func=ast.Name(id="struct" | "pointer" as name)):
                raise ExpressionError(f"`{self.text}`: {name}(...) is an argument or a field")
            case ast.Call(func=ast.Name(id=name), keywords=[]):
                if name not in _FUNCTIONS:
                    raise ExpressionError(
                        f"`{self.text}` calls the unknown function `{name}`; "
                        f"there are {', '.join(_FUNCTIONS)}"
                    )
                count = 2 if name == "cdiv" else 1
                if name not in ("min", "max") and len(node.args) != count:
                    takes = "two arguments" if count == 2 else "one argument"
                    raise ExpressionError(f"`{self.text}`: {name} takes {takes}")
                function, arguments = _FUNCTIONS[name], each(*node.args)
                if name == "sizeof":
                    self.measured.update(map(ast.unparse, node.args))
                return lambda names: function(*[argument(names) for argument in arguments])
            case ast.Call(
                func=ast.Attribute(value=ast.Name(id=tensor), attr=method), args=[axis], keywords=[]
            ) if method in _METHODS:
                return self._tensor_fact(tensor, _METHODS[method], axis)
        raise ExpressionError(f"`{ast.unparse(node)}` is not allowed in an expression")

    def _tensor_fact(self, tensor: str, field: str, axis_node: ast.expr) -> Evaluator:
        try:
            axis = int(ast.unparse(axis_node))
        except ValueError:
            raise ExpressionError(f"`{self.text}`: an axis must be a literal integer") from None
        self.names.add(tensor)
        self.measured.add(tensor)
        (self.strides if field == "strides" else self.sizes).add((tensor, axis))
        return lambda names: getattr(names[tensor], field)[axis]


def _depth(tree: ast.AST) -> int:
    level, depth = [tree], 0
    while level := [child for node in level for child in ast.iter_child_nodes(node)]:
        depth += 1
    return depth


def _short_circuit(parts: list[Evaluator], stop_at: bool) -> Evaluator:
    def evaluate(names: Names) -> Any:
        for part in parts:
            if bool(value := part(names)) is stop_at:
                break
        return value

    return evaluate


@lru_cache(maxsize=4096)
def parse(text: str) -> Expression:
    return Expression(text)
