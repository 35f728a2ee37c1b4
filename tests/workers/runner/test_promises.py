"""`max_ulps`, `deterministic`, `same_as` and `broadcast`."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

import orchestrator
from orchestrator.suite import load_suites
from tests.support import SUITES, need, orchestrate, run_suite, write_files
from workers.model.case import Case, Shape


def exp(x):
    return np.asarray(np.exp(x.astype(np.float64)), x.dtype)


def off_by(ulps, beyond):
    def inexact(x):
        wrong = (np.abs(x) >= beyond) & (np.abs(x) < 80)
        return np.where(wrong, (exp(x).view(np.int32) + np.int32(ulps)).view(np.float32), exp(x))

    return inexact


def run(runner, inputs="wide", shape=(4000,)):
    return runner.run(Case(Shape(shape), runner.op.default_attrs, inputs))


@pytest.mark.parametrize(("ulps", "beyond"), [(6, 0), (64, 60), (3, 0)])
def test_an_error_within_the_bound_breaks_the_promise(runner_for, ulps, beyond):
    loose = run(runner_for(off_by(ulps, beyond), "exp"))
    assert (loose.status, loose.ulps_used) == ("pass", None)
    result = run(runner_for(off_by(ulps, beyond), "exp", max_ulps=2))
    assert (result.failure.check, result.failure.cause) == ("value", "max_ulps")
    assert ulps - 0.5 <= result.ulps_used <= 2 * ulps + 0.5


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_correct_rounding_keeps_any_promise_at_every_extreme(runner_for, dtype):
    runner = runner_for(exp, "exp", max_ulps=0, dtypes=[dtype])
    results = [runner.run(case) for case in runner.matrix]
    assert {result.status for result in results} == {"pass"}
    assert 0.49 < max(result.ulps_used for result in results) < 0.504


def test_flushing_counts_unless_it_is_declared(runner_for):
    def flushing(x):
        return np.where(exp(x) < np.finfo(np.float32).tiny, 0, exp(x))

    subnormal = {"x": "uniform(-100, -90)"}
    assert run(runner_for(flushing, "exp", max_ulps=1), subnormal).failure.cause == "max_ulps"
    assert not run(runner_for(flushing, "exp", max_ulps=1, subnormals="flush"), subnormal).failure


def test_the_promises_reach_a_quantised_op(runner_for):
    source = SUITES / "kernels/c/quantisation.c"
    build = {"defines": {"DEQUANTIZE": 1}, "args": ["x", "null", "null", "y", "m", "k"]}
    keys = {"max_ulps": 0, "same_as": {"source": source, **build}, "deterministic": True}
    result = run(runner_for(source, "dequantize", **build, **keys), "normal", (3, 64))
    assert (result.status, result.ulps_used) == ("pass", 0), result


@pytest.mark.extras
def test_float_atomics_are_not_deterministic_on_the_emulator(tmp_path):
    need("cuda")
    (source := tmp_path / "sum.cu").write_text(
        'extern "C" __global__ void sum(const float *x, float *y) { atomicAdd(y, x[threadIdx.x]); }'
    )
    keys = {"args": ["x", "y"], "grid": [1], "block": [256], "shapes": [[256]], "accumulates": "y"}
    keys |= {"inputs": ["normal"], "layouts": ["contiguous"], "emulate": "cuda"}
    assert orchestrator.check(source, "sum", **keys)
    with pytest.raises(orchestrator.CheckFailed, match="differs between launches"):
        orchestrator.check(source, "sum", deterministic=True, **keys)


def test_a_launch_in_four_that_differs_is_not_deterministic(causes, runner_for):
    launches = itertools.count(1)

    def drifting(x):
        return off_by(1, 0)(x) if next(launches) % 4 == 0 else exp(x)

    assert causes(exp, "exp", deterministic=True) == set()
    assert {run(runner_for(drifting, "exp")).status for _ in range(4)} == {"pass"}
    failure = run(runner_for(drifting, "exp", deterministic=True)).failure
    assert failure.cause == "nondeterministic" and "in an earlier launch" in failure.message


ADD = """
void add(const float *a, const float *b, float *y, int64_t n) {
    for (int64_t i = 0; i < n; i++) y[i] = a[i] + b[i];
}
"""


def test_same_as_crosses_back_ends_layouts_and_broadcasts(causes, tmp_path):
    (source := tmp_path / "add.c").write_text("#include <stdint.h>\n" + ADD)
    assert causes(lambda a, b: np.asarray(a + b), "add", same_as=source) == set()
    assert causes(ADD, "add", same_as=lambda a, b: np.asarray(a + b)) == set()


def test_same_as_tells_the_two_zeros_apart(runner_for):
    runner = runner_for(lambda x: 0 - x, "neg", same_as=lambda x: -x)
    assert "is 0, but -0 from `lambda`, for x = 0" in run(runner, "ties").failure.message


def test_what_the_other_kernel_does_not_run_is_no_pass(runner_for):
    def broken(x):
        raise ValueError("no")

    failing = run(runner_for(exp, "exp", same_as=broken))
    assert (
        failing.status == "error"
        and "`broken`, which `same_as` names, fails" in failing.failure.message
    )
    for keys in ({"where": "n < 9"}, {"finite": True}):
        narrow = runner_for(exp, "exp", same_as={"entry": exp, **keys})
        assert run(narrow, "special").status == "skip"
    assert run(narrow, "normal").status == "pass"


def test_a_kernel_that_does_not_broadcast_is_told_to_say_so():
    def add(a, b):
        return np.asarray((a.reshape(-1) + b.reshape(-1)).reshape(b.shape))

    with pytest.raises(orchestrator.CheckFailed, match="`broadcast = false`"):
        orchestrator.check(add, "add", effort="quick")
    assert orchestrator.check(add, "add", effort="quick", broadcast=False)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ('same_as = "plian"', "unknown kernel `plian`; did you mean `plain`"),
        ('same_as = "fast"', "names this very kernel"),
        ('same_as = "plain"\ndtypes = ["f16"]', "`plain` has no build in float16"),
        ('same_as = "plain"\nop = "sub"', "`plain` computes add, and this kernel sub"),
        ('op = "poisson"\nmax_ulps = 1', "has no expected value"),
        ("max_ulps = -1", "at least 0"),
        ("broadcast = false\nshapes = [{ a = [3, 1], b = [4] }]", "the inputs differ"),
    ],
)
def test_mistakes_are_named(tmp_path, keys, words):
    head = '[defaults]\nop = "add"\nentry = "numpy:add"\n[[kernel]]\nname = "plain"\n'
    write_files(tmp_path, {"suite.toml": f'{head}[[kernel]]\nname = "fast"\n{keys}'})
    with pytest.raises(orchestrator.UsageError, match=words):
        load_suites([tmp_path / "suite.toml"])


SOURCE = """
#include <math.h>
#include <stdint.h>
void square(const float *x, float *y, int64_t n) {
    for (int64_t i = 0; i < n; i++) {
        y[i] = x[i] * x[i];
        if (OFF && x[i] > 2 && x[i] < 9) y[i] = nextafterf(y[i], 0);
    }
}
"""
SUITE = """
[defaults]
op = "square"
source = "square.c"
shapes = [[500]]
inputs = ["normal"]
layouts = ["contiguous"]
same_as = "plain"

[[kernel]]
name = "plain"
defines = { OFF = 0 }
max_ulps = 0.5

[[kernel]]
name = "other"
defines = { OFF = 1 }
ulps = 2

[[kernel]]
name = "loose"
defines = { OFF = 1 }
ulps = 2
max_ulps = 0.5
"""


@pytest.mark.slow
def test_a_broken_promise_is_stored_shrunk_and_saved(tmp_path):
    write_files(tmp_path, {"square.c": SOURCE, "suite.toml": SUITE})
    finished = run_suite(tmp_path, "suite.toml", "-j", "1")
    (plain,), (other,), (loose,) = map(finished.by_kernel().get, ("plain", "other", "loose"))
    assert plain["status"] == "pass" and 0.4 < plain["ulps_used"] <= 0.5
    assert (other["cause"], loose["cause"]) == ("same_as", "max_ulps")
    assert finished.text.count("shape [1], x = [3]") == 2, finished.text
    assert f"{loose['ulps_used']:.3g}" in orchestrate(tmp_path, "report").text.split("in ulps")[1]
    for name in ("other", "loose"):
        saved = orchestrate(tmp_path, "repro", f"{name}/float32/500", "--save", name)
        script = subprocess.run([sys.executable, f"{name}/repro.py"], cwd=tmp_path, check=False)
        assert (saved.status, script.returncode) == (1, 1), saved.text
