"""Checks a kernel's expressions on sample values, so that none first fails on a worker.

It also reads the keys that are conditions or define names for them: `where`, `defines`, `tune`
and `restrictions`.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, get_args

from orchestrator.errors import did_you_mean
from orchestrator.suite.axes import read_dtype, read_mode, read_variant
from orchestrator.suite.comparisons import Speller, respelled
from orchestrator.suite.draft import Draft
from orchestrator.suite.format import ExpressionForm
from orchestrator.suite.mistakes import MistakeError, choose, folded, suggestion
from workers.backends import BUILT_IN, all_backends, backend_for_alias, backend_names
from workers.backends.base import Backend
from workers.cases.profiles import profile_names
from workers.cases.views import launch_rank
from workers.model.case import MAX_RANK, Direction, Layout, Scalar, Variant
from workers.model.dtypes import SPELLINGS
from workers.model.expressions import CONSTANTS, ExpressionError, Names, TensorFacts, parse
from workers.model.kernel import Kernel
from workers.ops.op import Op

SAMPLE_SIZE = 12
CASE_NAMES = {
    "dtype": "float32",
    "direction": "forward",
    "inputs": "normal",
    "layout": "contiguous",
    "mode": "eager",
    "backend": BUILT_IN[0],
    "device_model": "H100",
    "device_kind": "cpu",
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


def _dtype(written: str, op: Op, variants: Sequence[Variant]) -> str:
    if quantised := [each.dtype for each in variants if each.formats]:
        # The label is long, so some of its parts will do if only one build has them.
        parts = [folded(part).replace(" ", "") for part in written.split(",")]
        matches = {
            label
            for label in quantised
            if all(f",{part}," in f",{label}," or f"={part}," in f"{label}," for part in parts)
        }
        if len(matches) > 1:
            raise MistakeError(f"`{written}` may be {' or '.join(sorted(matches))}; name one")
        if matches:
            return matches.pop()
    if "=" not in written:
        return read_dtype(written)
    pairs = (part.partition("=") for part in written.split(","))
    dtypes = {name.strip(): read_dtype(dtype) for name, _, dtype in pairs}
    with suppress(MistakeError):  # Its tensors may be another op's.
        return read_variant(dtypes, op).dtype
    return written


def _mode(written: str, backend: Backend) -> str:
    """The back end's own word for the mode, or else another's, for a rule that they share."""
    with suppress(MistakeError):
        return read_mode(written, backend) or backend.modes[0]
    modes = (mode for each in all_backends().values() for mode in each.modes)
    return written and choose(written, dict.fromkeys(modes), "mode")


def _backend(written: str) -> str:
    name = backend_for_alias(written) or written
    if name not in BUILT_IN and name not in backend_names():
        raise MistakeError(f"unknown back end `{written}`{suggestion(written, backend_names())}")
    return name


def case_spellers(kernel: Kernel, op: Op, backend: Backend) -> dict[str, Speller]:
    """For each name with a known set of strings, what checks one of them."""
    profiles = [*profile_names(op), "custom"]
    spellers: dict[str, Speller] = {
        "dtype": partial(_dtype, op=op, variants=kernel.variants),
        "direction": partial(choose, choices=get_args(Direction), what="direction"),
        "inputs": partial(choose, choices=profiles, what="value for `inputs`:"),
        "layout": partial(choose, choices=get_args(Layout), what="layout"),
        "mode": partial(_mode, backend=backend),
        "backend": _backend,
        "device_kind": read_device_kind,
    }
    taken = sample_names(op, default_constants(kernel))
    spellers = {name: each for name, each in spellers.items() if name not in taken}
    return spellers | _value_spellers(string_attrs(kernel, op) | kernel.tune)


def string_attrs(kernel: Kernel, op: Op) -> Choices:
    """Every value that the op or the suite gives each attr that is a string."""
    examples = (rule.example for rule in kernel.xfail if rule.example)
    given = [each.attrs for each in (*kernel.goldens, *examples)]
    given += (shape.attrs for shape in kernel.axes.shapes or () if shape.attrs)
    return {
        name: (
            attr.default,
            *attr.others,
            *kernel.axes.attrs.get(name, ()),
            *(attrs[name] for attrs in given if name in attrs),
        )
        for name, attr in op.all_attrs.items()
        if isinstance(attr.default, str)
    }


def _value_spellers(choices: Choices) -> dict[str, Speller]:
    def spell(name: str, written: str) -> str:
        """One that is unlike any of this kernel's values may be another kernel's."""
        values = {str(value): f"`{value}`" for value in choices[name]}
        if written not in values and (question := did_you_mean(written.lower(), values)):
            raise MistakeError(f"unknown value for `{name}`: `{written}`; {question}")
        return written

    return {name: partial(spell, name) for name in choices}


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


def condition_names(kernel: Kernel, op: Op, backend: Backend) -> dict[str, Any]:
    """Sample values for `where` and `when`, in which a tensor has the axes that a launch sees."""
    rank = max(launch_rank(kernel, direction) or 1 for direction in get_args(Direction))
    names = sample_names(op, default_constants(kernel), rank)
    if backend.convention == "array" and op.parsed.form != "dims":
        names |= {each.name: sample_tensor(each.name, MAX_RANK) for each in op.parsed.tensors}
    return {name: value for name, value in names.items() if name not in op.primal_of}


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


def read_condition(written: str | bool, names: Names, spellers: Mapping[str, Speller]) -> str:
    """Checks a condition, and respells its strings, or `dtype == 'fp16'` would never hold."""
    expression = parse(well_formed(written))
    for name in sorted(expression.names - expression.measured):
        if isinstance(names.get(name), TensorFacts):  # `y != 6` would always hold.
            raise MistakeError(
                f"`{name}` in `{expression.text}` is a whole tensor; only `elements` sees values: "
                "`got`, `expected`, and the inputs of an elementwise op"
            )
    names = {**CASE_NAMES, **names}
    return checked(respelled(checked(written, names, (int, float, str)), names, spellers), names)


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
    spellers = _value_spellers(tune) if draft.is_own("restrictions") else {}
    restrictions = draft.each(
        written, lambda text: respelled(checked(text, names), names, spellers), "restrictions"
    )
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
