"""What a gather or a scatter leaves unknown when its indices are in doubt."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workers.model.dtypes import Array
from workers.ops.graph.algebra.bounded import Bounded, jump
from workers.ops.graph.algebra.choices import in_doubt

MAY_BE_ABSENT = 0.25
"""The `worst` of an index that a mask in doubt selected: it is this one, or not there at all."""
MOST_TARGETS = 512
"""A scatter along a longer axis is not tried with every index, and is unknown throughout."""


def members(mask: Bounded) -> list[Bounded]:
    """The indices of all that a mask may select. Those in doubt are marked as perhaps absent."""
    doubt = in_doubt(mask)
    places = np.nonzero((mask.value != 0) | doubt)
    errors = jump(doubt[places] * MAY_BE_ABSENT) if doubt.any() else None
    return [Bounded(each, errors) for each in places]


def reachable(
    move: Callable[[list[Any]], Array],
    indices: Sequence[Bounded | None],
    sizes: Sequence[int],
    scatters: bool,
) -> Any:
    """Marks the results of `move` that change if the indices in doubt take other values."""
    doubtful = [i for i, x in enumerate(indices) if x is not None and (x.worst != 0).any()]
    if not doubtful:
        return False
    values = [x and x.value for x in indices]
    nominal = move(values)
    changed = np.zeros(nominal.shape, bool)
    for position in doubtful:
        index, size = indices[position], sizes[position]
        assert index is not None
        reach = np.where(np.isnan(index.worst), np.inf, index.worst)

        def changes(other: Array, position: int = position) -> Array:
            moved = move([*values[:position], other, *values[position + 1 :]])
            return np.asarray(moved != nominal)

        # What an index touches now changes with two of three others. Each of those changes once.
        others = sorted({0, size // 2, size - 1})
        count = sum(changes(np.where(reach > 0, other, index.value)) * 1 for other in others)
        changed |= count >= (2 if len(others) == 3 and scatters else 1)
        if size == 1:
            changed |= (reach < 1).any() & (reach > 0).any()
        if scatters and (reach >= 1).any():
            if size > MOST_TARGETS:
                return True
            for other in range(size):
                changed |= changes(np.where(abs(index.value - other) <= reach, other, index.value))
    return changed
