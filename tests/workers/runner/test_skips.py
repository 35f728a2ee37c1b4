"""A case that cannot be run or judged is a skip that says why."""

import numpy as np

from workers.model.case import Case, Shape


def test_a_case_too_large_for_its_device_is_a_skip_with_the_size(runner_for):
    runner = runner_for(np.exp, "exp")
    result = runner.run(Case(Shape((2**40,))))
    assert result.status == "skip" and "8,192.0 GiB" in result.reason


def test_a_case_with_nothing_to_judge_is_no_pass(runner_for):
    runner = runner_for(np.zeros_like, "softmax", shapes=[[2, 3]], inputs=[{"x": "constant(-inf)"}])
    result = runner.run(runner.matrix[0])
    assert result.status == "skip" and "leaves every value" in result.reason
