"""Where an elementwise op leaves a choice, equal inputs must still get the same answer."""

from collections.abc import Iterable

import numpy as np

from workers.checks.bounds import Expected
from workers.dtypes import Array

PLAINLY = 0.125
"""The share of the larger output by which two must differ."""


def inconsistent_pair(
    got: Array, expected: Expected, inputs: Iterable[Array], unjudged_too: bool
) -> tuple[int, int] | None:
    """Two flat indices with the same inputs and plainly different outputs. All arrays are flat."""
    loss = expected.loss
    is_open = loss.nan_allowed | (loss.unjudged if unjudged_too else False)
    if loss.between is not None:
        is_open = is_open | (loss.between[0] < loss.between[1])
    if not isinstance(is_open, np.ndarray) or expected.dtype.kind != "float":
        return None
    index = is_open.nonzero()[0]
    if index.size < 2:
        return None
    keys = np.stack([each[index].view(f"u{each.itemsize}").astype(np.uint64) for each in inputs])
    order = np.lexsort(keys)
    index, keys = index[order], keys[:, order]
    outputs = got[index].astype(np.float64)
    first, second = outputs[:-1], outputs[1:]
    magnitude = np.abs(outputs)
    noise = np.nan_to_num(
        expected.precision.slack(loss, magnitude, expected.dtype, index), posinf=0
    )
    margin = PLAINLY * np.nan_to_num(magnitude, posinf=0) + 2 * noise + expected.dtype.tiny
    apart = np.abs(first - second) > np.maximum(margin[:-1], margin[1:])
    apart |= np.isnan(first) != np.isnan(second)
    pairs = (apart & (keys[:, :-1] == keys[:, 1:]).all(axis=0)).nonzero()[0]
    return (int(index[pairs[0]]), int(index[pairs[0] + 1])) if pairs.size else None
