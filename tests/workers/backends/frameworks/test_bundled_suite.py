"""The faults that suites/frameworks.toml records are in the installed releases."""

import pytest

from tests.support import need, run_suite

pytestmark = pytest.mark.extras


@pytest.mark.parametrize("backend", ["torch", "jax", "paddle", "tvm"])
def test_every_example_of_a_known_fault_fails(tmp_path, backend):
    need(backend)
    flags = ("--backend", backend, "-k", "*/example=*", "-j", "1")
    finished = run_suite(tmp_path, "frameworks", *flags)
    assert finished.status == 0, finished.text
    assert finished.statuses - {"pass"} == {"xfail"}
