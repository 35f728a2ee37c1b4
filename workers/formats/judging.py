"""Decides whether a quantiser's output is right. docs/quantisation.md states the rules.

Scales are held to their rules, and codes to the scales that the kernel stored, so that one rounding
of a scale is not counted against every code. Callers must silence NumPy's warnings.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from .declaration import SUM, Field
from .elements import Array, Ties, element
from .formulas import Range, evaluate, intervals
from .packing import field_grid
from .tensor import Quantised, by_rule, over_groups, quantise, rounded, spread, statistics

ROUNDINGS = 8
"""Of a code before it is rounded: a reciprocal of a computed scale, a product and a sum."""
PRECISE_BITS = 16
"""A kernel may find codes with a scale that it has not yet rounded to a float this wide."""
SEARCH_MARGIN = 2.0
"""A scale that is twice too large makes the squared error four times larger."""
WIDE_SHARE = 0.25
"""A group says nothing if the op may be off by this share of its largest value."""


@dataclass(frozen=True)
class Conventions:
    """What the kernel declares about its arithmetic."""

    unit: float = 2.0**-24
    tiny: float = 2.0**-126
    largest: float = 2.0**127
    ties: Ties | None = None
    rounding: Literal["nearest", "toward_zero", "any"] = "nearest"
    min_scale: float = 0.0


@dataclass
class WrongField:
    """The wrong numbers of one field. The arrays have an entry for each."""

    field: Field
    cause: Literal["scale", "code", "sum", "loss"]
    elements: Array
    """The flat position of each element, or of the first of each group."""
    got: Array
    expected: Array
    unrounded: Array
    """What `expected` is rounded from. For `loss`, all three are RMS errors, and this the limit."""


class Judge:
    """Holds `got` to real values, each of which a right kernel may have missed by its slack.

    A slack of infinity leaves the element open, and with it all that share a computed scale.
    """

    def __init__(self, got: Quantised, values: Array, slack: Array, conventions: Conventions):
        self.got, self.format, self.conventions = got, got.format, conventions
        values = values.astype(np.float64).reshape(got.grid)
        slack = np.broadcast_to(slack, got.shape).astype(np.float64).reshape(got.grid)
        self.open: Array = ~(np.isfinite(values) & np.isfinite(slack))
        """The elements that are not judged."""
        self.values, self._slack = np.where(self.open, 0, values), np.where(self.open, 0, slack)
        computed = [each for each in self.format.in_rule_order if not each.given]
        self._scales = [each for each in computed if SUM not in each.uses]
        self._sums = [each for each in computed if SUM in each.uses]
        self._ideal: dict[str, Array] = {}
        self._unrounded: dict[str, Range] = {}
        """For a precise float field, the range of what the kernel may have had before rounding."""
        given = {f.name: got.fields[f.name] for f in self.format.fields if f.given}
        self._plain = quantise(self.format, self.values, given) if self.format.searched else None
        for field in self._scales:
            self._leave_open(field, self._plain or got)

    def wrong_field(self) -> WrongField | None:
        if not self.values.size:
            return None
        for field in self._scales:
            if wrong := self._wrong_scale(field):
                return wrong
        wrong = self._wrong_codes() or next(filter(None, map(self._wrong_sums, self._sums)), None)
        return wrong or (self._excess_loss(self._plain) if self._plain else None)

    def by_element(self, groups: Array, field: Field) -> Array:
        return np.broadcast_to(
            spread(groups, field, self.format.codes, self.got.grid), self.got.grid
        )

    def _leave_open(self, field: Field, fields: Quantised) -> None:
        """Opens the groups that the field's type, or the kernel's arithmetic, cannot hold."""
        amax, limits = over_groups(np.maximum, np.abs(self.values), field), self.conventions
        ideal = self._ideal[field.name] = by_rule(field, self.values, fields)
        is_open = over_groups(np.logical_or, self.open, field) | (amax > limits.largest / 2)
        slack = over_groups(np.maximum, self._slack, field)
        is_open |= (slack > WIDE_SHARE * amax) & (slack > 2**24 * limits.tiny)
        if field.is_float:
            size, top = np.abs(ideal), min(element(field.dtype).highest, limits.largest)
            is_open |= size > top / (2 if self.format.searched else 1)
            is_open |= (size > 0) & (size < 2 * limits.tiny) & (field.name in self.format.factors)
        self.open = self.open | self.by_element(is_open, field)

    def _wrong_scale(self, field: Field) -> WrongField | None:
        got, ideal = self.got.fields[field.name], self._ideal[field.name]
        is_factor = field.name in self.format.factors
        # Any scale suits a group without a range, and kernels store 0, 1 or an epsilon.
        is_free = ((ideal == 0) & is_factor) | self.format.searched
        is_right, used = np.array(is_free), [got, got]
        for (low, high), is_possible in self._ranges(field):
            if is_factor and field.is_float:
                high = np.maximum(high, self.conventions.min_scale or -np.inf)
            fits = is_possible & _rounds_to(got, low, high, field)
            is_right |= fits
            ends = zip((low, high), used, strict=True)
            used = [np.where(fits & ~is_free, end, before) for end, before in ends]
        if field.is_float and field.bits >= PRECISE_BITS:
            kind = element(field.dtype)
            below = kind.neighbours(np.nextafter(got, -np.inf))[0]
            above = kind.neighbours(np.nextafter(got, np.inf))[1]
            low, high = (np.where(got == ideal, got, end.clip(below, above)) for end in used)
            self._unrounded[field.name] = low, high
        is_wrong = ~(is_right & np.isfinite(got))
        return self._wrong_groups(field, "scale", is_wrong, got, rounded(ideal, field), ideal)

    def _ranges(self, field: Field) -> list[tuple[Range, Array | bool]]:
        """What the rule may give, and where. A peak may have either sign if both come close."""
        least, most = (statistics(self.values + sign * self._slack, field) for sign in (-1, 1))
        lo, hi = (least["lo"], most["lo"]), (least["hi"], most["hi"])
        amax = np.maximum(hi[0], -lo[1]).clip(0), np.maximum(hi[1], -lo[0])
        names: dict[str, Range] = {"lo": lo, "hi": hi, "amax": amax} | self._others(field)
        peaks: list[tuple[Range, Array | bool]] = [(hi, True)]
        if "peak" in field.uses:
            peaks = [(hi, hi[1] >= -lo[1]), (lo, -lo[0] >= hi[0])]
        operations = intervals(self.conventions.unit)
        return [
            (evaluate(field.rule or "1", names | {"peak": peak}, operations), is_possible)
            for peak, is_possible in peaks
        ]

    def _others(self, field: Field) -> dict[str, Range]:
        """The fields that a rule uses, whether as they are stored or before their rounding."""
        stored = self.got.seen_by(field)
        low, high = (self._before_rounding(end).seen_by(field) for end in (0, 1))
        return {n: (np.minimum(v, low[n]), np.maximum(v, high[n])) for n, v in stored.items()}

    def _before_rounding(self, end: int) -> Quantised:
        ends = {name: both[end] for name, both in self._unrounded.items()}
        return Quantised(self.format, self.got.shape, self.got.fields | ends)

    def _wrong_groups(
        self, field: Field, cause: Literal["scale", "sum", "loss"], is_wrong: Array, *numbers: Array
    ) -> WrongField | None:
        is_wrong = is_wrong & ~over_groups(np.logical_or, self.open, field)
        if not is_wrong.any():
            return None
        positions = np.arange(self.values.size).reshape(self.got.grid)
        firsts = over_groups(np.minimum, positions, field)[is_wrong]
        return WrongField(field, cause, firsts, *(each[is_wrong] for each in numbers))

    def _wrong_codes(self) -> WrongField | None:
        kind, codes = element(self.format.codes.dtype), self.got.codes
        step, offset = self._line()
        ties = self.conventions.ties or self.format.ties
        exact = (self.values - offset) / step
        expected = kind.nearest(exact, ties)
        if ties in ("away", "toward_zero"):  # The zero in question is that of the values.
            is_up = (self.values * step > 0) == (ties == "away")
            expected = np.where(is_up, kind.nearest(exact, "up"), kind.nearest(exact, "down"))
        is_suspect = (codes != expected) | (self.conventions.rounding == "toward_zero")
        at = np.nonzero(is_suspect & ~self.open)
        if not at[0].size:
            return None
        got = codes[at]
        low, high = self._code_range(at, step, offset)
        is_right = (low <= got) & (got <= high)
        if ties != "any" and self.conventions.rounding == "nearest":
            is_right &= ~self._is_exact_tie(at, exact[at], step[at], offset[at], ties)
        is_right |= self._fits_unrounded_scales(at, got, step, offset)
        is_right |= np.isfinite(got) & (step[at] == 0)
        is_right |= (self.got.line()[0][at] == 0) & (kind.encode(got) == 0)  # As from `memset`.
        if is_right.all():
            return None
        at = tuple(axis[~is_right] for axis in at)
        where = np.ravel_multi_index(at, self.got.grid)
        return WrongField(self.format.codes, "code", where, codes[at], expected[at], exact[at])

    def _line(self) -> tuple[Array, Array]:
        """Under a scale of 0 any code gives the same value. But a group of zeros must get the code
        of 0, or the kernel has divided 0 by 0, and only this processor's conversion hides it.
        """
        scales = {}
        for field in self._scales:
            if field.name in self.format.factors and not self.format.searched:
                is_zero = over_groups(np.maximum, np.abs(self.values), field) == 0
                stored = self.got.fields[field.name]
                scales[field.name] = stored + (is_zero & (stored == 0))
        return Quantised(self.format, self.got.shape, self.got.fields | scales).line()

    def _reach(self, at: tuple[Array, ...], step: Array, offset: Array) -> Range:
        """The range of each code before it is rounded."""
        value, step, offset = self.values[at], step[at], offset[at]
        error = ROUNDINGS * self.conventions.unit * (np.abs(value) + np.abs(offset))
        error = (error + self._slack[at]) / np.abs(step)
        if not element(self.format.codes.dtype).is_float:
            error = error + self.conventions.unit  # From adding a half before truncating.
        exact = (value - offset) / step
        return exact - error, exact + error

    def _code_range(self, at: tuple[Array, ...], step: Array, offset: Array) -> Range:
        (low, high), kind = self._reach(at, step, offset), element(self.format.codes.dtype)
        if self.conventions.rounding == "nearest":
            return kind.nearest(low, "down"), kind.nearest(high, "up")
        lows, highs = kind.neighbours(low), kind.neighbours(high)
        if self.conventions.rounding == "any":
            return lows[0], highs[1]
        zero = -offset[at] / step[at]
        return np.where(low < zero, lows[1], lows[0]), np.where(high < zero, highs[1], highs[0])

    def _is_exact_tie(
        self, at: tuple[Array, ...], exact: Array, step: Array, offset: Array, ties: Ties
    ) -> Array:
        """Only under a power of two does every formula meet the tie. And an odd zero point makes
        another code even, depending on whether it is added before or after rounding.
        """
        below, above = element(self.format.codes.dtype).neighbours(exact)
        is_tie = (below < above) & (exact == (below + above) / 2) & (self._slack[at] == 0)
        is_tie &= (np.abs(np.frexp(step)[0]) == 0.5) & (offset / step % (1 + (ties == "even")) == 0)
        found: Array = is_tie & (self.conventions.unit <= 2.0**-24)
        return found

    def _fits_unrounded_scales(
        self, at: tuple[Array, ...], got: Array, step: Array, offset: Array
    ) -> Array | bool:
        if not self._unrounded:
            return False
        lines = [self._before_rounding(end).line() for end in (0, 1)]
        ranges = [self._code_range(at, *line) for line in lines]
        low, high = np.minimum(ranges[0][0], ranges[1][0]), np.maximum(ranges[0][1], ranges[1][1])
        stored = self.got.line()
        differs = [line[n][at] != stored[n][at] for line in lines for n in (0, 1)]
        found: Array = np.any(differs, axis=0) & (low <= got) & (got <= high)
        return found

    def _wrong_sums(self, field: Field) -> WrongField | None:
        got, total = self.got.fields[field.name], over_groups(np.add, self.got.codes, field)
        names = self._others(field) | {SUM: (total, total)}
        low, high = evaluate(field.rule or SUM, names, intervals(self.conventions.unit))
        ideal = evaluate(field.rule or SUM, self.got.seen_by(field) | {SUM: total})
        is_wrong = ~_rounds_to(got, low, high, field)
        return self._wrong_groups(field, "sum", is_wrong, got, rounded(ideal, field), ideal)

    def _excess_loss(self, plain: Quantised) -> WrongField | None:
        """Holds the squared error of each largest group to that of the plain quantiser.

        The plain one may be lucky, so it counts as no less than uniform errors of its step. And
        the kernel's scales are rounded too, each of which moves all the values that it scales.
        """
        if not self._scales:
            return None
        grid = self.got.grid
        widest = min(self._scales, key=lambda field: np.prod(field_grid(field, grid)))

        def mean_square(errors: Array) -> Array:
            total = over_groups(np.add, np.square(errors).reshape(grid), widest)
            mean: Array = total / over_groups(np.add, np.ones(grid), widest)
            return mean

        moved = 2 * self._slack.reshape(plain.shape)
        for field in self._scales:
            stored, kind = plain.fields[field.name], element(field.dtype)
            above = kind.neighbours(np.nextafter(stored, np.inf))[1]
            other = np.where(above > stored, above, kind.neighbours(stored - 0.5)[0])
            nudged = Quantised(self.format, plain.shape, plain.fields | {field.name: other})
            moved = moved + np.abs(nudged.values - plain.values)
        values = self.values.reshape(plain.shape)
        got, usual = (mean_square(each.values - values) for each in (self.got, plain))
        limit = SEARCH_MARGIN * np.maximum(usual, mean_square(plain.line()[0]) / 12)
        limit += mean_square(np.fmax(moved / 2, self._moved_by_late_rounding(plain)))
        return self._wrong_groups(widest, "loss", ~(got <= limit), *np.sqrt([got, usual, limit]))

    def _moved_by_late_rounding(self, plain: Quantised) -> Array:
        """How far each value moves if the float scales are rounded after all else is chosen.

        ggml's search works so. It loses more than the plain rules where a scale is subnormal in its
        type, since they fit the smaller groups' scales to the rounded one.
        """
        ideal = {f.name: self._ideal[f.name] for f in self._scales if f.is_float}
        given = {f.name: plain.fields[f.name] for f in self.format.fields if f.given}
        exact = quantise(self.format, self.values.reshape(plain.shape), given | ideal)
        moved = np.zeros(plain.shape)
        for field in self._scales:
            if field.name in ideal and field.bits >= PRECISE_BITS:
                size = np.abs(ideal[field.name])
                below, above = element(field.dtype).neighbours(np.nextafter(size, np.inf))
                other = ideal[field.name] + np.minimum((above - below) / 2, size)
                nudged = Quantised(self.format, plain.shape, exact.fields | {field.name: other})
                moved = moved + np.abs(nudged.values - exact.values)
        return moved


def _rounds_to(got: Array, low: Array, high: Array, field: Field) -> Array:
    """Whether some number between `low` and `high` is stored as `got`."""
    kind = element(field.dtype)
    low, high = (np.broadcast_to(end, got.shape) for end in (low, high))
    low, high = np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)
    if field.rounding == "nearest":
        least, most = kind.nearest(low, "down"), kind.nearest(high, "up")
    else:
        least, most = rounded(low, field), rounded(high, field)
    fits: Array = (least <= got) & (got <= most)
    return fits
