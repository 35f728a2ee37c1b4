import os
from pathlib import Path

import pytest

from tests.workers.backends.frameworks.running import run_kernels

pytestmark = pytest.mark.extras

SOURCE = """
import time
import tvm
from tvm import te, topi

def neg(x):
    return topi.negative(x)

def same(x):
    return x

def scheduled(x, LANES):
    schedule = tvm.s_tir.Schedule(te.create_prim_func([x, te.compute(x.shape, lambda i: -x[i])]))
    schedule.split(*schedule.get_loops(schedule.get_sblock("compute")), [None, LANES])
    return schedule

def normal_diag_sample(mean, scale, eps):
    return mean + scale * eps

def sums(mean, scale, eps, dy):
    return topi.sum(dy, 0), topi.sum(dy * eps, 0)

def unwritten(x):
    return te.extern(x.shape, [x], lambda inputs, outputs: tvm.tirx.Evaluate(0))

def unbuildable(x):
    return te.compute(x.shape, lambda i, j: x[i, j])

def slow(x):
    time.sleep(4)
    return neg(x)
"""
SUITE = """
op = "neg"
shapes = [[37]]
inputs = ["normal"]

[[kernel]]
name = "shapes"
shapes = [[0], [], [3, 19]]
dtypes = ["bfloat16", "int64"]

[[kernel]]
name = "same"
op = "cast"
entry = "same"
dtypes = ["float8_e4m3fn"]

[[kernel]]
name = "scheduled"
entry = "scheduled"
tune = { LANES = [8, 16] }

[[kernel]]
name = "backward"
op = "normal_diag_sample"
backward = "sums"
shapes = [[5, 7]]

[[kernel]]
name = "unwritten"
entry = "unwritten"

[[kernel]]
name = "unbuildable"
entry = "unbuildable"

[[kernel]]
name = "slow"
entry = "slow"
timeout = 2
"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return run_kernels(tmp_path_factory.mktemp("tvm"), "tvm", SUITE, SOURCE)


def test_each_shape_is_built_and_its_code_is_kept(kernels):
    assert kernels["shapes"].statuses == {"pass"}
    builds = Path(os.environ["ORCHESTRATE_CACHE"]) / "builds"
    assert len(list(builds.glob("*/forward_3x19.tir"))) == 2
    assert ["define" in path.read_text() for path in builds.glob("*/forward_3x19.ll")] == [True] * 2
    assert len(list(builds.glob("*/forward_scalar.ll"))) == 2


def test_an_entry_may_return_its_input_or_a_schedule(kernels):
    assert kernels["same"].statuses == kernels["scheduled"].statuses == {"pass"}


def test_a_backward_may_have_two_outputs(kernels):
    assert kernels["backward"].only("backward").statuses == {"pass"}


def test_an_output_that_is_never_written_is_a_fault_of_memory(kernels):
    assert kernels["unwritten"].checks == {"memory"}


def test_an_expression_that_tvm_refuses_is_a_build_error(kernels):
    assert kernels["unbuildable"].statuses == {"error"}
    assert kernels["unbuildable"].checks == {"build"}


def test_building_does_not_count_against_the_deadline(kernels):
    assert kernels["slow"].statuses == {"pass"}
