"""Checks a kernel's expressions on sample values, so that none first fails on a worker.

It also reads the keys that are conditions or define names for them: `where`, `defines`, `tune`
and `restrictions`.
"""

import ast
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, get_args

from orchestrator.suite.axes import read_dtype
from orchestrator.suite.draft import Draft
from orchestrator.suite.format import ExpressionForm
from orchestrator.suite.mistakes import MistakeError, choose, suggestion
from workers.backends import all_backends
from workers.model.case import Direction, Layout, Scalar, Variant
from workers.model.dtypes import SPELLINGS
from workers.model.expressions import CONSTANTS, ExpressionError, Names, TensorFacts, parse
from workers.model.kernel import Kernel
from workers.ops.op import Op

SAMPLE_SIZE = 12
CASE_NAMES = {
    **dict.fromkeys(("dtype", "direction", "inputs", "layout", "mode", "backend"), ""),
    "device_model": "",
    "device_kind": "",
    "rank": 1,
    "shape": (SAMPLE_SIZE,),
}
"""The names that `workers.cases.scope.case_scope` adds, with sample values of their types."""

_FOREIGN_SYNTAX = {
    r"&&": "and",
    r"\|\|": "or",
    r"[^=!<>]=[^=]": "==",
    r"stride\w*\[": "x.stride(0)",
    r"\w\[": "x.shape(0)",
    r"\bint\b|_t\b": "int32(m)",
    r"\bfloat\b": "float32(eps)",
}
"""Patterns from other languages, and how each is written here."""
MAX_CONFIGURATIONS_TRIED = 1_000_000
_MACRO = re.compile(r"[A-Za-z_]\w*(\([\w\s,.]*\))?", re.ASCII)

Choices = dict[str, tuple[Scalar, ...]]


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


def well_formed(written: ExpressionForm) -> str:
    text = str(written).strip()
    try:
        parse(text)
    except ExpressionError as error:
        hints = (ours for theirs, ours in _FOREIGN_SYNTAX.items() if re.search(theirs, text))
        raise MistakeError(f"{error}{next((f'; write `{ours}`' for ours in hints), '')}") from None
    return text


def checked(written: ExpressionForm, names: Names, kinds: tuple[type, ...] = (int, float)) -> str:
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


def read_condition(
    written: str | bool, names: Names, values: Mapping[str, Sequence[str]] | None = None
) -> str:
    """Checks a condition, and respells its strings: `dtype == 'fp16'` would otherwise never hold.

    `values` lists the strings that further names may be compared with.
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


def default_constants(kernel: Kernel) -> dict[str, Scalar]:
    return kernel.constants(Variant({}, ""))


def read_defines(draft: Draft) -> dict[str, Scalar]:
    for name, value in draft.table.defines.items():
        if not _MACRO.fullmatch(name):
            draft.add(f"`{name}` cannot be the name of a macro", "defines", name)
        elif isinstance(value, str) and "\n" in value:
            draft.add("a macro's value is one line", "defines", name)
    return draft.table.defines


def read_tune(draft: Draft) -> tuple[Choices, tuple[str, ...]]:
    """The parameters and their restrictions, which the first value of each satisfies."""
    tune: Choices = {}
    for name, values in draft.table.tune.items():
        if not name.isidentifier():
            draft.add(f"`{name}` cannot be the name of a parameter", "tune", name)
        elif not values:
            draft.add("give at least one value", "tune", name)
        tune[name] = tuple({repr(value): value for value in values}.values()) or (1,)
    if draft.broken & {"tune", "defines"} or not (tune or draft.is_own("restrictions")):
        return tune, ()
    names = draft.table.defines | {name: values[0] for name, values in tune.items()}
    written = draft.table.restrictions
    restrictions = draft.each(written, lambda text: checked(text, names), "restrictions")
    with draft.at("restrictions"):
        first = _first_allowed(tune, restrictions, names)
        tune = {
            name: tuple(sorted(values, key=lambda value: value is not first[name]))
            for name, values in tune.items()
        }
    return tune, restrictions


def _first_allowed(
    tune: Choices, restrictions: tuple[str, ...], defines: dict[str, Scalar]
) -> dict[str, Scalar]:
    tried = 0
    for values in itertools.islice(itertools.product(*tune.values()), MAX_CONFIGURATIONS_TRIED):
        tried += 1
        names = defines | dict(zip(tune, values, strict=True))
        try:
            if all(parse(text)(names) for text in restrictions):
                return names
        except ExpressionError as error:
            raise MistakeError(str(error)) from None
    raise MistakeError(f"none of the {tried:,} configurations tried satisfies them")
