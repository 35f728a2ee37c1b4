"""Every planted fault is reported by the right check, at default effort and with no hints."""

import tomllib
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from orchestrator.suite import load_suites
from tests.support import SUITES
from tests.workers.real_worker import RealWorker
from workers.model.job import RunCases
from workers.model.result import FAILING

EXPECTED = {
    name: entry
    for path in sorted(Path(__file__).parent.glob("faults_*.toml"))
    for name, entry in tomllib.loads(path.read_text()).items()
}
KINDS = {
    *("tail", "index-width", "empty", "non-finite", "range", "domain-edge", "accumulator"),
    *("ties-and-integers", "out-of-bounds", "unwritten", "side-effect", "layout", "state"),
    *("gradient", "ragged", "biased-sampler", "correlated-sampler", "hang", "precision", "formula"),
    *("flat-slice", "clustered", "dispatch"),
}
QUICK = {
    name
    for family in ("elementwise", "structured")
    for name in tomllib.loads(Path(__file__).with_name(f"faults_{family}.toml").read_text())
}
NO_HINTS = {"name", "op", "source", "entry", "dtypes", "backward", "args", "flags", "timeout"}


@pytest.fixture(scope="module")
def kernels():
    """Those that never return get a short deadline, only to save time."""
    return [
        replace(kernel, timeout=1.0) if EXPECTED[kernel.name]["kind"] == "hang" else kernel
        for kernel in load_suites([str(SUITES / "faults.toml")])
    ]


@pytest.fixture(scope="module")
def worker(kernels):
    with closing(RealWorker(kernels, "standard")) as worker:
        yield worker


def test_the_faults_are_many_and_of_every_kind(kernels):
    assert sorted(kernel.name for kernel in kernels) == sorted(EXPECTED)
    assert len(kernels) > 153
    assert {entry["kind"] for entry in EXPECTED.values()} == KINDS


def test_no_entry_hints_at_its_fault():
    suites = [tomllib.loads(path.read_text()) for path in (SUITES / "faults").glob("*.toml")]
    entries = [entry for suite in suites for entry in suite["kernel"]]
    assert len(entries) == len(EXPECTED)
    for entry in (*entries, *(suite.get("defaults", {}) for suite in suites)):
        assert entry.keys() <= NO_HINTS, entry


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in EXPECTED]
)
def test_a_fault_is_reported_by_the_right_check(name, worker):
    expected = EXPECTED[name]

    def is_expected(result):
        if "status" in expected:
            return result.status == expected["status"]
        return result.status != "error" and result.failure.check == expected["check"]

    others, results = [], worker.results_of_every_variant(name)
    if "case" in expected:  # It comes late, and must be the reason: an ordinary case passes.
        matrix = worker.matrix(name)
        indices = [at for at, case in enumerate(matrix) if expected["case"] in matrix.id(case)]
        first, *results = worker.submit(RunCases(*worker.build(name), [0, *indices], 60.0)).results
        assert first.status == "pass"
    for result in results:
        if result.status in FAILING:
            if is_expected(result):
                return
            others.append((result.id, result.status, result.failure))
    pytest.fail(f"it failed in another way: {others[0]}" if others else "no case failed")
