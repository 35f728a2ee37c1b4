"""Error bounds for any PyTorch or NumPy function, read from the ops that it runs.

The function runs once, and each op that it calls is also evaluated in `algebra`, on exact values
that carry their errors. `aten` and `arrays` are the two front ends. docs/bounds.md has the method.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.dtypes import Array, Dtype
from workers.ops.bounds import finite_abs
from workers.ops.bounds.decoding import ROUNDINGS, narrow_error, operand
from workers.ops.graph import blocks
from workers.ops.graph.algebra.bounded import Bounded, Model, analysing, exact, greatest, rounding
from workers.ops.graph.algebra.moves import perturbed
from workers.ops.graph.outcome import outcome
from workers.ops.graph.refusals import Opaque, UnusableReference
from workers.ops.op import Values

__all__ = ["WHOLE_FUNCTION", "Opaque", "UnusableReference", "follow", "propagate"]

WHOLE_FUNCTION = "the whole reference"


def propagate(
    function: Callable[..., Sequence[Any]],
    framework: str,
    inputs: Sequence[Array],
    dtypes: Sequence[Dtype],
    values: Values,
    upstream: Sequence[Array | None] | None = None,
    wanted: Sequence[int] = (),
) -> list[tuple[Array, ErrorBound]]:
    """The exact value and the bound of each output, or with `upstream`, of each wanted gradient.

    `function` maps tensors of `framework` ("torch" or "numpy") to a list of them. It gets `inputs`
    in `dtypes`. What it raises is passed on. Raises `UnusableReference` if it is random.
    """
    try:
        return follow(function, framework, inputs, dtypes, values, upstream, wanted)
    except Opaque:
        if upstream is not None:
            raise UnusableReference(
                "its gradient cannot be followed, since it leaves "
                f"{framework} or calls a function without a known derivative; "
                'write it in torch, or set directions = ["forward"]'
            ) from None
    plainly = partial(_front_end(framework).run_plainly, function, dtypes)
    with analysing(_model(dtypes, values)):
        results = perturbed(WHOLE_FUNCTION, plainly, list(map(exact, inputs)))
        return [outcome(result, _largest_input(inputs).finite) for result in results]


def follow(
    function: Callable[..., Sequence[Any]],
    framework: str,
    inputs: Sequence[Array],
    dtypes: Sequence[Dtype],
    values: Values,
    upstream: Sequence[Array | None] | None = None,
    wanted: Sequence[int] = (),
    untyped: bool = False,
    rounds_steps: bool = True,
    is_catalogue: bool = False,
    whole: Sequence[Any] | None = None,
) -> list[tuple[Array, ErrorBound]]:
    """As `propagate`, but raises `Opaque` where that falls back on an estimate.

    An `untyped` function gets the wide arrays. With `rounds_steps`, a 16-bit kernel may round any
    of its steps. `whole` is what the function returns for the inputs, if the caller has that.
    """
    front_end, types = _front_end(framework), None if untyped else dtypes
    largest = _largest_input([*inputs, *(x for x in upstream or () if x is not None)])
    decoded = {
        position: name
        for position, array in enumerate(inputs)
        for name in getattr(values, "decoded_from", ())
        if array is getattr(values, name)
    }

    def analyse(
        given: Sequence[Array], seeds: Sequence[Array | None] | None, block: Any = None
    ) -> blocks.Analysed:
        chosen = _model(dtypes, values)
        chosen.will_differentiate, chosen.is_catalogue = seeds is not None, is_catalogue
        chosen.everywhere = chosen.storage if untyped and rounds_steps else None
        chosen.block = block
        with analysing(chosen):
            chosen.decoded = {at: _decoded(values, name, chosen) for at, name in decoded.items()}
            results = front_end.run(function, given, types, seeds, wanted)
            if block and (chosen.undecided or chosen.scalar_error):  # These reach all rows.
                raise Opaque
            return [outcome(result, largest.finite) for result in results]

    def in_blocks(split: blocks.Split, whole: Sequence[Any]) -> blocks.Analysed:
        plainly = partial(front_end.run_as_given, function, types)
        split = blocks.confirmed(split, whole, plainly, inputs, front_end.with_spacing)
        pairs = zip(upstream or (), whole, strict=upstream is not None)
        seeds = [x if x is None else x.reshape(tuple(y.shape)) for x, y in pairs]

        def of_block(block: slice) -> blocks.Analysed:
            given = [np.asarray(x, order="C") for x in blocks.cut(inputs, split.inputs, block)]
            part = None if upstream is None else blocks.cut(seeds, split.outputs, block)
            return analyse(given, part, (split.step, split.rows))

        axes = split.outputs if upstream is None else [split.inputs[at] for at in wanted]
        return blocks.joined(split, axes, of_block)

    # Some rules take a tensor otherwise if any of it is huge or not finite.
    is_plain = not decoded and largest.of_all < math.sqrt(values.compute.largest)
    for split in blocks.likely_splits(inputs) if is_plain else ():
        if upstream is None or all(split.inputs[at] is not None for at in wanted):
            with suppress(Exception), np.errstate(all="ignore"):  # The whole will show a fault.
                whole = whole or front_end.run_as_given(function, types, inputs)
                return in_blocks(split, whole)
    return analyse(inputs, upstream)


def _decoded(values: Values, name: str, chosen: Model) -> Bounded:
    x, limits = operand(values, name), chosen.storage or chosen.compute
    worst = ROUNDINGS * (chosen.compute.unit * x.size + chosen.compute.tiny * x.reach)
    if chosen.storage:
        worst = worst + chosen.storage.unit * narrow_error(x, chosen.storage)
    return Bounded(x.value, rounding(worst, x.value)).unknown_at(x.reach > limits.largest)


def _front_end(framework: str) -> Any:
    return import_module(f"{__name__}.{'aten' if framework == 'torch' else 'arrays'}")


def _model(dtypes: Sequence[Dtype], values: Values) -> Model:
    narrow = [d for d in (*dtypes, *values.dtypes.values()) if d.kind == "float" and d.size == 2]
    storage = min(narrow, key=lambda dtype: dtype.digits, default=None)
    return Model(values.compute, storage, values.operands, getattr(values, "independent", False))


class _Largest(NamedTuple):
    finite: float
    of_all: float


def _largest_input(inputs: Sequence[Array]) -> _Largest:
    floats = [x for x in inputs if x.dtype.kind == "f" and x.size]
    ends = [end.reduce(x, None) for x in floats for end in (np.minimum, np.maximum)]
    found = float(greatest(np.abs(ends)))
    if found < math.inf:
        return _Largest(found, found)
    return _Largest(max(float(greatest(finite_abs(x))) for x in floats), math.inf)
