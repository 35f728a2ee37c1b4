"""Rules for ATen's elementwise ops."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workers.ops.graph.algebra import choices
from workers.ops.graph.algebra.arithmetic import add, divide, multiply, negative, subtract
from workers.ops.graph.algebra.bounded import Bounded, constant, exact, jump, model, spread
from workers.ops.graph.algebra.choices import cast, clamp, compare, stepped, where
from workers.ops.graph.algebra.functions import FUNCTIONS, Function, logaddexp, of_two, power
from workers.ops.graph.aten.call import Call, rule

ZERO, ONE = exact(0.0), exact(1.0)


def _plain(name: str, function: Callable[..., Bounded], is_exact: bool = False) -> None:
    rule(name, exact=is_exact)(lambda call, *operands: function(*map(call.lift, operands)))


def _with(function: Callable[..., Bounded], first: Any) -> Callable[..., Bounded]:
    return lambda *operands: function(first, *operands)


for _name in FUNCTIONS.keys() - {"gelu", "softplus", "silu", "mish"}:
    _plain(_name, FUNCTIONS[_name])
for _name, _relation in {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}.items():
    _plain(_name, _with(compare, _relation))
for _name in ("isnan", "isinf", "isfinite", "isposinf", "isneginf"):
    _plain(_name, _with(choices.classify, getattr(np, _name)), True)
for _name in ("floor", "ceil", "trunc"):
    _plain(_name, _with(stepped, getattr(np, _name)), True)
for _name in ("and", "or", "xor"):
    _plain(f"logical_{_name}", _with(choices.logical, getattr(np, f"logical_{_name}")), True)
_plain("logical_not", choices.logical_not, True)
_plain("neg", negative, True)
_plain("abs", choices.absolute, True)
_plain("sign", choices.sign)
_plain("sgn", choices.sign)
_plain("maximum", choices.maximum, True)
_plain("minimum", choices.minimum, True)
_plain("clamp_min", choices.maximum)
_plain("clamp_max", choices.minimum)
_plain("reciprocal", _with(divide, ONE))
_plain("pow", power)
_plain("floor_divide", choices.floor_divide)
_plain("remainder", choices.remainder)
_plain("fmod", lambda a, b: choices.remainder(a, b, np.trunc))
_plain("atan2", _with(of_two, np.arctan2))
_plain("hypot", _with(of_two, np.hypot))
_plain("logaddexp", logaddexp)
_plain("logaddexp2", lambda a, b: logaddexp(a, b, True))


@rule("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", exact=True)
def _bitwise(call: Call, *given: Any) -> Bounded:
    operands, name = list(map(call.lift, given)), call.name.removeprefix("bitwise_")
    if call.dtype.kind != "bool":
        return choices.bitwise(getattr(np, call.name), *operands)
    if name == "not":
        return choices.logical_not(*operands)
    return choices.logical(getattr(np, f"logical_{name}"), *operands)


@rule("bitwise_left_shift", "bitwise_right_shift", "lshift", "rshift", exact=True)
def _shift(call: Call, a: Any, b: Any) -> Bounded:
    shift = np.left_shift if call.name.endswith(("left_shift", "lshift")) else np.right_shift
    return choices.bitwise(shift, call.lift(a), call.lift(b))


def scaled(call: Call, x: Bounded, factor: Any) -> Bounded:
    return x if factor == 1 else multiply(x, call.lift(factor)).rounded(call.common)


@rule("add", "sub", "rsub")
def _add(call: Call, a: Any, b: Any, alpha: Any = 1) -> Bounded:
    a, b = (b, a) if call.name == "rsub" else (a, b)
    if call.dtype.kind == "bool":
        return choices.logical(np.logical_or, call.lift(a), call.lift(b))
    operation = add if call.name == "add" else subtract
    return operation(call.lift(a), scaled(call, call.lift(b), alpha))


@rule("mul")
def _multiply(call: Call, a: Any, b: Any) -> Bounded:
    return multiply(call.lift(a), call.lift(b))


@rule("div")
def _divide(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> Bounded:
    if rounding_mode is None:
        return divide(call.lift(a), call.lift(b))
    return choices.floor_divide(call.lift(a), call.lift(b), getattr(np, rounding_mode))


@rule("addcmul", "addcdiv")
def _add_product(call: Call, x: Bounded, a: Bounded, b: Bounded, value: Any = 1) -> Bounded:
    term = (multiply if call.name == "addcmul" else divide)(a, b).rounded(call.common)
    return add(x, scaled(call, term, value))


@rule("lerp")
def _lerp(call: Call, start: Bounded, end: Bounded, weight: Any) -> Bounded:
    return add(start, multiply(subtract(end, start).rounded(call.common), call.lift(weight)))


@rule("round")
def _round(call: Call, x: Bounded, decimals: int = 0) -> Bounded:
    if not decimals:
        return stepped(np.rint, x) if x.is_float else x
    scale = constant(10.0**decimals)
    return divide(stepped(np.rint, multiply(x, scale).rounded(call.common)), scale)


def _selected(call: Call, result: Bounded) -> Bounded:
    """Marks a result that was picked from values that are already rounded."""
    result = Bounded(result.value, result.errors)
    result.held = call.common
    return result


@rule("clamp", "hardtanh")
def _clamp(call: Call, x: Bounded, min: Any = None, max: Any = None) -> Bounded:
    if call.name == "hardtanh":
        min, max = -1 if min is None else min, 1 if max is None else max
    low, high = (None if end is None else call.lift(end) for end in (min, max))
    return _selected(call, clamp(call.lift(x), low, high))


@rule("where")
def _where(call: Call, condition: Bounded, a: Any, b: Any) -> Bounded:
    return _selected(call, where(condition, call.lift(a), call.lift(b)))


@rule("masked_fill")
def _masked_fill(call: Call, x: Bounded, mask: Bounded, value: Any) -> Bounded:
    return _selected(call, where(mask, call.lift(value), x))


@rule("clone", "lift_fresh_copy", "alias_copy", "detach_copy", exact=True)
def _clone(call: Call, x: Bounded, **placement: Any) -> Bounded:
    return x


@rule("_to_copy")
def _convert(call: Call, x: Bounded, **placement: Any) -> Bounded:
    return cast(x, call.dtype)


def _filled(call: Call, value: Any) -> Bounded:
    shape, x = tuple(call.outputs[0].shape), cast(call.lift(value), call.dtype)
    x = x.shared() if x.value.size < call.outputs[0].numel() else x
    return _selected(call, x.rearranged(lambda part: spread(part, shape)))


rule("copy")(lambda call, old, new, non_blocking=False: _filled(call, new))
rule("zero", exact=True)(lambda call, old: _filled(call, 0))
rule("fill", "full_like", "full")(lambda call, like, value, **placement: _filled(call, value))
rule("new_full")(lambda call, like, size, value, **placement: _filled(call, value))
rule("scalar_tensor")(lambda call, value, **placement: _filled(call, value))


def _gate(call: Call, name: str, x: Bounded) -> Bounded:
    """x times a gate, which a 16-bit kernel may round first."""
    result = FUNCTIONS[name](x).rounded(call.common)
    result.held = None
    return result


rule("silu", "mish")(lambda call, x: _gate(call, call.name, x))


@rule("gelu")
def _gelu(call: Call, x: Bounded, approximate: str = "none") -> Bounded:
    return _gate(call, "gelu_tanh" if approximate == "tanh" else "gelu", x)


@rule("softplus")
def _softplus(call: Call, x: Bounded, beta: float = 1, threshold: float = 20) -> Bounded:
    steep = scaled(call, x, beta)
    smooth = FUNCTIONS["softplus"](steep)
    smooth = smooth if beta == 1 else divide(smooth, constant(beta))
    return where(compare(np.greater, steep, constant(threshold)), x, smooth)


@rule("log_sigmoid_forward")
def _log_sigmoid(call: Call, x: Bounded) -> Bounded:
    return FUNCTIONS["log_sigmoid"](x)


@rule("relu")
def _relu(call: Call, x: Bounded) -> Bounded:
    result = choices.maximum(x, exact(0))
    if (
        model().will_differentiate
    ):  # The backward pass sees only the result, so mark the kink in it.
        result = result.plus_errors(jump((x.value == 0) * model().compute.tiny))
    return _selected(call, result)


@rule("leaky_relu", "_prelu_kernel")
def _leaky_relu(call: Call, x: Bounded, slope: Any = 0.01) -> Bounded:
    return _joined(x, multiply(choices.minimum(x, ZERO), call.lift(slope)))


def _joined(x: Bounded, below: Bounded) -> Bounded:
    """x above 0, and a function of min(x, 0) that is 0 at 0."""
    return add(choices.maximum(x, ZERO), below)


_EXP_MINUS_ONE = Function(np.expm1, 0.25, masks=True)


@rule("elu")
def _elu(call: Call, x: Bounded, alpha: float = 1, scale: float = 1, inner: float = 1) -> Bounded:
    below = _EXP_MINUS_ONE(scaled(call, choices.minimum(x, ZERO), inner))
    return scaled(call, _joined(x, scaled(call, below, alpha)), scale)


@rule("celu")
def _celu(call: Call, x: Bounded, alpha: float = 1) -> Any:
    return _elu(call, x, alpha, 1, 1 / alpha)


@rule("hardsigmoid", "hardswish")
def _hard(call: Call, x: Bounded) -> Bounded:
    gate = clamp(add(x, exact(3.0)).rounded(call.common), ZERO, exact(6.0))
    gate = divide(gate, exact(6.0))
    return gate if call.name == "hardsigmoid" else multiply(x, gate.rounded(call.common))


@rule("threshold_backward")
def _threshold_backward(call: Call, grad: Bounded, x: Bounded, threshold: Any) -> Bounded:
    return _selected(call, where(_is_above(x, call.lift(threshold)), grad, ZERO))


def _is_above(x: Bounded, threshold: Bounded) -> Bounded:
    """The backward pass of relu gets its result, where a certain 0 is no kink but the flat side."""
    context = model()
    was, context.backward = context.backward, False
    try:
        return compare(np.greater, x, threshold)
    finally:
        context.backward = was


@rule("sigmoid_backward", "tanh_backward")
def _slope_from_result(call: Call, grad: Bounded, y: Bounded) -> Bounded:
    if call.name == "tanh_backward":
        slope = subtract(ONE, multiply(y, y).rounded(call.common))
    else:
        slope = multiply(y, subtract(ONE, y).rounded(call.common))
    return multiply(grad, slope.rounded(call.common))


@rule("silu_backward", "mish_backward", "gelu_backward")
def _slope(call: Call, grad: Bounded, x: Bounded, approximate: str = "none") -> Bounded:
    name = call.name.removesuffix("_backward") + ("_tanh" if approximate == "tanh" else "")
    return multiply(grad, FUNCTIONS[f"{name}_slope"](x).rounded(call.common))
