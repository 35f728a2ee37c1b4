"""Finds which of an example's sizes are free and which are tied, by trying others on the reference.

Sizes that the reference accepts doubled only together are one dim. Equal sizes are split where it
allows, since a square example hides a swapped index.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import combinations, islice
from typing import NamedTuple

MAX_SUBSETS = 200
"""Tried for each group of equal sizes, smallest first."""
MAX_TIED_GROUPS = 3
MAX_OFFSET = 2
"""Sizes this close may be tied by their difference, as t rewards are to t + 1 values."""

Accepts = Callable[[Mapping[str, int], Collection[str]], bool]
"""Whether the reference runs at these sizes, and reads the second halves of the named ones."""


class Dim(NamedTuple):
    size: int
    """In the example."""
    members: dict[str, tuple[int, int]]
    """Each variable that follows it, with the factor and the offset that give its value."""


def find_dims(
    sizes: Mapping[str, int], followers: Collection[str], offsets: Collection[str], accepts: Accepts
) -> list[Dim]:
    """`followers` change only if others cannot without them. `offsets` are one more than a size."""
    shift = {name: int(name in offsets) for name in sizes}
    plain = {name: size - shift[name] for name, size in sizes.items()}

    def scales(names: Collection[str], factor: float = 2, larger: Collection[str] = ()) -> bool:
        changed = {name: int(plain[name] * factor) + shift[name] for name in names}
        return accepts({**sizes, **changed}, larger or names)

    def moves_together(names: Collection[str]) -> bool:
        least, most = min(map(plain.__getitem__, names)), max(map(plain.__getitem__, names))
        is_close = most - least <= MAX_OFFSET and not any(name in followers for name in names)
        if is_close and accepts({**sizes, **{n: sizes[n] + least for n in names}}, names):
            for name in names:
                plain[name], shift[name] = least, sizes[name] - least
            return True
        return scales(names)

    equal: dict[int, list[str]] = defaultdict(list)
    for name, size in plain.items():
        if name not in followers:
            equal[size].append(name)
    found, stuck = [], []
    for names in equal.values():
        free, rest = _split(names, scales)
        found += free
        stuck += [rest] if rest else []
    found += _tied(stuck, [[name] for name in followers], moves_together)
    dims = []
    for names in sorted(found, key=lambda names: min(map(list(sizes).index, names))):
        size = math.gcd(*map(plain.__getitem__, names))
        dims.append(Dim(size, {name: (plain[name] // size, shift[name]) for name in names}))
    return dims


def merge_alike(
    dims: Sequence[Dim], ranks: Mapping[str, int], outputs_with: Callable[[Dim], set[str]]
) -> list[Dim]:
    """Ties equal dims that lie at the same place in tensors of one rank, unless an output has both.

    The reference may allow keys of another length than the queries. An example in which they are
    equal is of self-attention all the same, and a kernel for that is right.
    """

    def places(dim: Dim) -> set[tuple[int | None, str]]:
        axes = (variable.partition(".") for variable in dim.members)
        return {(ranks.get(tensor), position) for tensor, _, position in axes}

    def tensors(dim: Dim) -> set[str]:
        return {variable.partition(".")[0] for variable in dim.members}

    def are_alike(first: Dim, second: Dim) -> bool:
        positions = {position for _, position in places(first) | places(second)}
        is_placed_alike = len(positions) == 1 and bool(places(first) & places(second))
        is_placed_alike |= places(first) == places(second) and not tensors(first) & tensors(second)
        is_equal = first.size == second.size and is_placed_alike
        return is_equal and not outputs_with(first) & outputs_with(second)

    merged: list[Dim] = []
    for dim in dims:
        if (twin := next((each for each in merged if are_alike(each, dim)), None)) is None:
            merged.append(Dim(dim.size, dict(dim.members)))
        else:
            twin.members.update(dim.members)
    return merged


def _split(names: list[str], scales: Callable[..., bool]) -> tuple[list[list[str]], list[str]]:
    """The dims among equal sizes, and the sizes that cannot change by themselves."""
    found, rest = [], list(names)
    for subset in _subsets(names):
        others = [name for name in rest if name not in subset]
        if not others or len(others) + len(subset) > len(rest) or not scales(subset):
            continue
        # A reference that ignores surplus rows accepts more of them, but not fewer.
        if scales(others) or scales(subset, 0.5, others):
            found.append(list(subset))
            rest = others
    return ([*found, rest], []) if scales(rest) else (found, rest)


def _subsets(names: Sequence[str]) -> Iterator[Sequence[str]]:
    smallest_first = (each for size in range(1, len(names)) for each in combinations(names, size))
    yield from islice(smallest_first, MAX_SUBSETS)
    for position in dict.fromkeys(name.partition(".")[2] for name in names):
        yield [name for name in names if name.partition(".")[2] == position]


def _tied(
    stuck: list[list[str]], followers: list[list[str]], scales: Callable[..., bool]
) -> Iterator[list[str]]:
    """Groups of unequal sizes that change together, as the halves of a gated projection do."""
    for count in (*range(2, MAX_TIED_GROUPS + 1), len(stuck) + len(followers)):
        for groups in islice(combinations([*stuck, *followers], count), MAX_SUBSETS):
            names = [name for group in groups for name in group]
            is_left = all(group in stuck or group in followers for group in groups)
            if count > 1 and is_left and groups[0] in stuck and scales(names):
                stuck = [group for group in stuck if group not in groups]
                followers = [group for group in followers if group not in groups]
                yield names
