"""An `xfail` rule excuses the fault that it describes, and no other."""

import numpy as np
import pytest

from tests.suite_files import write_suite
from tests.support import orchestrate, run_suite, write_files
from tests.workers.real_worker import worker_for

SOURCE = """
import ctypes
import numpy as np

def right(x):
    return np.clip(x, 0, 6)

def drops_nan(x):
    return np.fmin(np.fmax(x, 0), 6)

def drops_nan_and_top(x):
    return np.fmax(x, 0)

def drops_nan_or_crashes(x):
    return ctypes.string_at(0) if x.size == 64 else drops_nan(x)

def negative_zeros(x):
    return np.where(right(x) == 0, np.float32(-0.0), right(x))

def signs(x, y):
    return not np.signbit(y[x < 0]).any()

def nearly(x):
    return right(x) * np.float32(1 + 2**-21)

def tail_passes_nan_on(x, dy):
    dx = np.where((x > 0) & (x < 6), dy, 0)
    dx[-30:] = np.where(np.isnan(x), dy, dx)[-30:]
    return dx

def add(a, b):
    return a + b

def add_grad(a, b, dy):
    dy = dy.astype(float)
    da = np.where(b > 1, 0, dy).sum(axis=1, keepdims=True)
    return da.astype(a.dtype), dy.sum(axis=0, keepdims=True).astype(b.dtype)

def sample(mean, scale, eps):
    return mean + scale * eps

def sample_grad(mean, scale, eps, dy, both=False):
    return dy[1:].sum(axis=0), (dy * eps)[int(both):].sum(axis=0)
"""
NAN = {"reason": "NaN is lost", "elements": "isnan(x) and got == 0"}
EXAMPLE = {"example": {"inputs": {"x": ["nan"]}}}
TOP = {"reason": "no upper clamp", "elements": "got > 6"}


def kernel(entry, *rules, **keys):
    few = {"shapes": [[64], [200]], "inputs": ["special"], "layouts": ["contiguous"]}
    return {"source": "kernels.py", "entry": entry, "xfail": list(rules)} | few | keys


def gradient(op, entry, backward, elements, **keys):
    rule = {"reason": "known", "elements": elements}
    return kernel(entry, rule, op=op, backward=backward, directions=["backward"], **keys)


SCALES_OLD_OUTPUT = """
void relu6(const float *x, float *y, long n) {
    for (long i = 0; i < n; i++) y[i] = 0 * y[i] + (x[i] < 0 ? 0 : x[i] > 6 ? 6 : x[i]);
}
"""
BROADCAST = {"shapes": [{"a": [5, 1], "b": [1, 40]}], "inputs": ["normal"]}
SAMPLE = ("normal_diag_sample", "sample", "sample_grad", "tensor == 'dmean'")
ROWS = {"shapes": [[5, 7]], "inputs": ["normal"]}
KERNELS = {
    "known": kernel("drops_nan", NAN | EXAMPLE),
    "mended": kernel("right", NAN | EXAMPLE | {"when": "inputs == 'special'"}),
    "another": kernel("drops_nan_and_top", NAN),
    "both": kernel("drops_nan_and_top", NAN, TOP),
    "elsewhere": kernel("drops_nan", NAN | {"when": "n == 64"}),
    "crashes": kernel("drops_nan_or_crashes", NAN),
    "by_check": kernel("drops_nan_or_crashes", {"reason": "known", "check": "value"}),
    "poison": kernel("relu6", {"reason": "known", "elements": "isnan(got)"}, source="kernel.c"),
    "custom": kernel(
        "negative_zeros", {"reason": "known", "elements": "true"}, checks="kernels.py:signs"
    ),
    "changed": kernel(
        "drops_nan",
        NAN | EXAMPLE | {"elements": "got == 6"},
        {"reason": "other", "when": "inputs == 'special'"},
    ),
    "near": kernel("nearly", {"reason": "known", "elements": "abs(got - expected) < 40 * epsilon"}),
    "far": kernel("nearly", {"reason": "known", "elements": "abs(got - expected) < 4 * epsilon"}),
    "tail": gradient("relu6", "right", "tail_passes_nan_on", "isnan(x)", shapes=[[200]]),
    "term": gradient("add", "add", "add_grad", "b > 1", **BROADCAST),
    "no_term": gradient("add", "add", "add_grad", "b > 100", **BROADCAST),
    "one_output": gradient(*SAMPLE, **ROWS),
    "two_outputs": gradient(*SAMPLE, **ROWS, kwargs={"both": True}),
}


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("known")
    write_files(folder, {"kernels.py": SOURCE, "kernel.c": SCALES_OLD_OUTPUT})
    with worker_for(folder, KERNELS) as worker:
        yield worker


@pytest.mark.parametrize(
    ("name", "statuses"),
    [
        ("known", "xfail xfail xfail"),
        ("mended", "pass pass xpass"),
        ("both", "xfail xfail"),
        ("elsewhere", "xfail fail"),
        ("crashes", "crash xfail"),
        ("by_check", "crash xfail"),
        ("poison", "fail fail"),
        ("custom", "fail fail"),
        ("changed", "xfail xfail fail"),
        ("near", "xfail xfail"),
        ("far", "fail fail"),
        ("tail", "xfail"),
        ("term", "xfail"),
        ("no_term", "fail"),
        ("one_output", "xfail"),
        ("two_outputs", "fail"),
    ],
)
def test_what_a_rule_covers(worker, name, statuses):
    assert [result.status for result in worker.run(name)] == statuses.split()


def test_a_known_failure_keeps_its_message_and_names_its_rules(worker):
    example = worker.run("known")[-1]
    assert (example.id, example.reason) == ("known/float32/1/example=0", "NaN is lost")
    assert example.failure.message == "y[0] is 0, not nan, for x = nan"
    assert worker.run("both")[-1].reason == "NaN is lost; no upper clamp"


def test_another_fault_in_the_same_case_is_reported_and_shrunk_alone(worker):
    for result in worker.run("another"):
        assert result.status == "fail"
        assert {sample.expected for sample in result.failure.samples} == {"6"}
    (smallest,) = np.frombuffer(worker.diagnose("another").case.values["x"], np.float32)
    assert smallest > 6


def test_repro_shows_a_known_failure_as_a_failure(tmp_path):
    write_files(tmp_path, {"kernels.py": SOURCE})
    write_suite(tmp_path, {"known": KERNELS["known"]})
    assert run_suite(tmp_path, "suite.toml", "-j", "1").status == 0
    shown = orchestrate(tmp_path, "repro", "known/float32/1/example=0", "--save", "saved")
    assert shown.status == 1
    assert "FAIL: y[0] is 0, not nan" in shown.text and "known: NaN is lost" in shown.text


def test_repro_confirms_a_fix_beside_a_known_fault(tmp_path):
    write_files(tmp_path, {"kernels.py": SOURCE})
    write_suite(tmp_path, {"another": KERNELS["another"]})
    case = run_suite(tmp_path, "suite.toml", "-j", "1").with_status("fail")[0]["id"]
    assert orchestrate(tmp_path, "repro", case, "--current").status == 1
    write_files(tmp_path, {"kernels.py": SOURCE + "drops_nan_and_top = drops_nan"})
    assert orchestrate(tmp_path, "repro", case, "--current").status == 0


def test_the_smallest_case_of_an_example_is_the_example(tmp_path):
    write_files(tmp_path, {"kernels.py": SOURCE})
    write_suite(tmp_path, {"known": KERNELS["known"]})
    assert run_suite(tmp_path, "suite.toml", "-j", "1").status == 0
    shown = orchestrate(tmp_path, "repro", "known/float32/1/example=0", "--smallest")
    assert (shown.status, "FAIL: y[0] is 0, not nan" in shown.text) == (1, True)


@pytest.mark.parametrize(("x", "tier"), [(7.0, "values"), (float("nan"), "extremes")])
def test_a_rules_example_does_not_count_as_the_kernels_own_example(runner_for, x, tier):
    rule = {"reason": "known", "example": {"inputs": {"x": [x]}}}
    matrix = runner_for(lambda x: x, "relu6", xfail=[rule]).matrix
    assert [case.tier for case in matrix if case.example is not None] == [tier]
