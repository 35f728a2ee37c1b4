"""Library functions, elementwise.

A function is evaluated at both ends of its argument's interval, which needs no derivative and is
right at kinks. The argument is taken to be rounded once more, as by exp2(x·log2e).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workers.model.dtypes import Array
from workers.ops import special
from workers.ops.bounds.inexact import LIBRARY_CALL, STEP
from workers.ops.graph.algebra.arithmetic import multiply, of_step, rates, step
from workers.ops.graph.algebra.bounded import (
    Bounded,
    Errors,
    finite_size,
    inherited,
    model,
    rounding,
    settled,
)
from workers.system.fusion import fused

LEAST_STEP = 2.0**-40
"""The shortest relative step over which float64 still resolves a slope."""
SMALL_POWER = 8


def through(function: Callable[[Array], Any], x: Array, y: Array, errors: Errors) -> Errors:
    """The errors of y = function(x), from its steeper slope toward either end of x's interval."""
    *carried, reach, high, low = _interval(x, errors, model().has_variances)
    return _sloped(x, y, function(high), function(low), reach, carried)


def _interval(x: Array, errors: Errors, caps: bool) -> tuple[Array, ...]:
    """The errors to carry, and the radius and the ends of x's interval."""
    errors = errors.cut() if caps else errors
    reach = np.maximum(errors.worst, np.abs(x) * LEAST_STEP)
    return *errors, reach, x + reach, x - reach


def _sloped(x: Array, y: Array, high: Array, low: Array, reach: Array, errors: Any) -> Errors:
    above, below = high - y, y - low
    slope = np.copysign(np.maximum(np.abs(above), np.abs(below)), above + below) / reach
    return Errors(*errors).times(np.where((reach == 0) | np.isinf(x), 0, slope))


def _rounded_again(x: Array, errors: Errors | None, rate: float, is_ordinary: bool) -> Errors:
    return rounding(finite_size(x, is_ordinary) * rate, x).plus(errors)


@fused
def _of_argument(x: Array, about: Sequence[Any], caps: bool) -> tuple[Array, ...]:
    return _interval(x, _rounded_again(x, *about), caps)


@fused
def _of_call(x: Array, y: Array, ends: Sequence[Any], floor: Any, *own: Any) -> Errors:
    return of_step(y, [_sloped(x, y, *ends)], np.abs(y) + floor, *own)


@dataclass(frozen=True)
class Function:
    evaluate: Callable[[Array], Any]
    floor: Callable[[Array], Any] | float = 0.0
    """The size of the terms that cancel in a usual formula, as 1 does in 1 + erf(x)."""
    domain: tuple[float, float] | None = None
    """Ends that no kernel's argument passes, such as 0 for the root of a sum of squares."""
    smooth_within: float = math.inf
    """The widest interval of which the two ends tell enough, for a function that oscillates."""
    masks: bool = False
    """Whether a hugely negative argument is an ordinary way to get 0."""

    def __call__(self, x: Bounded) -> Bounded:
        result = Bounded(np.asarray(self.evaluate(x.value if x.is_float else x.real)))
        about = x.errors, STEP * model().compute.unit, x.is_ordinary
        *carried, reach, high, low = _of_argument(x.real, about, model().has_variances)
        ends, floor = (self._inside(high), self._inside(low), reach, carried), self.floor
        floor = floor(finite_size(x.real, x.is_ordinary)) if callable(floor) else floor
        result = result.with_errors(
            _of_call(x.real, result.real, ends, floor, *rates(LIBRARY_CALL))
        )
        if self.smooth_within < math.inf:
            result = result.unknown_at(_rounded_again(x.real, *about).worst > self.smooth_within)
        return settled(result, (x,), self.masks)

    def _inside(self, x: Array) -> Any:
        return self.evaluate(x if self.domain is None else np.clip(x, *self.domain))


def _normal_cdf(x: Array) -> Array:
    return special.erfc(np.asarray(-x / np.sqrt(x.dtype.type(2)))) / 2


def _tanh_argument(x: Array) -> Array:
    result: Array = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
    return result


def _gelu_tanh_slope(x: Array) -> Any:
    gate = special.sigmoid(2 * _tanh_argument(x))
    inner = math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x)
    return gate + 2 * x * gate * (1 - gate) * inner


def _mish_slope(x: Array) -> Any:
    gate = np.tanh(special.softplus(x))
    return gate + x * special.sigmoid(x) * (1 - gate * gate)


def _itself(size: Array) -> Array:
    return size


def _one_more(size: Array) -> Array:
    return size + 1


_POSITIVE, _UNIT = (0.0, math.inf), (-1.0, 1.0)

FUNCTIONS = {
    "exp": Function(np.exp, masks=True),
    "exp2": Function(np.exp2, masks=True),
    "expm1": Function(np.expm1, masks=True),
    "log": Function(np.log, 0.5),
    "log2": Function(np.log2, 0.5),
    "log10": Function(np.log10, 0.5),
    "log1p": Function(np.log1p),
    "sqrt": Function(np.sqrt, domain=_POSITIVE),
    "rsqrt": Function(lambda x: 1 / np.sqrt(x)),
    "cbrt": Function(np.cbrt),
    "sin": Function(np.sin, 1.0, smooth_within=1.0),
    "cos": Function(np.cos, 1.0, smooth_within=1.0),
    "tan": Function(np.tan, smooth_within=0.1),
    "asin": Function(np.arcsin, domain=_UNIT),
    "acos": Function(np.arccos, domain=_UNIT),
    "atan": Function(np.arctan),
    "sinh": Function(np.sinh, 1.0),
    "cosh": Function(np.cosh),
    "tanh": Function(np.tanh, 0.5),
    "asinh": Function(np.arcsinh, 1.0),
    "acosh": Function(np.arccosh, 1.0, domain=(1.0, math.inf)),
    "atanh": Function(np.arctanh, 1.0),
    "erf": Function(lambda x: special.erf(np.asarray(x)), 1.0),
    "erfc": Function(lambda x: special.erfc(np.asarray(x)), 1.0),
    "ndtr": Function(lambda x: _normal_cdf(np.asarray(x)), 0.5),
    "sigmoid": Function(special.sigmoid, 0.125, masks=True),
    "softplus": Function(special.softplus, 0.25, masks=True),
    "log_sigmoid": Function(lambda x: -special.softplus(-x), 0.25),
    "silu": Function(lambda x: x * special.sigmoid(x), lambda size: size / 8),
    "mish": Function(lambda x: x * np.tanh(special.softplus(x)), _itself),
    "gelu": Function(lambda x: x * _normal_cdf(np.asarray(x)), _itself),
    "gelu_tanh": Function(lambda x: x * special.sigmoid(2 * _tanh_argument(x)), _itself),
    "silu_slope": Function(lambda x: special.sigmoid(x) * (1 + x * special.sigmoid(-x)), _one_more),
    "mish_slope": Function(_mish_slope, _one_more),
    "gelu_slope": Function(
        lambda x: _normal_cdf(np.asarray(x)) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi), 1.0
    ),
    "gelu_tanh_slope": Function(_gelu_tanh_slope, lambda size: 1 + np.minimum(size, 6) ** 3 / 8),
}
exp, log, sqrt, rsqrt = (FUNCTIONS[name] for name in ("exp", "log", "sqrt", "rsqrt"))


def of_two(
    function: Callable[[Array, Array], Any],
    a: Bounded,
    b: Bounded,
    floor: Any = 0.0,
    masks: bool = False,
) -> Bounded:
    """A library function of two arguments, each of which is moved in turn."""
    first, second = (each.value if each.is_float else each.real for each in (a, b))
    value = np.asarray(function(first, second))
    real, unit = np.asarray(value, np.float64), STEP * model().compute.unit

    def moved(x: Bounded, partial: Callable[[Array], Any], rounds: bool) -> Errors | None:
        errors = inherited(x, value.shape)
        if rounds:
            errors = rounding(np.where(np.isfinite(x.abs), x.abs, 0) * unit, x.real).plus(errors)
        return errors and through(partial, x.real, real, errors)

    parts = [
        moved(a, lambda x: function(x, b.real), True),
        moved(b, lambda x: function(a.real, x), False),
    ]
    return settled(step(value, parts, LIBRARY_CALL, np.abs(real) + floor), (a, b), masks)


def logaddexp(a: Bounded, b: Bounded, base_two: bool = False) -> Bounded:
    top = np.maximum(a.real, b.real)
    floor = 1 + np.where(np.isfinite(top), np.abs(top), 0)
    return of_two(np.logaddexp2 if base_two else np.logaddexp, a, b, floor, masks=True)


def power(base: Bounded, exponent: Bounded) -> Bounded:
    if exponent.value.size == 1 and exponent.errors is None and not exponent.shape:
        number = exponent.real.item()
        if number == 0.5:
            return sqrt(base)
        if number.is_integer() and 1 <= number <= SMALL_POWER:
            half = base if number < 4 else power(base, Bounded(np.asarray(number // 2)))
            result = base if number == 1 else multiply(half, half)
            return multiply(result, base) if number % 2 and number > 1 else result
    if not base.is_float and not exponent.is_float:
        unknown = (base.worst != 0) | (exponent.worst != 0)
        return Bounded(np.asarray(base.value**exponent.value)).unknown_at(unknown)
    # As exp(exponent·log(base)), it has the relative error of that product.
    size = np.abs(np.power(base.real, exponent.real) * exponent.real * np.log(base.abs))
    floor = np.nan_to_num(size, posinf=0)
    if (base.real < 0).any():
        return of_two(np.power, base, exponent, floor)
    return of_two(lambda x, p: np.power(np.maximum(x, 0), p), base, exponent, floor)
