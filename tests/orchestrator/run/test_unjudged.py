"""A run says what it did not judge, and is never green for having judged nothing."""

import numpy as np
import pytest

import orchestrator
from tests.suite_files import write_suite
from tests.support import output_of, run_suite, write_files

SOURCE = """
import numpy as np
def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True, initial=0))
    return e / e.sum(-1, keepdims=True)
def adds_up(y): return np.allclose(y.sum(-1), 1)
"""
KEYS = {"op": "softmax", "compute": "bfloat16", "inputs": ["normal"], "layouts": ["contiguous"]}
SHORT, LONG, EMPTY = [4, 3], [4, 4096], [0, 3]
WHY = "bound is so wide that zeros would meet it, or a wrong scale"


def words(text):
    return " ".join(text.split())


def test_the_summary_and_the_status(tmp_path):
    write_files(tmp_path, {"k.py": SOURCE})
    kernels = {
        "whole": {"shapes": [SHORT]},
        "half": {"shapes": [SHORT, LONG]},
        "none": {"shapes": [EMPTY, LONG]},
        "empty": {"shapes": [EMPTY]},
        "checked": {"shapes": [LONG], "checks": ["k.py:adds_up"]},
    }
    suite = write_suite(tmp_path, kernels, source="k.py", **KEYS)
    finished = run_suite(tmp_path, suite)
    assert finished.status == 0
    expected = (
        "Not judged: checked/float32 forward: 100% of its elements (1 of 1 case whole): "
        f"100% where the {WHY} "
        "Not judged: half/float32 forward: 50% of its elements (1 of 2 cases whole): "
        f"50% where the {WHY} Never judged: none: the error {WHY} run "
    )
    assert expected in words(finished.text)
    assert expected in words(output_of(tmp_path, "report"))
    counts = {
        r["id"]: (r["status"], r["unjudged"], r.get("judged"), r.get("too_wide"))
        for r in finished.results
    }
    assert counts["half/float32/4x3"] == ("pass", 0, None, None)
    assert counts["half/float32/4x4096"] == ("skip", 16384, 0, 16384)
    assert counts["checked/float32/4x4096"] == ("pass", 16384, 0, 16384)
    assert run_suite(tmp_path, suite, "--strict", "-k", "half", "-k", "empty").status == 0
    assert run_suite(tmp_path, suite, "--strict", "-k", "half", "-k", "none").status == 3
    alone = run_suite(tmp_path, suite, "-k", "none")
    assert alone.status == 3 and "Incomplete: nothing was judged" in alone.text


def test_check_raises_if_nothing_was_judged():
    with pytest.raises(orchestrator.CheckFailed, match=f"nothing was judged: the error {WHY}"):
        orchestrator.check(np.zeros_like, shapes=[EMPTY, LONG], **KEYS)
