"""The elementwise references against their textbook definitions, in mpmath and SciPy."""

import operator

import mpmath as mp
import numpy as np
import pytest
from scipy import stats

from tests.workers.ops.case_data import generate, generate_flat
from workers.model.case import Case, Shape
from workers.ops import all_ops

OPS = all_ops()
DIGITS = 400
"""Enough for 1 + exp(−745), so that the definitions can be written naively."""

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return mp.log(1 + mp.exp(x))


def elu(x, alpha):
    return x if x > 0 else alpha * mp.expm1(x)


def huber(x, target, delta):
    gap = abs(x - target)
    return gap**2 / 2 if gap < delta else delta * (gap - mp.mpf(delta) / 2)


def gelu_tanh(x):
    return x / 2 * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3)))


def selu(x):
    return mp.mpf("1.0507009873554804934193") * elu(x, mp.mpf("1.6732632423543772848170"))


SAME_NAME = """sqrt exp expm1 log log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh
atanh erf erfc sign floor ceil atan2 hypot"""
DEFINITIONS = {name: getattr(mp, name) for name in SAME_NAME.split()} | {
    "rsqrt": lambda x: 1 / mp.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "exp2": lambda x: 2**x,
    "log2": lambda x: mp.log(x, 2),
    "logit": lambda x: mp.log(x / (1 - x)),
    "abs": abs,
    "neg": operator.neg,
    "square": lambda x: x * x,
    "trunc": int,
    "round": mp.nint,
    "relu": lambda x: max(x, 0),
    "relu6": lambda x: min(max(x, 0), 6),
    "hardtanh": lambda x, min_val, max_val: min(max(x, min_val), max_val),
    "leaky_relu": lambda x, negative_slope: max(x, 0) + negative_slope * min(x, 0),
    "elu": elu,
    "selu": selu,
    "hardsigmoid": lambda x: min(max(x + 3, 0), 6) / mp.mpf(6),
    "hardswish": lambda x: x * min(max(x + 3, 0), 6) / 6,
    "sigmoid": sigmoid,
    "softplus": softplus,
    "logsigmoid": lambda x: mp.log(sigmoid(x)),
    "softsign": lambda x: x / (1 + abs(x)),
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * mp.tanh(softplus(x)),
    "gelu": lambda x: x * mp.ncdf(x),
    "gelu_tanh": gelu_tanh,
    "swiglu": lambda a, b: a * sigmoid(a) * b,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "remainder": operator.mod,
    "fmod": lambda a, b: a - int(a / b) * b,
    "logaddexp": lambda a, b: mp.log(mp.exp(a) + mp.exp(b)),
    "maximum": max,
    "minimum": min,
    "bernoulli_log_prob": lambda x, probs: mp.log(probs if x else 1 - probs),
    "bce_with_logits": lambda z, t: -t * mp.log(sigmoid(z)) - (1 - t) * mp.log(sigmoid(-z)),
    "mse_loss": lambda x, target: (x - target) ** 2,
    "l1_loss": lambda x, target: abs(x - target),
    "huber_loss": huber,
}


def exactly(number):
    numerator, denominator = number.as_integer_ratio()
    return mp.mpf(numerator) / denominator


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_reference_uses_little_of_its_own_bound(name, dtype):
    if dtype == "float64" and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("long double is no wider than float64 here")
    op, compared = OPS[name], 0
    for profile in ("normal", "edges", "wide"):
        case_data = generate_flat(op, 16, profile, dtype)
        expected = case_data.expected["y"]
        rows = zip(expected.value, expected.allowed, *case_data.inputs.values(), strict=True)
        for value, allowed, *inputs in rows:
            if not np.isfinite(value + allowed) or max(map(abs, inputs)) > 800:
                continue
            with mp.workdps(DIGITS):
                truth = DEFINITIONS[name](*map(exactly, inputs), **op.default_attrs)
                if name == "atan2" and inputs[0] == 0:  # mpmath has no negative zero.
                    truth *= np.copysign(1, inputs[0])
                assert abs(exactly(value) - truth) <= exactly(allowed) / 4, inputs
            compared += 1
    assert compared >= 10


def wrapped(number):
    return (number + 2**63) % 2**64 - 2**63


INTEGER_DEFINITIONS = {
    name: getattr(operator, name)
    for name in ("add", "sub", "mul", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
} | {
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "fmod": lambda a, b: abs(a) % abs(b) * (1 if a > 0 else -1),
    "maximum": max,
    "minimum": min,
    "where": lambda condition, a, b: a if condition else b,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
    "logical_and": lambda a, b: bool(a and b),
    "logical_or": lambda a, b: bool(a or b),
    "logical_xor": lambda a, b: bool(a) != bool(b),
    "logical_not": operator.not_,
}


@pytest.mark.parametrize("name", INTEGER_DEFINITIONS)
def test_an_integer_reference_is_python_s_arithmetic_wrapped(name):
    for profile in ("special", "wide"):
        case_data = generate_flat(OPS[name], 400, profile, "int64")
        rows = zip(*(array.tolist() for array in case_data.inputs.values()), strict=True)
        truths = [wrapped(INTEGER_DEFINITIONS[name](*row)) for row in rows]
        assert case_data.expected["y"].value.tolist() == truths


def test_bernoulli_log_prob_is_scipy_s_at_certain_outcomes_too():
    case_data = generate_flat(OPS["bernoulli_log_prob"], 300, "special")
    x, probs = (array.astype(float) for array in case_data.inputs.values())
    assert {(0, 0), (0, 1), (1, 0), (1, 1)} <= set(zip(x, probs, strict=True))
    np.testing.assert_allclose(
        case_data.expected["y"].value, stats.bernoulli.logpmf(x, probs), rtol=1e-12, atol=1e-15
    )


@pytest.mark.parametrize(
    ("name", "inputs", "value"),
    [
        ("bce_with_logits", (-np.inf, 0), 0),
        ("bce_with_logits", (np.inf, 1), 0),
        ("bce_with_logits", (np.inf, 0.5), np.inf),
        ("bce_with_logits", (np.nan, 0), np.nan),
        ("relu6", (np.nan,), np.nan),
        ("maximum", (1, np.nan), np.nan),
        ("sigmoid", (-np.inf,), 0),
        ("softplus", (np.inf,), np.inf),
        ("silu", (-np.inf,), 0),
        ("gelu", (-np.inf,), 0),
        ("gelu", (np.inf,), np.inf),
    ],
)
@pytest.mark.parametrize("wide", [np.float64, np.longdouble])
def test_special_values(name, inputs, value, wide):
    got = OPS[name].reference(*(np.array([each], wide) for each in inputs))
    np.testing.assert_array_equal(got, [value])


@pytest.mark.parametrize("use_cvm", [True, False])
def test_cvm_s_gradient_gives_each_row_the_counters_of_its_sequence(use_cvm):
    case_data = generate(
        OPS["cvm"], Case(Shape((3, 4, 3)), {"use_cvm": use_cvm}, direction="backward")
    )
    case_data.inputs["offsets"], case_data.computed = np.array([0, 2, 2, 3]), None
    dx = case_data.expected["dx"].value
    np.testing.assert_array_equal(dx[:, :2], case_data.inputs["cvm"][[0, 0, 2]])
    np.testing.assert_array_equal(dx[:, 2:], case_data.inputs["dy"][:, -2:])
