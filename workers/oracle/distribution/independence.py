"""Tests that draws depend neither on each other nor on those of another launch."""

import math

import numpy as np

from workers.model.dtypes import Array
from workers.oracle.distribution.fit import Scores

CORRELATION_FROM = 64
"""Fewer draws than this cannot be correlated beyond chance."""
MAX_SCORE_WIDTH = 1.0
"""A rounded draw whose score lies in a wider interval than this is left out of correlations."""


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
