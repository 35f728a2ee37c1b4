"""Counts what one call of a reference costs. Counted work plans alike on every machine."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workers.model.dtypes import Array

PER_CALL = 3000
"""What an op costs whatever its size, in elements, when its error bounds are carried along."""
PRODUCTS_PER_ELEMENT = 32


class TooMuchWork(BaseException):
    """Ends a call that has passed its limit. The user's `except Exception` must not catch it."""


@dataclass
class WorkCounter:
    limit: float = np.inf
    work: int = 0
    peak: int = 0
    """The elements of the largest tensor."""
    products: int = 0
    ops: set[str] = field(default_factory=set)
    cuts: dict[int, set[int]] = field(default_factory=dict)
    """For each size of an axis that was sliced, the positions inside it where that happened."""
    group: float = np.inf
    """The elements of the smallest group that was normalised."""
    starts_outside: bool = False
    """Whether a slice began past the end of its axis, which Python lets pass."""
    filters: dict[int, set[int]] = field(default_factory=dict)
    """For each padding of a convolution, the sizes of the filters that had it."""

    @property
    def halved(self) -> int:
        """How many sizes were cut in the middle and nowhere else."""
        return sum(cuts == {size / 2} for size, cuts in self.cuts.items())

    def cut(self, size: int, piece: slice) -> None:
        self.starts_outside |= bool((piece.start or 0) > size > 0)
        self.cuts.setdefault(size, set()).update({*piece.indices(size)[:2]} - {0, size})

    def foresee(self, elements: int) -> None:
        if self.work + elements > self.limit:
            raise TooMuchWork

    def add(self, op: str, elements: int, products: int = 0) -> None:
        self.ops.add(op)
        self.peak, self.products = max(self.peak, elements), self.products + products
        self.work += PER_CALL + elements + products // PRODUCTS_PER_ELEMENT
        self.foresee(0)

    def watching(self, array: Array) -> Array:
        """A view of a NumPy array that counts each array computed from it."""
        counter = self

        class Counted(np.ndarray[Any, Any]):
            def __array_finalize__(self, source: Any) -> None:
                counter.peak = max(counter.peak, self.size)
                counter.work += PER_CALL + self.size

            def __getitem__(self, index: Any) -> Any:
                found = super().__getitem__(index)
                parts = [p for p in (index if type(index) is tuple else [index]) if p is not None]
                dots = next((at for at, part in enumerate(parts) if part is ...), len(parts))
                for at, part in enumerate(parts):
                    if type(part) is slice:
                        counter.cut(self.shape[at if at < dots else at - len(parts)], part)
                return found

            def __array_wrap__(self, *args: Any, **kwargs: Any) -> Any:
                counter.foresee(0)
                return super().__array_wrap__(*args, **kwargs)

        return array.view(Counted)
