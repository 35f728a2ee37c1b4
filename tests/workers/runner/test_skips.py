"""A case that cannot be run or judged is a skip that says why."""

import numpy as np
import pytest
from msgspec.structs import replace

from workers.model.case import Case, Shape


def test_a_case_too_large_for_its_device_is_a_skip_with_the_size(runner_for):
    runner = runner_for(np.exp, "exp")
    result = runner.run(Case(Shape((2**40,))))
    assert result.status == "skip" and "8,192.0 GiB" in result.reason


def test_a_case_with_nothing_to_judge_is_no_pass(runner_for):
    runner = runner_for(np.zeros_like, "softmax", shapes=[[2, 3]], inputs=[{"x": "constant(-inf)"}])
    result = runner.run(runner.matrix[0])
    assert result.status == "skip" and "leaves every value" in result.reason


def test_a_cards_worker_has_only_its_share_of_the_host(runner_for):
    runner = runner_for(np.exp, "exp")
    runner.device = replace(runner.device, kind="card", memory=2**40, host_memory=2**20)
    result = runner.run(Case(Shape((2**20,))))
    assert result.status == "skip" and "a worker has 1 MiB" in result.reason


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has 79.11 GiB", "skip"),
        ("CUDA out of memory. Tried to allocate 400.00 GiB. GPU 0 has 79.11 GiB", "error"),
        ("CUDA out of memory. Tried to allocate more than 1EB memory.", "error"),
        ("out of memory. Tried to allocate 2.00 MiB. 78.10 GiB is allocated by PyTorch", "error"),
        ("CUDA error: out of memory", "skip"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "skip"),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes.", "skip"),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1048576 bytes.", "skip"),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 851.61GiB", "error"),
        ("RESOURCE_EXHAUSTED: Out of memory allocating 4398046511104 bytes.", "error"),
        ("RESOURCE_EXHAUSTED: Shared memory size limit exceeded", "error"),
        ("Out of memory error on GPU 0. Cannot allocate 4.000000MB memory on GPU 0", "skip"),
    ],
)
def test_a_full_device_is_a_skip_unless_the_kernel_asks_for_far_too_much(
    runner_for, message, status
):
    def kernel(x):
        raise RuntimeError(message)

    assert runner_for(kernel, "exp").run(Case(Shape((5,)))).status == status
