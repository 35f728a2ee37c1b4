"""Statistical tests of draws: their mean, variance and histogram, and their independence.

A sampler changes its algorithm with its parameter, so a fault shows in some range of that
parameter, and every range is tested. Each threshold comes from a tail bound that holds at any
sample size, and a rounded draw counts in the sampler's favour.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from workers.model.dtypes import Array
from workers.ops.op import RESOLUTION, Ranks

SCORE_LIMIT = 5.0
"""Ranks further out than this many standard deviations are below the resolution."""

MAX_GROUPS = 40
MIN_GROUP_SIZE = 16
HISTOGRAM_FROM = 32
"""Fewer draws than this cannot fill any bin beyond chance."""

_TAILS = (*(2.0**-power for power in (17, 15, 13, 11, 9, 7)), 0.02, 0.0416, 0.08, 0.15, 0.23, 0.36)
_EDGES = np.array([0, *_TAILS, 0.5, *(1 - tail for tail in reversed(_TAILS)), 1])
_BINS = _EDGES.size - 1

CORRELATION_FROM = 64
"""Fewer draws than this cannot be correlated beyond chance."""
MAX_SCORE_WIDTH = 1.0
"""A rounded draw whose score lies in a wider interval than this is left out of correlations."""


@dataclass
class Scores:
    """Draws mapped through their own distribution, so that right ones are standard normal."""

    low: Array
    high: Array
    """The same array as `low`, unless some draws were rounded."""

    @classmethod
    def of(cls, ranks: Ranks, rng: np.random.Generator) -> "Scores":
        # A random point within each step of a discrete distribution makes it exactly uniform.
        point = ranks.below + rng.random(ranks.below.size) * (ranks.upto - ranks.below)
        if not np.any(ranks.rounded) and not np.any(ranks.blur):
            scores = to_score(point)
            return cls(scores, scores)
        low, high = (np.where(ranks.rounded, end, point) for end in (ranks.below, ranks.upto))
        return cls(to_score(low - ranks.blur), to_score(high + ranks.blur))


def to_score(ranks: Array) -> Array:
    from scipy.special import ndtri  # Slow to import, and most runs do without it.

    scores: Array = np.clip(ndtri(np.clip(ranks, 0, 1)), -SCORE_LIMIT, SCORE_LIMIT)
    return scores


@dataclass(frozen=True)
class Misfit:
    cause: str
    words: str
    members: Array
    """A mask of the elements in the range that does not fit."""


class _Ranges:
    """Groups elements by their parameter. A range is any run of neighbouring groups."""

    def __init__(self, parameter: Array, false_alarm: float) -> None:
        limit = min(MAX_GROUPS, max(parameter.size // MIN_GROUP_SIZE, 1))
        # The top bits of a float tell eighths of an octave apart.
        keys = np.abs(parameter).astype(np.float32).view(np.uint32) >> 20
        used = np.bincount(keys) > 0
        numbers = np.cumsum(used) - 1
        self.count = min(int(used.sum()), limit)
        self.group: Array = (numbers * self.count // used.sum())[keys]
        self.first, self.last = np.triu_indices(self.count)
        self.sizes = self.totals(np.bincount(self.group))
        # The full range gets half of `false_alarm`, since it can detect the smallest bias.
        is_whole = self.last - self.first == self.count - 1
        self.log_threshold = -np.log(false_alarm / 2 / np.where(is_whole, 1, self.first.size))

    def totals(self, by_group: Array) -> Array:
        running = np.cumsum(by_group, axis=0)
        totals: Array = running[self.last] - running[self.first] + by_group[self.first]
        return totals

    def sums(self, values: Array) -> Array:
        return self.totals(np.bincount(self.group, values))

    def members(self, position: int) -> Array:
        inside: Array = (self.group >= self.first[position]) & (self.group <= self.last[position])
        return inside


def find_misfit(scores: Scores, parameter: Array, false_alarm: float) -> Misfit | None:
    ranges = _Ranges(parameter, false_alarm / 5)  # Two sides of two moments, and the histogram.
    return next(_moment_misfits(scores, ranges), None) or _histogram_misfit(scores, ranges)


def _moment_misfits(scores: Scores, ranges: _Ranges) -> Iterator[Misfit]:
    from scipy.special import ndtri_exp

    n, t = ranges.sizes, ranges.log_threshold
    for sign, ends, side in ((1, scores.low, "large"), (-1, scores.high, "small")):
        shift = sign * ranges.sums(ends) / n
        excess = shift * np.sqrt(n) / -ndtri_exp(-t)
        if excess[at := int(excess.argmax())] > 1:
            words = f"are too {side}, by {shift[at]:.2g} standard deviations on average"
            yield Misfit("mean", words, ranges.members(at))
    # The bounds of Laurent and Massart for a sum of squares.
    least = ranges.sums(np.maximum(np.maximum(scores.low, -scores.high), 0) ** 2) / n
    most = ranges.sums(np.maximum(scores.high, -scores.low) ** 2) / n
    reach = 2 * np.sqrt(t / n)
    for ratio, excess in ((least, (least - 1) / (reach + 2 * t / n)), (most, (1 - most) / reach)):
        if excess[at := int(excess.argmax())] > 1:
            words = f"have about {ratio[at]:.3g} times the variance that they should"
            yield Misfit("variance", words, ranges.members(at))


@dataclass(frozen=True)
class _Regions:
    """The sets of bins to test. Matrices have a row per pair of a draw's lowest and highest bin."""

    names: list[str]
    chances: Array
    surely: Array
    possibly: Array
    edges: Array


@cache
def _regions() -> _Regions:
    bins, middles = np.arange(_BINS), to_score((_EDGES[:-1] + _EDGES[1:]) / 2)
    sets = {
        # The signs of the third and fourth Hermite polynomials, which skewness and kurtosis move.
        "in the parts that a skew to the right fills": middles**3 - 3 * middles > 0,
        "at the peak or in the tails": middles**4 - 6 * middles**2 + 3 > 0,
    }
    for count, tail in enumerate((*_TAILS, 0.5), start=1):
        share = f"{100 * tail:.2g}%"
        sets[f"in the lowest {share} of the distribution"] = bins < count
        sets[f"in the highest {share} of the distribution"] = bins >= _BINS - count
        if tail < 0.5:
            sets[f"in the outer {share} of either tail"] = (bins < count) | (bins >= _BINS - count)
    for each in bins[1:-1]:
        sets[f"between the quantiles {_EDGES[each]:.6g} and {_EDGES[each + 1]:.6g}"] = bins == each
    inside = np.array(list(sets.values()), float).T
    low, high = np.divmod(np.arange(_BINS**2)[:, None], _BINS)
    spans = ((bins >= low) & (bins <= high)).astype(float)
    surely, possibly = spans @ (1 - inside) == 0, spans @ inside > 0
    chances = np.diff(_EDGES) @ inside
    return _Regions(list(sets), chances, surely * 1.0, possibly * 1.0, to_score(_EDGES[1:-1]))


def _histogram_misfit(scores: Scores, ranges: _Ranges) -> Misfit | None:
    if scores.low.size < HISTOGRAM_FROM:
        return None
    regions = _regions()
    low = np.searchsorted(regions.edges, scores.low)
    high = low if scores.high is scores.low else np.searchsorted(regions.edges, scores.high)
    cells = (ranges.group * _BINS + low) * _BINS + high
    counts = np.bincount(cells, minlength=ranges.count * _BINS**2).reshape(ranges.count, -1)
    n = ranges.sizes[:, None]
    used = counts.any(axis=0)
    least, most = (
        ranges.totals(counts[:, used] @ each[used]) / n
        for each in (regions.surely, regions.possibly)
    )
    allowed = np.clip(regions.chances + np.array([[-RESOLUTION], [RESOLUTION]]), 0, 1)
    # The observed and the required share are both intervals: compare their nearest points.
    seen = np.clip(regions.chances, least, most)
    required = np.clip(seen, *allowed)
    limits = ranges.log_threshold[:, None] + math.log(2 * len(regions.names))
    excess = n * _divergence(seen, required) / limits
    at, region = divmod(int(excess.argmax()), len(regions.names))
    if excess[at, region] <= 1:
        return None
    words = (
        f"have the wrong shape: {seen[at, region] * n[at, 0]:,.0f} lie {regions.names[region]}, "
        f"where {regions.chances[region] * n[at, 0]:,.1f} are expected"
    )
    return Misfit("shape", words, ranges.members(at))


def _divergence(seen: Array, required: Array) -> Array:
    """By Chernoff's bound, a share that far off has a chance below exp(−n·divergence)."""
    from scipy.special import rel_entr

    divergence: Array = rel_entr(seen, required) + rel_entr(1 - seen, 1 - required)
    return divergence


def correlated_lag(scores: Scores, false_alarm: float) -> tuple[int, float] | None:
    """Finds a lag at which draws are correlated, and how strongly. One FFT tries every lag."""
    from scipy import fft

    n = scores.low.size
    if n < CORRELATION_FROM:
        return None
    centred = scores.low
    if scores.high is not scores.low:
        centred = np.where(
            scores.high - scores.low < MAX_SCORE_WIDTH, (scores.low + scores.high) / 2, 0
        )
    centred = (centred - centred.mean()).astype(np.float32)
    # The transform wraps around, so each lag is tested together with its complement.
    length = fft.next_fast_len(n, real=True)
    spectrum = fft.rfft(centred, length)
    products = fft.irfft(spectrum.real**2 + spectrum.imag**2, length)[1 : length // 2 + 1]
    if length % 2 == 0:
        products[-1] /= 2
    # The bound of Laurent and Massart for a quadratic form in normal numbers.
    t = math.log(n / false_alarm)
    strengths = np.abs(products)
    if strengths.max() <= math.sqrt(2 * n * t) + 2 * t:
        return None
    # A period shows at all its multiples, and the shortest is the one to name.
    lag = int((strengths >= 0.9 * strengths.max()).argmax()) + 1
    lag = max((lag, length - lag), key=lambda each: abs(centred[each:] @ centred[:-each]))
    return lag, float(centred[lag:] @ centred[:-lag]) / float(centred[lag:] @ centred[lag:])


def too_alike(same: Array, chance: Array, false_alarm: float) -> Array | None:
    """Finds the elements in which two launches agree, if they agree more than chance explains.

    Either too many agree, or a long run does, such as a tail that ignores the seed.
    """
    index = same.nonzero()[0]
    if not index.size:
        return None
    t, expected = math.log(2 / false_alarm), float(chance.sum())
    starts = np.flatnonzero(np.diff(index, prepend=-2) > 1)
    log_odds = np.add.reduceat(-np.log(chance[index]), starts)
    if log_odds[longest := int(log_odds.argmax())] > t + math.log(same.size):
        ends = np.append(starts[1:], index.size)
        return index[starts[longest] : ends[longest]]
    bernstein = expected + math.sqrt(2 * expected * t) + 2 * t / 3
    return index if index.size > bernstein else None
