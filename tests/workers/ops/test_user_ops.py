"""An op with only a signature and a reference gets a bound and a gradient that discriminate."""

import math

import numpy as np
import pytest
from scipy.special import erf, logsumexp

import orchestrator
from tests.support import run_suite, write_files
from workers.model.result import ESTIMATED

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


def test_the_bound_tells_a_stable_variance_from_one_that_cancels(causes):
    keys = {"shapes": [[5, 1], [40, 3], [24, 300]], "layouts": "contiguous"}
    assert not causes(in_float32(two_pass), scaled_norm, **keys)
    assert causes(in_float32(one_pass), scaled_norm, inputs="shifted", **keys) == VALUE


def test_a_gradient_is_derived_from_the_reference(causes):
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
    halves = {"shapes": [[4000]], "inputs": "ties", "attrs": {"scale": 1 / 3}}
    assert not causes(lambda x, scale: np.floor(x / scale + 0.5).astype("i1"), quantise, **halves)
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


SMALL = {"layouts": "contiguous", "directions": "forward"}


def test_a_16_bit_kernel_may_round_an_intermediate_but_not_its_accumulator(causes):
    op = orchestrator.op("q[n,d], k[n,d], v[n,e] -> y[n,e]")(lambda q, k, v: q @ (k.T @ v))

    def kernel(q, k, v, step=2**20):
        state = np.zeros((k.shape[1], v.shape[1]), q.dtype)
        for rows in (slice(start, start + step) for start in range(0, len(k), step)):
            state = (state + k[rows].T.astype("f4") @ v[rows].astype("f4")).astype(q.dtype)
        return (q.astype("f4") @ state.astype("f4")).astype(q.dtype)

    keys = {"dtypes": "bfloat16", "shapes": [[131, 5, 135]], **SMALL}
    assert not causes(lambda q, k, v: kernel(q, k, v), op, **keys)
    assert causes(lambda q, k, v: kernel(q, k, v, 1), op, **keys) == VALUE


def test_a_sum_of_integers_that_is_scaled_may_be_done_in_floats(causes):
    signature = "a[m,k]:int8, b[k]:int8, scale[m] -> y[m]"
    op = orchestrator.op(signature, domain={"scale": (0.001, 1)})(lambda a, b, s: (a @ b) * s)

    def dequantising(dtype):
        return lambda a, b, scale: np.cumsum((a * scale[:, None]).astype(dtype) * b, 1, "f4")[:, -1]

    keys = {"shapes": [[24, 5], [11, 37]], **SMALL}
    assert not causes(dequantising("f4"), op, **keys)
    assert causes(dequantising("f2"), op, **keys) == VALUE


def test_overflow_in_another_order_is_excused_but_not_at_ordinary_sizes(causes):
    op = orchestrator.op("gate, up -> y")(lambda gate, up: 0.5 * gate * (1 + np.tanh(gate)) * up)

    def with_tanh(tanh):
        return np.errstate(all="ignore")(lambda gate, up: up * gate * (1 + tanh(gate)) / 2)

    keys = {"shapes": [[3000]], **SMALL}
    assert not causes(with_tanh(np.tanh), op, **keys)
    assert causes(with_tanh(lambda x: np.expm1(2 * x) / (np.exp(2 * x) + 1)), op, **keys) == VALUE


def test_nan_matches_infinity_but_not_the_finite_answer_to_an_empty_set(causes):
    @orchestrator.op("a, b -> total, share")
    def merge(a, b):
        total = np.logaddexp(a, b)
        return total, np.where(np.isneginf(total), 0, np.exp(a - total))

    def merging(guards):
        @np.errstate(all="ignore")
        def kernel(a, b):
            top = np.maximum(a, b)
            first, second, is_empty = np.exp(a - top), np.exp(b - top), guards & (top == -np.inf)
            total = np.where(top == -np.inf, top, top + np.log1p(first * second))
            return total, np.where(is_empty, 0, first / (first + second))

        return kernel

    keys = {"shapes": [[3000]], **SMALL}
    assert not causes(merging(True), merge, **keys)
    assert causes(merging(False), merge, **keys) == VALUE


def test_a_function_imported_from_scipy_is_followed(runner_for):
    op = orchestrator.op("x[m,k] -> y[m]")(lambda x: logsumexp(x, axis=-1))

    def kernel(x):
        top = x.max(-1)
        return top + np.log(np.exp(x - top[:, None]).sum(-1))

    runner = runner_for(kernel, op, shapes=[[999, 5]], inputs="wide", **SMALL)
    assert {(r.status, r.reason) for r in map(runner.run, runner.matrix)} == {("pass", None)}


def test_every_element_of_a_gradient_is_judged(causes):
    def one_column_off(x, w, dy, eps):
        dx, dw = norm_gradient(x, w, dy, eps)
        dx[:, 101] *= 1.01
        return dx, dw

    keys = {"shapes": [[4, 300]], "directions": "backward", "layouts": "contiguous"}
    assert causes(two_pass, scaled_norm, backward=in_float32(one_column_off), **keys) == GRADIENT


def test_a_reference_that_cannot_be_followed_is_estimated_and_says_so(runner_for):
    op = orchestrator.op("x -> y", domain={"x": (-3, 3)})(lambda x: np.vectorize(math.erf)(x))
    keys = {"shapes": [[50]], "inputs": "normal", "layouts": "contiguous"}

    def results(scale):
        runner = runner_for(
            in_float32(lambda x: erf(x) * scale),
            op,
            backward=in_float32(lambda x, dy: dy * np.exp(-x * x) * (2 * scale / np.pi**0.5)),
            **keys,
        )
        return {case.direction: runner.run(case) for case in runner.matrix}

    right, wrong = results(1), results(1.001)
    for direction, what in (("forward", "the whole reference"), ("backward", "the gradient")):
        assert right[direction].status == "pass" and wrong[direction].status == "fail"
        assert right[direction].reason == f"{ESTIMATED} {what}"
        assert right[direction].reason in wrong[direction].failure.pattern


@pytest.mark.extras
@pytest.mark.parametrize("style", ["tensors", "methods", "converting"])
def test_a_reference_in_torch_gets_the_same_verdicts(runner_for, causes, style):
    torch = pytest.importorskip("torch")
    reference = {
        "tensors": lambda x: 1 + torch.tanh(x),
        "methods": lambda x: 1 + x.tanh(),
        "converting": lambda x: (1 + torch.tanh(torch.from_numpy(x))).numpy(),
    }[style]
    op = orchestrator.op("x -> y", domain={"x": (-8, 8)})(reference)

    def right(x):
        return 1 + np.nextafter(np.tanh(x), np.float32(0))

    def slope(scale):
        return lambda x, dy: dy * scale / np.cosh(x) ** 2

    keys = {"shapes": [[1], [300]], "layouts": "contiguous"}
    assert not causes(right, op, backward=slope(1), **keys)
    assert causes(lambda x: right(x) + 1e-5, op, backward=slope(1.01), **keys) == VALUE | GRADIENT
    runner = runner_for(right, op, **keys)
    assert runner.run(runner.matrix[0]).reason is None
