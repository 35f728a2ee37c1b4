"""A bound that zeros would meet earns no pass, and still fails what lies outside it."""

from dataclasses import replace

import numpy as np
import pytest

from orchestrator.suite import load_table
from workers.model.bound import ErrorBound
from workers.model.job import Settings
from workers.node import cpu_devices
from workers.oracle.wide_bounds import count_too_wide
from workers.runner.runner import BOUND_TOO_WIDE, Runner

LONG_ROWS = {"compute": "bfloat16", "shapes": [[4, 4096]], "inputs": ["normal"]}


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@pytest.fixture
def first(runner_for):
    def run(kernel, op, **keys):
        runner = runner_for(kernel, op, **keys)
        return runner.run(runner.matrix[0])

    return run


@pytest.mark.parametrize("kernel", [np.zeros_like, softmax])
@pytest.mark.parametrize("inputs", ["normal", {"x": "normal(0, 4)"}])
def test_an_empty_bound_is_a_skip_whatever_the_kernel(first, kernel, inputs):
    result = first(kernel, "softmax", **LONG_ROWS | {"inputs": [inputs]})
    assert (result.status, result.reason) == ("skip", BOUND_TOO_WIDE)
    assert (result.judged, result.unjudged, result.too_wide) == (0, 16384, 16384)


@pytest.mark.parametrize("value", [1.0, np.nan])
def test_a_result_outside_a_wide_bound_still_fails(first, value):
    assert first(lambda x: np.full_like(x, value), "softmax", **LONG_ROWS).status == "fail"


@pytest.mark.parametrize("size", [3, 100])
def test_a_tolerance_can_empty_the_bound(first, size):
    keys = {"shapes": [[size]], "inputs": [{"x": "uniform(0.001, 0.002)"}]}
    assert first(np.zeros_like, "tanh", tolerance={"atol": 0.01}, **keys).reason == BOUND_TOO_WIDE
    assert first(np.zeros_like, "tanh", tolerance={"atol": 1e-4}, **keys).status == "fail"


def test_golden_values_under_an_empty_bound_are_no_pass(runner_for):
    golden = {"inputs": {"x": [0.001, 0.002]}, "expect": {"y": [0.001, 0.002]}}
    runner = runner_for(np.zeros_like, "tanh", tolerance={"atol": 0.01}, goldens=[golden])
    (case,) = (case for case in runner.matrix if case.golden is not None)
    assert runner.run(case).reason == BOUND_TOO_WIDE


def test_only_the_elements_that_zero_would_meet_are_counted(runner_for):
    keys = {"shapes": [[200]], "inputs": [{"x": "uniform(0, 1)"}], "tolerance": {"atol": 0.3}}
    runner = runner_for(np.abs, "abs", **keys)
    small = np.count_nonzero(runner.case_data(runner.matrix[0]).inputs["x"] <= 0.3)
    result = runner.run(runner.matrix[0])
    assert (result.status, result.too_wide, result.judged) == ("pass", small, 200 - small)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("kernel", "op", "shape", "inputs"),
    [
        (gelu, "gelu_tanh", [300], "uniform(-12, 3)"),  # It cancels, among larger elements.
        (gelu, "gelu_tanh", [2], "uniform(-9, -8)"),
        (softmax, "softmax", [3, 50], "normal(0, 100)"),
        (np.zeros_like, "relu", [50], "uniform(-2, -1)"),
        (lambda x, axis: x.sum(axis), "sum", [3, 50], "constant(0)"),
    ],
)
def test_zero_under_a_small_bound_is_judged(first, kernel, op, shape, inputs):
    result = first(kernel, op, shapes=[shape], inputs=[{"x": inputs}])
    assert (result.status, result.unjudged, result.judged) == ("pass", 0, None)


def test_the_typical_error_judges_where_the_worst_case_is_empty(first):
    keys = {"shapes": [[2, 400_000]], "attrs": {"axis": -1}}

    def total(x, axis):
        return x.sum(axis)

    result = first(total, "sum", inputs=["normal"], **keys)
    assert (result.status, result.unjudged) == ("pass", 0)
    assert (
        first(lambda x, axis: 0 * total(x, axis), "sum", inputs=["normal"], **keys).status == "fail"
    )
    assert first(total, "sum", inputs=[{"x": "uniform(-1, 1)"}], **keys).reason == BOUND_TOO_WIDE


@pytest.mark.parametrize(("rivals", "too_wide"), [([0, 0, 0], 0), ([1, 1, 0], 1), ([0, 1, 1], 3)])
def test_an_index_that_may_as_well_be_0_is_not_judged(runner_for, rivals, too_wide):
    runner = runner_for(np.argmax, "argmax", shapes=[[3, 9]], attrs={"axis": -1})
    case_data = runner.case_data(runner.matrix[0])
    (expected,) = case_data.expected.values()
    bound = ErrorBound(also_right=lambda got: np.array(rivals, bool))
    expected = replace(expected, value=np.array([0, 4, 7]), bound=bound)
    assert count_too_wide(expected, case_data) == too_wide


@pytest.mark.parametrize(
    ("offset", "factor", "status"),
    [
        (1e2, 1, "pass"),
        (1e2, 1.01, "fail"),
        (1e6, 1, "skip"),
        (1e6, 1.01, "skip"),
        (1e6, 0, "fail"),
    ],
)
def test_a_reference_whose_bound_leaves_the_scale_open_gives_no_pass(
    tmp_path, offset, factor, status
):
    (tmp_path / "m.py").write_text(
        f"import numpy as np\n"
        f"def f(x): return (x + {offset}) - {offset}\n"
        f"def kernel(x): return x * {factor}\n"
        f"def example(): return [np.random.default_rng(0).uniform(1, 2, (8, 8)).astype('f')]\n"
    )
    names = {"reference": "f", "example": "example", "entry": "kernel"}
    kernel = load_table({key: f"{tmp_path}/m.py:{name}" for key, name in names.items()})
    runner = Runner(kernel, kernel.variants[0], cpu_devices("here")[0], Settings(0, "quick"))
    assert runner.run(runner.matrix[0]).status == status
