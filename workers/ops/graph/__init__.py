"""Error bounds for any PyTorch or NumPy function, read from the ops that it runs.

The function runs once, and each op that it calls is also evaluated in `algebra`, on exact values
that carry their errors. `aten` and `arrays` are the two front ends. docs/bounds.md has the method.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.dtypes import Array, Dtype
from workers.ops.bounds import finite_abs
from workers.ops.bounds.decoding import ROUNDINGS, narrow_error, operand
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
        return _outcomes(perturbed(WHOLE_FUNCTION, plainly, list(map(exact, inputs))), inputs)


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
) -> list[tuple[Array, ErrorBound]]:
    """As `propagate`, but raises `Opaque` where that falls back on an estimate.

    An `untyped` function gets the wide arrays. With `rounds_steps`, a 16-bit kernel may round any
    of its steps.
    """
    chosen = _model(dtypes, values)
    chosen.will_differentiate, chosen.is_catalogue = upstream is not None, is_catalogue
    chosen.everywhere = chosen.storage if untyped and rounds_steps else None
    with analysing(chosen):
        chosen.decoded = {
            position: _decoded(values, name, chosen)
            for position, array in enumerate(inputs)
            for name in getattr(values, "decoded_from", ())
            if array is getattr(values, name)
        }
        results = _front_end(framework).run(
            function, inputs, None if untyped else dtypes, upstream, wanted
        )
        return _outcomes(results, [*inputs, *(x for x in upstream or () if x is not None)])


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


def _outcomes(
    results: Sequence[Bounded], inputs: Sequence[Array]
) -> list[tuple[Array, ErrorBound]]:
    largest = max((_largest(x) for x in inputs if x.dtype.kind == "f"), default=0.0)
    return [outcome(result, largest) for result in results]


def _largest(x: Array) -> float:
    """Of the finite sizes."""
    found = greatest(np.abs(x))
    return float(found if found < np.inf else greatest(finite_abs(x)))
