"""Checks each part of a condition, since one that can never match would leave cases out unseen."""

import ast
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

from orchestrator.suite.mistakes import MistakeError
from workers.model.expressions import ExpressionError, Names, TensorFacts, parse

OTHER_SIZES = (0, 1, 7, 64, 100_000)

Speller = Callable[[str], str]
"""Gives a name's value as cases spell it. Raises `MistakeError` if it has no such value."""


def respelled(text: str, names: Names, spellers: Mapping[str, Speller]) -> str:
    """The condition with its strings as cases spell them. `names` has sample values."""
    tree = ast.parse(text, mode="eval")
    before = ast.unparse(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare | ast.BinOp | ast.Call):
            _check_evaluates(node, names)
        for part in _truth_values(node):
            if isinstance(part, ast.Constant) and isinstance(part.value, str):
                example = "compare it, as in `dtype in ('float16', 'bfloat16')`"
                raise MistakeError(f"{part.value!r} in `{text}` is always true; {example}")
        for one, other in _compared(node, names):
            _check_types(one, other, names)
            match one, other:
                case (ast.Name(id=name), ast.Constant(value=str() as value) as constant) | (
                    ast.Constant(value=str() as value) as constant,
                    ast.Name(id=name),
                ) if name in spellers:
                    constant.value = spellers[name](value)
    return text if ast.unparse(tree) == before else ast.unparse(tree)


def _truth_values(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.BoolOp(values=parts):
            return parts
        case ast.UnaryOp(ast.Not(), part) | ast.IfExp(test=part):
            return [part]
    return []


def _compared(node: ast.AST, names: Names) -> Iterator[tuple[ast.expr, ast.expr]]:
    """The pairs of values that a comparison holds against each other."""
    if not isinstance(node, ast.Compare):
        return
    for test, (left, right) in zip(node.ops, pairwise([node.left, *node.comparators]), strict=True):
        if not isinstance(test, ast.In | ast.NotIn):
            yield from _elements(left, right)
        elif isinstance(right, ast.Tuple | ast.List):
            yield from (pair for item in right.elts for pair in _elements(left, item))
        elif isinstance(right, ast.Constant):  # `('float16')` is no tuple.
            yield left, right
        elif isinstance(_sample(right, names), tuple):
            yield left, ast.Constant(0)


def _elements(one: ast.expr, other: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    if isinstance(one, ast.Tuple | ast.List) and isinstance(other, ast.Tuple | ast.List):
        if len(one.elts) != len(other.elts):
            raise MistakeError(f"`{ast.unparse(one)}` and `{ast.unparse(other)}` differ in length")
        yield from zip(one.elts, other.elts, strict=True)
    else:
        yield one, other


def _sample(node: ast.expr, names: Names) -> Any:
    try:
        return parse(ast.unparse(node))(names)
    except ExpressionError:
        return None


def _type_of(value: Any) -> str:
    words = {str: "a string", tuple: "a list", TensorFacts: "a whole tensor"}
    return words.get(type(value), "a number")


def _check_types(one: ast.expr, other: ast.expr, names: Names) -> None:
    if isinstance(one, ast.Constant):
        one, other = other, one
    first, second = _sample(one, names), _sample(other, names)
    if first is None or second is None or _type_of(first) == _type_of(second):
        return
    advice = ""
    if isinstance(first, str) and first:
        advice = f"; write one such as {first!r}"
        if isinstance(second, int) and str(second) in first:
            advice = f"; did you mean {first!r}?"
    elif isinstance(first, tuple):
        advice = "; write one such as [3, 4], or compare a dim"
    elif isinstance(second, str):
        advice = "; write a number, `true` or `false`, without quotes"
    raise MistakeError(
        f"`{ast.unparse(one)}` is {_type_of(first)}, so it never equals "
        f"`{ast.unparse(other)}`{advice}"
    )


def _check_evaluates(node: ast.expr, names: Names) -> None:
    """Rejects a part that raises for any sizes, even behind an `and` that the samples stop at."""
    expression = parse(ast.unparse(node))
    numbers = sorted(name for name in expression.names if isinstance(names[name], int | float))
    if expression.sizes or expression.strides:
        numbers = []
    others = (
        {name: size + step * at for at, name in enumerate(numbers)}
        for size in OTHER_SIZES
        for step in (0, 1, -1)
    )
    for changed in ({}, *others):
        try:
            expression({**names, **changed})
            return
        except ExpressionError as error:
            failed = error
    is_of_a_tensor = expression.sizes or expression.strides
    if not is_of_a_tensor or isinstance(failed.__context__, TypeError):
        raise MistakeError(str(failed))
