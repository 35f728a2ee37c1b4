"""A card is found whatever the suite, and what keeps a run from it is said. No GPU is used."""

import json
import subprocess
import sys

import pytest

from tests.suite_files import write_suite
from tests.support import REPOSITORY, environment, need, orchestrate, run_suite, write_files
from tests.workers.backends.devices.helpers import KERNELS

pytestmark = pytest.mark.extras

ONE_CASE = {
    "op": "relu6",
    "shapes": [[5]],
    "inputs": ["normal"],
    "layouts": ["contiguous"],
    "directions": ["forward"],
}
CUDA_KERNEL = {"source": KERNELS / "faults.h", "backend": "cuda", "entry": "right"}
NUMPY = {"k.py": "def relu6(x):\n    return x.clip(0, 6)\n"}
TRITON = """
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def clamp(x, y, n):
        i = tl.arange(0, 8)
        value = tl.load(x + i, mask=i < n)
        tl.store(y + i, tl.minimum(tl.maximum(value, 0.0), 6.0), mask=i < n)

    def relu6(x):
        y = torch.empty_like(x)
        clamp[(1,)](x, y, x.numel())
        return y
"""


def with_site(folder, env, files):
    """These files shadow the installed packages."""
    write_files(folder / "site", files)
    return env | {"PYTHONPATH": environment(folder / "site")["PYTHONPATH"]}


@pytest.fixture
def no_extra(tmp_path, stand_in):
    return with_site(tmp_path, stand_in, {"cuda/__init__.py": "raise ImportError"})


def python_says(env, code):
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    return (done.stdout + done.stderr).strip()


def last_lines(finished):
    return finished.text.rpartition("\n\n")[2]


def test_a_card_is_listed_with_no_extra_and_named_when_idle(tmp_path, no_extra):
    node = json.loads(orchestrate(tmp_path, "devices", "--no-ray", "--json", env=no_extra).text)
    (card,) = (device for device in node["devices"] if device["kind"] == "cuda")
    assert (card["model"], card["memory"], card["card"]) == ("Stand-in GPU", 2**30, "0001:3b")
    assert "sm_90a" in card["features"]

    write_files(tmp_path, NUMPY)
    suite = write_suite(tmp_path, {"numpy": {"source": "k.py"}, "cuda": CUDA_KERNEL}, **ONE_CASE)
    env = no_extra | {"STAND_IN_DRIVER_VERSION": "12040"}
    finished = run_suite(tmp_path, suite, "-j", "1", env=env)
    assert finished.status == 0
    assert "(Stand-in GPU) stood idle" in last_lines(finished)
    assert "pip install '.[cuda12]'" in last_lines(finished)

    timed = orchestrate(tmp_path, "bench", suite, "-k", "numpy", "--no-ray", env=env)
    assert "(Stand-in GPU) stood idle" in last_lines(timed)


def test_a_driver_that_does_not_start_is_named(tmp_path, no_extra):
    write_files(tmp_path, NUMPY)
    suite = write_suite(tmp_path, {"numpy": {"source": "k.py"}}, **ONE_CASE)
    finished = run_suite(tmp_path, suite, env=no_extra | {"STAND_IN_DRIVER_MISMATCH": "1"})
    assert finished.status == 0
    assert "cuInit with error 803" in last_lines(finished)


def test_a_torch_for_cpus_is_named_once_and_does_not_meet_a_requirement(tmp_path, no_extra):
    need("triton")
    if python_says(no_extra, "import torch; print(torch.version.cuda)") != "None":
        pytest.skip("optional: torch is built for CUDA")
    write_files(tmp_path, {"k.py": TRITON})
    suite = write_suite(tmp_path, {"k": {"source": "k.py"}}, **ONE_CASE)
    flags = "--require", "cuda", "--require", "triton"
    finished = run_suite(tmp_path, suite, *flags, "-j", "1", env=no_extra)

    found = {(result["device"], result["status"]) for result in finished.results}
    assert found == {("cuda:0", "skip"), ("cpu:0", "pass")}
    assert finished.status == 3
    assert finished.text.count("install torch's build for CUDA") == 1
    assert last_lines(finished).count("is not met: nothing was launched") == 2


@pytest.mark.parametrize(
    ("backend", "file", "text"),
    [
        ("torch", "torch/version.py", "cuda: Optional[str] = '{}.0'"),
        ("paddle", "paddle/version/__init__.py", "cuda_version     = '{}.0'"),
        ("jax", "jax_cuda{}_plugin/__init__.py", ""),
    ],
)
def test_check_gets_the_card_unless_its_framework_needs_a_newer_driver(
    tmp_path, no_extra, backend, file, text
):
    files = {f"{backend}/__init__.py": "", file.format(13): text.format(13)}
    env = with_site(tmp_path, no_extra, files)
    code = f"from orchestrator.api.kernels import *; print(find_device({backend!r}, 'cuda').name)"
    assert python_says(env | {"STAND_IN_DRIVER_VERSION": "13000"}, code) == "cuda:0"
    said = python_says(env | {"STAND_IN_DRIVER_VERSION": "12080"}, code)
    assert f"driver runs CUDA 12, and {backend} is built for 13" in said


def test_the_private_ray_uses_a_card_that_ray_does_not_count(tmp_path, stand_in):
    suite = write_suite(tmp_path, {"k": CUDA_KERNEL}, **ONE_CASE)
    finished = run_suite(tmp_path, suite, "--require", "cuda", ray=True, env=stand_in)
    assert [(r["device"], r["status"]) for r in finished.results] == [("cuda:0", "pass")]
    assert finished.status == 0 and "idle" not in finished.text


@pytest.mark.parametrize(
    ("variables", "extra"),
    [
        ({"STAND_IN_DRIVER_VERSION": "12020"}, "cuda12"),
        ({"STAND_IN_DRIVER_VERSION": "13000"}, "cuda13"),
        ({"STAND_IN_DRIVER_VERSION": "14000"}, "cuda13"),
        ({"STAND_IN_DRIVER_VERSION": "11080"}, None),
        ({"CUDA_VISIBLE_DEVICES": ""}, None),
    ],
)
def test_make_run_installs_the_extra_for_the_driver(tmp_path, stand_in, variables, extra):
    command = ["make", "--dry-run", "run", f"VENV={tmp_path / 'venv'}"]
    env = stand_in | variables | {"MAKEFLAGS": ""}
    plan = subprocess.check_output(command, cwd=REPOSITORY, env=env, text=True)
    installed = [line.split()[-1] for line in plan.splitlines() if "pip install" in line]
    assert installed == [".", *([f'".[{extra}]"'] if extra else [])]
