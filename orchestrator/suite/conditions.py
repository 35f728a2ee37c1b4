"""Checking a kernel's expressions, so that none first fails on a worker. And `where`."""

import ast
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, get_args

from orchestrator.suite.axes import read_dtype
from orchestrator.suite.draft import Draft
from orchestrator.suite.format import Expression
from orchestrator.suite.mistakes import MistakeError, choose, suggestion
from workers.backends import all_backends
from workers.model.case import Direction, Layout, Scalar
from workers.model.dtypes import SPELLINGS
from workers.model.expressions import CONSTANTS, ExpressionError, Names, TensorFacts, parse
from workers.ops.op import Op

SAMPLE_SIZE = 12
CASE_NAMES = {
    **dict.fromkeys(("dtype", "direction", "inputs", "layout", "mode", "backend"), ""),
    "device_model": "",
    "device_kind": "",
    "rank": 1,
    "shape": (SAMPLE_SIZE,),
}
"""What `workers.scope.case_scope` adds to the op's own names, with values of the right types."""

_HABITS = {
    r"&&": "and",
    r"\|\|": "or",
    r"[^=!<>]=[^=]": "==",
    r"stride\w*\[": "x.stride(0)",
    r"\w\[": "x.shape(0)",
    r"\bint\b|_t\b": "int32(m)",
    r"\bfloat\b": "float32(eps)",
}
"""What people write in other languages, and how it is written here."""


def read_device_kind(written: str) -> str:
    """A kind of device that some installed back end runs on."""
    if written == "cpu":  # The usual one needs no look at the other back ends.
        return written
    kinds = {kind for backend in all_backends().values() for kind in backend.runs_on}
    return choose(written, sorted(kinds), "kind of device")


_VALUES: dict[str, Callable[[str], str]] = {
    "dtype": lambda text: text if "=" in text else read_dtype(text),
    "direction": partial(choose, choices=get_args(Direction), what="direction"),
    "layout": partial(choose, choices=get_args(Layout), what="layout"),
    "device_kind": read_device_kind,
}


def sample_tensor(name: str, rank: int) -> TensorFacts:
    return TensorFacts(name, 4, (SAMPLE_SIZE,) * rank, (1,) * rank)


def sample_names(op: Op, constants: dict[str, Scalar], elementwise_rank: int = 1) -> dict[str, Any]:
    """Constants, tensors, attrs and dims with made-up values, to try expressions on."""
    ranks = {
        t.name: elementwise_rank if t.sizes is None else len(t.sizes) for t in op.parsed.tensors
    }
    ranks |= {gradient: ranks[primal] for gradient, primal in op.primal_of.items()}
    tensors = {name: sample_tensor(name, rank) for name, rank in ranks.items()}
    return constants | tensors | op.default_attrs | dict.fromkeys(op.parsed.dims, SAMPLE_SIZE)


def well_formed(written: Expression) -> str:
    text = str(written).strip()
    try:
        parse(text)
    except ExpressionError as error:
        hints = (ours for theirs, ours in _HABITS.items() if re.search(theirs, text))
        raise MistakeError(f"{error}{next((f'; write `{ours}`' for ours in hints), '')}") from None
    return text


def checked(written: Expression, names: Names, kinds: tuple[type, ...] = (int, float)) -> str:
    """The text of an expression that uses only these names, and gives one of `kinds`."""
    text = well_formed(written)
    expression = parse(text)
    if unknown := sorted(expression.names - names.keys()):
        is_value = unknown[0] in (*SPELLINGS, *get_args(Direction), *get_args(Layout))
        hint = suggestion(unknown[0], CONSTANTS if unknown[0].lower() in CONSTANTS else names)
        hint = f"; write '{unknown[0]}' in quotes" if is_value else hint
        within = "" if text == unknown[0] else f" in `{text}`"
        raise MistakeError(f"unknown name `{unknown[0]}`{within}{hint}")
    for name, axis in sorted(expression.strides | expression.sizes):
        if not isinstance(tensor := names[name], TensorFacts):
            raise MistakeError(f"`{name}` in `{text}` is not a tensor")
        if not -len(tensor.shape) <= axis < len(tensor.shape):
            raise MistakeError(f"`{text}`: the axes of `{name}` are 0 to {len(tensor.shape) - 1}")
    try:
        value = expression(names)
    except ExpressionError as error:
        if expression.names and isinstance(error.__context__, ZeroDivisionError | ValueError):
            return text  # Only the made-up values are to blame.
        raise MistakeError(str(error)) from None
    if isinstance(value, tuple) and "," in text:
        raise MistakeError(f"`{text}` is several expressions; write a list with a string for each")
    if not isinstance(value, kinds):
        wanted = "a whole number; divide with `//` or `cdiv`" if kinds == (int,) else "a number"
        raise MistakeError(f"`{text}` is not {wanted}")
    return text


def read_where(draft: Draft, names: Names) -> tuple[str, ...]:
    return draft.each(draft.table.where, partial(read_condition, names=names), "where")


def read_condition(
    written: str | bool, names: Names, values: Mapping[str, Sequence[str]] | None = None
) -> str:
    """With values spelled as cases spell them: `dtype == 'fp16'` would otherwise never hold.

    `values` has all that some further names can be.
    """
    text = checked(written, {**CASE_NAMES, **names})
    spell = {name: read for name, read in _VALUES.items() if name not in names}
    for name, choices in (values or {}).items():
        spell[name] = partial(choose, choices=choices, what=f"value for `{name}`:")
    tree = ast.parse(text, mode="eval")
    respelled = False
    for name, constant in _compared_strings(tree):
        if name in spell:
            spelled = spell[name](str(constant.value))
            respelled |= spelled != constant.value
            constant.value = spelled
    return checked(ast.unparse(tree), {**CASE_NAMES, **names}) if respelled else text


def _compared_strings(tree: ast.AST) -> Iterable[tuple[str, ast.Constant]]:
    for node in ast.walk(tree):
        match node:
            case ast.Compare(left=ast.Name(id=name), comparators=[other]):
                for item in getattr(other, "elts", [other]):
                    if isinstance(item, ast.Constant) and isinstance(item.value, str):
                        yield name, item
