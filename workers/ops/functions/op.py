"""The op that a function is. It imports the user's code only when a case needs it."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import Direction, Scalar, Shape, Variant
from workers.model.dtypes import Array
from workers.model.expressions import parse
from workers.model.function import FunctionSource, FunctionSpec, PlannedShape
from workers.model.result import Skipped
from workers.ops.functions import calls, profiles
from workers.ops.functions.definitions.reference import DefinitionReference
from workers.ops.functions.inference import cast_dtypes, output_dtypes
from workers.ops.functions.kernelbench import KernelBenchProblem
from workers.ops.functions.probing import observe, run_plainly
from workers.ops.functions.reference import Call, FunctionReference, Reference
from workers.ops.functions.signatures import FunctionSignature
from workers.ops.functions.tensors import from_numpy
from workers.ops.functions.work import TooMuchWork
from workers.ops.graph import propagate
from workers.ops.op import Attr, Domain, Draw, DtypeRefused, Op, Values
from workers.ops.signature import Geometry, Sizes, Tensor
from workers.system.tracebacks import RAISED, error_line

FORMATS: dict[str, type[Reference]] = {
    "function": FunctionReference,
    "kernelbench": KernelBenchProblem,
    "definition": DefinitionReference,
}
MEASURED_WORK = 2**24
"""A shape that costs more is measured on meta tensors."""


def load_reference(source: FunctionSource) -> Reference:
    return FORMATS[source.kind](source)


class LoadedReference:
    """The part of a `FunctionOp` that runs the user's code."""

    def __init__(self, spec: FunctionSpec) -> None:
        self._spec = spec
        self._plan = lru_cache(maxsize=1)(self._new_plan)

    @cached_property
    def reference(self) -> Reference:
        reference = load_reference(self._spec.source)
        reference.rules = self._spec.rules
        return reference

    def variables(self, dims: Mapping[str, int]) -> dict[str, int]:
        return {name: parse(text)(dims) for name, text in self._spec.variables.items()}

    def call(self, dims: Mapping[str, int]) -> Call:
        return self.reference.call(self.variables(dims))

    def inputs(self, request: Draw) -> dict[str, Array]:
        return profiles.make_inputs(self.reference, self.variables(request.dims), request)

    def measure(self, sizes: Sizes) -> dict[str, Sizes]:
        """The shape of every tensor; none if the reference refuses these dims."""
        spec = self._spec
        variables = self.variables(dict(zip(spec.dims, sizes, strict=True)))
        with suppress(*RAISED):
            try:
                seen = observe(self.reference, variables, limit=MEASURED_WORK)
            except TooMuchWork:
                seen = observe(self.reference, variables, on_meta=True)
            return seen.inputs | {spec.outputs[at]: shape for at, shape in seen.outputs.items()}
        return {}

    def output_dtypes(self, dtypes: Mapping[str, str]) -> list[str]:
        """Raises `DtypeRefused`."""
        smallest = min((s for s in self._spec.shapes if s.role != "empty"), key=lambda s: s.work)
        variables = self.variables(dict(zip(self._spec.dims, smallest.sizes, strict=True)))
        try:
            values = self.reference.inputs(variables, np.random.default_rng(0))
            return output_dtypes(self.reference, self.reference.call(variables), values, dtypes)
        except RAISED as error:
            raise DtypeRefused(error_line(error)) from None

    def plan(self, dims: Mapping[str, int]) -> calls.CallPlan:
        """The same object for as long as the dims stay."""
        return self._plan(tuple(dims.items()))

    def _new_plan(self, dims: tuple[tuple[str, int], ...]) -> calls.CallPlan:
        spec, call = self._spec, self.call(dict(dims))
        held = (
            calls.state_of(call.function) | calls.plain_tensors(call.function) if call.swap else {}
        )
        return calls.CallPlan(
            call.template,
            list(spec.rules),
            call.scalars | self.reference.scalars(self.variables(dict(dims))),
            list(spec.outputs),
            list(spec.changed.values()),
            call.init,
            {name: (key, call.tensors[name]) for name, key in call.keys.items()},
            list(held),
            call.main,
            getattr(call.function, "training", True),
            list(map(tuple, self.reference.declared(self.variables(dict(dims))))),
            global_sizes=call.global_sizes,
        )

    def analyse(self, values: Values, direction: Direction) -> list[tuple[Array, ErrorBound]]:
        spec, known = self._spec, vars(values)
        dims = {name: known[name] for name in spec.dims}
        call, names = self.call(dims), list(spec.rules)
        scalars = {**self.plan(dims).scalars, **{name: known[name] for name in spec.attrs}}
        dtypes = [values.dtypes[name] for name in names]
        main = call.main[0] if call.main else names[0]
        like = from_numpy(np.zeros(()), values.dtypes[main].name, spec.framework)
        constants = call.constants(like)

        def flat(*tensors: Any) -> list[Any]:
            given = dict(zip(names, tensors, strict=True))
            given |= {name: _own(given[name]) for name in (*spec.changed.values(), *spec.clobbered)}
            returned = calls.in_order(call.run(given | scalars, constants), list(spec.outputs))
            outputs = [calls.as_tensor(each, tensors[0]) for each in returned]
            return [*outputs, *(given[name] for name in spec.changed.values())]

        backward: dict[str, Any] = {}
        if direction == "backward":
            upstream = [known.get(f"d{name}") for name in spec.outputs.values()]
            wanted = [at for at, name in enumerate(names) if name in spec.differentiable]
            backward = {"upstream": upstream, "wanted": wanted}
        arrays = [known[name] for name in names]
        try:
            with self.reference.running():
                return propagate(flat, spec.framework, arrays, dtypes, values, **backward)
        except RAISED as error:
            if "DefaultCPUAllocator" in str(error):  # torch has no type of its own for this.
                raise MemoryError from None
            self._require_accepted(call, values, scalars)
            raise

    def _require_accepted(self, call: Call, values: Values, scalars: Mapping[str, Any]) -> None:
        """It ran on the example, so an exception now marks inputs that it has no meaning for."""
        spec = self._spec
        tensors = {
            name: from_numpy(getattr(values, name), values.dtypes[name].name, spec.framework)
            for name in spec.rules
        }
        try:
            outputs = run_plainly(self.reference, call, {**tensors, **scalars})
        except MemoryError:
            raise
        except RAISED as error:
            raise Skipped(f"the reference refuses these inputs: {type(error).__name__}") from None
        if outputs.keys() != spec.outputs.keys():
            raise Skipped("the reference has other outputs for these inputs")


def _own(tensor: Any) -> Any:
    return tensor.clone() if hasattr(tensor, "clone") else tensor.copy()


@dataclass(frozen=True, kw_only=True, eq=False)
class FunctionOp(Op):
    spec: FunctionSpec = field()
    loaded: LoadedReference
    _scaled: dict[Sizes, tuple[int, int]] = field(default_factory=dict, init=False)

    @cached_property
    def parsed(self) -> FunctionSignature:
        return FunctionSignature(self.spec, self.loaded.measure)

    @cached_property
    def upstream(self) -> tuple[Tensor, ...]:
        return tuple(out for out in self.parsed.outputs if out.name in self.spec.differentiable)

    @cached_property
    def _planned(self) -> dict[Sizes, PlannedShape]:
        return {each.sizes: each for each in self.spec.shapes}

    def geometry(self, shape: Shape, attrs: Mapping[str, Scalar]) -> Geometry:
        self.parsed.measure(shape.sizes)
        return super().geometry(shape, attrs)

    def cost(self, geometry: Geometry) -> tuple[int, int]:
        """The work and the largest tensor: as counted, or scaled from the most similar shape."""
        sizes = tuple(geometry.dims.values())
        if known := self._planned.get(sizes):
            return known.work, known.peak
        if sizes not in self._scaled:
            self._scaled[sizes] = self._scaled_cost(sizes)
        work, peak = self._scaled[sizes]
        return work, max(peak, geometry.largest)

    def _scaled_cost(self, sizes: Sizes) -> tuple[int, int]:
        def ratios(other: PlannedShape) -> list[float]:
            return [max(a, 1) / max(b, 1) for a, b in zip(sizes, other.sizes, strict=True)]

        near = min(self.spec.shapes, key=lambda each: sum(abs(math.log(r)) for r in ratios(each)))
        scale = math.prod(ratios(near))
        return int(near.work * scale), int(near.peak * scale)

    def work(self, geometry: Geometry, attrs: Mapping[str, Scalar]) -> int:
        return self.cost(geometry)[0]

    def peak(self, geometry: Geometry) -> int:
        return self.cost(geometry)[1]

    def call_keywords(self, dims: Mapping[str, int]) -> dict[str, Any]:
        self.loaded.plan(dims)  # It may make a module, which is no part of the launch.
        return {calls.DIMS: dims}

    def plain_variant(self, dtype: str | Mapping[str, str], mode: str | None) -> Variant:
        """A name casts the float inputs; a table casts those it names. Raises `DtypeRefused`."""
        spec, given = self.spec, self.spec.dtypes[""]
        assert not isinstance(given, str)
        named = {} if isinstance(dtype, str) else dict(dtype)
        inputs = cast_dtypes(
            {name: given[name] for name in spec.rules}, "" if named else str(dtype)
        )
        inputs = {name: named.get(name, inputs[name]) for name in inputs}
        as_given = all(given[name] == inputs[name] for name in inputs)
        found = given if as_given else spec.dtypes.get(dtype) if isinstance(dtype, str) else None
        if isinstance(found, str):
            raise DtypeRefused(found)
        if found is None:
            returned = zip(spec.outputs.values(), self.loaded.output_dtypes(inputs), strict=True)
            found = inputs | dict(returned) | {n: inputs[old] for n, old in spec.changed.items()}
        dtypes = found | named
        dtypes |= {d: named.get(d, dtypes[primal]) for d, primal in self.primal_of.items()}
        shown = {t.name: inputs[t.name] for t in self.parsed.inputs if t.dtype is None} or inputs
        shown |= {n: d for n, d in named.items() if d != found.get(self.primal_of.get(n, n))}
        shown |= {n: d for n, d in named.items() if n not in shown and d != given.get(n, d)}
        label = ",".join(f"{name}={chosen}" for name, chosen in shown.items())
        return Variant(dtypes, label if len(set(shown.values())) > 1 else min(shown.values()), mode)


_ops: dict[str, FunctionOp] = {}
KEPT_OPS = 8


def function_op(spec: FunctionSpec) -> FunctionOp:
    if spec.digest not in _ops:
        if len(_ops) == KEPT_OPS:
            del _ops[next(iter(_ops))]
        _ops[spec.digest] = _new_op(spec)
    return _ops[spec.digest]


def _new_op(spec: FunctionSpec) -> FunctionOp:
    loaded, kinds = LoadedReference(spec), {rule.kind for rule in spec.rules.values()}
    fills = [name for name in profiles.FILLS if name not in profiles.EXTREME]
    fills = [name for name in fills if name != profiles.PARAMETERS or "parameter" in kinds]
    has_reals = bool(kinds & {"real", "probabilities"})
    ordinary = (profiles.EXAMPLE, *(n for n in fills if has_reals or n in ("normal", "parameters")))

    workloads = [each.profile for each in spec.shapes if each.profile]

    def domain(name: str) -> Domain:
        rule = spec.rules[name]
        if rule.kind == "real" and not rule.structure:
            is_open = (rule.low, rule.high) == (-math.inf, math.inf)
            divisor = 0 in (rule.low, rule.high) and not rule.may_be_zero
            return Domain(rule.low, rule.high, nan=is_open, divisor=divisor)
        return Domain(make=lambda request: loaded.inputs(request)[name])

    return FunctionOp(
        spec=spec,
        loaded=loaded,
        name=spec.name,
        signature=spec.signature,
        reference=None,
        analyse=loaded.analyse,
        bound="carried through the reference's graph",
        attrs={name: Attr(value) for name, value in spec.attrs.items()},
        dims=spec.dims,
        where=spec.where,
        domains={name: domain(name) for name in spec.rules},
        default_dtype="",
        differentiable=tuple(name for name in spec.rules if name in spec.differentiable),
        profiles=(*ordinary, *(profiles.EXTREME if has_reals else ())),
        ordinary_profiles=ordinary,
        own_profiles=dict.fromkeys((profiles.EXAMPLE, *workloads, *profiles.FILLS), loaded.inputs),
    )
