"""Right kernels of the ops whose cases cost most pass, at quick effort.

For all cases and other seeds: `orchestrate run tests/verdicts/right/slow/*.toml --seed N`.
"""

from contextlib import closing
from pathlib import Path

import pytest

from orchestrator.suite import load_suites
from tests.workers.real_worker import RealWorker
from workers.runner.runner import BOUND_TOO_WIDE, NOTHING_TO_JUDGE

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["blas", "images", "recurrences", "training"])
def test_right_kernels_pass_and_nearly_every_case_is_judged(family):
    kernels = load_suites([str(Path(__file__).parent / f"right/slow/{family}.toml")])
    with closing(RealWorker(kernels, "quick")) as worker:
        for kernel in kernels:
            results = worker.run(kernel.name)
            others = [result for result in results if result.status != "pass"]
            assert [r for r in others if r.reason not in (BOUND_TOO_WIDE, NOTHING_TO_JUDGE)] == []
            assert len(others) <= len(results) / 10, kernel.name
