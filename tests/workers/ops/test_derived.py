"""A catalogue op that takes its bound from its reference never settles for an estimate."""

import numpy as np
import pytest

from tests.workers.ops.case_data import generate
from workers.model.case import Case, Shape
from workers.model.result import Failed
from workers.ops.derived import derived


@pytest.mark.parametrize(
    ("reference", "direction", "message"),
    [
        (np.sinc, "forward", "no rule bounds sinc"),
        (lambda x: x.no_such_method(), "forward", "no_such_method"),
        (lambda x: np.maximum.accumulate(x), "backward", "no known gradient"),
    ],
)
def test_a_step_without_a_rule_is_an_error(reference, direction, message):
    op = derived(name="f", signature="x -> y", reference=reference, differentiable=("x",))
    with pytest.raises(Failed) as caught:
        _ = generate(op, Case(Shape((5,)), {}, "normal", direction=direction)).expected
    assert caught.value.status == "error" and message in caught.value.failure.message
