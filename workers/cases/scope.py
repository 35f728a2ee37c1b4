"""Evaluates a suite's conditions (`where`, `skip`, `xfail`) on a case."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from workers.backends import find_backend
from workers.cases.edits import edit_of
from workers.cases.layouts import dense, dense_strides, launch_turns
from workers.cases.profiles import profile_names
from workers.cases.views import TensorViews, launch_rank
from workers.model.case import Case, Variant
from workers.model.device import Device
from workers.model.dtypes import DTYPES, Array
from workers.model.expressions import Expression, ExpressionError, Names, TensorFacts, parse
from workers.model.kernel import Kernel, Rule
from workers.model.result import Skipped
from workers.ops import op_of_build
from workers.ops.op import Op
from workers.ops.signature import ShapeError

LAUNCHES = "<launches>"
"""In a scope, the tensors as each of the case's launches sees them. No expression can name it."""


def case_scope(
    kernel: Kernel,
    variant: Variant,
    op: Op,
    case: Case,
    device: Device | None = None,
    inputs: Callable[[Case], Mapping[str, Array]] = lambda case: {},
) -> dict[str, Any]:
    """The names that `where` and `when` can use, with their values. Raises `ShapeError`.

    `inputs` is called only for the strides of the broadcast layout, which depend on the values.
    """
    op = op_of_build(op, variant)
    geometry = op.parsed.geometry(case.shape, case.attrs)
    tensors = {
        name: TensorFacts(name, DTYPES[variant.dtypes[name]].size, shape, dense_strides(shape))
        for name, shape in geometry.shapes.items()
    }
    rules = (*kernel.skip, *kernel.xfail)
    texts = (
        *kernel.where,
        *(text for rule in rules for text in (rule.when, rule.elements) if text),
    )
    launches = []
    if any(parse(text).sizes or parse(text).strides for text in texts):
        given = inputs(case) if case.layout == "broadcast" else {}
        with suppress(Skipped):  # The launch gives the reason.
            launches = list(_launches(kernel, variant, op, case, given))
    is_drawn_from_profile = isinstance(case.inputs, str) and case.example is None
    profile, _ = edit_of(op, case.inputs) or (case.inputs, "")
    return {
        "dtype": variant.dtype,
        "direction": case.direction,
        "inputs": profile if is_drawn_from_profile else "custom",
        "layout": case.layout,
        "mode": variant.mode or next(iter(find_backend(kernel.backend).modes), ""),
        "backend": kernel.backend,
        "device_model": device.model if device else "",
        "device_kind": device.apparent_kind if device else "",
        "rank": len(case.shape.sizes),
        "shape": case.shape.sizes,
        **kernel.constants(variant),
        **tensors,
        **case.attrs,
        **geometry.dims,
        LAUNCHES: launches,
    }


def _launches(
    kernel: Kernel, variant: Variant, op: Op, case: Case, given: Mapping[str, Array]
) -> Iterator[dict[str, TensorFacts]]:
    views = shaping = TensorViews(kernel, op, case.direction)
    if not launch_rank(kernel, case.direction):
        # A condition on the forward launch's axes must still find them.
        shaping = TensorViews(kernel, op, "forward")
    geometry = op.geometry(case.shape, case.attrs)
    shapes = shaping.shapes(views.tensors, case.shape, geometry)
    for name in geometry.shapes.keys() - shapes.keys():
        with suppress(Skipped):
            shapes |= shaping.shapes([name], case.shape, geometry)
    for turn in launch_turns(case, geometry.largest, views.is_native):
        facts = {}
        for name, shape in shapes.items():
            owner, size = views.aliases.get(name, name), DTYPES[variant.dtypes[name]].size
            layout = dense(shape)
            if owner in views.tensors:
                position = views.tensors.index(owner)
                layout = views.layout(case, turn, position, owner, shape, size, given)
            facts[name] = views.facts(case, name, size, shape, layout)
        yield facts


def holds(condition: str, scope: Names, of: Callable[[Iterable[bool]], bool] = any) -> bool:
    """Whether it holds in any of the case's launches, whose strides differ, or with `all`."""
    expression, launches = parse(condition), scope.get(LAUNCHES)
    if not launches or not expression.measured:
        return _is_true(expression, scope)
    seen = ({name: each[name] for name in expression.measured & each.keys()} for each in launches)
    return of(_is_true(expression, {**scope, **tensors}) for tensors in seen)


def _is_true(expression: Expression, scope: Names) -> bool:
    try:
        return bool(expression(scope))
    except ExpressionError:  # Such as `m % k == 0` with an empty k.
        return False


def why_left_out(kernel: Kernel, scope: Names) -> str | None:
    """The reason for a skip, if `skip` or `where` gives one."""
    for rule in kernel.skip:
        if holds(rule.when, scope):
            return rule.reason
    condition = unmet_condition(kernel.where, scope)
    return condition and f"outside the kernel's `where`: {condition}"


def holds_for_example(condition: str, op: Op, scope: Names) -> bool:
    """Whether the condition holds under any profile, since an example's values belong to none."""
    return any(holds(condition, {**scope, "inputs": name}) for name in profile_names(op))


def xfail_rules(kernel: Kernel, op: Op, case: Case, scope: Names) -> list[tuple[Rule, bool]]:
    """The `xfail` rules that cover a case, each with whether the case must then fail."""
    found = []
    for number, rule in enumerate(kernel.xfail):
        is_example = number == case.example
        if holds_for_example(rule.when, op, scope) if is_example else holds(rule.when, scope):
            is_strict = rule.strict and not rule.elements and case.example is None
            found.append((rule, is_example or is_strict))
    return found


def unmet_condition(conditions: Iterable[str], scope: Names) -> str | None:
    return next((condition for condition in conditions if not holds(condition, scope, all)), None)


def supports(kernel: Kernel, variant: Variant, op: Op, case: Case) -> bool:
    try:
        scope = case_scope(kernel, variant, op, case)
    except ShapeError:
        return False
    return unmet_condition((*op.where, *kernel.where), scope) is None
