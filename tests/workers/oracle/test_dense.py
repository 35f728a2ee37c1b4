"""The one-pass tests of a large output find what the tests of single elements find."""

import numpy as np
import pytest

from workers.model.bound import ErrorBound
from workers.model.dtypes import DTYPES, round_to
from workers.model.kernel import Numerics
from workers.oracle import dense
from workers.oracle.bounds import Expected, Precision
from workers.oracle.comparison import CHUNK, compare, rms_excess
from workers.oracle.wide_bounds import _suspects


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", [None, 9.0, np.nan])
def test_both_ways_agree(monkeypatch, name, fault):
    dtype, rng = DTYPES[name], np.random.default_rng(0)
    value = rng.standard_normal(dense.FEWEST * 3)
    scale = np.full(value.size, 4 * dtype.unit / 2**-24)
    got = round_to(value + rng.uniform(-3, 3, value.size) * dtype.unit, dtype)
    got[CHUNK + 5] = fault or got[CHUNK + 5]
    bound = ErrorBound(scale=scale, typical=scale / 2)
    expected = Expected(value, bound, dtype, Precision({"y": dtype}, Numerics()))

    def findings():
        with np.errstate(all="ignore"):
            found = compare(got, expected)
            wrong = [] if found.wrong is None else found.wrong.tolist()
            suspects = _suspects(expected, value, dtype.tiny).tolist()
            return wrong, found.bound_used, rms_excess(got, expected), suspects

    assert dense.dense(expected)
    at_once = findings()
    monkeypatch.setattr(dense, "FEWEST", value.size + 1)
    assert at_once == findings()
    assert at_once[0] == ([CHUNK + 5] if fault else [])
