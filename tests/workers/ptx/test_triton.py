"""What Triton's compiler makes."""

import importlib

import ml_dtypes
import numpy as np
import pytest

from tests.workers.ptx.launching import aligned
from workers.ptx import Fault

pytestmark = pytest.mark.extras
NAMES = ["add", "gelu", "softmax", "rms_norm", "running_sum", "transpose", "matmul", "attention"]


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    pytest.importorskip("triton")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield importlib.import_module("tests.workers.ptx.triton_kernels")


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, ml_dtypes.bfloat16) for name in NAMES), ("matmul", np.float32)]
)
def test_ordinary_kernels_are_right_and_raise_no_alarm(kernels, name, dtype):
    example = kernels.examples(dtype, 32, 192)[name]
    got, *inputs = example.arguments
    expected = example.expected(*(np.asarray(each, np.float64) for each in inputs))
    launch = example.compile()
    for seed in range(2):
        got[:] = 0
        launch(seed)
        error = abs(got.astype(np.float64) - expected)
        assert error.max() <= 2.0**-7 * abs(expected).max()


def ones(*shape):
    return aligned(np.ones(shape, np.float32))


@pytest.mark.parametrize("block", [1, 32])
def test_warps_that_repeat_a_load_and_drop_its_value_do_not_race(kernels, block):
    x = ones(8 * block)
    example = kernels.Example(kernels.double_in_place, (8,), [x], {"BLOCK": block}, None)
    launch = example.compile()
    for seed in range(4):
        launch(seed)
    assert set(x) == {16}


@pytest.mark.parametrize("name", ["sum_under_lock", "sum_by_atomics", "sum_without_lock"])
def test_programs_share_a_sum_only_through_a_lock_or_atomics(kernels, name):
    arguments = [ones(64), aligned([0], np.int32), ones(50, 64)]
    launch = kernels.Example(
        getattr(kernels, name), (50,), arguments, {"BLOCK": 64}, None
    ).compile()
    if name == "sum_without_lock":
        with pytest.raises(Fault, match=r"race on byte \d+ of `a`.*triton_kernels.py:\d+"):
            launch()
    else:
        launch()
        assert set(arguments[0]) == {51}


def test_a_program_reads_its_own_stores_only_after_a_barrier(kernels):
    def launch(waits, seed):
        arguments = [ones(512), ones(512), aligned(np.arange(512), np.float32)]
        constants = {"BLOCK": 512, "WAITS": waits}
        example = kernels.Example(kernels.reverse_through_memory, (1,), arguments, constants, None)
        example.compile()(seed)
        return arguments[0].tolist()

    for seed in range(4):
        assert launch(True, seed) == list(range(511, -1, -1))
        with pytest.raises(Fault, match="race on byte"):
            launch(False, seed)


def test_a_scalar_that_one_warp_replaces_while_others_need_it_is_a_race_in_any_order(kernels):
    example = kernels.Example(kernels.take_number, (1,), [ones(512), ones(4)], {"BLOCK": 512}, None)
    launch = example.compile()
    for seed in range(12):
        with pytest.raises(Fault, match="race on byte 0 of `b`"):
            launch(seed)
