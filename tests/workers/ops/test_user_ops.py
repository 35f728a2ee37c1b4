"""An op with only a signature and a reference gets a bound and a gradient that discriminate."""

import numpy as np
import pytest
from scipy.special import erf

import orchestrator
from tests.support import run_suite, write_files

VALUE, GRADIENT = {("value", "mismatch")}, {("gradient", "mismatch")}


@orchestrator.op("x, b -> y")
def bias_gelu(x, b):
    return 0.5 * (x + b) * (1 + erf((x + b) / 2**0.5))


@orchestrator.op("x[*m,k], w[k] -> y[*m,k]")
def scaled_norm(x, w, eps=1e-5):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + eps) * w


def in_float32(function):
    def kernel(*arrays, **attrs):
        wide = [array.astype(np.promote_types(array.dtype, np.float32)) for array in arrays]
        results = function(*wide, **attrs)
        if isinstance(results, tuple):
            return tuple(np.asarray(each).astype(arrays[0].dtype) for each in results)
        return np.asarray(results).astype(arrays[0].dtype)

    return kernel


def mean(array):
    return np.cumsum(array, -1)[..., -1:] / array.shape[-1]


def two_pass(x, w, eps):
    centred = x - mean(x)
    return centred * (1 / np.sqrt(mean(centred * centred) + eps)) * w


def one_pass(x, w, eps):
    return (x - mean(x)) / np.sqrt(mean(x * x) - mean(x) ** 2 + eps) * w


def norm_gradient(x, w, dy, eps, centre=1):
    rstd = 1 / np.sqrt(mean((x - mean(x)) ** 2) + eps)
    normed, g = (x - mean(x)) * rstd, dy * w
    dx = rstd * (g - centre * mean(g) - normed * mean(g * normed))
    return dx, (dy * normed).reshape(-1, w.size).sum(0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_another_formula_passes_and_an_approximation_fails(causes, dtype):
    def exact(x, b):
        return (x + b) * (0.5 + 0.5 * erf((x + b) * 0.5**0.5))

    def sigmoid_form(x, b):
        return (x + b) / (1 + np.exp(-1.702 * (x + b)))

    keys = {"dtypes": dtype, "layouts": "contiguous", "shapes": [[3], [2000]]}
    assert not causes(in_float32(exact), bias_gelu, **keys)
    assert causes(in_float32(sigmoid_form), bias_gelu, **keys) == VALUE


def test_the_estimate_tells_a_stable_variance_from_one_that_cancels(causes):
    keys = {"shapes": [[5, 1], [40, 3], [24, 300]], "layouts": "contiguous"}
    assert not causes(in_float32(two_pass), scaled_norm, **keys)
    assert causes(in_float32(one_pass), scaled_norm, inputs="shifted", **keys) == VALUE


def test_a_gradient_is_judged_by_differences(causes):
    keys = {"shapes": [[5, 1], [6, 2], [9, 37]], "directions": "backward", "layouts": "contiguous"}
    right = in_float32(norm_gradient)
    wrong = in_float32(lambda x, w, dy, eps: norm_gradient(x, w, dy, eps, centre=0.99))
    assert not causes(two_pass, scaled_norm, backward=right, **keys)
    assert causes(two_pass, scaled_norm, backward=wrong, **keys) == GRADIENT


def test_a_declared_gradient_domain_and_error_are_used(causes):
    @orchestrator.op(
        "x -> y",
        domain={"x": (1, 4)},
        error=lambda y: 1000 * np.abs(y),
        gradient=lambda x, dy: np.sign(x) * dy,
    )
    def straight_through(x):
        return np.sqrt(x)

    def rough(x):
        assert ((x >= 1) & (x <= 4)).all()
        return np.sqrt(x) * np.float32(1 + 3e-5)

    keys = {"shapes": [[100]]}
    assert not causes(rough, straight_through, backward=lambda x, dy: dy, **keys)
    assert causes(rough, straight_through, backward=lambda x, dy: dy / x, **keys) == GRADIENT


def test_a_value_at_a_computed_threshold_may_fall_on_either_side(causes):
    @orchestrator.op("x -> q:int8", domain={"x": (-10, 10)})
    def quantise(x, scale=0.1):
        return np.rint(x / scale)

    keys = {"shapes": [[4000]], "inputs": [{"x": "uniform(-10, 10)"}, "ties"]}
    assert not causes(
        lambda x, scale: np.rint(x * np.float32(1 / scale)).astype(np.int8), quantise, **keys
    )
    assert causes(lambda x, scale: (x / scale).astype(np.int8), quantise, **keys) == VALUE


def test_a_reference_that_is_wrong_is_blamed_and_not_the_kernel(runner_for):
    op = orchestrator.op("x[m,k] -> y[m]")(lambda x: x.sum(0))
    runner = runner_for(lambda x: x.sum(1), op, shapes=[[2, 3]])
    result = runner.run(runner.matrix[0])
    assert result.status == "error" and "returns y as [3], not [2]" in result.failure.message


@pytest.mark.parametrize(
    ("signature", "keys", "function", "words"),
    [
        ("a, b -> y", {}, lambda a: a, "must take the inputs a, b"),
        ("x -> y", {}, lambda x, scale: x, "give it a number as its default"),
        ("x -> y", {"domain": {"z": (0, 1)}}, lambda x: x, "names `z`; there are x"),
        ("x[m,x] -> y[m]", {}, lambda x: x, "the name `x` is taken"),
        ("x, y", {}, lambda x: x, "needs outputs"),
    ],
)
def test_a_wrong_declaration_says_what_is_wrong(signature, keys, function, words):
    with pytest.raises((TypeError, ValueError), match=words):
        orchestrator.op(signature, **keys)(function)


def test_an_op_next_to_a_suite_reaches_the_workers(tmp_path):
    files = {
        "ops.py": """
            import orchestrator

            @orchestrator.op("x[*m,k] -> y[*m]", attrs={"power": [3]})
            def power_sum(x, power=2):
                return (x**power).sum(-1)
        """,
        "kernel.c": """
            #include <stdint.h>
            void power_sum(const float *x, float *y, int64_t m, int64_t k, int64_t power) {
                for (int64_t i = 0; i < m; i++, x += k) {
                    y[i] = 0;
                    for (int64_t j = 0; j < k; j++) y[i] += x[j] * x[j];
                }
            }
        """,
        "suite.toml": """
            [[kernel]]
            op = "ops.py:power_sum"
            source = "kernel.c"
        """,
    }
    write_files(tmp_path, files)
    run = run_suite(tmp_path, "suite.toml", "--effort", "quick")
    assert run.status == 1 and {result["op"] for result in run.results} == {"power_sum"}
    assert run.statuses - {"skip"} == {"pass", "fail"}
    assert all("power=3" in result["id"] for result in run.with_status("fail"))
