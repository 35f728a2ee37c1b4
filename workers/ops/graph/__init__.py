"""Error bounds for any PyTorch or NumPy function, read from the ops that it runs.

The function runs once, and each op that it calls is also evaluated in `algebra`, on exact values
that carry their errors. `aten` and `arrays` are the two front ends. docs/bounds.md has the method.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.dtypes import Array, Dtype
from workers.ops.bounds import finite_abs
from workers.ops.graph.algebra.bounded import Model, analysing
from workers.ops.graph.outcome import UnusableReference, outcome
from workers.ops.op import Values

__all__ = ["UnusableReference", "propagate"]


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
    from workers.ops.graph.aten import run

    narrow = [d for d in (*dtypes, *values.dtypes.values()) if d.kind == "float" and d.size == 2]
    storage = min(narrow, key=lambda dtype: dtype.digits, default=None)
    chosen = Model(values.compute, storage, values.operands, getattr(values, "independent", False))
    chosen.needs_positions = upstream is not None
    with analysing(chosen):
        results = run(function, inputs, dtypes, upstream, wanted)
        floats = [x for x in (*inputs, *(upstream or ())) if x is not None and x.dtype.kind == "f"]
        largest = max((float(np.max(finite_abs(x), initial=0)) for x in floats), default=0.0)
        return [outcome(result, largest) for result in results]
