"""The front end for NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workers.model.dtypes import DTYPES, Array, Dtype, round_to
from workers.ops.graph.algebra.bounded import Bounded, model
from workers.ops.graph.arrays import movement, reductions, ufuncs  # noqa: F401
from workers.ops.graph.arrays.creation import Bridge, following_creation
from workers.ops.graph.arrays.tracked import (
    MOST_STEPS,
    Buffer,
    Node,
    Progress,
    Tracked,
    lift,
    progress,
)
from workers.ops.graph.refusals import Opaque, UnusableReference

MOST_STEPS_IN_A_BLOCK = 500
"""With more, the reference probably loops over the rows."""


def run(
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[Array],
    dtypes: Sequence[Dtype] | None,
    upstream: Sequence[Array | None] | None,
    wanted: Sequence[int],
) -> list[Bounded]:
    """The function's outputs, or with `upstream`, the gradients of the `wanted` inputs."""
    leaves, arguments = [], []
    for position, array in enumerate(inputs):
        dtype = dtypes[position] if dtypes else None
        x = Bounded(array, None, dtype if dtype and dtype.kind == "float" else None)
        x = model().decoded.get(position, x)
        leaves.append(Node(x, needs_gradient=upstream is not None and position in wanted))
        arguments.append(Tracked(Buffer(leaves[-1]), dtype.numpy if dtype else array.dtype))
    with following_creation() as bridge:
        outputs = _followed(function, arguments, bridge)
        if upstream is None:
            return [each.x for each in outputs]
        model().backward = True
        gradients = _gradients(outputs, upstream)
    found = [gradients.get(leaves[position]) for position in wanted]
    zeros = (Bounded(np.zeros(inputs[position].shape)) for position in wanted)
    return [zero if each is None else each.x for each, zero in zip(found, zeros, strict=True)]


def _followed(
    function: Callable[..., Sequence[Any]], arguments: list[Tracked], bridge: Bridge
) -> list[Tracked]:
    token = progress.set(Progress(MOST_STEPS - MOST_STEPS_IN_A_BLOCK if model().block else 0))
    try:
        return [bridge.tracked(each) for each in function(*arguments)]
    except (MemoryError, UnusableReference):
        raise
    except Exception as error:  # If the fault is the function's own, a plain run will show it.
        raise Opaque from error
    finally:
        progress.reset(token)


def _gradients(outputs: Sequence[Tracked], upstream: Sequence[Array | None]) -> dict[Node, Any]:
    gradients: dict[Node, Any] = {}

    def add(node: Node, gradient: Any) -> None:
        gradients[node] = gradients[node] + gradient if node in gradients else lift(gradient)

    for output, given in zip(outputs, upstream, strict=True):
        if given is not None and output.node.needs_gradient:
            add(
                output.node,
                Tracked(Buffer(Node(Bounded(given.reshape(output.shape)))), output.dtype),
            )
    reached, waiting = set(gradients), list(gradients)
    while waiting:
        fresh = {source for source, _ in waiting.pop().sources} - reached
        reached |= fresh
        waiting += fresh
    for node in sorted(reached, key=lambda each: -each.serial):
        for source, backward in node.sources:
            if backward is None:
                raise Opaque
            add(source, backward(gradients[node]))
    return gradients


def run_plainly(
    function: Callable[..., Sequence[Any]], dtypes: Sequence[Dtype], *arrays: Array
) -> list[Array]:
    return [np.asarray(each) for each in function(*(np.array(x, _plain(x)) for x in arrays))]


def run_as_given(
    function: Callable[..., Sequence[Any]], dtypes: Sequence[Dtype] | None, arrays: Sequence[Array]
) -> list[Array]:
    """The function's own arrays: in the kernel's dtypes, or without them in float64."""
    if dtypes is None:
        return run_plainly(function, (), *arrays)
    given = (np.array(round_to(x, dtype)) for x, dtype in zip(arrays, dtypes, strict=True))
    return [np.asarray(each) for each in function(*given)]


def with_spacing(array: Array) -> tuple[Array, float]:
    dtype = DTYPES[array.dtype.name]
    return array.astype(np.float64) if dtype.kind == "float" else array, 2 * dtype.unit


def _plain(array: Array) -> Any:
    return np.float64 if array.dtype == np.longdouble else array.dtype
