"""What a run never launched is named, and with `--strict` makes it incomplete."""

import numpy as np
import pytest

import orchestrator
from tests.suite_files import FEW_CASES, write_suite
from tests.support import output_of, run_suite, write_files

SOURCE = "def square(x): return x * x\ndef grad(x, dy): return 2 * x * dy\n"
KEYS = {"op": "square", "source": "k.py", "backward": "grad", "dtypes": ["f32", "f64"], **FEW_CASES}


def skipping(when):
    return {"skip": [{"when": when, "reason": "not today"}]}


def test_each_gap_is_named_in_the_last_lines(tmp_path):
    write_files(tmp_path, {"k.py": SOURCE, "broken.py": "raise ImportError"})
    kernels = {
        "whole": {},
        "some": skipping("n == 5"),
        "none": skipping("true"),
        "dtype": skipping("dtype == 'float64'"),
        "direction": skipping("direction == 'backward'"),
        "one": skipping("direction == 'backward' and dtype == 'float64'"),
        "known": {"source": "broken.py", "xfail": [{"reason": "to do"}]},
    }
    suite = write_suite(tmp_path, kernels, **KEYS)
    finished = run_suite(tmp_path, suite)
    assert finished.status == 0
    expected = [
        "Never launched: none, dtype/float64, direction backward, one/float64 backward: not today",
        "Never launched: known: it does not build",
    ]
    assert finished.text.splitlines()[-4:-2] == expected
    assert output_of(tmp_path, "report").splitlines()[-4:-2] == expected
    assert run_suite(tmp_path, suite, "--strict", "-k", "whole", "-k", "some").status == 0
    assert run_suite(tmp_path, suite, "--strict", "-k", "whole", "-k", "one/").status == 3
    assert run_suite(tmp_path, suite, "--resume").status == 3
    assert run_suite(tmp_path, suite, "-k", "known").status == 3


def test_check_warns_and_with_strict_raises(recwarn):
    keys = {"op": "square", "dtypes": ["f32", "f64"], **FEW_CASES}
    orchestrator.check(np.square, strict=True, **keys)
    assert not recwarn.list
    keys |= skipping("dtype == 'float64'")
    with pytest.warns(UserWarning, match="Never launched: square/float64: not today"):
        orchestrator.check(np.square, **keys)
    with pytest.raises(orchestrator.CheckFailed, match="Never launched: square/float64"):
        orchestrator.check(np.square, strict=True, **keys)
