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

            def __array_wrap__(self, *args: Any, **kwargs: Any) -> Any:
                counter.foresee(0)
                return super().__array_wrap__(*args, **kwargs)

        return array.view(Counted)
