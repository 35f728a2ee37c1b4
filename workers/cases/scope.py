"""Evaluates a suite's conditions (`where`, `skip`, `xfail`) on a case."""

from collections.abc import Iterable
from typing import Any

from workers.backends import find_backend
from workers.cases.profiles import PROFILES
from workers.model.case import Case, Variant
from workers.model.device import Device
from workers.model.dtypes import DTYPES
from workers.model.expressions import ExpressionError, Names, TensorFacts, parse
from workers.model.kernel import Kernel, Rule
from workers.ops.op import Op
from workers.ops.signature import ShapeError, Sizes


def dense_strides(shape: Sizes) -> Sizes:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def case_scope(
    kernel: Kernel, variant: Variant, op: Op, case: Case, device: Device | None = None
) -> dict[str, Any]:
    """The names that `where` and `when` can use, with their values. Raises `ShapeError`."""
    geometry = op.parsed.geometry(case.shape, case.attrs)
    tensors = {
        name: TensorFacts(name, DTYPES[variant.dtypes[name]].size, shape, dense_strides(shape))
        for name, shape in geometry.shapes.items()
    }
    is_drawn_from_profile = isinstance(case.inputs, str) and case.example is None
    return {
        "dtype": variant.dtype,
        "direction": case.direction,
        "inputs": case.inputs if is_drawn_from_profile else "custom",
        "layout": case.layout,
        "mode": variant.mode or next(iter(find_backend(kernel.backend).modes), ""),
        "backend": kernel.backend,
        "device_model": device.model if device else "",
        "device_kind": device.kind if device else "",
        "rank": len(case.shape.sizes),
        "shape": case.shape.sizes,
        **kernel.constants(variant),
        **tensors,
        **case.attrs,
        **geometry.dims,
    }


def holds(condition: str, scope: Names) -> bool:
    try:
        return bool(parse(condition)(scope))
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
    profiles = (*PROFILES, *op.own_profiles)
    return any(holds(condition, {**scope, "inputs": name}) for name in profiles)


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
    return next((condition for condition in conditions if not holds(condition, scope)), None)


def supports(kernel: Kernel, variant: Variant, op: Op, case: Case) -> bool:
    try:
        scope = case_scope(kernel, variant, op, case)
    except ShapeError:
        return False
    return unmet_condition((*op.where, *kernel.where), scope) is None
