"""Makes a failing case's values simple, so that those which are left are those that matter."""

import math
from collections.abc import Iterator

import numpy as np

from workers.diagnosis.tensors import (
    admits,
    allowed_values,
    dtype_of,
    is_free,
    tensors_of,
    with_tensors,
)
from workers.diagnosis.trials import TrialRunner
from workers.dtypes import Array, round_to

PLAIN = (0, 1, -1, 2, 0.5)
"""From the simplest on."""
MAX_PARTS = 32
"""A tensor is blanked in parts, down to this many."""
MAX_ROUNDED = 12
"""Distinct values of one tensor that are rounded one by one."""


def simplify_values(trials: TrialRunner) -> None:
    """Raises `OutOfTime`."""
    names = [name for name in tensors_of(trials, trials.best) or () if is_free(trials, name)]
    editors = [_Editor(trials, name) for name in names]
    # The cheap step for every tensor first, since time may run out.
    stubborn = [editor for editor in editors if not editor.fill()]
    for editor in stubborn:
        editor.blank_parts()
    for editor in stubborn:
        editor.round_values()


class _Editor:
    def __init__(self, trials: TrialRunner, name: str) -> None:
        self._trials, self._name = trials, name
        self._dtype = dtype_of(trials.matrix, name)
        self._domain = allowed_values(trials, trials.best, name, self._flat())
        self._plain = [value for value in PLAIN if admits(self._domain, value)]

    def fill(self) -> bool:
        """Whether one plain value does for all elements."""
        return any(self._set(slice(None), value) for value in self._plain)

    def blank_parts(self) -> None:
        """Halves that still matter are split again, so a few elements among many are found."""
        parts = [(0, self._flat().size)]
        while self._plain and 0 < len(parts) <= MAX_PARTS // 2:
            halves = [
                half for start, end in parts if end - start > 1 for half in _split(start, end)
            ]
            parts = [half for half in halves if not self._set(slice(*half), self._plain[0])]

    def round_values(self) -> None:
        """Equal elements change together, which keeps ties."""
        bits = self._dtype.bits
        if (distinct := np.unique(self._flat().view(bits))).size > MAX_ROUNDED:
            for digits in (0, 1, 2) if self._dtype.kind == "float" else ():
                if self._round_all(digits):
                    break
            return
        for pattern in distinct:
            equal = self._flat().view(bits) == pattern
            if equal.any():
                value = self._flat()[equal][0]
                exact = float(value) if self._dtype.kind == "float" else int(value)
                any(
                    self._set(equal, each)
                    for each in _simpler(exact, self._dtype.largest or math.inf)
                    if admits(self._domain, each)
                )

    def _round_all(self, digits: int) -> bool:
        with np.errstate(all="ignore"):
            rounded = np.round(self._flat().astype(np.float64), digits) + 0.0
        rounded = np.where(np.isfinite(rounded), rounded, self._flat().astype(np.float64))
        return self._set(slice(None), rounded)

    def _flat(self) -> Array:
        values = self._trials.best.values
        assert values is not None
        return np.frombuffer(values[self._name], self._dtype.numpy)

    def _set(self, where: slice | Array, value: float | Array) -> bool:
        """Whether the case fails with that change, or has it already."""
        stored = round_to(np.asarray(value), self._dtype)
        wide = stored.astype(np.float64)
        if (wide < self._domain.low).any() or (wide > self._domain.high).any():
            return False
        flat = self._flat().copy()
        flat[where] = stored
        tensors = tensors_of(self._trials, self._trials.best) or {}
        changed = with_tensors(self._trials.best, tensors | {self._name: flat})
        return changed == self._trials.best or self._trials.improve(changed)


def _split(start: int, end: int) -> tuple[tuple[int, int], tuple[int, int]]:
    middle = (start + end) // 2
    return (start, middle), (middle, end)


def _simpler(value: float, largest: float) -> Iterator[float]:
    """Ever less simple values, up to the one given."""
    yield from PLAIN
    if math.isnan(value) or value == 0:
        return
    sign, size = (1 if value > 0 else -1), min(abs(value), largest)
    yield from (sign * whole for whole in range(2, 10) if whole <= size + 1)
    decade = math.floor(math.log10(size))
    powers = [*range(1, decade + 1)] if decade > 0 else [*range(-1, decade - 1, -1)]
    for power in powers if len(powers) <= 40 else powers[9::10]:
        yield sign * (10**power if isinstance(value, int) else float(f"1e{power}"))
    for digits in range(3):
        rounded = float(f"{value:.{digits}e}")
        if math.isfinite(rounded):
            yield int(rounded) if isinstance(value, int) else rounded
