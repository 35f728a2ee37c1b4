"""A user's op: a signature and a reference, from which a missing bound or gradient is derived."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from workers.model.case import Scalar
from workers.model.dtypes import find_dtype
from workers.model.expressions import parse
from workers.model.text import encodable
from workers.ops.op import Attr, Domain, Op
from workers.ops.signature import Signature
from workers.ops.user.analysis import Analysis
from workers.ops.user.differences import MODERATE_PROFILES, numeric_gradient, numeric_gradient_error
from workers.ops.user.estimate import estimate_bounds
from workers.ops.user.functions import Function, UserFunction, in_its_scope

RESERVED = ("compute", "operands", "dtypes", "seed", "offset")


def op(
    signature: str,
    *,
    name: str | None = None,
    attrs: Mapping[str, Scalar | Sequence[Scalar]] | None = None,
    domain: Mapping[str, tuple[float, float] | Domain] | None = None,
    where: str | Sequence[str] = (),
    dtype: str = "float32",
    error: Function | None = None,
    differentiable: Sequence[str] | None = None,
    gradient: Function | None = None,
    flops: str | None = None,
) -> Callable[[Function], Op]:
    """Declares an op, as a decorator on its reference in NumPy or torch.

    The reference takes the signature's inputs in order, and its parameters with defaults are the
    op's attrs. `attrs` gives further values to try, and `domain` the closed range of an input.
    `error` and `gradient` take what their parameters name: inputs, outputs, dims, attrs, and for
    `gradient` the upstream gradients. `error` returns the error bound in unit roundoffs.
    """
    if not isinstance(signature, str):
        raise TypeError('`op` needs a signature, as in @orchestrator.op("x[*m,k] -> y[*m,k]")')

    def declare(function: Function) -> Op:
        declared = _attrs(function, Signature(signature), attrs or {})
        parsed = Signature(signature, declared)
        parsed.require_resolvable()
        inputs = [tensor.name for tensor in parsed.inputs]
        _require_known("`domain`", domain or (), inputs)
        _require_known("`differentiable`", differentiable or (), inputs)
        conditions = (where,) if isinstance(where, str) else tuple(where)
        for text in (*conditions, *([flops] if flops else ())):
            _require_known(f"`{text}`", parse(text).names, [*parsed.dims, *declared])
        main = find_dtype(dtype)
        plain = Op(
            name=encodable(name or getattr(function, "__name__", "op")),
            signature=signature,
            reference=(reference := UserFunction(function)),
            summary=(inspect.getdoc(function) or "").partition("\n")[0],
            bound="as declared" if error else "carried through the reference's steps",
            attrs=declared,
            where=conditions,
            domains={key: _domain(key, given) for key, given in (domain or {}).items()},
            kinds=("float", "int", "bool"),
            default_dtype=main.name,
            differentiable=_differentiable(parsed, differentiable, main.kind == "float"),
            flops=flops,
        )
        _require_distinct_names(plain)
        return _completed(plain, reference, error, gradient)

    return declare


def _completed(
    plain: Op, reference: UserFunction, error: Function | None, gradient: Function | None
) -> Op:
    """Adds the analysis, and the estimates that serve where it cannot follow the reference."""
    inputs = [tensor.name for tensor in plain.parsed.inputs]
    outputs = [tensor.name for tensor in plain.parsed.outputs]
    offered = [*inputs, *outputs, *plain.parsed.dims, *plain.attrs]

    def forward(known: Mapping[str, Any]) -> Any:
        attrs = {name: known[name] for name in plain.attrs}
        return reference(*(known[name] for name in inputs), **attrs)

    declared = error and _ByName(error, "`error`", offered)
    estimated = partial(estimate_bounds, plain, forward, inputs, outputs)
    plain = replace(plain, error=(lambda values: declared(vars(values))) if declared else estimated)
    if gradient is None:
        return replace(
            plain,
            analyse=Analysis(plain, reference, bool(error), None, ()),
            gradient=partial(numeric_gradient, plain, forward),
            gradient_error=numeric_gradient_error,
            gradient_profiles=MODERATE_PROFILES,
        )
    upstream = [f"d{tensor.name}" for tensor in plain.upstream]
    formula = _ByName(gradient, "`gradient`", offered + upstream)

    def backward(known: Mapping[str, Any]) -> Any:
        returned = forward(known)
        results = returned if isinstance(returned, tuple | list) else (returned,)
        return formula({**known, **dict(zip(outputs, results, strict=True))})

    gradients = [f"d{name}" for name in plain.differentiable]
    return replace(
        plain,
        analyse=Analysis(plain, reference, bool(error), formula.function, formula.names),
        gradient=lambda values: formula(vars(values)),
        gradient_error=partial(estimate_bounds, plain, backward, inputs + upstream, gradients),
    )


def _attrs(
    function: Function, signature: Signature, given: Mapping[str, Scalar | Sequence[Scalar]]
) -> dict[str, Attr]:
    parameters = list(inspect.signature(function).parameters.values())
    count = len(signature.inputs)
    if len(parameters) < count:
        names = ", ".join(tensor.name for tensor in signature.inputs)
        raise TypeError(f"the reference must take the inputs {names}")
    _require_known("`attrs`", given, [each.name for each in parameters[count:]])
    attrs = {}
    for parameter in parameters[count:]:
        listed = given.get(parameter.name, ())
        values = [listed] if isinstance(listed, bool | int | float | str) else list(listed)
        if parameter.default is not parameter.empty:
            values.insert(0, parameter.default)
        if not values or not isinstance(values[0], bool | int | float | str):
            raise TypeError(
                f"`{parameter.name}` is not an input of `{signature.text}`, so it is an attr: "
                "give it a number as its default"
            )
        attrs[parameter.name] = Attr(values[0], tuple(v for v in values if v != values[0]))
    return attrs


def _domain(name: str, given: Domain | tuple[float, float]) -> Domain:
    if not isinstance(given, Domain):
        if np.shape(given) != (2,):
            raise TypeError(f"the domain of `{name}` is (low, high) or a `Domain`, not {given!r}")
        low, high = given
        given = Domain(low, high, tuple(filter(math.isfinite, given)), nan=False)
    if not given.low <= given.high:
        raise ValueError(f"the domain {(given.low, given.high)} is empty")
    return replace(given, make=given.make and in_its_scope(given.make))


def _differentiable(
    signature: Signature, chosen: Sequence[str] | None, is_float: bool
) -> tuple[str, ...]:
    if chosen is not None:
        return tuple(chosen)
    floats = [t for t in signature.tensors if ("float" in t.dtype if t.dtype else is_float)]
    has_gradient = any(tensor in signature.outputs for tensor in floats)
    return tuple(t.name for t in floats if t in signature.inputs and has_gradient)


def _require_known(what: str, names: Any, known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{what} names `{name}`; there are {', '.join(known) or 'none'}")


def _require_distinct_names(declared: Op) -> None:
    tensors = [tensor.name for tensor in declared.parsed.tensors]
    names = [*RESERVED, *tensors, *declared.primal_of, *declared.parsed.dims, *declared.all_attrs]
    if taken := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"the name `{taken}` is taken in `{declared.signature}`; choose another")


class _ByName:
    """A function that takes what its parameters name."""

    def __init__(self, function: Function, what: str, offered: Sequence[str]) -> None:
        self.names = list(inspect.signature(function).parameters)
        _require_known(what, self.names, offered)
        self.function = UserFunction(function)

    def __call__(self, known: Mapping[str, Any]) -> Any:
        return self.function(**{name: known[name] for name in self.names})
