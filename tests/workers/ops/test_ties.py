"""Where inputs tie, every right answer passes and the nearby wrong ones do not."""

import numpy as np
import pytest

from tests.workers.ops.case_data import generate
from workers.model.case import Case, Shape
from workers.model.result import Failed
from workers.ops import all_ops
from workers.oracle.outputs import check_values


def passes(name, inputs, outputs, **attrs):
    op, direction = all_ops()[name], "backward" if "dy" in inputs else "forward"
    values = {key: np.array(value, np.float32).tobytes() for key, value in inputs.items()}
    shape = Shape(np.shape(inputs["x"]))
    case_data = generate(
        op, Case(shape, op.default_attrs | attrs, direction=direction, values=values)
    )
    arrays = {name: np.array(each, case_data.dtypes[name].numpy) for name, each in outputs.items()}
    try:
        with np.errstate(all="ignore"):
            check_values(case_data, arrays)
    except Failed as failed:
        assert failed.status == "fail", failed
        return False
    return True


@pytest.mark.parametrize(
    ("dx", "right"),
    [
        ([6, 0, 0], True),
        ([0, 0, 6], True),
        ([3, 0, 3], True),
        ([6, 0, 6], False),
        ([0, 0, 0], False),
        ([9, 0, -3], False),
        ([2, 2, 2], False),
    ],
)
def test_tied_maxima_share_one_gradient(dx, right):
    assert passes("amax", {"x": [[5, 1, 5]], "dy": [6]}, {"dx": [dx]}) == right
    window = {"kernel_size": 2, "padding": 0}
    inputs = {"x": [[[[5, 1], [5, 0]]]], "dy": [6]}
    assert passes("max_pool2d", inputs, {"dx": [[[dx[:2], [dx[2], 0]]]]}, **window) == right


@pytest.mark.parametrize(
    ("indices", "right"),
    [([0, 2], True), ([3, 0], True), ([2, 2], False), ([0, 1], False), ([0, 4], False)],
)
def test_topk_may_pick_any_of_equal_elements_once(indices, right):
    outputs = {"y": [[5, 5]], "indices": [indices]}
    assert passes("topk", {"x": [[5, 1, 5, 5]]}, outputs, top=2) == right


@pytest.mark.parametrize(
    ("dx", "right"), [([8, 7, 9], True), ([9, 7, 8], True), ([8, 7, 8], False), ([7, 8, 9], False)]
)
def test_a_sort_s_gradient_may_follow_any_order_of_equal_elements(dx, right):
    assert passes("sort", {"x": [[5, 1, 5]], "dy": [[7, 8, 9]]}, {"dx": [dx]}) == right
