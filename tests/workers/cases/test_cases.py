"""Which cases there are, and the data that they get."""

import shlex

import numpy as np
import pytest

from tests.workers.ops.case_data import bare_kernel
from workers.cases.matrix import Matrix
from workers.cases.profiles import profiles_of
from workers.ops import all_ops


@pytest.mark.parametrize("name", ["relu6", "add", "sum", "layer_norm", "matmul", "cvm", "poisson"])
def test_ids_are_distinct_and_need_no_quoting_and_more_effort_only_adds(name):
    ids = {}
    for effort in ("quick", "standard", "thorough"):
        matrix = Matrix(*bare_kernel(all_ops()[name]), effort)
        ids[effort] = [matrix.id(case) for case in matrix]
        assert len(set(ids[effort])) == len(matrix)
        assert all(shlex.quote(each) == each for each in ids[effort])
    assert set() < set(ids["quick"]) < set(ids["standard"]) < set(ids["thorough"])


def test_named_axes_multiply_in_full(runner_for):
    keys = {"shapes": [[2, 3], [4, 5]], "inputs": ["normal", "wide"], "seeds": 3}
    runner = runner_for(np.exp, "exp", layouts=["contiguous", "stepped"], **keys)
    assert len(runner.matrix) == 2 * 2 * 3 * 2


def test_generation_stays_inside_where_and_still_tries_edge_sizes(runner_for):
    runner = runner_for(np.exp, "softmax", where=["k % 8 == 0", "k > 0"], effort="standard")
    lengths = {case.shape.sizes[-1] for case in runner.matrix}
    assert all(k and k % 8 == 0 for k in lengths)
    assert {8, 24, 72, 264} <= lengths and max(lengths) > 2**16


def test_data_follows_from_the_seed_and_not_from_the_kernel(runner_for):
    def data(function, seed):
        runner = runner_for(function, "exp", seed=seed, shapes=[[50]], seeds=2, inputs="normal")
        return [runner.case_data(case).inputs["x"].tobytes() for case in list(runner.matrix)[:2]]

    first, second = data(np.exp, 0)
    assert first != second and data(np.log, 0) == [first, second] != data(np.exp, 1)


def test_every_sixteen_bit_value_is_tried(runner_for):
    runner = runner_for(np.exp, "exp", dtypes="float16")
    (case,) = [case for case in runner.matrix if case.inputs == "every"]
    x = runner.case_data(case).inputs["x"]
    patterns = np.arange(2**16, dtype=np.uint16)
    assert set(x.view(np.uint16)) >= set(patterns[~np.isnan(patterns.view(np.float16))])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_every_profile_stays_in_the_declared_domain(runner_for, dtype):
    runner = runner_for(np.exp, "exp", dtypes=dtype, domain={"x": [0.1, 3.3]}, shapes=[[500]])
    assert {case.inputs for case in runner.matrix} >= {"normal", "special", "wide"}
    for case in runner.matrix:
        x = runner.case_data(case).inputs["x"].astype(np.float64)
        assert x.min() >= 0.1 and x.max() <= 3.3


def test_finite_and_flush_leave_out_what_they_name(runner_for):
    runner = runner_for(np.exp, "exp", finite=True, subnormals="flush", shapes=[[2000]])
    x = np.abs(np.concatenate([runner.case_data(case).inputs["x"] for case in runner.matrix]))
    assert np.isfinite(x).all() and x.max() == np.finfo(np.float32).max
    assert x[x > 0].min() == np.finfo(np.float32).tiny


@pytest.mark.parametrize(
    "takes_other_path",
    [lambda x: x.size > 2**16, lambda x: not x.flags.c_contiguous],
    ids=["large", "strided"],
)
def test_a_nan_that_only_one_path_loses_is_found(causes, takes_other_path):
    def relu6(x):
        return np.clip(np.fmax(x, 0) if takes_other_path(x) else x, 0, 6)

    assert {check for check, _ in causes(relu6, "relu6", effort="standard")} == {"value"}


@pytest.mark.parametrize("name", ["relu6", "var", "softmax", "matmul"])
def test_a_shape_of_whole_tiles_gets_every_profile(name):
    op = all_ops()[name]
    kernel, variant = bare_kernel(op)
    cases = Matrix(kernel, variant, "standard")
    tried = {case.inputs for case in cases if case.shape.sizes in ((1024,), (16, 128), (32,) * 3)}
    assert tried >= set(profiles_of(op, variant))
