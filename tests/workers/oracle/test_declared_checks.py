"""What a suite declares about precision, goldens and checks of its own."""

import numpy as np
import pytest


def test_a_kink_may_get_any_slope_but_the_same_everywhere(causes):
    def backward(x, dy):
        at_zero = np.where(np.arange(x.size).reshape(x.shape) < x.size // 8 * 8, body, tail)
        return (dy * np.where(x == 0, at_zero, x > 0)).astype(x.dtype)

    keys = {"backward": backward, "layouts": "contiguous", "effort": "standard"}
    body = tail = 0.5
    assert not causes(lambda x: np.maximum(x, 0), "relu", **keys)
    body, tail = 0, 1
    assert causes(lambda x: np.maximum(x, 0), "relu", **keys) == {("gradient", "inconsistent")}


def test_narrow_operands_fail_until_they_are_declared(causes):
    def matmul(a, b):
        return a.astype(np.float16).astype(np.float32) @ b.astype(np.float16).astype(np.float32)

    assert causes(matmul, "matmul", shapes=[[9, 4099, 7]], inputs="normal") == {
        ("value", "mismatch")
    }
    assert not causes(matmul, "matmul", operands="float16")


def test_a_narrow_compute_type_fails_until_it_is_declared(causes):
    def subtract(a, b):
        return np.asarray(a.astype(np.float32) - b.astype(np.float32), np.float64)

    assert causes(subtract, "sub", dtypes="float64") == {("value", "mismatch")}
    assert not causes(subtract, "sub", dtypes="float64", compute="float32")


def test_goldens_are_held_to_the_digits_that_are_given(causes):
    def golden(value):
        return {"goldens": [{"inputs": {"x": [1.0]}, "expect": {"y": [value]}}], "shapes": [[1]]}

    assert not causes(np.exp, "exp", **golden(2.7183))
    assert causes(np.exp, "exp", **golden(2.7184)) == {("golden", "mismatch")}
    assert causes(np.exp, "exp", **golden(2.7)) == {("golden", "mismatch")}


@pytest.mark.parametrize(
    ("check", "status", "words"),
    [
        (lambda y, n: y.size == n, "pass", None),
        (lambda y: y < 0, "fail", "failed"),
        (lambda x, y: "too small", "fail", "failed: too small"),
        (lambda z: True, "error", "takes `z`; a check can take"),
        (lambda y: 1 / 0, "error", "raised ZeroDivisionError"),
    ],
)
def test_a_custom_check_gets_what_it_names(runner_for, check, status, words):
    runner = runner_for(np.exp, "exp", shapes=[[5]], checks=[check])
    result = runner.run(runner.matrix[0])
    assert result.status == status
    assert words is None or (words in result.failure.message and result.failure.check == "custom")
