"""A fused formula gives what NumPy gives, bit for bit."""

from itertools import product

import numpy as np
import pytest

from workers.system import fusion
from workers.system.fusion import binade, fused

VALUES = [0.0, 0.1, -0.3, 3.0, -7e200, 1e-310, np.inf, -np.inf, np.nan]
A, B = np.array(list(product(VALUES * 3, repeat=2))).T.copy()


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(fusion, "LOAD_AFTER", 0)
    monkeypatch.setattr(fusion, "BUILD_AFTER", 0)
    monkeypatch.setattr(fusion, "_Variant", lambda make=fusion._Variant: make(next_try=0))
    with np.errstate(all="ignore"):
        yield


def every_operation(a, b, factor):
    is_odd = np.isnan(a) | (np.isinf(b) & np.isfinite(a))
    return (
        a * b + factor,
        -np.sqrt(np.abs(a)) / np.square(b) - 0.1,
        np.copysign(factor, b) * binade(np.fmin(np.abs(a), np.inf)),
        *(pick(a, b) for pick in (np.maximum, np.minimum, np.fmax, np.fmin)),
        *(np.where(test, a, factor) for test in (a < b, a > b, a <= b, a == b, is_odd)),
    )


def watched(formula):
    """The fused formula, and the types that it has been called with in Python."""
    seen = []
    return fused(lambda a, *rest: seen.append(type(a)) or formula(a, *rest)), seen


def test_a_loop_computes_what_numpy_does_in_any_layout():
    loop, seen = watched(every_operation)
    layouts = [(A, B), (A[::2], B[::-2]), (A[:, None], B[:300]), (A, B[1]), (A[:0], B[:0])]
    for a, b in layouts:
        for got, wanted in zip(loop(a, b, 0.7), every_operation(a, b, 0.7), strict=True):
            np.testing.assert_array_equal(got, np.broadcast_to(wanted, got.shape), strict=True)
    assert len(seen) == 1
    assert np.ndarray not in seen


def test_numpy_serves_for_long_double():
    loop, seen = watched(lambda a: a / 3)
    assert loop(np.ones(1, np.longdouble)) == np.longdouble(1) / 3
    assert seen == [np.ndarray]


def test_numpy_serves_without_a_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    loop, seen = watched(lambda a: a * 0.123)
    np.testing.assert_array_equal(loop(A), A * 0.123)
    assert seen[-1] is np.ndarray


def test_a_formula_cannot_branch_on_a_number():
    with pytest.raises(TypeError, match="cannot branch"):
        fused(lambda a, factor: a * factor if factor else a)(A, 2.0)
