"""Finds out, by running a reference on its example and on variations of it, what op it is."""

import math
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from workers.model.dtypes import DTYPES
from workers.model.function import FunctionSpec, PlannedShape, ValueRule
from workers.ops.functions import calls
from workers.ops.functions.dims import Dim, find_dims, merge_alike
from workers.ops.functions.probing import Prober, copies, observe, run_plainly
from workers.ops.functions.ranges import correct_rules
from workers.ops.functions.reference import Call, Reference, framework_of, new_name
from workers.ops.functions.rules import Surroundings, read_rule
from workers.ops.functions.shapes import ShapeSearch
from workers.ops.functions.signatures import SizeFitter, linear, name_dims
from workers.ops.functions.tensors import BadReference, dtype_name, is_float, to_numpy
from workers.ops.functions.work import TooMuchWork
from workers.ops.signature import Sizes
from workers.system.tracebacks import RAISED, error_line

LARGE_EXAMPLE = 2**18
"""From this many input elements on, other sizes are tried on meta tensors."""
USUAL_CASTS = ("float32", "bfloat16", "float16")
SCATTERS = ("index_put", "scatter", "index_copy")
"""Ops whose result depends on the order of their writes if an index repeats."""


def infer(reference: Reference, digest: str) -> FunctionSpec:
    """Raises `BadReference`, or what the user's code raises."""
    torch = sys.modules.get("torch")
    threads = torch and torch.get_num_threads()
    try:
        if torch:  # On a busy machine its threads take milliseconds to meet, at every small op.
            torch.set_num_threads(1)
        return _Inference(reference).spec(digest)
    except TooMuchWork:
        raise BadReference("its example is too large, and it accepts no smaller sizes") from None
    finally:
        if torch:
            torch.set_num_threads(threads)


def cast_dtypes(given: Mapping[str, str], cast: str) -> dict[str, str]:
    """Float8 stays, since it is quantised data and not a precision to compute in."""
    is_cast = {name: DTYPES[d].kind == "float" and DTYPES[d].size > 1 for name, d in given.items()}
    return {name: cast if cast and is_cast[name] else dtype for name, dtype in given.items()}


def output_dtypes(
    reference: Reference, call: Call, values: Mapping[str, Any], dtypes: Mapping[str, str]
) -> list[str]:
    """The dtype of each returned tensor, for inputs of these dtypes."""
    if framework_of(call) == "torch":
        with suppress(NotImplementedError):  # An op may have this dtype on a GPU alone.
            outputs = run_plainly(reference, call, copies(values, dtypes)).values()
            return list(map(dtype_name, outputs))
    # Outputs then follow the inputs. NumPy widens at the least excuse.
    floats = [dtype for dtype in dtypes.values() if DTYPES[dtype].kind == "float"]
    outputs = run_plainly(reference, call, copies(values)).values()
    return [floats[0] if floats and is_float(each) else dtype_name(each) for each in outputs]


class _Inference:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        reference.sort_variables()
        is_large = reference.makes_any_size
        if not is_large:
            is_large = self._read_example() > LARGE_EXAMPLE
        prober = Prober(reference, is_large)
        lengths = {f"{n}.-1" for n, rule in reference.rules.items() if rule.kind == "offsets"}
        offsets = [n for n in lengths if reference.variables.get(n, 0) - 1 in self._axis_sizes()]

        def accepts(variables: Mapping[str, int], larger: Collection[str]) -> bool:
            return bool(prober.accepts(variables)) and not prober.ignores(variables, larger)

        self._dims = find_dims(reference.variables, reference.followers, offsets, accepts)
        if not reference.names_its_dims:
            ranks = prober.example.ranks[0]
            self._dims = merge_alike(self._dims, ranks, partial(self._outputs_with, prober))
        self._search = search = ShapeSearch(prober, self._dims)
        self._variables = search.variables(search.reduced)
        search.observed[search.reduced] = observe(
            reference, self._variables, limit=reference.most_work
        )
        self._call = reference.call(self._variables)
        if reference.makes_any_size:
            self._read_rules(self._call, False)
        correct_rules(reference, search)
        self._values = reference.inputs(self._variables, np.random.default_rng(0))

    def _outputs_with(self, prober: Prober, dim: Dim) -> set[str]:
        """The places of the outputs that have this dim."""
        doubled = {
            name: 2 * dim.size * factor + offset for name, (factor, offset) in dim.members.items()
        }
        seen, given = prober.accepts(self._reference.variables | doubled), prober.example.outputs
        return {place for place in given if seen and seen.outputs[place] != given[place]}

    def _axis_sizes(self) -> list[int]:
        followers = self._reference.followers
        return [size for name, size in self._reference.variables.items() if name not in followers]

    def _read_example(self) -> int:
        """Reads the rules from the example itself, and returns how many elements it has."""
        call = self._reference.call({})
        elements = sum(math.prod(tensor.shape) for tensor in call.tensors.values())
        self._read_rules(call, False)
        if any(rule.kind == "integers" for rule in self._reference.rules.values()):
            ops = observe(self._reference, {}, values=copies(call.tensors)).counter.ops
            self._read_rules(call, any(op.removesuffix("_") in SCATTERS for op in ops))
        return elements

    def _read_rules(self, call: Call, scatters: bool) -> None:
        shapes = {name: tuple(tensor.shape) for name, tensor in call.tensors.items()}
        ranks = {n: tensor.ndim for n, tensor in call.tensors.items() if not is_float(tensor)}
        numbers = [value for value in call.scalars.values() if type(value) is int]

        def around(name: str) -> Surroundings:
            lists = [other for other in ranks if other != name and ranks[other] == 1]
            tables = [other for other in ranks if other != name and ranks[other] == 2]
            return Surroundings(shapes, lists, tables, numbers, scatters)

        self._reference.rules = {
            name: ValueRule("parameter")
            if name in call.keys
            else read_rule(to_numpy(tensor), around(name))
            for name, tensor in call.tensors.items()
        }

    def spec(self, digest: str) -> FunctionSpec:
        reference, search, call = self._reference, self._search, self._call
        places, changed_inputs = self._outputs()
        chosen = search.choose()
        attrs = {
            n: v for n, v in call.scalars.items() if n not in reference.scalars(self._variables)
        }
        if reference.makes_any_size:
            attrs = {}  # Its own code computes them, perhaps from the sizes.
        taken = [*call.tensors, *call.scalars]
        outputs = dict(zip(places, _output_names(places, taken), strict=True))
        taken += outputs.values()
        changed = {new_name(f"{name}_out", taken): name for name in changed_inputs}
        taken += [*changed, *(f"d{name}" for name in taken)]
        names = name_dims(self._dims, reference.names_its_dims, taken)
        given = {name: dtype_name(tensor) for name, tensor in call.tensors.items()}
        dtypes = {cast: self._dtypes(given, cast, outputs, changed) for cast in ("", *USUAL_CASTS)}
        if isinstance(plain := dtypes[""], str):
            raise BadReference(plain)
        fitter = SizeFitter(names, list(search.observed), taken)
        seen = search.observed.values()

        def written(name: str, shapes: list[Sizes]) -> str:
            sizes = ",".join(map(fitter.text, zip(*shapes, strict=True)))
            is_fixed = cast_dtypes(plain, "any")[name] != "any"
            return f"{name}[{sizes}]" + f":{plain[name]}" * is_fixed

        left = [written(name, [each.inputs[name] for each in seen]) for name in call.tensors]
        right = [written(name, [each.outputs[at] for each in seen]) for at, name in outputs.items()]
        right += [written(new, [each.inputs[old] for each in seen]) for new, old in changed.items()]
        rows = {sizes: row for row, sizes in enumerate(search.observed)}
        return FunctionSpec(
            source=reference.source,
            digest=digest,
            name=reference.name,
            framework=framework_of(call),
            signature=f"{', '.join(left)} -> {', '.join(right)}",
            dims=tuple(names),
            derived=tuple(fitter.derived.values()),
            variables={
                variable: linear(factor, name, offset)
                for name, dim in zip(names, self._dims, strict=True)
                for variable, (factor, offset) in dim.members.items()
            },
            where=tuple(
                f"{n} % {s} == 0" for n, s in zip(names, search.steps, strict=True) if s > 1
            ),
            attrs=attrs,
            rules=reference.rules,
            outputs=outputs,
            changed=changed,
            differentiable=() if changed else self._differentiable(outputs),
            wants_gradient=any(getattr(t, "requires_grad", False) for t in call.tensors.values()),
            dtypes=dtypes,
            shapes=tuple(
                PlannedShape(
                    sizes,
                    role,
                    search.observed[sizes].work,
                    search.observed[sizes].counter.peak,
                    search.observed[sizes].counter.products,
                    tuple(series[rows[sizes]] for series in fitter.derived),
                )
                for sizes, role in chosen.items()
                if rows[sizes] not in fitter.misfits
            ),
        )

    def _outputs(self) -> tuple[list[str], list[str]]:
        """The places of the outputs, and the inputs that it changes. Checks that it repeats."""
        reference, call = self._reference, self._call
        runs = []
        for seed in (0, 1):
            with calls.seeded(seed):
                before = _generator_state()
                outputs = run_plainly(reference, call, values := copies(self._values))
                is_random = before != _generator_state()
            runs.append([to_numpy(each).tobytes() for each in outputs.values()])
        if is_random or runs[0] != runs[1]:
            why = (
                "it draws random numbers" if is_random else "two calls with the same inputs differ"
            )
            raise BadReference(
                f"{why}, so no kernel can be compared with it. "
                "Dropout in training mode does that: call `.eval()`, or set its `p` to 0. "
                "For a sampler, use `@orchestrator.op(SIGNATURE, random=True)`"
            )
        changed = [
            name
            for name in call.tensors
            if getattr(values[name], "_version", 0)
            or to_numpy(values[name]).tobytes() != to_numpy(self._values[name]).tobytes()
        ]
        if not outputs and not changed:
            raise BadReference("it returns no tensor, and changes none of its inputs")
        other = reference.inputs(self._variables, np.random.default_rng(1))
        for place, tensor in run_plainly(reference, call, copies(other)).items():
            if place not in outputs or tensor.shape != outputs[place].shape:
                raise BadReference("the shape of its output depends on the inputs' values")
        return list(outputs), changed

    def _dtypes(
        self,
        given: Mapping[str, str],
        cast: str,
        outputs: Mapping[str, str],
        changed: Mapping[str, str],
    ) -> dict[str, str] | str:
        dtypes = cast_dtypes(given, cast)
        try:
            found = output_dtypes(self._reference, self._call, self._values, dtypes)
        except RAISED as error:
            return error_line(error)
        dtypes |= dict(zip(outputs.values(), found, strict=True))
        return dtypes | {new: dtypes[old] for new, old in changed.items()}

    def _differentiable(self, outputs: Mapping[str, str]) -> tuple[str, ...]:
        call, rules = self._call, self._reference.rules
        asked = [n for n, tensor in call.tensors.items() if getattr(tensor, "requires_grad", False)]
        names = [
            name
            for name, rule in rules.items()
            if name in asked
            or (rule.kind == "parameter" and call.swap and call.keys[name] not in call.swap.buffers)
            or (rule.kind in ("real", "probabilities") and not asked)
        ]
        if framework_of(call) != "torch":
            return ()
        with suppress(*RAISED), sys.modules["torch"].enable_grad():
            values = copies(self._values)
            names = [n for n in names if values[n].element_size() > 1 and f"d{n}" not in values]
            for name in names:
                values[name].requires_grad_()
            returned = run_plainly(self._reference, call, values)
            tracked = [place for place, tensor in returned.items() if tensor.requires_grad]
            sum(returned[place].sum() for place in tracked).backward()  # type: ignore[union-attr]
            if reached := [name for name in names if values[name].grad is not None]:
                return *reached, *(outputs[place] for place in tracked)
        return ()


def _generator_state() -> bytes:
    torch = sys.modules.get("torch")
    return to_numpy(torch.get_rng_state()).tobytes() if torch else b""


def _output_names(places: list[str], taken: list[str]) -> list[str]:
    """Keys name the outputs of a dict. A name must also leave room for its gradient's."""
    taken = [*taken, *(name[1:] for name in taken if name.startswith("d"))]
    stem = next((stem for stem in ("y", "out") if stem not in taken), "result")
    names: list[str] = []
    for place in places:
        is_keyed = place[1:2].isalpha()
        wanted = place[1:] if is_keyed else stem + place[1:]
        names.append(new_name(wanted if wanted not in taken else f"{wanted}_new", taken + names))
    return names
