"""A definition's reference, loaded, with inputs for its workloads and for any other sizes."""

import inspect
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from msgspec import msgpack

from workers.model.dtypes import DTYPES, Array
from workers.model.expressions import parse
from workers.model.function import FunctionSource, ValueRule
from workers.model.result import Skipped
from workers.ops.functions import calls
from workers.ops.functions.definitions.axes import Axes, size_of
from workers.ops.functions.definitions.floats import random_floats
from workers.ops.functions.definitions.format import PROBLEM, Number, Problem, Workload
from workers.ops.functions.definitions.integers import covering, draw_integers, stated
from workers.ops.functions.profiles import EXAMPLE
from workers.ops.functions.reference import Call, Reference, Variables, new_name
from workers.ops.functions.rules import draw
from workers.ops.functions.tensors import BadReference, from_numpy, is_tensor, to_numpy
from workers.ops.functions.work import WorkCounter
from workers.ops.op import Draw
from workers.ops.signature import ShapeError, Sizes
from workers.system.imports import find_module, scope_of
from workers.system.tracebacks import RAISED, error_line

ATTEMPTS = 8
"""Draws, until one meets the constraints on values."""
USUAL_SCALARS = {"eps": 1e-6, "scale|scaling": 0.125, "theta|base": 10_000.0, "": 0.75}


class DefinitionReference(Reference):
    names_its_dims = True
    makes_any_size = True

    def __init__(self, source: FunctionSource) -> None:
        if not find_spec("torch"):
            raise BadReference("a definition needs torch: pip install '.[torch]' in a checkout")
        self._torch = import_module("torch")
        super().__init__(source)
        self.problem = msgpack.decode(source.files[PROBLEM], type=Problem)
        self.definition, self.workloads = self.problem.definition, self.problem.workloads
        self.name = new_name(self.definition.name, ())
        self.axes = Axes(self.definition, [each.axes for each in self.workloads])
        self.variables = {}
        inputs, maker = self.definition.inputs, self.definition.custom_inputs_entrypoint
        self.numbers = [
            name for name, spec in inputs.items() if spec.shape is None or self._always_given(name)
        ]
        self.tensors = [name for name in inputs if name not in self.numbers]
        first = self.workloads[0] if self.workloads else None
        self.custom = first.custom if first else list(inputs) if maker else []
        """The inputs that the definition's own function makes, at sizes of no workload."""
        self._following = {n: axis for n in self.numbers if (axis := self._axis_followed(n))}
        self.attrs = {
            name: self._usual(name)
            for name in self.numbers
            if name not in self.custom and name not in self._following
        }
        if "@triton.jit" in self.definition.reference:
            raise BadReference("its `reference` launches Triton; a bound needs one in plain torch")
        with self.running(), calls.seeded(calls.SEED):
            self._module = find_module(scope_of(source.files, source.reference), source.reference)
        for function in filter(None, ("run", maker)):
            if not callable(getattr(self._module, function, None)):
                raise BadReference(f"its `reference` defines no function `{function}`")
        self._made_numbers = lru_cache(maxsize=1)(self._make_numbers)

    def _always_given(self, name: str) -> bool:
        """A workload's scalar is passed as a Python number, whatever shape is declared."""
        return bool(self.workloads) and all(name in each.scalars for each in self.workloads)

    def _axis_followed(self, name: str) -> str | None:
        """The axis that an integer such as `num_tokens` equals in every workload, or by name."""
        if DTYPES[self.definition.inputs[name].dtype].kind != "int" or name in self.custom:
            return None
        given = [each.scalars.get(name) for each in self.workloads]
        sizes = [self.axes.values(self.axes.free(each.axes)) for each in self.workloads]
        for axis in self.axes.sizes:
            is_equal = all(v in (None, each[axis]) for v, each in zip(given, sizes, strict=True))
            is_telling = len(set(given) - {None}) > 1 or name.lower() == axis.lower()
            if is_equal and is_telling:
                return axis
        return None

    def _usual(self, name: str) -> Number:
        """The harnesses would draw one that no workload gives, and an `eps` could be negative."""
        kind = DTYPES[self.definition.inputs[name].dtype].kind
        for each in self.workloads:
            if name in each.scalars:
                return each.scalars[name]
        if kind == "float":
            return next(v for word, v in USUAL_SCALARS.items() if re.search(word, name))
        return True if kind == "bool" else int(not re.search("offset|start", name))

    def shapes(self, dims: Variables) -> dict[str, Sizes]:
        return {name: self.axes.shape(name, dims) for name in self.tensors}

    def declared(self, variables: Variables) -> list[calls.Declared]:
        tensors = [self.definition.inputs[name].dtype for name in self.tensors]
        return [
            calls.Declared(
                name,
                self.axes.shape(name, variables, is_output=True),
                spec.dtype,
                tensors.index(spec.dtype) if spec.dtype in tensors else None,
            )
            for name, spec in self.definition.outputs.items()
        ]

    def call(self, variables: Variables, on_meta: bool = False) -> Call:
        declared = self.declared(variables)
        at = [list(self.definition.inputs).index(name) for name in self.tensors]

        def run(*args: Any) -> tuple[Any, ...]:
            tensors = [args[position] for position in at]
            outputs = calls.as_declared(self._module.run(*args), declared, tensors)
            pairs = zip(outputs, declared, strict=True)
            return tuple(output.to(each.dtype_with(tensors)) for output, each in pairs)

        kind = inspect.Parameter.POSITIONAL_ONLY
        parameters = [inspect.Parameter(name, kind) for name in self.axes.names.values()]
        vars(run)["__signature__"] = inspect.Signature(parameters)
        values = dict.fromkeys(self.numbers, 0) | self.attrs | self._empty(variables)
        return Call(run, [values[name] for name in self.definition.inputs])

    def _empty(self, dims: Variables) -> dict[str, Any]:
        torch, inputs = self._torch, self.definition.inputs
        return {
            name: torch.empty(shape, dtype=getattr(torch, inputs[name].dtype), device="meta")
            for name, shape in self.shapes(dims).items()
        }

    def scalars(self, variables: Variables) -> dict[str, Any]:
        sizes = self.axes.sizes
        found = {name: size_of(sizes[axis], variables) for name, axis in self._following.items()}
        if set(self.custom) & set(self.numbers):
            found |= self._made_numbers(tuple(variables.items()))
        return self.renamed(found)

    def _make_numbers(self, dims: tuple[tuple[str, int], ...]) -> dict[str, Any]:
        try:
            made = self._made(dict(dims), self.attrs, self.custom, calls.SEED, "meta")
            return {name: _number(made[name]) for name in made if name in self.numbers}
        except RAISED:
            made = self._made(dict(dims), self.attrs, self.custom, calls.SEED)
            return {name: _number(made[name]) for name in made if name in self.numbers}

    def renamed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self.axes.names[name]: value for name, value in values.items()}

    def _made(
        self,
        dims: Variables,
        numbers: Mapping[str, Any],
        wanted: list[str],
        seed: int,
        device: str = "cpu",
    ) -> dict[str, Any]:
        """What `custom_inputs_entrypoint` returns."""
        maker = self.definition.custom_inputs_entrypoint or ""
        with self.running(), calls.seeded(seed):
            known = self.axes.values(dims) | dict(numbers)
            made = getattr(self._module, maker)(known, self._torch.device(device))
        shapes = self.shapes(dims)
        for name in wanted:
            if not isinstance(made, Mapping) or name not in made:
                raise BadReference(f"`{maker}` returns no `{name}`")
            if name in shapes and (shape := np.shape(made[name])) != shapes[name]:
                raise BadReference(
                    f"`{maker}` gives `{name}` the shape {list(shape)}, not {list(shapes[name])}"
                )
        return {name: made[name] for name in wanted}

    def inputs(
        self,
        variables: Variables,
        rng: np.random.Generator,
        on_meta: bool = False,
        limit: float = math.inf,
    ) -> dict[str, Any]:
        self.axes.values(variables)
        WorkCounter(limit).foresee(sum(map(math.prod, self.shapes(variables).values())))
        if on_meta:
            return self.renamed(self._empty(variables)) | self.scalars(variables)
        arrays = self.arrays(variables, rng, self.attrs, self._workload_at(variables))
        return self.renamed(self._as_tensors(arrays)) | self.scalars(variables)

    def _as_tensors(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        inputs = self.definition.inputs
        return {name: from_numpy(a, inputs[name].dtype, "torch") for name, a in arrays.items()}

    def _workload_at(self, dims: Variables, profile: str = EXAMPLE) -> Workload | None:
        """The workload of that name, or else any with these dims. Shrinking changes the dims."""
        fitting = [each for each in self.workloads if self.axes.free(each.axes) == dims]
        return next((e for e in fitting if e.profile == profile), next(iter(fitting), None))

    def case_inputs(self, variables: Variables, request: Draw) -> dict[str, Array]:
        numbers = {name: request.attrs[self.axes.names[name]] for name in self.attrs}
        workload = self._workload_at(variables, request.profile)
        try:
            return self.renamed(self.arrays(variables, request.rng, numbers, workload))
        except MemoryError:
            raise
        except RAISED as error:
            reason = str(error) if isinstance(error, ShapeError) else error_line(error)
            raise Skipped(f"the definition has no inputs of this shape: {reason}") from None

    def stored(self, workload: Workload, name: str) -> Array:
        dtype = DTYPES[self.definition.inputs[name].dtype]
        flat = np.frombuffer(self.source.files[workload.stored[name]], dtype.numpy)
        return to_numpy(flat.reshape(self.axes.shape(name, self.axes.free(workload.axes))))

    def arrays(
        self,
        dims: Variables,
        rng: np.random.Generator,
        numbers: Mapping[str, Any],
        workload: Workload | None = None,
    ) -> dict[str, Array]:
        """The tensors of a workload, or of other dims. Raises `ShapeError`."""
        shapes, given = self.shapes(dims), {}
        if custom := (workload.custom if workload else self.custom):
            given = self._made(dims, numbers, custom, int(rng.integers(2**32)))
            given = {n: to_numpy(v) if is_tensor(v) else np.array(v) for n, v in given.items()}
        if workload:
            given |= {name: self.stored(workload, name) for name in workload.stored}
            given |= {n: np.full(shapes.get(n, ()), v) for n, v in workload.scalars.items()}
        given = {name: given[name] for name in self.tensors if name in given}
        drawn = [name for name in self.tensors if name not in given]
        for _ in range(ATTEMPTS):
            arrays = dict(given)
            for name in drawn:
                arrays[name] = self._drawn(name, dims, rng, arrays, workload is not None)
            if not (broken := self._broken(dims, numbers, arrays, drawn)):
                return {name: arrays[name] for name in self.tensors}
        raise ShapeError(f"drawn values do not meet the constraint `{broken}`")

    def _drawn(
        self,
        name: str,
        dims: Variables,
        rng: np.random.Generator,
        earlier: Mapping[str, Array],
        is_workload: bool,
    ) -> Array:
        shape, rule = self.axes.shape(name, dims), self.rules.get(self.axes.names[name])
        if DTYPES[self.definition.inputs[name].dtype].kind == "float":
            if rule and not is_workload and any(name in each.stored for each in self.workloads):
                return self._bounded(name, draw(rule, shape, {}, rng), dims)
            return self._bounded(name, random_floats(self.problem, name, shape, rng), dims)
        assert rule
        if rule.kind == "offsets" and (queries := self._queries(name, earlier)) is not None:
            with suppress(*[ShapeError] * (is_workload or "causal" not in self._about)):
                return covering(queries, rule, dims, rng)
        if is_workload and rule.kind in ("offsets", "counts"):
            with suppress(ShapeError):
                return draw_integers(rule, shape, dims, rng)
            rule = ValueRule(rule.kind, low=0, limit=rule.limit, reaches_size=True)
        return draw_integers(rule, shape, dims, rng)

    @property
    def _about(self) -> str:
        return (self.definition.name + self.definition.reference).lower()

    def _queries(self, name: str, earlier: Mapping[str, Array]) -> Array | None:
        """The offsets of the queries, if these are the keys' offsets for the same sequences."""
        for other, array in earlier.items():
            rule = self.rules.get(self.axes.names[other])
            is_alike = self.axes.shape_texts(other) == self.axes.shape_texts(name)
            if rule and rule.kind == "offsets" and is_alike and re.search(r"^q|_q$", other):
                return array if array.size else None
        return None

    def _bounded(self, name: str, values: Array, dims: Variables) -> Array:
        """Moves floats inside the limits that constraints set."""
        limits = {how[0]: text for part, how, text in stated(self.axes, name) if not part}
        if not limits.keys() & {"<", ">"}:
            return values
        low, high = (parse(limits[side])(dims) if side in limits else None for side in "><")
        size = np.abs(values) + 0.1
        if low is not None and high is not None:
            return np.asarray(low + (high - low) * size / (size + 1))
        return np.asarray(low + size if low is not None else (high or 0) - size)

    def _broken(
        self,
        dims: Variables,
        numbers: Mapping[str, Any],
        arrays: Mapping[str, Array],
        drawn: list[str],
    ) -> str | None:
        """The first constraint that drawn values break. Given ones are the user's to choose."""
        for text in self.axes.on_values:
            named = set(re.findall(r"\w+", text))
            if named.isdisjoint(drawn) and not named.isdisjoint(self.definition.inputs):
                continue
            tensors = self._as_tensors({name: arrays[name] for name in named & arrays.keys()})
            known = {"torch": self._torch, "math": math, **self.axes.values(dims)}
            with suppress(*RAISED):  # Neither harness evaluates them, so some cannot be.
                if not self._torch.as_tensor(eval(text, known | dict(numbers) | tensors)).all():
                    return text
        return None


def _number(value: Any) -> Any:
    return value.item() if is_tensor(value) else value
