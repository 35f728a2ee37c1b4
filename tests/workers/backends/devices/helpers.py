"""Writing a suite from Python values, and reading its results kernel by kernel."""

import json
from collections import defaultdict
from pathlib import Path

import pytest

from tests.support import run_suite, write_files
from workers.backends import find_backend

KERNELS = Path(__file__).parent / "kernels"
POCL_MODELS = ("pthread-", "cpu-")
"""How the names of PoCL's CPU devices start. Only they work in the host's guarded memory."""


def need(backend):
    if missing := find_backend(backend).missing():
        pytest.skip(missing)


def _toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, default=str)


def write_suite(folder, kernels, **defaults):
    """`kernels` has the keys of each kernel by its name."""
    tables = [("[defaults]", defaults)]
    tables += [("[[kernel]]", {"name": name, **keys}) for name, keys in kernels.items()]
    lines = []
    for heading, keys in tables:
        lines += [heading, *(f"{key} = {_toml(value)}" for key, value in keys.items())]
    (folder / "suite.toml").write_text("\n".join(lines))
    return "suite.toml"


def by_kernel(finished):
    assert finished.results, finished.text
    grouped = defaultdict(list)
    for result in finished.results:
        grouped[result["kernel"]].append(result)
    return dict(grouped)


def run_kernels(folder, env, kernels, files=(), **defaults):
    write_files(folder, dict(files))
    suite = write_suite(folder, kernels, **{"layouts": ["contiguous"], **defaults})
    return by_kernel(run_suite(folder, suite, "-j", "1", env=env))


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
