"""Rows of exponentials: the common part of softmax, logsumexp, cross entropy and attention."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workers.model.dtypes import Array
from workers.ops.inexact import LIBRARY, STEP, Inexact

ARGUMENT = 4.0
"""Units of u·|x − max| lost by the subtraction and by an exp that is exp2(x·log2e)."""
NEGLIGIBLE = -1e4
"""Below this, an exponential is 0 in every dtype."""


def _top(x: Array, axis: int) -> Array:
    top: Array = x.max(axis, keepdims=True, initial=-np.inf)
    return top


def softmax(x: Array, axis: int = -1) -> Array:
    terms: Array = np.exp(x - _top(x, axis))
    terms /= terms.sum(axis, keepdims=True)
    return terms


def log_softmax(x: Array, axis: int = -1) -> Array:
    shifted: Array = x - _top(x, axis)
    shifted -= np.log(np.exp(shifted).sum(axis, keepdims=True))
    return shifted


def logsumexp(x: Array, axis: int = -1) -> Array:
    """With the axis kept. Minus infinity for a row that is empty or wholly masked."""
    top = _top(x, axis)
    shift = np.where(np.isfinite(top), top, 0)
    total: Array = shift + np.log(np.exp(x - shift).sum(axis, keepdims=True))
    return total


@dataclass(frozen=True)
class Exponentials:
    """What a kernel that subtracts the maximum, at once or as it goes, may lose on exact rows.

    Errors are NaN in a row that has NaN, +inf, or only −inf.
    """

    x: Inexact
    axis: int = -1

    @cached_property
    def top(self) -> Array:
        return _top(self.x.value, self.axis)

    @cached_property
    def gaps(self) -> Array:
        gaps: Array = np.maximum(self.x.value - self.top, NEGLIGIBLE)
        return gaps

    @cached_property
    def terms(self) -> Array:
        terms: Array = np.exp(self.gaps)
        return terms

    @cached_property
    def total(self) -> Array:
        total: Array = self.terms.sum(self.axis, keepdims=True)
        return total

    @cached_property
    def spread(self) -> Array:
        """The mean distance below the maximum, weighted by the probabilities."""
        spread: Array = -(self.terms * self.gaps).sum(self.axis, keepdims=True) / self.total
        return spread

    @cached_property
    def stored_log_error(self) -> Array | float:
        """What log(total) loses if each gap, each term, the total and the log are stored once."""
        precision = self.x.precision
        if precision.storage is precision.compute:
            return 0.0
        error: Array = precision.storage.unit * (2 + self.spread + np.log(self.total))
        return error

    @cached_property
    def total_units(self) -> Array:
        """The total's relative error in u. A row of zeros adds exactly, so a lost term shows."""
        count = np.where((self.spread == 0) & (self.top == 0), 0, self.x.value.shape[self.axis])
        units: Array = STEP * count + ARGUMENT * self.spread + LIBRARY
        return units

    def probabilities(self) -> Inexact:
        value = self.terms / self.total
        units = (self.total_units + LIBRARY + 2 * STEP) - ARGUMENT * self.gaps
        return self.x.result(value, self.x.precision.compute.tiny, value, units)

    def logsumexp(self) -> Inexact:
        log, unit = np.log(self.total), self.x.precision.compute.unit
        inherited = unit * (self.total_units + LIBRARY * log) + STEP * unit * np.abs(self.top)
        return Inexact(self.top + log, inherited + self.stored_log_error, self.x.precision)

    def log_probabilities(self) -> Inexact:
        """x − logsumexp(x), which cancels. It is exactly −inf where x is."""
        logs = self.x - self.logsumexp()
        masked = (self.x.value == -np.inf) & np.isfinite(self.top)
        if not masked.any():
            return logs
        return Inexact(logs.value, np.where(masked, 0, logs.error), logs.precision)

    def recomputed(self, stored: bool = False, saved_total: bool = False) -> Inexact:
        """The probabilities in a backward pass, which may take them as exp(x − logsumexp).

        It may have saved, in the tensors' own type, that difference (`stored`) or the logsumexp
        itself (`saved_total`).
        """
        direct, precision = self.probabilities(), self.x.precision
        log = np.log(self.total)
        slack = 2 * STEP * precision.compute.unit * (np.abs(self.top) + log)
        if stored and precision.storage is not precision.compute:
            slack = slack + precision.storage.unit * (log - self.gaps) + self.stored_log_error
        if saved_total:
            slack = slack + precision.exact(self.top + log).stored().error
        return Inexact(direct.value, direct.error + growth(direct.value, slack), precision)


def growth(probabilities: Array, slack: Array) -> Array:
    """How far probabilities move when their logarithms are off by `slack`."""
    grown: Array = np.minimum(probabilities * np.expm1(np.minimum(slack, 700)), 1)
    return np.where(slack > 30, 1.0, grown) if not slack.max(initial=0) <= 30 else grown
