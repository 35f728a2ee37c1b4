"""The usual tests of a large float output, each in one pass over all of its elements.

They trace the same `Precision` methods that the tests of single elements call.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.dtypes import Array, Dtype
from workers.oracle.bounds import Expected, Precision, pick
from workers.system.fusion import fused

FEWEST = 2**18
"""Smaller outputs do not repay building a loop."""
_ALL = slice(None)


class _Formulas(NamedTuple):
    used: Callable[..., Array]
    room: Callable[..., Array]
    typical: Callable[..., Array]


@lru_cache(maxsize=16)
def _formulas(precision: Precision, dtype: Dtype) -> _Formulas:
    @fused
    def used(value: Array, fields: Any, got: Array) -> Array:
        magnitude, error = np.abs(value), np.abs(got - value)
        slack = precision.slack(ErrorBound(*fields), magnitude, dtype, _ALL)
        rounding = precision.final_rounding(magnitude + slack, dtype)
        is_right = (error <= slack + rounding) & (error < np.inf)
        return np.where(is_right, np.fmax((error - rounding) / slack, 0), np.inf)

    @fused
    def room(value: Array, fields: Any, negligible: float) -> Any:
        slack = precision.slack(ErrorBound(*fields), np.abs(value), dtype, _ALL)
        return np.maximum(np.abs(value), 2 * negligible) - 2 * slack

    @fused
    def typical(value: Array, fields: Any, got: Array, limit: Array) -> Any:
        bound = replace(ErrorBound(*fields), typical=limit)
        return typical_shares(got, value, bound, precision, dtype, _ALL)

    return _Formulas(used, room, typical)


def typical_shares(
    got: Array, value: Array, bound: ErrorBound, precision: Precision, dtype: Dtype, part: slice
) -> Any:
    """Each error beyond the final rounding, as a share of the limit on their RMS."""
    magnitude, error = np.abs(value), np.abs(got - value)
    error = error - precision.final_rounding(magnitude + error, dtype)
    error = error - precision.declared_slack(bound, magnitude, dtype, part)
    return np.maximum(error, 0) / (precision.compute.unit * pick(bound.typical, part))


class Dense:
    def __init__(self, expected: Expected) -> None:
        self._bound, self._value = expected.bound, expected.value.reshape(-1)
        self._formulas = _formulas(expected.precision, expected.dtype)

    def _at(self, part: slice) -> tuple[Array, list[Any]]:
        bound = self._bound
        fields = bound.scale, bound.underflow, bound.stored, bound.terms
        return self._value[part], [pick(each, part) for each in fields]

    def bound_used(self, got: Array, part: slice) -> float | None:
        """None unless every element is finite and within its bound."""
        used = float(self._formulas.used(*self._at(part), got[part].astype(np.float64)).max())
        return min(used, 1.0) if used < np.inf else None

    def near_zero(self, part: slice, negligible: float) -> Array:
        """Marks where twice the slack reaches the value."""
        return self._formulas.room(*self._at(part), negligible) <= 0

    def typical_shares(self, got: Array, part: slice) -> Array:
        about = got[part].astype(np.float64), pick(self._bound.typical, part)
        return self._formulas.typical(*self._at(part), *about)


def dense(expected: Expected) -> Dense | None:
    """None for a small output, and wherever more than the distance decides what is right."""
    if expected.value.size < FEWEST:
        return None
    bound, numerics = expected.bound, expected.precision.numerics
    is_wide = expected.value.dtype == expected.precision.wide == np.float64
    has_rules = bound.between or bound.ties_to_even or bound.unjudged is not False
    is_declared = numerics.tolerance or numerics.saturate or numerics.rounding != "nearest"
    is_usual = is_wide and expected.dtype.kind == "float" and not has_rules and not is_declared
    return Dense(expected) if is_usual else None
