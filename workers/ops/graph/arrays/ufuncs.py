"""Rules for NumPy's and SciPy's elementwise functions, with their gradients."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from workers.model.dtypes import DTYPES, FLOAT64
from workers.ops.graph.algebra import arithmetic, choices, functions
from workers.ops.graph.algebra.bounded import Bounded, model
from workers.ops.graph.algebra.functions import FUNCTIONS, Function
from workers.ops.graph.arrays.tracked import RULES, Tracked, lift, result, rule
from workers.ops.graph.refusals import Opaque

Gradient = Callable[..., Any]
"""Takes the result's gradient, the result and the operands."""

_UFUNCS: dict[str, tuple[Callable[..., Bounded], Sequence[Gradient | None] | None, bool]] = {}


def _define(
    names: str, function: Callable[..., Bounded], *gradients: Gradient | None, rounds: bool = True
) -> None:
    _UFUNCS.update(dict.fromkeys(names.split(), (function, gradients or None, rounds)))


def _as_integers(function: Callable[..., Bounded], on_bools: Any) -> Callable[..., Bounded]:
    def either(a: Bounded, b: Bounded) -> Bounded:
        are_bools = a.value.dtype == b.value.dtype == bool
        return choices.logical(on_bools, a, b) if are_bools else function(a, b)

    return either


def _is_larger(g: Any, y: Any, a: Any, b: Any) -> Any:
    """Beside a NaN, and for a share of infinity at a tie, kernels differ."""
    share: Any = np.where(a > b, g, np.where(a == b, g / 2, 0))
    is_open = np.isnan(y.x.real) | ((a.x.value == b.x.value) & ~np.isfinite(g.x.real))
    return result(share.x.unknown_at(is_open), [share], rounds=False)


def _is_smaller(g: Any, y: Any, a: Any, b: Any) -> Any:
    return _is_larger(g, y, b, a)


def _gaussian(x: Any) -> Any:
    return np.exp(-(x * x)) * (2 / math.sqrt(math.pi))


_define("add", _as_integers(arithmetic.add, np.logical_or), *[lambda g, y, a, b: g] * 2)
_define("subtract", arithmetic.subtract, lambda g, y, a, b: g, lambda g, y, a, b: -g)
_define("multiply", arithmetic.multiply, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
_define("divide", arithmetic.divide, lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b)
_define("square", lambda x: arithmetic.multiply(x, x), lambda g, y, x: 2 * g * x)
_define("reciprocal", partial(arithmetic.divide, Bounded(np.ones(()))), lambda g, y, x: -g * y * y)
_define("negative", arithmetic.negative, lambda g, y, x: -g, rounds=False)
_define("positive conjugate", lambda x: x, lambda g, y, x: g, rounds=False)
_define("absolute fabs", choices.absolute, lambda g, y, x: g * np.sign(x), rounds=False)
_define("maximum", choices.maximum, _is_larger, _is_smaller, rounds=False)
_define("minimum", choices.minimum, _is_smaller, _is_larger, rounds=False)
_define("fmax", lambda *x: choices.monotone(np.fmax, x), _is_larger, _is_smaller, rounds=False)
_define("fmin", lambda *x: choices.monotone(np.fmin, x), _is_smaller, _is_larger, rounds=False)
_define(
    "power float_power",
    functions.power,
    lambda g, y, a, b: g * b * a ** (b.x.value.item() - 1 if not b.ndim else b - 1),
    lambda g, y, a, b: g * y * np.log(a),
)
for _name, _base in (("logaddexp", np.exp), ("logaddexp2", np.exp2)):
    _define(
        _name,
        partial(functions.logaddexp, base_two=_base is np.exp2),
        lambda g, y, a, b, base=_base: g * base(a - y),
        lambda g, y, a, b, base=_base: g * base(b - y),
    )
_define(
    "hypot",
    partial(functions.of_two, np.hypot),
    lambda g, y, a, b: g * a / y,
    lambda g, y, a, b: g * b / y,
)
_define(
    "arctan2",
    partial(functions.of_two, np.arctan2),
    lambda g, y, a, b: g * b / (a * a + b * b),
    lambda g, y, a, b: -g * a / (a * a + b * b),
)
_define("remainder", choices.remainder, lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b))
_define("fmod", partial(choices.remainder, rounds=np.trunc), lambda g, y, a, b: g, None)
_define("floor_divide", choices.floor_divide)
_define("sign", choices.sign, rounds=False)
_define("logical_not", choices.logical_not)
_define(
    "invert",
    lambda x: choices.logical_not(x) if x.value.dtype == bool else choices.bitwise(np.invert, x),
)
for _name in ("floor", "ceil", "trunc", "rint"):
    _define(_name, partial(choices.stepped, getattr(np, _name)), rounds=False)
for _name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
    _define(_name, partial(choices.compare, getattr(np, _name)))
for _name in ("isnan", "isinf", "isfinite"):
    _define(_name, partial(choices.classify, getattr(np, _name)))
for _name in ("left_shift", "right_shift"):
    _define(_name, partial(choices.bitwise, getattr(np, _name)))
for _name in ("and", "or", "xor"):
    _logical, _bitwise = getattr(np, f"logical_{_name}"), getattr(np, f"bitwise_{_name}")
    _define(f"logical_{_name}", partial(choices.logical, _logical))
    _define(f"bitwise_{_name}", _as_integers(partial(choices.bitwise, _bitwise), _logical))

_SLOPES: dict[str, Callable[[Any, Any], Any]] = {
    "exp": lambda y, x: y,
    "exp2": lambda y, x: y * math.log(2),
    "expm1": lambda y, x: y + 1,
    "log": lambda y, x: 1 / x,
    "log2": lambda y, x: 1 / (x * math.log(2)),
    "log10": lambda y, x: 1 / (x * math.log(10)),
    "log1p": lambda y, x: 1 / (1 + x),
    "sqrt": lambda y, x: 0.5 / y,
    "cbrt": lambda y, x: y / (3 * x),
    "sin": lambda y, x: np.cos(x),
    "cos": lambda y, x: -np.sin(x),
    "tan": lambda y, x: 1 + y * y,
    "arcsin": lambda y, x: 1 / np.sqrt(1 - x * x),
    "arccos": lambda y, x: -1 / np.sqrt(1 - x * x),
    "arctan": lambda y, x: 1 / (1 + x * x),
    "sinh": lambda y, x: np.cosh(x),
    "cosh": lambda y, x: np.sinh(x),
    "tanh": lambda y, x: 1 - y * y,
    "arcsinh": lambda y, x: 1 / np.sqrt(x * x + 1),
    "arccosh": lambda y, x: 1 / np.sqrt(x * x - 1),
    "arctanh": lambda y, x: 1 / (1 - x * x),
    "erf": lambda y, x: _gaussian(x),
    "erfc": lambda y, x: -_gaussian(x),
    "ndtr": lambda y, x: np.exp(x * x / -2) / math.sqrt(2 * math.pi),
    "expit": lambda y, x: y * (1 - y),
    "log_expit": lambda y, x: 1 - np.exp(y),
}
for _name, _slope in _SLOPES.items():
    _ours = _name.replace("arc", "a").replace("expit", "sigmoid")
    _define(_name, FUNCTIONS[_ours], lambda g, y, x, slope=_slope: g * slope(y, x))
_define("sigmoid", FUNCTIONS["sigmoid"], lambda g, y, x: g * (y * (1 - y)))
_define("softplus", FUNCTIONS["softplus"], lambda g, y, x: g * named("sigmoid", x))
_define("rsqrt", FUNCTIONS["rsqrt"], lambda g, y, x: g * (y * y * y) * -0.5)
for _name in ("silu", "gelu", "gelu_tanh"):
    _define(f"{_name}_slope", FUNCTIONS[f"{_name}_slope"], None)
    _define(_name, FUNCTIONS[_name], lambda g, y, x, slope=f"{_name}_slope": g * named(slope, x))


def named(name: str, *operands: Any) -> Tracked:
    """Applies a function by its name, for those that NumPy lacks."""
    return elementwise(*_UFUNCS[name], operands)


def unbroadcast(gradient: Any, shape: tuple[int, ...]) -> Any:
    if gradient.shape == shape:
        return gradient
    extra = gradient.ndim - len(shape)
    padded = (1,) * extra + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != gradient.shape[axis])
    return (gradient.sum(axes) if axes else gradient).reshape(shape)


def elementwise(
    function: Callable[..., Bounded],
    gradients: Sequence[Gradient | None] | None,
    rounds: bool,
    given: Sequence[Any],
) -> Tracked:
    operands = [lift(each) for each in given]
    x = function(*(each.x for each in operands))
    if not rounds and x.held is None and all(each.x.held or not each.ndim for each in operands):
        x = Bounded(x.value, x.errors, next((t.x.held for t in operands if t.x.held), None))

    def backward(gradient: Gradient, operand: Tracked, g: Tracked) -> Any:
        return unbroadcast(gradient(g, frozen, *operands), operand.shape)

    pairs = zip(gradients or (), operands, strict=False)
    backwards = [each and partial(backward, each, operand) for each, operand in pairs]
    y = result(x, operands, backwards, rounds=rounds)
    frozen = y.frozen()
    return y


def _any_function(ufunc: Any, *given: Any) -> Any:
    """A ufunc without a rule is a library function like any other, but its gradient is unknown."""
    operands = [lift(each).x for each in given]
    if ufunc.nout != 1 or ufunc.nin > 2 or ufunc.signature or not any(x.is_float for x in operands):
        return RULES[None](ufunc, *given)

    def evaluate(*arrays: Any) -> Any:
        return ufunc(*(np.asarray(each, np.float64) for each in arrays))

    if not Bounded(np.asarray(evaluate(*(x.real for x in operands)))).is_float:
        return RULES[None](ufunc, *given)
    model().estimated.add(ufunc.__name__)
    function = Function(evaluate, 0.5) if ufunc.nin == 1 else partial(functions.of_two, evaluate)
    return elementwise(function, [None] * ufunc.nin, True, given)


_REDUCTIONS: dict[tuple[str, str], Any] = {
    ("add", "reduce"): np.sum,
    ("add", "accumulate"): np.cumsum,
    ("multiply", "reduce"): np.prod,
    ("multiply", "accumulate"): np.cumprod,
    ("maximum", "reduce"): np.max,
    ("minimum", "reduce"): np.min,
    ("logical_or", "reduce"): np.any,
    ("logical_and", "reduce"): np.all,
}


@rule("ufunc")
def _ufunc(ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
    name = ufunc.__name__
    if method == "__call__" and not keywords and name in _UFUNCS:
        return elementwise(*_UFUNCS[name], operands)
    if (name, method) in _REDUCTIONS and "out" not in keywords:
        return _REDUCTIONS[name, method](*operands, **{"axis": 0, **keywords})
    if f"{name}.{method}" in RULES:
        return RULES[f"{name}.{method}"](*operands, **keywords)
    if method == "outer":
        first, second = map(lift, operands)
        return ufunc(first.reshape(first.shape + (1,) * second.ndim), second, **keywords)
    if method == "at" or (method != "__call__" and "out" in keywords):
        raise Opaque
    if method != "__call__":
        return RULES[None](getattr(ufunc, method), *operands, **keywords)
    (out,), mask = keywords.get("out", (None,)), keywords.get("where", True)
    if name == "matmul":
        y = RULES[np.matmul](*operands)
    elif name in _UFUNCS:
        y = elementwise(*_UFUNCS[name], operands)
    else:
        y = _any_function(ufunc, *operands)
    y = y.astype(keywords["dtype"]) if keywords.get("dtype") else y
    if out is None:
        return y
    if not isinstance(out, Tracked):
        raise Opaque
    out[...] = y if mask is True else np.where(mask, y, out)
    return out


@rule(np.where)
def _where(condition: Any, *sides: Any) -> Any:
    if not sides:
        return np.nonzero(condition)
    gradients = (
        None,
        lambda g, y, mask, a, b: np.where(mask, g, 0),
        lambda g, y, mask, a, b: np.where(mask, 0, g),
    )
    return elementwise(choices.where, gradients, False, (lift(condition) != 0, *sides))


@rule(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    a = a if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


@rule(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    return np.rint(a * 10.0**decimals) / 10.0**decimals if decimals else np.rint(a)


@rule(np.nan_to_num)
def _nan_to_num(x: Any, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    top = np.finfo(x.dtype).max
    x = np.where(np.isposinf(x), top if posinf is None else posinf, np.where(np.isnan(x), nan, x))
    return np.where(np.isneginf(x), -top if neginf is None else neginf, x)


for _test in (np.isneginf, np.isposinf):
    rule(_test)(lambda x, test=_test: result(choices.classify(test, x.x), [x]))


@rule(np.astype, ".astype")
def _astype(x: Any, dtype: Any, copy: bool = True) -> Tracked:
    x, dtype = lift(x), np.dtype(dtype)
    ours = DTYPES.get(dtype.name) or (FLOAT64 if dtype.kind == "f" else None)
    if ours is None and x.x.is_float:
        ours = DTYPES["int64"]
    converted = choices.cast(x.x, ours) if ours else x.x
    return result(converted, [x], [lambda g: g], dtype, rounds=False)
