"""Finds the conditions, rules and goldens that none of a kernel's cases can meet.

Only the kernel's own count, since its defaults may be meant for other kernels.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice, product
from typing import Any

from orchestrator.suite.conditions import string_attrs
from orchestrator.suite.draft import Draft
from orchestrator.suite.mistakes import MistakeError
from workers.backends import find_backend
from workers.backends.arguments import takes_strides
from workers.cases.matrix import Matrix, directions_of
from workers.cases.profiles import profile_names
from workers.cases.scope import case_scope, holds
from workers.model.expressions import Names, parse
from workers.model.kernel import Kernel, Rule
from workers.ops.op import Op
from workers.ops.signature import ShapeError

MAX_TRIED = 20_000
"""With more combinations or cases than this, a condition is given the benefit of the doubt."""
OF_A_DEVICE = {"device_kind", "device_model"}


def check_reach(draft: Draft, kernel: Kernel, op: Op) -> None:
    values = _values(kernel, op)
    directions = {d for each in kernel.variants for d in directions_of(kernel, each, op)}
    if draft.is_own("where"):
        draft.each(kernel.where, partial(_check_can_hold, values=values), "where")
        if not draft.has_mistakes:
            with draft.at("where"):
                _check_where_is_met(kernel, op)
    for key, rules in (("skip", kernel.skip), ("xfail", kernel.xfail)):
        for index, rule in enumerate(rules if draft.is_own(key) else ()):
            with draft.at(key, index, "when"):
                _check_can_hold(rule.when, values)
            with draft.at(key, index, "elements"):
                tensors = [name for d in sorted(directions) for name in op.read_and_written(d)[1]]
                _check_can_hold(rule.elements or "true", {**values, "tensor": tensors})
            with draft.at(key, index, "check"):
                _check_checks(rule, kernel, op, "backward" in directions)
    for golden in kernel.goldens if draft.is_own("goldens") else ():
        if golden.direction not in directions:
            message = f"one would never run: {golden.direction} is not among the `directions`"
            draft.add(message, "goldens")
    unequal = [shape for shape in kernel.axes.shapes or () if shape.operands]
    if unequal and not kernel.broadcast:
        draft.add(
            f"it is false, but in the shape {unequal[0].label} the inputs differ", "broadcast"
        )
    if draft.is_own("layouts") and _layouts(kernel).isdisjoint(kernel.axes.layouts or ()):
        draft.add("none would run: they need strides in `args`, such as `x.stride(0)`", "layouts")


def _layouts(kernel: Kernel) -> set[str]:
    """The layouts that the kernel can be launched in."""
    backend = find_backend(kernel.backend)
    is_strided = backend.convention == "array" or takes_strides(kernel)
    return {each for each in backend.layouts if is_strided or each in ("contiguous", "offset")}


def _check_checks(rule: Rule, kernel: Kernel, op: Op, has_backward: bool) -> None:
    needs = {
        "gradient": (has_backward, "backward cases"),
        "distribution": (op.distribution, "random draws"),
        "golden": (kernel.goldens, "`goldens`"),
        "custom": (kernel.checks, "`checks`"),
    }
    if rule.checks and all(check in needs and not needs[check][0] for check in rule.checks):
        check = rule.checks[0]
        raise MistakeError(f"no case can fail `{check}`: the kernel has no {needs[check][1]}")


def _check_can_hold(condition: str, values: Mapping[str, Sequence[Any]]) -> None:
    """Requires that some of the kernel's dtypes, modes and so on meet it, given the right sizes."""
    used = parse(condition).names
    values = {name: each for name, each in values.items() if name in used}
    if not values:
        return
    tree = ast.parse(condition, mode="eval").body
    for count, chosen in enumerate(product(*values.values())):
        if count > MAX_TRIED or True in _outcomes(tree, dict(zip(values, chosen, strict=True))):
            return
    has = (f"`{name}` is {' or '.join(map(repr, each))}" for name, each in values.items())
    raise MistakeError(f"`{condition}` holds for no case: here {' and '.join(has)}")


def _values(kernel: Kernel, op: Op) -> Mapping[str, Sequence[Any]]:
    backend, axes = find_backend(kernel.backend), kernel.axes
    usual_mode = next(iter(backend.modes), "")
    inputs = [each if isinstance(each, str) else "custom" for each in axes.inputs or ()]
    inputs = inputs or [*profile_names(op), "custom"]
    has_example = any(rule.example for rule in kernel.xfail)
    inputs += [*profile_names(op), "custom"] * has_example  # It counts as any of them.
    inputs += ["normal"] * bool(kernel.goldens)
    given = bool(kernel.goldens) or has_example
    values: dict[str, Sequence[Any]] = {
        "dtype": [variant.dtype for variant in kernel.variants],
        "mode": [variant.mode or usual_mode for variant in kernel.variants],
        "backend": [kernel.backend],
        "direction": [d for each in kernel.variants for d in directions_of(kernel, each, op)],
        "layout": [*(axes.layouts or backend.layouts), *["contiguous"] * given],
        "inputs": inputs,
    }
    taken = {*op.parsed.dims, *op.all_attrs, *kernel.defines}
    values = {name: each for name, each in values.items() if name not in taken}
    values |= string_attrs(kernel, op) | kernel.tune
    return {name: list(dict.fromkeys(each)) for name, each in values.items()}


def _outcomes(node: ast.expr, known: Names) -> set[bool]:
    """The truth values that a condition can have. A part with other names can have both."""
    match node:
        case ast.BoolOp():
            combine = all if isinstance(node.op, ast.And) else any
            each = [_outcomes(part, known) for part in node.values]
            return {combine(map(min, each)), combine(map(max, each))}
        case ast.UnaryOp(ast.Not(), part):
            return {not outcome for outcome in _outcomes(part, known)}
    text = ast.unparse(node)
    return {holds(text, known)} if parse(text).names <= known.keys() else {False, True}


def _check_where_is_met(kernel: Kernel, op: Op) -> None:
    """Requires one case inside `where`, unless that depends on the device or on tuning."""
    open_names = OF_A_DEVICE | kernel.tune.keys()
    conditions = [text for text in kernel.where if open_names.isdisjoint(parse(text).names)]
    unmet, count = set(conditions), 0
    for count, scope in enumerate(islice(_scopes(kernel, op), MAX_TRIED), 1):
        met = {text for text in conditions if holds(text, scope, all)}
        unmet -= met
        if len(met) == len(set(conditions)) or count == MAX_TRIED:
            return
    if count:
        which = " and ".join(f"`{text}`" for text in conditions if text in (unmet or conditions))
        advice = "add to `shapes`" if kernel.axes.shapes else "name in `shapes`"
        raise MistakeError(f"no case meets {which}; correct it, or {advice} one that does")


def _scopes(kernel: Kernel, op: Op) -> Iterator[Names]:
    if len(kernel.axes.shapes or ()) > MAX_TRIED:
        return
    for effort in ("quick", "thorough"):
        for variant in kernel.variants:
            for case in Matrix(kernel, variant, effort, op):
                try:
                    yield case_scope(kernel, variant, op, case)
                except ShapeError:
                    continue
