"""Right implementations pass, whatever their order, method or intermediate rounding.

For other seeds: `orchestrate run tests/verdicts/right/*.toml --seed N`.
"""

import re
from contextlib import closing
from pathlib import Path

import pytest

from orchestrator.suite import load_suites
from tests.workers.real_worker import RealWorker
from workers.runner.runner import BOUND_TOO_WIDE, NOTHING_TO_JUDGE

KERNELS = load_suites(sorted(map(str, (Path(__file__).parent / "right").glob("*.toml"))))


@pytest.fixture(scope="module")
def worker():
    with closing(RealWorker(KERNELS, "standard")) as worker:
        yield worker


def test_no_right_kernel_is_left_out():
    assert len(KERNELS) == 66


@pytest.mark.parametrize("name", [kernel.name for kernel in KERNELS])
def test_a_right_kernel_passes_every_case(name, worker):
    results = list(worker.results_of_every_variant(name))
    others = [(r.status, r.failure or r.reason, r.id) for r in results if r.status != "pass"]
    too_wide = [other for other in others if other[:2] == ("skip", BOUND_TOO_WIDE)]
    others = [other for other in others if other not in too_wide]
    if name == "attention-control":  # The worst case of a score over 40,000 terms says nothing.
        too_wide = [each for each in too_wide if not re.search(r"/1x1x1x1x\d{5}", each[2])]
    assert len(too_wide) <= len(results) / 50, too_wide
    # At this seed, one case of attention has no defined answer.
    expected = [("skip", NOTHING_TO_JUDGE)] if name == "attention-control" else []
    assert [other[:2] for other in others] == expected, others[:5]
