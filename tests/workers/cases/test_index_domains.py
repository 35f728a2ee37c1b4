"""A kernel's `domain` narrows an op's indices, and never makes them invalid."""

import math

import pytest

from workers.model.result import Skipped
from workers.ops import all_ops

INDICES = [
    (op.name, tensor.name)
    for op in all_ops().values()
    for tensor in op.parsed.inputs
    if "int" in (tensor.dtype or "") and tensor.name in op.domains and op.domains[tensor.name].make
]


@pytest.mark.parametrize("limits", [[0, math.inf], [1, 3], [2, 1000]], ids=str)
@pytest.mark.parametrize(("op", "name"), INDICES)
def test_the_reference_takes_every_index_that_is_made(runner_for, op, name, limits):
    keys = {"domain": {name: limits}, "inputs": ["normal"], "layouts": ["contiguous"]}
    runner = runner_for(lambda *_, **__: None, op, **keys)
    made = 0
    for case in (case for case in runner.matrix if runner.matrix.work(case) < 20_000):
        try:
            case_data = runner.case_data(case)
        except Skipped:
            continue
        indices = case_data.inputs[name]
        assert ((limits[0] <= indices) & (indices <= limits[1])).all()
        assert case_data.expected or case_data.distributions()
        made += 1
    assert made or (limits[0] > 0 and runner.op.domains[name].ordered)


def test_a_target_that_may_not_be_ignored_is_a_class(runner_for):
    runner = runner_for(lambda *_, **__: None, "cross_entropy", domain={"target": [0, math.inf]})
    for case in (case for case in runner.matrix if runner.matrix.work(case) < 20_000):
        case_data = runner.case_data(case)
        target = case_data.inputs["target"]
        is_ignored = target == case.attrs["ignore_index"]
        assert ((target >= 0) & ((target < case_data.geometry.dims["k"]) | is_ignored)).all()
