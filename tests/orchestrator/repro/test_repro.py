"""`orchestrate repro`, and the scripts that it saves."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.suite_files import FEW_CASES, write_suite
from tests.support import COMMAND, need, orchestrate, run_suite, write_files
from tests.workers.real_worker import HERE, from_file

WITHOUT_THE_PACKAGE = """
import runpy, sys
sys.modules.update(workers=None, orchestrator=None)
runpy.run_path(sys.argv[1], run_name="__main__")
"""
UNCLAMPED = "unclamped/float32/1000/special"


def run_script(folder):
    command = [sys.executable, "-I", "-c", WITHOUT_THE_PACKAGE, folder / "repro.py"]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repro")
    shutil.copy(HERE / "wrong.c", folder)
    names = ("reads_past", "exits", "loops", "overruns_heap")
    kernels = {name: from_file("misbehaving.c", name, **FEW_CASES) for name in names}
    kernels["loops"] |= {"timeout": 0.2, "shapes": [[17]]}
    one_case = {"shapes": [[1000]], "inputs": ["special"], "layouts": ["contiguous"]}
    kernels["unclamped"] = {"source": "wrong.c", "entry": "no_upper_clamp", **one_case}
    write_suite(folder, kernels)
    finished = run_suite(folder, "suite.toml", "-j", "1", "--seed", "5", "--effort", "quick")
    (failed,) = finished.with_status("fail")
    (folder / "message").write_text(failed["message"])
    return folder


def test_the_stored_case_fails_again_until_the_current_source_is_asked_for(folder):
    source = (folder / "wrong.c").read_text()
    (folder / "wrong.c").write_text(source.replace("x[i] < 0 ? 0 : x[i]", "clamp(x[i])"))
    stored = orchestrate(folder, "repro", UNCLAMPED)
    assert stored.status == 1
    assert f"FAIL: {(folder / 'message').read_text()}" in stored.text
    assert "wrong.c changed after the run" in stored.text
    assert orchestrate(folder, "repro", UNCLAMPED, "--current").status == 0


def test_a_saved_script_fails_until_its_source_is_mended(folder):
    assert orchestrate(folder, "repro", UNCLAMPED, "--smallest", "--save", "a b").status == 1
    assert np.load(folder / "a b/x.npy").tolist() == [7]
    wrong = run_script(folder / "a b")
    assert (wrong.returncode, "y[0] is 7.0, not 6.0" in wrong.stdout) == (1, True)
    source = folder / "a b/kernel/wrong.c"
    source.write_text(source.read_text().replace("x[i] < 0 ? 0 : x[i]", "clamp(x[i])"))
    assert run_script(folder / "a b").returncode == 0


@pytest.mark.slow
def test_a_saved_script_judges_a_returned_value(tmp_path):
    source = "float dot(const float *a, const float *b, long n) { return *a + *b; }"
    write_files(tmp_path, {"dot.c": source})
    keys = FEW_CASES | {"op": "dot", "source": "dot.c", "returns": "y", "shapes": [[1]]}
    write_suite(tmp_path, {"dot": keys})
    assert run_suite(tmp_path, "suite.toml", "-j", "1").status == 1
    assert orchestrate(tmp_path, "repro", "dot/float32/1", "--save", "saved").status == 1
    assert run_script(tmp_path / "saved").returncode == 1
    write_files(tmp_path, {"saved/kernel/dot.c": source.replace("+", "*")})
    assert run_script(tmp_path / "saved").returncode == 0


@pytest.mark.parametrize(
    ("name", "words", "script_status"),
    [
        ("reads_past", "8 bytes past the end of x at misbehaving.c", -11),
        ("exits", "the kernel called exit(0)", 1),
        ("overruns_heap", "the kernel was killed by SIGABRT", -6),
    ],
)
def test_a_crash_is_explained_and_its_script_crashes_too(folder, name, words, script_status):
    finished = orchestrate(folder, "repro", f"{name}/float32/17", "--save", name)
    assert finished.status == 1
    assert words in finished.text.partition("CRASH:")[2]
    assert run_script(folder / name).returncode == script_status


def test_a_hang_ends_at_its_deadline(folder):
    finished = orchestrate(folder, "repro", "loops/float32/17")
    assert finished.status == 1
    assert "TIMEOUT: the kernel did not return within 0.2 s" in finished.text


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_gdb_stops_in_the_kernel(folder):
    gdb = ["gdb", "-nx", "-batch", "-iex", "set debuginfod enabled off", "-ex", "run", "--args"]
    command = [*gdb, *COMMAND, "repro", "reads_past/float32/17"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    if "ptrace" in done.stderr:
        pytest.skip("this machine does not let gdb trace")
    assert "KERNEL(reads_past)" in done.stdout


def test_a_mistyped_id_gets_a_suggestion(folder):
    finished = orchestrate(folder, "repro", "exit/float32/17")
    assert finished.status == 2
    assert "did you mean exits/float32/17?" in finished.text


def test_saving_overwrites_none_of_the_users_files(folder):
    write_files(folder, {"mine/repro.py": "mine"})
    assert orchestrate(folder, "repro", UNCLAMPED, "--save", "mine").status == 2
    assert (folder / "mine/repro.py").read_text() == "mine"


# Each squares its input, once rightly and once, by way of `SCALE`, wrongly.
SQUARES = {
    "python": ("k.py", "def square(x):\n    return x * x * SCALE\n"),
    "torch": ("k.py", "def square(x):\n    return x * x * SCALE\n"),
    "jax": ("k.py", "def square(x):\n    return x * x * SCALE\n"),
    "paddle": ("k.py", "def square(x):\n    return x * x * SCALE\n"),
    "tvm": (
        "k.py",
        "from tvm import te\n"
        "def square(x):\n    return te.compute(x.shape, lambda *i: x[i] * x[i] * SCALE)\n",
    ),
    "opencl": (
        "k.cl",
        "kernel void square(global const float *x, global float *y, long n) {\n"
        "    long i = get_global_id(0);\n    if (i < n) y[i] = x[i] * x[i] * SCALE;\n}\n",
    ),
}


@pytest.mark.parametrize(
    "backend",
    [
        name if name == "python" else pytest.param(name, marks=pytest.mark.extras)
        for name in SQUARES
    ],
)
def test_each_back_ends_script_tells_wrong_from_right(tmp_path, backend):
    need(backend)
    path, source = SQUARES[backend]
    write_files(tmp_path, {path: source.replace("SCALE", "3")})
    direction = "backward" if backend in ("torch", "jax", "paddle") else "forward"
    keys = {"op": "square", "backend": backend, "source": path, "directions": [direction]}
    layout = {"python": "far", "torch": "transposed"}.get(backend, "contiguous")
    write_suite(tmp_path, {"k": FEW_CASES | keys | {"shapes": [[3, 5]], "layouts": [layout]}})
    (failed,) = run_suite(tmp_path, "suite.toml", "-j", "1", "--effort", "quick").results
    if backend == "opencl" and failed["status"] == "skip":
        pytest.skip(failed["message"])
    finished = orchestrate(tmp_path, "repro", failed["id"], "--save", "out")
    assert (finished.status, failed["message"] in finished.text.partition("FAIL:")[2]) == (1, True)
    wrong = run_script(tmp_path / "out")
    assert wrong.returncode == 1 and "15 of 15 elements" in wrong.stdout
    saved = tmp_path / "out/kernel" / path
    written = saved.stat().st_mtime
    saved.write_text(source.replace("SCALE", "1"))
    os.utime(saved, (written, written))  # As after an edit within the same second.
    assert run_script(tmp_path / "out").returncode == 0
