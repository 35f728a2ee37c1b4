"""Running kernels that are given as Python values, and reading their results."""

from pathlib import Path

from tests.suite_files import write_suite
from tests.support import run_suite, write_files

KERNELS = Path(__file__).parent / "kernels"
POCL_MODELS = ("pthread-", "cpu-")
"""How the names of PoCL's CPU devices start. Only they work in the host's guarded memory."""


def run_kernels(folder, env, kernels, files=(), **defaults):
    write_files(folder, dict(files))
    suite = write_suite(folder, kernels, **{"layouts": ["contiguous"], **defaults})
    results = run_suite(folder, suite, "-j", "1", env=env).by_kernel()
    assert results.keys() == kernels.keys()
    return results


def statuses(results):
    return {result["status"] for result in results}


def verdicts(results):
    """The status and check of all that did not pass."""
    return {(each["status"], each["check"]) for each in results if each["status"] != "pass"}


def assert_all_pass(results):
    everything = [result for of_kernel in results.values() for result in of_kernel]
    assert [(r["id"], r["message"]) for r in everything if r["status"] != "pass"] == []


def message_of(results, status, check):
    """Of a kernel whose cases all end in one way."""
    ends = {(each["status"], each.get("check")) for each in results}
    assert ends == {(status, check)}, [each.get("message") for each in results]
    return results[0]["message"]
