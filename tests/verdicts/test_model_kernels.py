"""Right kernels for the layers of language models pass, with other methods and roundings.

For all dtypes and other seeds: `orchestrate run tests/verdicts/right/models --seed N`.
"""

from contextlib import closing
from pathlib import Path

import pytest

from orchestrator.suite import load_suites
from tests.workers.real_worker import RealWorker

KERNELS = load_suites([str(Path(__file__).parent / "right" / "models")])

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def worker():
    with closing(RealWorker(KERNELS, "quick")) as worker:
        yield worker


@pytest.mark.parametrize("turn", range(len(KERNELS)), ids=[kernel.name for kernel in KERNELS])
def test_a_right_kernel_passes_every_case(turn, worker):
    kernel = KERNELS[turn]
    results = worker.results(kernel.name, kernel.variants[turn % len(kernel.variants)])
    assert [(r.id, r.failure or r.reason) for r in results if r.status != "pass"] == []
