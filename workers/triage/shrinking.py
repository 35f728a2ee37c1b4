"""Shrinks a failing case: plain axes first, then small sizes, then simple values."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from workers.model.case import DEFAULT_LAYOUT, DEFAULT_PROFILE, Case, Shape
from workers.model.dtypes import Array, round_to
from workers.model.expressions import parse
from workers.triage.quantised import cropped_fields, simplify_fields
from workers.triage.trials import Tensors, TrialRunner, admits, dtype_of, own_shapes, with_tensors

PLAIN = (0, 1, -1, 2, 0.5)
"""The values that elements are simplified to, the simplest first."""
MAX_PARTS = 32
"""A tensor is split into at most this many parts, each of which is tried with a plain value."""
MAX_ROUNDED = 12
"""Up to this many distinct values in a tensor are simplified one by one."""


def simplify_values(trials: TrialRunner) -> None:
    """Raises `OutOfTime`."""
    if trials.op.logical:
        simplify_fields(trials)
    names = [name for name in trials.tensors_of(trials.best) or () if trials.is_free(name)]
    editors = [_Editor(trials, name) for name in names]
    # The cheap step for every tensor first, since time may run out.
    unfilled = [editor for editor in editors if not editor.fill()]
    for editor in unfilled:
        editor.blank_parts()
    for editor in unfilled:
        editor.round_values()


class _Editor:
    """Simplifies the values of one input for as long as the case keeps failing."""

    def __init__(self, trials: TrialRunner, name: str) -> None:
        self._trials, self._name = trials, name
        self._dtype = dtype_of(trials.matrix, name)
        self._domain = trials.allowed_values(trials.best, name, self._flat())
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
        """Tries the change, and keeps it if the case still fails. Returns whether it is now in
        place.
        """
        stored = round_to(np.asarray(value), self._dtype)
        wide = stored.astype(np.float64)
        if (wide < self._domain.low).any() or (wide > self._domain.high).any():
            return False
        flat = self._flat().copy()
        flat[where] = stored
        tensors = self._trials.tensors_of(self._trials.best) or {}
        changed = with_tensors(self._trials.best, tensors | {self._name: flat})
        return changed == self._trials.best or self._trials.improve(changed)


def _split(start: int, end: int) -> tuple[tuple[int, int], tuple[int, int]]:
    middle = (start + end) // 2
    return (start, middle), (middle, end)


def _simpler(value: float, largest: float) -> Iterator[float]:
    """Candidates to replace a value, the simplest first."""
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


EVERY_SIZE_TO = 9
REMADE_DRAWS = 4
"""Indices and offsets are drawn this often for a shape, since few draws may have what it takes."""
TIED_TO_THEIR_DATA = ("distribution", "golden", "custom")
"""Failures of these checks are not shrunk: on a few elements they would fail for other reasons."""


def shrink(trials: TrialRunner) -> None:
    """Leaves the outcome in `trials.best`. Raises `OutOfTime`."""
    if trials.failure.check in TIED_TO_THEIR_DATA or trials.best.is_from_suite:
        return
    _plain_axes(trials)
    # With new data for each shape, which is cheap, and enough if the shape is the cause.
    _shrink_shape(trials)
    if (tensors := trials.tensors_of(trials.best)) is None:
        return
    if not trials.improve(with_tensors(trials.best, tensors)):
        return
    while True:
        before = trials.best
        _shrink_shape(trials)
        simplify_values(trials)
        _plain_axes(trials)
        if trials.best.shape == before.shape:
            return


def _plain_axes(trials: TrialRunner) -> None:
    """Tries the default layout, profile and attrs, where the suite allows them."""
    axes = trials.kernel.axes
    if DEFAULT_LAYOUT in (axes.layouts or (DEFAULT_LAYOUT,)):
        trials.improve(replace(trials.best, layout=DEFAULT_LAYOUT))
    if trials.best.values is not None:
        return
    if DEFAULT_PROFILE in (axes.inputs or (DEFAULT_PROFILE,)):
        trials.improve(replace(trials.best, inputs=DEFAULT_PROFILE))
    for name, default in trials.op.default_attrs.items():
        if name not in trials.best.shape.attrs and default in axes.attrs.get(name, (default,)):
            trials.improve(replace(trials.best, attrs=trials.best.attrs | {name: default}))


def _shrink_shape(trials: TrialRunner) -> None:
    while True:
        before = trials.best.shape
        any(map(trials.improve, _lower_ranks(trials)))
        sizes = trials.best.shape.sizes
        largest_first = sorted(range(len(sizes)), key=lambda position: -sizes[position])
        for position in largest_first:
            _shrink_size(trials, [position])
        sizes = trials.best.shape.sizes
        for size in {size for size in sizes if sizes.count(size) > 1}:  # As under `m == n`.
            _shrink_size(trials, [at for at, other in enumerate(sizes) if other == size])
        if trials.best.shape == before:
            return


def _lower_ranks(trials: TrialRunner) -> Iterator[Case]:
    """Shapes with the same elements in the same order, so the values carry over."""
    case, form = trials.best, trials.op.parsed.form
    dims = trials.op.geometry(case.shape, case.attrs).dims
    rank = len(case.shape.sizes)
    if case.shape.operands is not None:
        if case.values is None:
            yield replace(case, shape=Shape(case.shape.sizes))
    elif form == "elementwise" and rank > 1:
        yield replace(case, shape=Shape((dims["n"],)))
    elif form == "rows" and rank > 2:
        yield replace(case, shape=replace(case.shape, sizes=tuple(dims.values())[:2]))
    elif form == "axis" and "axis" not in trials.kernel.axes.attrs:
        before, along, after = list(dims.values())[:3]
        sizes = (before,) * (before != 1) + (along,) + (after,) * (after != 1)
        if len(sizes) < rank:
            axis = -1 if after == 1 else len(sizes) - 2
            yield replace(case, shape=Shape(sizes), attrs=case.attrs | {"axis": axis})


def _shrink_size(trials: TrialRunner, positions: Sequence[int]) -> None:
    def size() -> int:
        return trials.best.shape.sizes[positions[0]]

    def resize(new: int) -> bool:
        return any(map(trials.improve, _resized(trials, positions, new)))

    # One half holds the element that matters, wherever it is.
    while trials.best.values is not None and size() > 1 and resize((size() + 1) // 2):
        pass
    passing = 0
    for new in _likely_sizes(trials, size()):
        if resize(new):
            break
        passing = new
    while size() - passing > 1:  # A threshold between the last two.
        if not resize(middle := (passing + size()) // 2):
            passing = middle


def _likely_sizes(trials: TrialRunner, below: int) -> list[int]:
    """Faults begin next to powers of two, and `where` may allow only multiples of its numbers."""
    sizes = set(range(1, EVERY_SIZE_TO + 1))
    sizes |= {2**power + step for power in range(1, below.bit_length()) for step in (-1, 0, 1)}
    sizes |= {f.multiples[1] * times for f in trials.op.formats.values() for times in (1, 2, 3)}
    for text in trials.kernel.where:
        sizes |= {number * times for number in parse(text).integers for times in (1, 2, 3)}
    return sorted(size for size in sizes if 0 < size < below)


def _resized(trials: TrialRunner, positions: Sequence[int], size: int) -> Iterator[Case]:
    """The best case at a smaller size: with new data, or with the start or the end of its own."""
    case = trials.best
    smaller = replace(case, shape=_with_size(case.shape, positions, size), values=None)
    if case.values is None:
        yield smaller
        return
    if not trials.supports(smaller) or (tensors := trials.tensors_of(case)) is None:
        return
    shapes = own_shapes(trials.matrix, smaller)
    remade = [
        name
        for name, shape in shapes.items()
        if not trials.can_crop(name) or any(map(int.__gt__, shape, tensors[name].shape))
    ]
    for extra in range(REMADE_DRAWS if remade else 1):
        drawn = replace(smaller, draw=smaller.draw + extra)
        if (new := trials.tensors_of(drawn) if remade else {}) is None:
            return
        for from_end in (False, True):
            cropped: Tensors = {
                name: new[name] if name in remade else tensors[name][_window(shape, from_end)]
                for name, shape in shapes.items()
            }
            if trials.op.logical:
                cropped |= cropped_fields(trials, smaller, tensors, from_end)
            yield with_tensors(smaller, cropped)


def _window(shape: tuple[int, ...], from_end: bool) -> tuple[slice, ...]:
    return tuple(slice(-size, None) if from_end and size else slice(size) for size in shape)


def _with_size(shape: Shape, positions: Sequence[int], size: int) -> Shape:
    def changed(sizes: tuple[int, ...]) -> tuple[int, ...]:
        start = len(shape.sizes) - len(sizes)  # Broadcasting aligns the last axes.
        return tuple(
            min(old, size) if at in positions else old for at, old in enumerate(sizes, start)
        )

    operands = shape.operands and {name: changed(own) for name, own in shape.operands.items()}
    return replace(shape, sizes=changed(shape.sizes), operands=operands)
