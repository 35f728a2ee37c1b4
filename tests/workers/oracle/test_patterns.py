"""What a failure says about its wrong elements."""

import numpy as np
import pytest


def failure_of(runner_for, function, op="exp", shape=(61,), inputs="normal"):
    runner = runner_for(function, op, shapes=[shape], inputs=inputs)
    return runner.run(runner.matrix[0]).failure


def zero_tail(x):
    return np.where(np.arange(x.size) < x.size // 8 * 8, np.exp(x), np.float32(0))


@pytest.mark.parametrize(
    ("function", "inputs", "words"),
    [
        (zero_tail, "normal", "only the last n mod 8 elements"),
        (lambda x: np.nan_to_num(np.exp(x), posinf=np.inf), "special", "only NaN inputs"),
        (
            lambda x: np.exp(x).astype(np.float16).astype(x.dtype),
            "normal",
            "errors of float16 size",
        ),
        (lambda x: np.exp(x) * np.float32(1.5), "normal", "1.5 times the expected value"),
        (lambda x: np.exp(np.minimum(x, 1)), "normal", "only where x >= 1"),
    ],
)
def test_the_pattern_is_named(runner_for, function, inputs, words):
    assert words in failure_of(runner_for, function, inputs=inputs).pattern


def test_the_map_shows_where_the_wrong_elements_are(runner_for):
    def corner(a, b):
        y = a @ b
        y[2:, 4:] = 0
        return y

    failure = failure_of(runner_for, corner, "matmul", (4, 3, 6))
    assert failure.map[:4] == ("......", "......", "....##", "....##")
    assert failure.message.endswith("(4 of 24 elements)")


def test_a_kernel_that_is_wrong_only_at_first_fails(runner_for):
    calls = []

    def cold(x):
        calls.append(x)
        return np.exp(x) if len(calls) > 1 else x.copy()

    assert "right when launched again" in failure_of(runner_for, cold).pattern
