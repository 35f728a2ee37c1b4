"""A user's op: a signature and a reference, from which a missing bound or gradient is derived."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from workers.formats.built_in import DECLARATIONS, built_in
from workers.formats.declaration import Format
from workers.model.case import Scalar
from workers.model.dtypes import find_dtype
from workers.model.expressions import parse
from workers.model.text import encodable
from workers.ops.op import Attr, Domain, Op
from workers.ops.signature import Signature
from workers.ops.user.analysis import Analysis
from workers.ops.user.differences import MODERATE_PROFILES, numeric_gradient, numeric_gradient_error
from workers.ops.user.estimate import estimate_bounds
from workers.ops.user.functions import ByName, Function, UserFunction, in_its_scope, require_known

RESERVED = ("compute", "operands", "dtypes", "seed", "offset")
STREAMS = ("seed", "offset", "rng", "generator")
"""The parameters by which a reference that draws gets its random numbers."""


def op(
    signature: str,
    *,
    name: str | None = None,
    attrs: Mapping[str, Scalar | Sequence[Scalar]] | None = None,
    domain: Mapping[str, tuple[float, float] | Domain] | None = None,
    where: str | Sequence[str] = (),
    dtype: str = "float32",
    formats: Mapping[str, Format | str] | None = None,
    error: Function | None = None,
    differentiable: Sequence[str] | None = None,
    gradient: Function | None = None,
    flops: str | None = None,
    random: bool | str | Function | None = None,
) -> Callable[[Function], Op]:
    """Declares an op, as a decorator on its reference in NumPy or torch.

    The reference takes the signature's inputs in order, and its parameters with defaults are the
    op's attrs. `attrs` gives further values to try, and `domain` the closed range of an input.
    `error` and `gradient` take what their parameters name: inputs, outputs, dims, attrs, and for
    `gradient` the upstream gradients. `error` returns the error bound in unit roundoffs.

    `random` makes it a sampler: True if the reference draws, or a function that gives the CDF, a
    distribution of `scipy.stats`, or the chance of each index.
    """
    if not isinstance(signature, str):
        raise TypeError('`op` needs a signature, as in @orchestrator.op("x[*m,k] -> y[*m,k]")')

    def declare(function: Function) -> Op:
        count = len(Signature(signature).inputs)
        beyond = list(inspect.signature(function).parameters.values())[count:]
        takes_stream = any(map(_is_stream, beyond))
        is_random = takes_stream if random is None else random is not False
        declared = _attrs(function, Signature(signature), attrs or {}, STREAMS if is_random else ())
        parsed = Signature(signature, declared)
        parsed.require_resolvable()
        inputs = [tensor.name for tensor in parsed.inputs]
        require_known("`domain`", domain or (), inputs)
        require_known("`differentiable`", differentiable or (), inputs)
        conditions = (where,) if isinstance(where, str) else tuple(where)
        for text in (*conditions, *([flops] if flops else ())):
            require_known(f"`{text}`", parse(text).names, [*parsed.dims, *declared])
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
            decodes=tuple(inputs),
            formats=_formats(formats or {}, parsed),
        )
        _require_distinct_names(plain, is_random)
        if not is_random:
            return _completed(plain, reference, error, gradient)
        if error or (differentiable and not gradient):
            raise TypeError("a random op has no `error`, and a gradient only by `gradient`")
        from workers.ops.user.sampler import as_sampler  # Most runs do without its imports.

        sampler = as_sampler(plain, function, True if random is None else random)
        return (
            _with_gradient(sampler, gradient) if gradient else replace(sampler, differentiable=())
        )

    return declare


def _is_stream(parameter: inspect.Parameter) -> bool:
    """Whether the parameter shows that the reference draws. With a number, `rng` is an attr."""
    is_attr = isinstance(parameter.default, bool | int | float | str)
    return parameter.name == "seed" or (parameter.name in ("rng", "generator") and not is_attr)


def _with_gradient(sampler: Op, gradient: Function) -> Op:
    """The formula gets the outputs that the kernel drew."""
    given, gradients = sampler.read_and_written("backward")
    drawn = sampler.read_and_written("forward")[1]
    formula = ByName(gradient, "`gradient`", [*given, *drawn, *sampler.parsed.dims, *sampler.attrs])
    return replace(
        sampler,
        gradient=lambda values: formula(vars(values)),
        gradient_error=partial(estimate_bounds, sampler, formula, given + drawn, gradients),
        gradient_profiles=MODERATE_PROFILES,
    )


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

    declared = error and ByName(error, "`error`", offered)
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
    formula = ByName(gradient, "`gradient`", offered + upstream)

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
    function: Function,
    signature: Signature,
    given: Mapping[str, Scalar | Sequence[Scalar]],
    ignored: Sequence[str],
) -> dict[str, Attr]:
    parameters = list(inspect.signature(function).parameters.values())
    count = len(signature.inputs)
    if len(parameters) < count:
        names = ", ".join(tensor.name for tensor in signature.inputs)
        raise TypeError(f"the reference must take the inputs {names}")
    require_known("`attrs`", given, [each.name for each in parameters[count:]])
    attrs = {}
    for parameter in parameters[count:]:
        if parameter.name in ignored:
            continue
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


def _formats(given: Mapping[str, Format | str], signature: Signature) -> dict[str, Format]:
    require_known("`formats`", given, [tensor.name for tensor in signature.tensors])
    names = [each for each in given.values() if not isinstance(each, Format)]
    require_known("`formats`", names, list(DECLARATIONS))
    return {n: each if isinstance(each, Format) else built_in(each) for n, each in given.items()}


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


def _require_distinct_names(declared: Op, is_random: bool) -> None:
    tensors = [tensor.name for tensor in declared.parsed.tensors]
    names = [*RESERVED, *tensors, *declared.primal_of, *declared.parsed.dims, *declared.all_attrs]
    names += ["shapes"] if is_random else []
    if taken := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"the name `{taken}` is taken in `{declared.signature}`; choose another")
