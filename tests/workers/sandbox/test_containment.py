"""A bad kernel costs one case."""

import os
import platform
import signal
import subprocess
import threading
from contextlib import chdir

import psutil
import pytest

from tests.suite_files import FEW_CASES, write_suite
from tests.support import COMMAND, is_gone, run_suite, wait_for, write_files
from tests.workers.real_worker import HERE, from_file, worker_for
from workers.worker import WorkerLost

LINES = (HERE / "misbehaving.c").read_text().splitlines()
HANGS = ("loops", "ignores_signals", "floods", "hangs_once")


def line_with(text):
    return f"misbehaving.c:{next(n for n, line in enumerate(LINES, 1) if text in line)}"


def kernel(entry, **keys):
    limit = {"timeout": 0.3 if entry in HANGS else 120}
    return from_file("misbehaving.c", entry, **FEW_CASES | limit | keys)


# The status, the check, words of the message, and words of the output.
THROUGH_RAY = {
    "segfaults": ("crash", "launch", "SIGSEGV", "n is 17"),
    "aborts": ("crash", "launch", "SIGABRT", "n != 17"),
    "exits": ("crash", "launch", "exit(0)", "giving up"),
    "loops": ("timeout", "launch", f"within 0.3 s at {line_with('// for ever')}", ""),
    "floods": ("timeout", "launch", "it had printed", "aaaa"),
    "allocates": ("crash", "memory", "kept allocating", ""),
    "overruns_heap": ("crash", "launch", "SIGABRT", "free()"),
    "reads_past": ("crash", "memory", "8 bytes past the end of x", ""),
}
OTHERS = {
    "segfaults": ("crash", "launch", f"null pointer) at {line_with('// null')}", "n is 17"),
    "ignores_signals": ("timeout", "launch", "within 0.3 s", ""),
    "overflows_stack": ("crash", "launch", "stack overflowed", ""),
    "reads_before": ("crash", "memory", "4 bytes before the start of x", ""),
    "writes_far_past": ("crash", "memory", "bytes past the end of y", ""),
    "closes_descriptors": ("crash", None, "after the kernel had returned", ""),
    "kills_a_later_case": ("crash", "memory", "the last of them kills_a_later_case/float32/5", ""),
    "hangs_once": ("flaky", "launch", "did not return", ""),
}
if platform.machine() == "x86_64":
    OTHERS["divides"] = ("crash", "launch", "SIGFPE", "")
HARMLESS = ("chatters", "returns_twice", "is_killed_once")


@pytest.fixture(scope="module")
def ray_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    write_files(folder, {"broken.c": "void relu6(float *x) { x[0] = undeclared; }\n"})
    kernels = {name: kernel(name) for name in (*THROUGH_RAY, "prints_environment", "right")}
    write_suite(folder, kernels | {"broken": {"source": "broken.c", **FEW_CASES}})
    return run_suite(folder, "suite.toml", "-j", "1", "--effort", "quick", ray=True)


def results_of(finished, name):
    return sorted((r for r in finished.results if r["kernel"] == name), key=lambda r: r["shape"])


@pytest.mark.parametrize("name", THROUGH_RAY)
def test_through_ray_a_misbehaviour_is_pinned_on_its_case(ray_run, name):
    status, check, words, printed = THROUGH_RAY[name]
    before, guilty, after = results_of(ray_run, name)
    assert (before["status"], guilty["status"], after["status"]) == ("pass", status, "pass")
    assert guilty["check"] == check
    assert words in guilty["message"]
    assert printed in ray_run.text


def test_through_ray_the_run_goes_on_and_fails(ray_run):
    assert ray_run.status == 1
    assert [result["status"] for result in results_of(ray_run, "right")] == ["pass"] * 3
    assert len(ray_run.text) < 50_000


def test_through_ray_a_compile_error_is_reported_once(ray_run):
    assert {(r["status"], r["check"]) for r in results_of(ray_run, "broken")} == {
        ("error", "build")
    }
    assert ray_run.text.count("x[0] = undeclared") == 1


def test_through_ray_a_kernel_sees_neither_the_token_nor_a_gpu(ray_run):
    assert "token=[unset] gpus=[]" in ray_run.text


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("worker")


@pytest.fixture(scope="module")
def shared_worker(folder):
    kernels = {name: kernel(name) for name in (*OTHERS, *HARMLESS, "reads_past_in_threads")}
    rules = [{"when": "n > 5", "reason": "known"}]
    kernels["expected"] = kernel("aborts", xfail=rules)
    kernels["tolerated"] = kernel("aborts", xfail=[rules[0] | {"strict": False}])
    with chdir(folder), worker_for(folder, kernels) as worker:
        yield worker


@pytest.fixture
def worker(shared_worker, folder):
    (folder / "marker").unlink(missing_ok=True)
    return shared_worker


@pytest.mark.parametrize("name", OTHERS)
def test_a_misbehaviour_is_pinned_on_its_case(worker, name):
    status, check, words, printed = OTHERS[name]
    before, guilty, after = worker.run(name)
    assert (before.status, guilty.status, after.status) == ("pass", status, "pass")
    assert (guilty.failure.check, guilty.attempts) == (check, 2)
    assert words in guilty.failure.message
    assert printed in guilty.failure.output
    assert "n is 5" not in guilty.failure.output


def test_threads_that_fault_together_still_name_the_tensor_and_the_line(worker):
    messages = {worker.run("reads_past_in_threads")[1].failure.message for _ in range(20)}
    place = line_with("// all at once")
    assert messages == {
        f"the kernel read 4 bytes past the end of x at {place}, and was stopped by SIGSEGV"
    }


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_no_fault_of_the_values_or_the_kernel_passes(worker, name):
    assert [result.status for result in worker.run(name)] == ["pass"] * 3


def test_xfail_rules_cover_crashes_and_flag_passes(worker):
    results = worker.run("expected")
    assert [(r.status, r.reason) for r in results] == [
        ("pass", None),
        ("xfail", "known"),
        ("xpass", "known"),
    ]
    assert [result.status for result in worker.run("tolerated")] == ["pass", "xfail", "pass"]


def test_build_only_launches_nothing(worker):
    assert {result.status for result in worker.run("segfaults", build_only=True)} == {"built"}


PYTHON_KERNELS = """
    import ctypes, sys
    import numpy as np

    def kernel(misbehave):
        def relu6(x):
            if x.size == 17:
                misbehave(x)
            return np.clip(x, 0, 6)
        return relu6

    def spin(x):
        while True:
            pass

    hangs = kernel(spin)
    exits = kernel(lambda x: sys.exit(4))
    reads_past = kernel(lambda x: ctypes.string_at(x.ctypes.data, x.nbytes + 1))
"""


def test_python_kernels_are_contained_and_say_where_they_were(tmp_path):
    write_files(tmp_path, {"workers.py": PYTHON_KERNELS, "dies.py": "import os\nos.abort()\n"})
    names = ("hangs", "exits", "reads_past")
    kernels = {name: {"source": "workers.py", "entry": name, **FEW_CASES} for name in names}
    kernels["hangs"]["timeout"] = 0.3
    kernels["dies"] = {"source": "dies.py", **FEW_CASES}
    with chdir(tmp_path), worker_for(tmp_path, kernels) as worker:
        hangs, exits, reads_past = (worker.run(name)[1] for name in names)
        dies = worker.run("dies")
    assert hangs.status == "timeout"
    assert "in spin" in hangs.failure.output
    assert (exits.status, exits.failure.message) == ("crash", "the kernel called exit(4)")
    assert "past the end of x" in reads_past.failure.message
    assert {(result.status, result.failure.check) for result in dies} == {("error", "build")}


def test_no_process_outlives_a_driver_that_gets_sigkill(tmp_path):
    write_suite(tmp_path, {"daemon": kernel("leaves_a_daemon")})
    command = [*COMMAND, "run", "suite.toml", "--no-ray", "-j", "1"]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.DEVNULL, start_new_session=True
    ) as driver:
        try:
            wait_for((tmp_path / "daemon.pid").exists)
            below = psutil.Process(driver.pid).children(recursive=True)
        finally:
            os.killpg(driver.pid, signal.SIGKILL)
    assert int((tmp_path / "daemon.pid").read_text()) in [process.pid for process in below]
    wait_for(lambda: all(map(is_gone, below)), 30)


@pytest.mark.parametrize("end", ["close", "kill the server"])
def test_a_worker_that_ends_in_mid_case_blames_no_kernel_and_leaves_no_child(tmp_path, end):
    others = set(psutil.Process().children())
    with chdir(tmp_path), worker_for(tmp_path, {"loops": kernel("loops", timeout=600)}) as worker:
        (server,) = set(psutil.Process().children()) - others
        children = []

        def interrupt():
            wait_for(lambda: any(c.cpu_times().user > 0.1 for c in server.children()))
            children.extend(server.children())
            worker.close() if end == "close" else server.kill()

        thread = threading.Thread(target=interrupt)
        thread.start()
        with pytest.raises(WorkerLost):
            worker.run("loops")
        thread.join()
    assert children
    wait_for(lambda: all(map(is_gone, [server, *children])), 30)
