"""A custom check has passed only if it ran, and its answer is plainly a yes."""

import sys

import numpy as np
import pytest

from tests.suite_files import FEW_CASES, write_suite
from tests.support import environment, orchestrate, run_suite, write_files
from workers.model.result import Failed


def generator(y):
    yield False


async def coroutine(y):
    return False


@pytest.fixture
def result_of(runner_for):
    def run(*checks):
        runner = runner_for(np.exp, "exp", shapes=[[5]], checks=list(checks))
        return runner.run(runner.matrix[0])

    return run


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        *((yes, "pass") for yes in (None, True, np.True_, np.ones(3, bool))),
        *((no, "fail") for no in (False, np.False_, np.array([True, False]), "wrong", "")),
        *((odd, "error") for odd in ((False, "wrong"), ["a fault"], [], {"ok": False})),
        *((odd, "error") for odd in (1, 0, 0.5, np.nan, np.ones(3), ValueError("x"), np.all)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_only_a_plain_yes_passes(result_of, answer, status):
    assert result_of(lambda y: answer).status == status


@pytest.mark.parametrize("check", [generator, coroutine, lambda y: sys.exit(0)])
def test_a_check_whose_body_does_not_finish_is_broken(result_of, check):
    result = result_of(check)
    assert (result.status, result.failure.cause) == ("error", "broken_check")


def test_every_kind_of_parameter_gets_its_value(result_of):
    def check(x, /, y, *, n, **others):
        return x.size == y.size == n == others["dims"]["n"] == 5

    assert result_of(check).status == "pass"
    with pytest.raises(Failed, match="by name"):
        result_of(lambda *arrays: all(arrays))


def test_a_check_cannot_change_what_the_next_one_sees(result_of):
    assert result_of(lambda y: y.fill(0), lambda y: y == 0).status == "fail"


def test_a_check_of_a_gradient_needs_backward_cases(runner_for):
    with pytest.raises(Failed, match="never runs: it names a gradient"):
        runner_for(np.exp, "exp", checks=[lambda y, dx: False])
    keys = {"backward": lambda x, dy: dy * np.exp(x), "shapes": [[5]], "inputs": ["normal"]}
    with pytest.raises(Failed, match="never runs: it names no gradient"):
        runner_for(np.exp, "exp", checks=[lambda y: False], directions=["backward"], **keys)
    for check, fails in ((lambda dx: False, "backward"), (lambda y: False, "forward")):
        runner = runner_for(np.exp, "exp", checks=[check], **keys)
        assert {case.direction for case in runner.matrix if runner.run(case).failure} == {fails}


def test_a_check_that_raises_is_not_taken_for_a_kernel_that_refuses(runner_for):
    runner = runner_for(lambda x: x, "softmax", shapes=[[2, 0]], checks=[lambda y: 1 / 0])
    assert runner.run(runner.matrix[0]).failure.cause == "broken_check"


KERNEL = """
    import numpy as np
    def exp(x): return np.exp(x)
    def backward(x, dy): return dy * np.exp(x)
"""


def test_asserts_hold_under_optimisation(tmp_path):
    files = {
        "k.py": KERNEL,
        "checks.py": "import installed\ndef own(y): assert False\ndef other(y): installed.no()",
        "site/installed.py": "def no(): assert False",
    }
    write_files(tmp_path, files)
    kernels = {name: {"checks": [f"checks.py:{name}"]} for name in ("own", "other")}
    write_suite(tmp_path, kernels, op="exp", source="k.py", **FEW_CASES)
    env = environment(tmp_path / "site", PYTHONOPTIMIZE="1")
    finished = run_suite(tmp_path, "suite.toml", "-j", 1, env=env)
    found = {(r["kernel"], r["status"], r["check"]) for r in finished.results}
    assert found == {(name, "fail", "custom") for name in kernels}


def test_a_kernel_with_checks_of_both_directions_can_be_timed(tmp_path):
    write_files(tmp_path, {"k.py": KERNEL, "c.py": "def f(y): pass\ndef b(dx): pass"})
    keys = {"source": "k.py", "backward": "backward", "checks": ["c.py:f", "c.py:b"]}
    write_suite(tmp_path, {"k": keys}, op="exp", **FEW_CASES)
    flags = ["--no-ray", "-j", 1, "--effort", "quick", "--shape", 64, "--round-time", 0.01]
    finished = orchestrate(tmp_path, "bench", "suite.toml", *flags)
    assert finished.status == 0, finished.text
