"""Faults of released libraries, found by suites that name an op and a function and no input."""

import re

import pytest

from tests.workers.backends.frameworks.running import run_kernels

NUMPY = """
import numpy as np

def poisson(rate, seed, offset):
    return np.random.default_rng([seed, offset]).poisson(rate).astype(rate.dtype)
"""
TORCH = """
import torch

def bernoulli_log_prob(x, probs):
    return torch.distributions.Bernoulli(probs).log_prob(x)
"""
TVM = """
from tvm import te

def relu6(x):
    return te.compute(x.shape, lambda *i: te.min(te.max(x(*i), 0), 6))
"""


def failures(outcome, check):
    return [r for r in outcome.results if r["status"] == "fail" and r["check"] == check]


def says(results, pattern):
    return any(re.search(pattern, result["message"]) for result in results)


def test_numpy_sums_float16_columns_in_float16(tmp_path):
    suite = '[[kernel]]\nop = "sum"\nentry = "numpy:sum"\ndtypes = ["float16"]'
    found = failures(run_kernels(tmp_path, "python", suite)["sum-python"], "value")
    assert says([result for result in found if "axis=0/ones" in result["id"]], "is 2048, not")


def test_numpy_draws_from_too_wide_a_poisson_at_huge_rates(tmp_path):
    suite = '[[kernel]]\nop = "poisson"\ndtypes = ["float64"]'
    outcome = run_kernels(tmp_path, "python", suite, NUMPY, "--effort", "quick")["poisson-python"]
    found = failures(outcome, "distribution")
    assert found and all("/large" in result["id"] for result in found)


@pytest.mark.extras
def test_torch_loses_certain_outcomes(tmp_path):
    suite = """
    [[kernel]]
    op = "bce_with_logits"
    entry = "torch.nn.functional:binary_cross_entropy_with_logits"
    kwargs = { reduction = "none" }

    [[kernel]]
    op = "bernoulli_log_prob"
    """
    kernels = run_kernels(tmp_path, "torch", suite, TORCH)
    bce, log_prob = (kernels[f"{op}-torch"] for op in ("bce_with_logits", "bernoulli_log_prob"))
    assert says(failures(bce, "value"), r"is nan, not 0, for logits = -inf, target = 0\b")
    assert says(failures(log_prob, "value"), r"is -15\.94\d*, not -inf, for x = 1, probs = 0 ")


@pytest.mark.extras
def test_tvm_clamps_nan_to_zero(tmp_path):
    outcome = run_kernels(tmp_path, "tvm", '[[kernel]]\nop = "relu6"', TVM)["relu6-tvm"]
    assert says(failures(outcome, "value"), "is 0, not nan, for x = nan")


@pytest.mark.extras
def test_jax_takes_the_logarithm_of_a_subnormal_for_that_of_zero(tmp_path):
    suite = """
    op = "log"
    entry = "jax.numpy:log"

    [[kernel]]

    [[kernel]]
    name = "declared"
    subnormals = "flush"
    """
    kernels = run_kernels(tmp_path, "jax", suite)
    assert says(failures(kernels["log-jax"], "value"), r"is -inf, not -\d.*e-(3[89]|4\d)")
    assert kernels["declared"].statuses == {"pass"}
