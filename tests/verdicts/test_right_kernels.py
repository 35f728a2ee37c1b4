"""Right implementations pass, whatever their order, method or intermediate rounding.

For other seeds: `orchestrate run tests/verdicts/right/*.toml --seed N`.
"""

from pathlib import Path

import pytest

from orchestrator.suite import load_suites
from tests.verdicts.hunt import first_failure
from workers.model.job import Settings
from workers.node import cpu_devices
from workers.worker import Worker

KERNELS = load_suites(sorted(map(str, (Path(__file__).parent / "right").glob("*.toml"))))


@pytest.fixture(scope="module")
def worker():
    worker = Worker(cpu_devices("here")[0], KERNELS, Settings())
    yield worker
    worker.close()


@pytest.mark.parametrize("index", range(len(KERNELS)), ids=[kernel.name for kernel in KERNELS])
def test_a_right_kernel_passes_every_case(index, worker):
    result = first_failure(worker, index, KERNELS[index])
    assert result is None, (result.id, result.status, result.failure)
