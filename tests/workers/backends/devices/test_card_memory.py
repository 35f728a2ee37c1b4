"""Unreadable memory around a CUDA kernel's tensors, on a GPU or through the stand-in driver."""

import subprocess
import sys

import pytest

from tests.suite_files import write_suite
from tests.support import orchestrate, run_suite
from tests.workers.backends.devices.helpers import KERNELS, message_of, run_kernels, statuses
from tests.workers.backends.devices.test_cuda import ENVIRONMENTS

KEYS = {"op": "relu6", "source": KERNELS / "faults.h", "backend": "cuda", "inputs": ["normal"]}
LARGER_THAN_A_GRANULE = 2**19 + 3


@pytest.mark.parametrize("environment", ENVIRONMENTS)
def test_a_stray_read_is_caught_though_its_value_is_not_used(tmp_path, request, environment):
    kernels = {
        "after": {"entry": "reads_and_discards", "shapes": [[5], [LARGER_THAN_A_GRANULE]]},
        "before": {"entry": "reads_before_and_discards"},
        "declared": {"entry": "reads_and_discards", "overread": 4},
        "right": {"entry": "right", "shapes": [[0], [5], [1024], [LARGER_THAN_A_GRANULE]]},
    }
    env = request.getfixturevalue(environment)
    results = run_kernels(tmp_path, env, kernels, shapes=[[5]], **KEYS)

    assert "past the end of a tensor" in message_of(results["after"], "crash", "memory")
    assert "before the start of a tensor" in message_of(results["before"], "crash", "memory")
    assert statuses(results["declared"]) == statuses(results["right"]) == {"pass"}


@pytest.mark.extras
def test_large_mappings_are_freed(tmp_path, stand_in):
    shapes = [[LARGER_THAN_A_GRANULE + more] for more in range(9)]  # The stand-in allows 32.
    results = run_kernels(tmp_path, stand_in, {"k": {"entry": "right"}}, shapes=shapes, **KEYS)
    assert [each["status"] for each in results["k"]] == ["pass"] * 9


@pytest.mark.extras
def test_a_driver_that_refuses_to_map_leaves_the_canaries(tmp_path, stand_in):
    kernels = {name: {"entry": name} for name in ("right", "writes_past_the_end")}
    env = stand_in | {"STAND_IN_DRIVER_MAPS": "refused"}
    results = run_kernels(tmp_path, env, kernels, shapes=[[5]], **KEYS)

    assert statuses(results["right"]) == {"pass"}
    assert "past the end of y" in message_of(results["writes_past_the_end"], "fail", "memory")


@pytest.mark.parametrize("environment", ENVIRONMENTS)
def test_the_saved_script_of_a_stray_read_fails_too(tmp_path, request, environment):
    env = request.getfixturevalue(environment)
    kernels = {"stray": {"entry": "reads_and_discards"}, "right": {"entry": "right"}}
    suite = write_suite(tmp_path, kernels, shapes=[[5]], layouts=["contiguous"], **KEYS)
    assert run_suite(tmp_path, suite, "-j", "1", "--effort", "quick", env=env).status == 1

    said = {}
    for name in kernels:
        orchestrate(tmp_path, "repro", f"{name}/float32/5", "--save", name, env=env)
        command = [sys.executable, tmp_path / name / "repro.py"]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        said[name] = done.returncode, (done.stdout + done.stderr).splitlines()[-1]
    assert said["right"] == (0, "PASSED")
    assert said["stray"][0] == 1 and "CUDA_ERROR_ILLEGAL_ADDRESS" in said["stray"][1]
