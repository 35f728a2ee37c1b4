"""A window that slides over images or sequences, channels first, for convolution and pooling."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from workers.model.dtypes import Array

EDGE_SIZES = (0, 1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 65, 129)
FEW_SIZES = (0, 1, 2, 3, 8, 17, 33, 65)


@dataclass(frozen=True)
class Window:
    image: tuple[int, ...]
    taps: tuple[int, ...]
    stride: int
    padding: int
    dilation: int = 1

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple(
            (size + 2 * self.padding - self.dilation * (taps - 1) - 1) // self.stride + 1
            for size, taps in zip(self.image, self.taps, strict=True)
        )

    def unfold(self, x: Array, fill: float = 0) -> Array:
        """Gathers x[n,c,h,w] into [n,c,tap,row,column], as im2col does."""
        padded = self._padded(x, fill)
        self._inside(padded)[...] = x
        return np.stack([padded[part] for part in self._slices()], axis=2)

    def fold(self, columns: Array) -> Array:
        """The transpose of `unfold`: adds each tap back where it came from."""
        padded = self._padded(columns, 0)
        for tap, part in enumerate(self._slices()):
            padded[part] += columns[:, :, tap]
        return self._inside(padded)

    def _padded(self, like: Array, fill: float) -> Array:
        sizes = (size + 2 * self.padding for size in self.image)
        return np.full((*like.shape[:2], *sizes), fill, like.dtype)

    def _inside(self, padded: Array) -> Array:
        inside = (slice(self.padding, self.padding + size) for size in self.image)
        return padded[(slice(None), slice(None), *inside)]

    def _slices(self) -> Iterator[tuple[Any, ...]]:
        for taps in product(*map(range, self.taps)):
            starts = (tap * self.dilation for tap in taps)
            spans = zip(starts, self.positions, strict=True)
            yield (..., *(slice(at, at + count * self.stride, self.stride) for at, count in spans))


def positions_along(size: str, span: str) -> str:
    """An output size, as an expression for a signature."""
    return f"({size}+2*padding-{span})//stride+1"
