"""Makes a definition's `FunctionSpec`: most from what it declares, the rest by running it."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import combinations_with_replacement, count, islice, permutations, product

import numpy as np
from msgspec.structs import replace

from workers.model.dtypes import DTYPES
from workers.model.function import FunctionSpec, PlannedShape, ValueRule
from workers.ops.functions import calls
from workers.ops.functions.definitions.floats import random_floats
from workers.ops.functions.definitions.integers import IntegerRules, Samples
from workers.ops.functions.definitions.reference import DefinitionReference
from workers.ops.functions.dims import Dim
from workers.ops.functions.inference import LARGE_EXAMPLE, cast_dtypes
from workers.ops.functions.probing import Observation, Prober, copies, observe, run_plainly
from workers.ops.functions.ranges import correct_rules
from workers.ops.functions.reference import Variables
from workers.ops.functions.rules import Surroundings, read_rule
from workers.ops.functions.shapes import MOST_WORK, ShapeSearch
from workers.ops.functions.tensors import BadReference, to_numpy
from workers.ops.functions.work import TooMuchWork
from workers.ops.signature import ShapeError, Sizes
from workers.system.tracebacks import RAISED

EXAMPLE_STEP = 8
"""An example's dims are multiples of this, or of 2 if it would have more than `HEAVY` elements."""
HEAVY = 2**22
SCALES = (1, 4, 16, 64)
LONG_SIZES = (67, 257, 17, 1025)
SHORT_SIZES = (1, 2)
ORDERS = 24
TRIED_EXAMPLES = 8
META_FROM = 2**23
"""With more elements, even the example runs on meta tensors if it can."""
MOST_ELEMENTS = 2**28
"""The driver does not run a reference whose smallest inputs have more."""


def describe(reference: DefinitionReference, digest: str) -> FunctionSpec:
    """Raises `BadReference`, or what the user's code raises."""
    try:
        return _Findings(reference).spec(digest)
    except (calls.OtherOutputs, ShapeError) as error:
        raise BadReference(str(error).replace("the kernel", "`run`")) from None


class _DeclaredProber(Prober):
    """Accepts only the declared shapes. Constant axes can make every real call slow."""

    def __init__(self, reference: DefinitionReference, is_large: bool) -> None:
        super().__init__(reference, is_large)
        self._declared, self.stays_on_meta = reference.declared, self.uses_meta

    def accepts(self, variables: Variables, limit: float | None = None) -> Observation | None:
        seen = super().accepts(variables, limit)
        if seen and [*seen.outputs.values()] == [each.shape for each in self._declared(variables)]:
            return seen
        return None


class _Findings:
    def __init__(self, reference: DefinitionReference) -> None:
        self._reference, self._axes = reference, reference.axes
        self._dims = tuple(self._axes.dims.values())
        self._workloads = [self._axes.free(each.axes) for each in reference.workloads]
        self._integers = IntegerRules(reference.definition, self._axes)
        self._observed: dict[Sizes, Observation] = {}
        self._on_meta = False
        self._clobbered: tuple[str, ...] = ()
        if not reference.tensors:
            raise BadReference("none of its inputs is a tensor")
        inputs = reference.definition.inputs
        self._floats = [n for n in reference.tensors if DTYPES[inputs[n].dtype].kind == "float"]
        reference.rules = reference.renamed(
            {name: self._declared_rule(name) for name in reference.tensors}
        )

    def _samples(self, name: str) -> Samples:
        pairs = zip(self._workloads, self._reference.workloads, strict=True)
        return [(dims, self._reference.stored(w, name)) for dims, w in pairs if name in w.stored]

    def _declared_rule(self, name: str) -> ValueRule:
        if name in self._reference.custom and name not in self._floats:
            return ValueRule("scalar")
        if name not in self._floats:
            return self._integers.declared(name, self._samples(name))
        stored = max((array for _, array in self._samples(name)), key=np.size, default=None)
        return ValueRule("real", (-1.0, 1.0)) if stored is None else self._float_rule(name, stored)

    def _float_rule(self, name: str, example: np.ndarray) -> ValueRule:
        rule = read_rule(example, Surroundings({}, (), (), (), False))
        is_constrained = any(name in re.findall(r"\w+", text) for text in self._axes.on_values)
        return replace(rule, kind="levels") if is_constrained else rule

    def _elements(self, dims: Variables) -> list[int]:
        outputs = (each.shape for each in self._reference.declared(dims))
        return list(map(math.prod, (*self._reference.shapes(dims).values(), *outputs)))

    def _distinct_sizes(self, step: int) -> list[int]:
        """No two axes are equal, so that the limit of an index shows which axis it is."""
        unused = (size for size in count(step, step) if str(size) not in self._axes.sizes.values())
        return list(islice(unused, len(self._dims)))

    def _examples(self) -> Iterator[dict[str, int]]:
        """Small dims that meet the constraints, and then those of the smallest workloads."""
        sizes = self._distinct_sizes(EXAMPLE_STEP)
        with suppress(ShapeError):
            if sum(self._elements(dict(zip(self._dims, sizes, strict=True)))) > HEAVY:
                sizes = self._distinct_sizes(2)
        for scale in SCALES:
            orders = [*islice(permutations(sizes), ORDERS), [2 * EXAMPLE_STEP] * len(sizes)]
            for order in orders:
                yield {dim: size * scale for dim, size in zip(self._dims, order, strict=True)}
            if scale == 1:
                yield from sorted(self._workloads, key=lambda dims: sum(self._elements(dims)))[:1]
        for size in range(1, 1025):
            yield dict.fromkeys(self._dims, size)

    def _find_example(self) -> bool:
        """Sets the reference's `variables`. Returns whether it is small enough to be run here."""
        reference, errors, unmet = self._reference, list[BaseException](), None
        tried_scales: list[float] = []
        for dims in self._examples():
            try:
                self._axes.values(dims)
                if sum(self._elements(dims)) > MOST_ELEMENTS:
                    if errors:
                        break
                    reference.variables = dims
                    return False
                if tried_scales.count(total := sum(dims.values())) > 1:
                    continue
                reference.variables = dims
                self._on_meta = self._runs_on_meta(dims)
                self._check_run(dims)
                return True
            except ShapeError as error:
                unmet = unmet or error
            except (BadReference, calls.OtherOutputs, MemoryError):
                raise
            except RAISED as error:
                errors.append(error)
                tried_scales.append(total)
                if len(errors) == TRIED_EXAMPLES or not self._dims:
                    break
        if errors:
            raise errors[0]
        raise BadReference(f"no example can be made: {unmet}; give it `workloads`")

    def _runs_on_meta(self, dims: Variables) -> bool:
        reference = self._reference
        needs_values = reference.custom or len(self._floats) < len(reference.tensors)
        with suppress(*RAISED):
            if sum(self._elements(dims)) > META_FROM and not needs_values:
                return bool(observe(reference, dims, on_meta=True))
        return False

    def _check_run(self, dims: Variables) -> None:
        reference, runs, on_meta = self._reference, [], self._on_meta
        given = reference.inputs(dims, rng := np.random.default_rng(0), on_meta)
        for seed in (0, 1):
            with calls.seeded(seed):
                outputs = run_plainly(
                    reference, reference.call(dims), values := copies(given), on_meta
                )
            runs.append([to_numpy(each).tobytes() for each in outputs.values() if not each.is_meta])
        for tensor, wanted in zip(outputs.values(), reference.declared(dims), strict=True):
            if tuple(tensor.shape) != wanted.shape:
                raise BadReference(
                    f"outputs.{wanted.name}.shape: it is {list(wanted.shape)} at "
                    f"{_worded(dims)}, but `run` returns {list(tensor.shape)}"
                )
        if runs[0] != runs[1] or reference.definition.op_type == "sampling":
            raise BadReference(
                "two calls with the same inputs differ, so no kernel can be compared with it. "
                "A sampler is judged by its distribution: name an `op` such as `top_p_sample` or "
                "`top_k_top_p_sample`, or see `@orchestrator.op(random=...)`"
            )
        self._clobbered = tuple(name for name in reference.rules if values[name]._version)
        for name in self._floats:
            if not self._samples(name):
                ours = self._axes.names[name]
                few_rows = [min(size, EXAMPLE_STEP) for size in given[ours].shape[:-1]]
                example = (
                    random_floats(
                        reference.problem, name, (*few_rows, *given[ours].shape[-1:]), rng
                    )
                    if on_meta
                    else to_numpy(given[ours])
                )
                reference.rules[ours] = self._float_rule(name, example)

    def _complete_integers(self, is_runnable: bool) -> None:
        reference, dims = self._reference, self._reference.variables
        given = reference.inputs(dims, np.random.default_rng(0)) if is_runnable else {}

        def admits(name: str, value: int) -> bool:
            with suppress(*RAISED):
                if is_runnable:
                    values = copies(given)
                    values[name].fill_(value)
                    run_plainly(reference, reference.call(dims), values)
                return True
            return False

        totals = [[rule.limit] for rule in reference.rules.values() if rule.kind == "offsets"]
        for name in reference.tensors:
            rule = reference.rules[ours := self._axes.names[name]]
            if rule.kind == "integers" and not rule.limit and rule.high == math.inf:
                samples = self._samples(name)
                rule = self._integers.tried(name, rule, samples, dims, partial(admits, ours))
            is_paged = self._axes.shape_texts(name) in totals and rule.limit in self._dims
            rule = self._integers.with_repeats(name, rule, self._workloads, is_paged)
            reference.rules[ours] = rule

    def _search(self) -> dict[Sizes, str]:
        """The shapes to try, by role."""
        reference = self._reference
        is_runnable = self._find_example()
        if len(self._floats) < len(reference.tensors):
            self._complete_integers(is_runnable)
            self._find_example()  # Distinct indices may need other dims.
        example = reference.variables
        if not is_runnable:
            return {tuple(example.values()): "given"}
        prober = _DeclaredProber(reference, sum(self._elements(example)) > LARGE_EXAMPLE)
        search = ShapeSearch(prober, [Dim(size, {dim: (1, 0)}) for dim, size in example.items()])
        if not self._on_meta:
            correct_rules(reference, search)
        chosen: Mapping[Sizes, str] = search.choose()
        self._observed = search.observed
        first = {sizes: role for sizes, role in chosen.items() if role in ("given", "probe")}
        chosen = first | dict.fromkeys(self._roomy_shapes(prober), "quick") | dict(chosen)
        for dims in self._workloads:
            with suppress(*RAISED):
                if sum(self._elements(dims)) > LARGE_EXAMPLE:
                    self._observed[tuple(dims.values())] = observe(reference, dims, on_meta=True)
        return dict(chosen)

    def _roomy_shapes(self, prober: Prober) -> Iterator[Sizes]:
        """Long dims that the search misses, since others must grow to leave valid integers."""
        for size, dim, short in product(LONG_SIZES, self._dims, SHORT_SIZES):
            wanted = dict.fromkeys(self._dims, short) | {dim: size}
            with suppress(ShapeError, TooMuchWork):
                dims = self._with_room(wanted)
                seen = prober.accepts(dims, MOST_WORK) if dims != wanted else None
                if seen and not seen.has_nan:
                    self._observed[tuple(dims.values())] = seen
                    yield tuple(dims.values())

    def _with_room(self, wanted: Variables) -> dict[str, int]:
        reference, dims, total = self._reference, dict(wanted), 0
        for name in reference.tensors * 2:  # The room for one input lengthens another.
            rule = reference.rules[self._axes.names[name]]
            if rule.limit in dims and (rule.kind != "integers" or rule.distinct):
                shape = self._axes.shape(name, dims)
                needed = shape[-1] if rule.distinct == "row" else math.prod(shape)
                is_keys = rule.kind == "offsets"  # They come after the queries, and cover them.
                dims[rule.limit] = max(dims[rule.limit], needed + needed // 2, total * is_keys)
                total = dims[rule.limit] if is_keys and not total else total
        return dims

    def _planned(self, sizes: Sizes, role: str) -> PlannedShape:
        if seen := self._observed.get(sizes):
            work, peak, products = seen.work, seen.counter.peak, seen.counter.products
        else:
            elements = self._elements(dict(zip(self._dims, sizes, strict=True)))
            work, peak, products = max(self._estimate(sizes), sum(elements), 1), max(elements), 0
        return PlannedShape(sizes, role, work, peak, products, ())  # type: ignore[arg-type]

    def _estimate(self, sizes: Sizes) -> int:
        """The work of a shape that was not run, from a quadratic fit to those that were."""
        from scipy.optimize import nnls

        def terms(sizes: Sizes) -> list[float]:
            return [float(a * b) for a, b in combinations_with_replacement((1, *sizes), 2)]

        if not self._observed:
            return 0
        rows = np.array([np.divide(terms(at), seen.work) for at, seen in self._observed.items()])
        return int(nnls(rows, np.ones(len(rows)), maxiter=10_000)[0] @ terms(sizes))

    def _shapes(self) -> Iterator[PlannedShape]:
        reference, chosen = self._reference, self._search()
        for dims, workload in zip(self._workloads, reference.workloads, strict=True):
            attrs = {name: v for name, v in workload.scalars.items() if name in reference.attrs}
            planned = self._planned(tuple(dims.values()), "given")
            yield replace(planned, attrs=reference.renamed(attrs), profile=workload.profile)
        given = {tuple(dims.values()) for dims in self._workloads}
        # The made-up example comes last, since round sizes tell the least.
        for sizes, role in sorted(chosen.items(), key=lambda pair: pair[1] == "given"):
            if sizes not in given:
                yield self._planned(sizes, "quick" if given and role == "given" else role)

    def spec(self, digest: str) -> FunctionSpec:
        reference, axes, definition = self._reference, self._axes, self._reference.definition
        shapes = tuple(self._shapes())
        outputs = dict(zip(axes.outputs, definition.outputs, strict=True))
        dtypes = reference.renamed({n: definition.inputs[n].dtype for n in reference.tensors})
        dtypes |= {ours: definition.outputs[name].dtype for ours, name in outputs.items()}

        def written(name: str, sizes: list[str]) -> str:
            is_fixed = cast_dtypes(dtypes, "any")[name] != "any"
            return f"{name}[{','.join(sizes)}]" + f":{dtypes[name]}" * is_fixed

        left = [written(axes.names[name], axes.shape_texts(name)) for name in reference.tensors]
        right = [written(ours, axes.shape_texts(name, True)) for ours, name in outputs.items()]
        return FunctionSpec(
            source=reference.source,
            digest=digest,
            name=reference.name,
            framework="torch",
            signature=f"{', '.join(left)} -> {', '.join(right)}",
            dims=self._dims,
            derived=(),
            variables={dim: dim for dim in self._dims},
            where=axes.where,
            attrs=reference.renamed(reference.attrs),
            rules=reference.rules,
            outputs=dict(zip(calls.leaves(axes.outputs), axes.outputs, strict=True)),
            changed={},
            clobbered=self._clobbered,
            differentiable=(),
            wants_gradient=False,
            dtypes={"": dtypes},
            shapes=shapes,
            notes=tuple(f"`{text}` is ignored: it names no axis or input" for text in axes.ignored),
        )


def _worded(dims: Mapping[str, int]) -> str:
    return ", ".join(f"{dim} = {size}" for dim, size in dims.items()) or "its constant axes"
