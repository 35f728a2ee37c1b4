"""Row-wise exponentials and their errors, for softmax, logsumexp, cross entropy and attention."""

import numpy as np

from workers.model.dtypes import Array
from workers.ops.bounds.inexact import LIBRARY_CALL, STEP, Inexact

ARGUMENT = 4.0
"""Units of u·|x − max| in an exp: the subtraction, log2e and the product with it each round."""
NEGLIGIBLE = -1e4
"""exp of this is 0 in every dtype. Clamping x − max to it keeps 0·inf out of the errors."""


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
    """log Σ exp(x) with the axis kept. It is −inf for a row that is empty or wholly −inf."""
    top = _top(x, axis)
    shift = np.where(np.isfinite(top), top, 0)
    total: Array = shift + np.log(np.exp(x - shift).sum(axis, keepdims=True))
    return total


class Exponentials:
    """Errors of a kernel that subtracts the row's maximum, up front or online, from an exact x.

    An absolute error in an exponent is a relative error in the result, hence the |x − max| terms.
    Errors are NaN, and so unjudged, in a row that has NaN, +inf, or only −inf.
    """

    def __init__(self, x: Inexact, axis: int = -1) -> None:
        self.x, self.top = x, _top(x.value, axis)
        self.gaps = np.maximum(x.value - self.top, NEGLIGIBLE)
        self.terms = np.exp(self.gaps)
        self.total = self.terms.sum(axis, keepdims=True)
        # The total inherits each term's argument error, weighted by that term's probability.
        spread = -(self.terms * self.gaps).sum(axis, keepdims=True) / self.total
        # A row of zeros sums exact ones, so its bound stays tight enough to show a dropped term.
        count = np.where((spread == 0) & (self.top == 0), 0, x.value.shape[axis])
        self.total_units = STEP * count + ARGUMENT * spread + LIBRARY_CALL
        """The total's relative error, in units of u."""
        self.stored_log_error = 0.0
        """The error of log(total) if each gap and term, the total and the log are stored once."""
        if x.formats.storage is not x.formats.compute:
            self.stored_log_error = x.formats.storage.unit * (2 + spread + np.log(self.total))

    def probabilities(self) -> Inexact:
        value = self.terms / self.total
        units = (self.total_units + LIBRARY_CALL + 2 * STEP) - ARGUMENT * self.gaps
        return self.x.result(value, self.x.formats.compute.tiny, value, units)

    def logsumexp(self) -> Inexact:
        log, unit = np.log(self.total), self.x.formats.compute.unit
        inherited = unit * (self.total_units + LIBRARY_CALL * log) + STEP * unit * np.abs(self.top)
        return Inexact(self.top + log, inherited + self.stored_log_error, self.x.formats)

    def log_probabilities(self) -> Inexact:
        """x − logsumexp(x), which cancels. It is exactly −inf where x is."""
        logs = self.x - self.logsumexp()
        masked = (self.x.value == -np.inf) & np.isfinite(self.top)
        if not masked.any():
            return logs
        return Inexact(logs.value, np.where(masked, 0, logs.error), logs.formats)

    def recomputed(self, stored: bool = False, saved_total: bool = False) -> Inexact:
        """The probabilities in a backward pass, which may take them as exp(x − logsumexp).

        The forward pass may have saved that difference (`stored`), or the logsumexp itself
        (`saved_total`), in the storage type.
        """
        direct, formats = self.probabilities(), self.x.formats
        log = np.log(self.total)
        slack = 2 * STEP * formats.compute.unit * (np.abs(self.top) + log)
        if stored and formats.storage is not formats.compute:
            slack = slack + formats.storage.unit * (log - self.gaps) + self.stored_log_error
        if saved_total:
            slack = slack + formats.exact(self.top + log).stored().error
        return Inexact(direct.value, direct.error + growth(direct.value, slack), formats)


def growth(probabilities: Array, slack: Array) -> Array:
    """Bounds how far probabilities move when their logarithms are off by `slack`. At most 1."""
    grown: Array = np.minimum(probabilities * np.expm1(np.minimum(slack, 700)), 1)
    return np.where(slack > 30, 1.0, grown) if not slack.max(initial=0) <= 30 else grown
