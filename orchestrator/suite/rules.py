"""The rules under `skip` and `xfail`. One that could never hold is a mistake."""

from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from orchestrator.suite.comparisons import Speller
from orchestrator.suite.conditions import read_condition, read_device_kind
from orchestrator.suite.draft import Draft
from orchestrator.suite.format import RuleTable, XfailTable
from orchestrator.suite.goldens import read_example
from orchestrator.suite.mistakes import MistakeError, choose
from workers.cases.scope import case_scope, holds_for_example, why_left_out
from workers.model.case import Case, Variant
from workers.model.dtypes import DTYPES
from workers.model.expressions import INTEGER_CASTS, Names, parse
from workers.model.kernel import Golden, Kernel, Rule
from workers.ops.op import Op

ABOUT_ELEMENTS = ("value", "gradient", "golden", "custom")
"""The checks that can pass once some elements are put right."""

Spellers = Mapping[str, Speller]


def read_skip(draft: Draft, names: Names, spellers: Spellers) -> tuple[Rule, ...]:
    rules = []
    for index, written in enumerate(draft.table.skip):
        table = RuleTable(written) if isinstance(written, str) else written
        kind = _device_kind(draft, table, "skip", index)
        with draft.at("skip", index, "when"):
            rules.append(_rule(table, read_condition(table.when, names, spellers), kind, names))
    return tuple(rules)


def read_xfail(
    draft: Draft,
    kernel: Kernel,
    op: Op,
    why_no_backward: str | None,
    names: Names,
    spellers: Spellers,
) -> tuple[Rule, ...]:
    rules = []
    for index, written in enumerate(draft.table.xfail):
        table = XfailTable(written) if isinstance(written, str) else written
        when, elements, example = "true", None, None
        kind = _device_kind(draft, table, "xfail", index)
        with draft.at("xfail", index, "when"):
            when = read_condition(table.when, names, spellers)
            rule = _rule(table, when, kind, names)
        with draft.at("xfail", index, "elements"):
            elements = _elements(table, op, names, spellers)
        with draft.at("xfail", index, "example"):
            if table.example:
                example = read_example(table.example, op, kernel.variants, why_no_backward)
                _check_example(example, when, kernel, op)
        if not draft.has_mistakes:
            checks = tuple(table.check)
            rules.append(replace(rule, checks=checks, elements=elements, example=example))
    return tuple(rules)


def _device_kind(draft: Draft, table: RuleTable, *keys: str | int) -> str | None:
    with draft.at(*keys, "device_kind"):
        return None if table.device_kind is None else read_device_kind(table.device_kind)
    return None


def _rule(table: RuleTable, when: str, kind: str | None, names: Names) -> Rule:
    if table.device_model:
        when = read_condition(f"{table.device_model!r} in device_model and ({when})", names, {})
    if kind:
        when = read_condition(f"device_kind == {kind!r} and ({when})", names, {})
    return Rule(table.reason, when, table.strict)


def _elements(table: XfailTable, op: Op, names: Names, spellers: Spellers) -> str | None:
    """Reads `elements`, which may also use the names that `workers.runner.known_elements` adds."""
    if table.elements is None:
        return None
    if op.distribution:
        raise MistakeError(f"a draw of {op.name} has no expected value; use `when` and `check`")
    if others := [check for check in table.check if check not in ABOUT_ELEMENTS]:
        raise MistakeError(f"it excuses no failure of the `{others[0]}` check; use `when` for that")
    _, outputs = op.read_and_written("forward")
    given, gradients = op.read_and_written("backward")
    numbers = ["got", "expected", "epsilon"]
    if op.parsed.form == "elementwise":
        numbers += given
    known = {**names, **dict.fromkeys(numbers, 1), "tensor": outputs[0]}
    tensor = partial(choose, choices=outputs + gradients, what="value for `tensor`:")
    return read_condition(table.elements, known, {**spellers, "tensor": tensor})


def _check_example(example: Golden, when: str, kernel: Kernel, op: Op) -> None:
    """Requires that the example runs under its rule somewhere, or a fix would go unnoticed."""
    if example.direction not in (kernel.axes.directions or (example.direction,)):
        raise MistakeError(f"it would never run: {example.direction} is not among the `directions`")
    case = Case(example.shape, example.attrs, direction=example.direction, example=0)
    names_a_device = not parse(when).names.isdisjoint(("device_model", "device_kind"))
    reasons = []
    for variant in kernel.variants:
        if example.dtype in (None, variant.dtype):
            _check_values(example, variant)
            scope = case_scope(kernel, variant, op, case)
            is_covered = names_a_device or kernel.tune or holds_for_example(when, op, scope)
            reasons.append(why_left_out(kernel, scope) if is_covered else f"`{when}` does not hold")
    if reasons and all(reasons):
        raise MistakeError(f"it would never run under its rule: {reasons[0]}")


def _check_values(example: Golden, variant: Variant) -> None:
    for name, values in example.inputs.items():
        dtype = DTYPES[variant.dtypes[name]]
        if dtype.kind != "float":
            low, high = INTEGER_CASTS[dtype.name]
            if odd := [value for value in values if not low <= value <= high or value % 1]:
                raise MistakeError(
                    f"`{name}` holds {odd[0]}, which {dtype.name} cannot; set `dtype`"
                )
