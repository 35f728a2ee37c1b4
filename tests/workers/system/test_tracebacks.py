"""What a user's code raises is shown with the user's frames, and with none of this tool's."""

import sys

import numpy as np
import pytest

import orchestrator
from tests.suite_files import FEW_CASES, write_suite
from tests.support import REPOSITORY, orchestrate, run_suite, write_files

OURS = (str(REPOSITORY / "workers"), str(REPOSITORY / "orchestrator"), "importlib", "contextlib")
RAISING = """
    import os
    import orchestrator

    def fail(*_):
        raise ValueError("cannot open " + os.fsdecode(b"caf\\xe9.bin"))

    def right(x): return x
    def kernel(x): fail()
    def check(y): fail()

    class Mute(Exception):
        def __str__(self): raise TypeError
    def mute(x): raise Mute
    def wordy(x): raise ValueError("word " * 10**5)
    def chained(x):
        try:
            fail()
        except ValueError as error:
            raise RuntimeError("second") from error

    class Outcome(BaseException): pass
    def outcome(**_): raise Outcome("as from pytest.fail")

    same = orchestrator.op("x -> y")(right)
    reference = orchestrator.op("x -> y")(kernel)
    made = orchestrator.op("x -> y", domain={"x": orchestrator.Domain(make=fail)})(right)
    bound = orchestrator.op("x -> y", error=lambda y: fail())(right)
    slope = orchestrator.op("x -> y", gradient=lambda dy: fail())(right)
    def backward(x, dy): return dy
"""
PLACES = {
    "kernel": {"entry": "kernel"},
    "chained": {"entry": "chained"},
    "check": {"checks": ["k.py:check"]},
    "import": {"source": "unloadable.py"},
    "import-of-check": {"checks": ["unloadable.py:check"]},
    "backward": {"backward": "fail", "directions": ["backward"]},
    "gradient": {"op": "k.py:slope", "backward": "backward", "directions": ["backward"]},
    **{op: {"op": f"k.py:{op}"} for op in ("reference", "made", "bound")},
}


@pytest.fixture(scope="module")
def raised(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raising")
    write_files(folder, {"k.py": RAISING, "unloadable.py": "import k\ncheck = k.fail()"})
    kernels = PLACES | {name: {"entry": name} for name in ("mute", "wordy")}
    kernels["outcome"] = {"checks": ["k.py:outcome"]}
    keys = FEW_CASES | {"shapes": [[3]], "op": "k.py:same", "source": "k.py", "entry": "right"}
    write_suite(folder, kernels, **keys)
    finished = run_suite(folder, "suite.toml", "-j", 1)
    assert not [each for each in OURS if each in finished.text], finished.text
    return {name: result for name, (result,) in finished.by_kernel().items()}


@pytest.mark.parametrize("place", PLACES)
def test_an_error_is_quoted_with_the_line_that_raised_it(raised, place):
    result = raised[place]
    assert result["status"] == "error"
    assert 'File "k.py", line 6, in fail' in result["output"]
    assert "ValueError: cannot open caf" in result["output"]
    assert not [each for each in OURS if each in result["output"]]


def test_an_error_with_no_text_or_too_much_is_still_an_error(raised):
    assert raised["mute"]["status"] == raised["wordy"]["status"] == "error"
    assert "Mute" in raised["mute"]["message"]
    assert len(raised["wordy"]["message"]) < 1000 and "in wordy" in raised["wordy"]["output"]


def test_what_is_no_exception_is_not_taken_for_a_crash(raised):
    assert raised["outcome"]["status"] == "error"
    assert "Outcome: as from pytest.fail" in raised["outcome"]["message"]


@pytest.mark.parametrize("last", ["helper.fail()", "raise SystemExit(0)", "def broken(:"])
def test_a_file_of_ops_that_does_not_load_is_a_mistake_with_its_line(tmp_path, last):
    write_files(tmp_path, {"ops.py": f"import helper\n{last}", "helper.py": "def fail(): 1 / 0"})
    finished = orchestrate(tmp_path, "ops", "ops.py:any")
    assert finished.status == 2 and "ops.py:2 does not load" in finished.text, finished.text
    assert not [each for each in OURS if each in finished.text]


def twice(x):
    return x + x


def test_the_api_says_how_to_make_an_op_of_a_function():
    with pytest.raises(orchestrator.UsageError, match=r"put `@orchestrator\.op"):
        orchestrator.check(twice, op=twice)
    with pytest.raises(orchestrator.UsageError, match="pass the kernel first"):
        orchestrator.check(orchestrator.op("x -> y")(twice), op="exp")


def test_the_api_raises_only_what_it_documents(tmp_path, monkeypatch):
    misspelt = orchestrator.op("x -> y")(lambda x: np.multiplyy(x, 2))
    with pytest.raises(orchestrator.CheckFailed, match=r"np\.multiplyy\(x, 2\)"):
        orchestrator.check(twice, op=misspelt, shapes=[[3]])
    with pytest.raises(orchestrator.CheckFailed, match=r"np\.multiplyy\(x, 2\)"):
        orchestrator.build(twice, op=misspelt, shape=[3])
    with pytest.raises(orchestrator.CheckFailed, match="raised SystemExit"):
        orchestrator.check(lambda x: sys.exit(0), op="exp", shapes=[[3]])
    write_files(tmp_path, {"k.py": "def exp(x): return x"})
    monkeypatch.setenv("ORCHESTRATE_CACHE", str(tmp_path / "k.py"))
    with pytest.raises(orchestrator.OrchestrateError, match="cache"):
        orchestrator.build(tmp_path / "k.py", op="exp", shape=[3])
    with pytest.raises(orchestrator.OrchestrateError, match="cache"):
        orchestrator.check(tmp_path / "k.py", op="exp", shapes=[[3]])
