"""Steps that let one reference cover the sequential, parallel and chunked forms of a recurrence."""

from typing import Any

import numpy as np

from workers.model.dtypes import Array
from workers.ops.bounds import finite_abs
from workers.ops.bounds.inexact import LIBRARY_CALL, STEP
from workers.ops.graph.algebra import sums
from workers.ops.graph.algebra.bounded import Bounded, Errors, exact, model, rounding
from workers.ops.graph.arrays.tracked import Tracked, lift, result

LONGEST_CHUNK = 256


def stored(x: Tracked) -> Tracked:
    """A value that a 16-bit kernel may keep in its storage type, as it may the value's gradient."""
    return result(x.x.rounded(model().storage), [lift(x)], [stored])


def _running_total(terms: Array, direction: int) -> Errors:
    """The rounding of a running total over a chunk, which runs along the first axis."""
    totals = np.cumsum(finite_abs(terms)[::direction], 0)
    totals[LONGEST_CHUNK:] = np.maximum(totals[LONGEST_CHUNK:] - totals[:-LONGEST_CHUNK], 0)
    errors = rounding(totals[::direction] * (STEP * model().compute.unit), 1.0)
    return errors._replace(drift=np.zeros(()))


def log_decay(x: Tracked) -> Tracked:
    """The logarithm of each step's decay, with time along the first axis.

    A sequential kernel takes the exp of each step. A chunked one takes that of a difference of two
    running totals, and sums the gradient back along the chunk. The result allows for both.
    """
    each_exp = rounding(np.full(x.shape, LIBRARY_CALL * model().compute.unit), 1.0)
    return result(
        x.x.plus_errors(_running_total(x.x.real, 1).plus(each_exp)),
        [lift(x)],
        [lambda g: result(g.x.plus_errors(_running_total(g.x.real, -1)), [g])],
    )


def undecayed(term: Tracked, logs: Tracked) -> Tracked:
    """What a step adds to the state.

    A chunked kernel scales it by exp(total − total), so it cancels in the gradient of `logs`.
    """
    term = lift(term)

    def of_logs(g: Tracked) -> Tracked:
        errors = _running_total(g.x.real * term.x.real, -1)
        return result(exact(np.zeros(g.shape)).plus_errors(errors), [g])

    return result(term.x, [term, lift(logs)], [lambda g: g, of_logs])


def unit_lower_inverse(strict: Array) -> Array:
    """The inverse of I + strict, by substitution. `np.linalg` has no long double."""
    inverse = np.zeros_like(strict)
    for row in range(strict.shape[-1]):
        earlier = strict[..., row : row + 1, :row] @ inverse[..., :row, :row]
        inverse[..., row, :row], inverse[..., row, row] = -earlier[..., 0, :], 1
    return inverse


def solve_unit_lower(strict: Any, rhs: Any) -> Tracked:
    """Solves x + strict @ x = rhs.

    Followed row by row, the errors would grow exponentially although the solution's do not. So
    those of the residual go through the exact inverse.
    """
    strict, rhs = lift(strict), lift(rhs)
    return _solved(strict, exact(unit_lower_inverse(strict.x.value)), rhs)


def _solved(strict: Tracked, inverse: Bounded, rhs: Tracked) -> Tracked:
    x = sums.matmul(inverse, rhs.x)
    residual = Bounded(np.zeros(x.shape), sums.matmul(strict.x, exact(x.value)).errors)
    known: dict[int, Any] = {}

    def of_rhs(g: Tracked) -> Any:
        if id(g) not in known:  # Both gradients need it.
            known[id(g)] = _solved(lift(strict.mT), exact(inverse.value.mT), lift(g))
        return known[id(g)]

    x = x.plus_errors(sums.matmul(inverse, residual).all_errors)
    solution = result(x, [strict, rhs], [lambda g: -(of_rhs(g) @ frozen.mT), of_rhs])
    frozen = solution.frozen()
    return solution
