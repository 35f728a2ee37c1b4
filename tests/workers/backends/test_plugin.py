"""A back end from another package, with kinds of device of its own, through every command."""

import ast
import json
import os
import subprocess
import sys

import pytest

from tests.orchestrator.pools.cluster import Cluster
from tests.support import REPOSITORY, orchestrate, run_suite, write_files
from workers.backends import BUILT_IN

PLUGIN = {
    "acme/__init__.py": "",
    "acme/backend.py": """
        import os

        from orchestrator.backend import ArrayProgram, Backend, Device, DeviceKind, load_entries

        class Program(ArrayProgram):
            def __init__(self, request):
                self.entries = load_entries(request.kernel)

            def to_device(self, array):
                return array

            def to_host(self, array):
                return array

            def call(self, direction, arrays, keywords):
                return self.entries[direction](*arrays, **keywords)

        class Undeclared(Backend):
            name, convention, runs_on = "plain", "array", ("dsp",)

            def find_devices(self, node):
                indices = range(int(os.environ.get("ACME_DEVICES", 2)))
                (kind,), features = self.runs_on, frozenset({"int4"})
                return [Device(node, kind, i, f"Acme {kind}", 2**30, features) for i in indices]

            def build(self, request):
                return Program(request)

        class Acme(Undeclared):
            name, aliases, imports, runs_on = "acme", ("acme_npu",), ("acme",), ("npu",)
            device_kinds = (
                DeviceKind("npu", "plug in an Acme card", "ACME", False, "ACME_VISIBLE"),
            )

            def repro_facts(self, kernel, entry):
                return {"firmware": 7}

        ACME, PLAIN = Acme(), Undeclared()
    """,
    "acme/repro_launcher.py": """
        def to_device(case, array):
            return array

        def to_host(array):
            return array

        def call(case, function, arguments, keywords):
            print("Acme's launcher, firmware", case["firmware"])
            return function(*arguments, **keywords)
    """,
    "acme-1.dist-info/METADATA": "Name: acme\nVersion: 1\n",
    "acme-1.dist-info/entry_points.txt": """
        [orchestrate.backends]
        acme = acme.backend:ACME
        plain = acme.backend:PLAIN
    """,
}
KERNELS = """
    import os

    import acme

    def right(x):
        return x.clip(0, 6)

    def wrong(x):
        return x.clip(0, 6) + 1

    def sees(x):
        raise ValueError(f"sees card {os.environ['ACME_VISIBLE']}")
"""
SUITE = """
    defaults = { op = "relu6", source = "kernels.py", shapes = [[3]], inputs = "normal" }
    kernel = [
        { name = "right", entry = "right" },
        { name = "wrong", entry = "wrong", backend = "Acme-NPU" },
        { name = "sees", entry = "sees" },
        { name = "ruled", entry = "wrong", skip = { device_kind = "NPU", reason = "not there" } },
        { name = "plain", entry = "right", backend = "plain" },
    ]
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    write_files(tmp_path / "site", PLUGIN)
    write_files(tmp_path, {"kernels.py": KERNELS, "suite.toml": SUITE})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("ACME_VISIBLE", "7,4")
    return tmp_path


def statuses(finished):
    return {(result["kernel"], result["device"]): result["status"] for result in finished.results}


def expected_statuses(npus):
    on_npu = {"right": "pass", "wrong": "fail", "sees": "error", "ruled": "skip"}
    plain = {("plain", "dsp:0"): "pass", ("plain", "dsp:1"): "pass"}
    return plain | {(k, f"npu:{i}"): status for k, status in on_npu.items() for i in range(npus)}


@pytest.mark.parametrize("ray", [False, True], ids=["no ray", "ray"])
def test_kernels_run_on_each_of_its_devices(project, ray):
    finished = run_suite(project, "suite.toml", "--spread", "each", "-j", "4", ray=ray)
    assert statuses(finished) == expected_statuses(npus=2), finished.text
    seen = {r["device"]: r["message"] for r in finished.results if r["kernel"] == "sees"}
    assert "sees card 7" in seen["npu:0"] and "sees card 4" in seen["npu:1"]


@pytest.mark.slow
def test_a_cluster_offers_as_many_devices_as_it_has_of_their_resource(project):
    cluster = Cluster()
    try:
        cluster.add("head", resources={"ACME": 1}, labels={"device-model": "Roadrunner"})
        flags = "--address", cluster.address, "--spread", "each"
        finished = run_suite(project, "suite.toml", *flags, ray=True, env=cluster.env)
    finally:
        cluster.close()
    assert statuses(finished) == expected_statuses(npus=1), finished.text
    assert {result["device_model"] for result in finished.results} == {"Roadrunner", "Acme dsp"}


def test_devices_lists_them(project):
    rows = [line.split() for line in orchestrate(project, "devices").text.splitlines()]
    assert ["npu:0-1", "Acme", "npu", "1.0", "GiB", "int4"] in rows
    assert ["acme", "ready", "Acme", "npu"] in rows
    assert ["plain", "ready", "Acme", "dsp"] in rows


@pytest.mark.parametrize(
    ("devices", "required", "status", "words"),
    [
        ("2", "acme:npu:2", 0, "pass"),
        ("2", "acme::3", 3, "is not met: 2 found"),
        ("0", "acme", 3, "is not met: plug in an Acme card"),
        ("0", "plain", 3, "is not met: no dsp device was found"),
    ],
)
def test_require_counts_them(project, monkeypatch, devices, required, status, words):
    monkeypatch.setenv("ACME_DEVICES", devices)
    finished = run_suite(project, "suite.toml", "-k", "right", "--require", required)
    assert finished.status == status and words in " ".join(finished.text.split()), finished.text


def test_a_failure_is_reproduced_on_its_device_and_saved_with_its_launcher(project):
    failed = run_suite(project, "suite.toml", "-k", "wrong").with_status("fail")[0]
    again = orchestrate(project, "repro", failed["id"], "--device", "npu:1", "--save", "saved")
    assert again.status == 1 and "npu:1 (Acme npu)" in again.text, again.text
    assert json.loads((project / "saved/case.json").read_text())["device"]["kind"] == "npu"

    def script():
        command = [sys.executable, project / "saved/repro.py"]
        return subprocess.run(command, capture_output=True, text=True)

    done = script()
    assert done.returncode == 1 and "Acme's launcher, firmware 7" in done.stdout, done
    source = project / "saved/kernel/kernels.py"
    source.write_text(source.read_text().replace(" + 1", ""))
    assert script().returncode == 0


def test_no_back_end_is_named_outside_the_back_ends():
    named = {
        (path.relative_to(REPOSITORY).as_posix(), node.value)
        for package in ("orchestrator", "workers")
        for path in (REPOSITORY / package).rglob("*.py")
        if not path.is_relative_to(REPOSITORY / "workers/backends")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and node.value in BUILT_IN
    }
    # There these words mean a reference's library, a tensor or dim `c`, a solution's language, a
    # starter or the interpreter.
    other_meanings = (
        *("workers/ops/functions/", "workers/ops/graph/", "workers/ops/user/", "workers/ptx/"),
        *(
            "workers/model/function.py",
            "workers/ops/off_the_gpu.py",
            "workers/runner/gaming.py",
            "workers/node.py",
        ),
        *(
            "workers/ops/catalogue/",
            "workers/system/fusion.py",
            "orchestrator/cli/init.py",
            "orchestrator/suite/solutions.py",
        ),
    )
    assert {each for each in named if not each[0].startswith(other_meanings)} == set()
