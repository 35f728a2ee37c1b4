"""The rules under `skip` and `xfail`."""

from collections.abc import Sequence

from msgspec.structs import replace

from orchestrator.suite.conditions import read_condition
from orchestrator.suite.draft import Draft
from orchestrator.suite.format import RuleTable, XfailTable
from orchestrator.suite.goldens import read_example
from orchestrator.suite.mistakes import MistakeError
from workers.cases import Variant
from workers.expressions import Names
from workers.kernel import Rule
from workers.ops.op import Op


def read_skip(draft: Draft, names: Names) -> tuple[Rule, ...]:
    rules = []
    for index, table in enumerate(draft.table.skip):
        with draft.at("skip", index, "when"):
            rules.append(_rule(RuleTable(table) if isinstance(table, str) else table, names))
    return tuple(rules)


def read_xfail(
    draft: Draft, op: Op, variants: Sequence[Variant], why_no_backward: str | None, names: Names
) -> tuple[Rule, ...]:
    rules = []
    for index, written in enumerate(draft.table.xfail):
        table = XfailTable(written) if isinstance(written, str) else written
        elements = example = None
        with draft.at("xfail", index, "elements"):
            elements = table.elements and read_condition(table.elements, _element_names(op, names))
        with draft.at("xfail", index, "example"):
            if table.example:
                example = read_example(table.example, op, variants, why_no_backward)
        with draft.at("xfail", index, "when"):
            rule = _rule(table, names)
            rules.append(
                replace(rule, checks=tuple(table.check), elements=elements, example=example)
            )
    return tuple(rules)


def _rule(table: RuleTable, names: Names) -> Rule:
    when = read_condition(table.when, names)
    if table.device_model:
        when = read_condition(f"{table.device_model!r} in device_model and ({when})", names)
    if table.device_kind:
        when = read_condition(f"device_kind == {table.device_kind!r} and ({when})", names)
    return Rule(table.reason, when, table.strict)


def _element_names(op: Op, names: Names) -> Names:
    """What `workers.judging.known` adds to the names of a case, with made-up values."""
    if op.law:
        raise MistakeError(f"a draw of {op.name} has no expected value; use `when` and `check`")
    numbers = ["got", "expected", "epsilon"]
    if op.parsed.form == "elementwise":
        numbers += [tensor.name for tensor in op.parsed.inputs]
        numbers += [f"d{tensor.name}" for tensor in op.upstream]
    return {**names, **dict.fromkeys(numbers, 1), "tensor": ""}
