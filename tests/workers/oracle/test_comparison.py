"""Properties of the comparison, against exact rational arithmetic where it has an answer."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from workers.model.bound import EXACT, ErrorBound
from workers.model.dtypes import DTYPES, E8M0, round_to
from workers.model.kernel import Numerics, Tolerance
from workers.oracle.bounds import Expected, Precision
from workers.oracle.comparison import CHUNK, compare

FLOATS = st.sampled_from([dtype for dtype in DTYPES.values() if dtype.kind == "float"])
F16, F32, E4M3 = DTYPES["float16"], DTYPES["float32"], DTYPES["float8_e4m3fn"]


def comparison(got, value, dtype, bound=EXACT, **numerics):
    precision = Precision({"y": dtype}, Numerics(**numerics))
    expected = Expected(np.atleast_1d(value).astype(precision.wide), bound, dtype, precision)
    with np.errstate(all="ignore"):
        return compare(round_to(np.atleast_1d(got), dtype), expected)


def passes(*arguments, **numerics):
    return comparison(*arguments, **numerics).wrong is None


def neighbour(value, dtype, steps):
    bits = round_to(np.array([value]), dtype).view(dtype.bits)
    return (bits.astype(np.uint64) + np.uint64(steps)).astype(dtype.bits).view(dtype.numpy)


@settings(max_examples=150)
@given(FLOATS, st.floats())
def test_the_correctly_rounded_value_passes(dtype, value):
    assert passes(value, value, dtype)


@settings(max_examples=150)
@given(FLOATS, st.floats(-400, 400), st.integers(2, 7))
def test_a_value_two_steps_away_fails_an_exact_op(dtype, value, steps):
    assume(abs(value) < 100 and (value > 2**-126 or dtype is not E8M0))
    assert not passes(neighbour(value, dtype, steps), value, dtype)


@settings(max_examples=150)
@given(st.floats(2**-10, 2**10), st.integers(1, 300), st.floats(0, 1000))
def test_the_verdict_agrees_with_exact_arithmetic(value, steps, scale):
    got = neighbour(value, F32, steps)
    error = abs(Fraction(float(got[0])) - Fraction(value))
    slack = Fraction(scale * value) / 2**24
    ulp = Fraction(float(np.spacing(got[0])))
    verdict = passes(got, value, F32, ErrorBound(scale * value, underflow=0.0))
    if error <= slack:
        assert verdict
    if error > slack + ulp:
        assert not verdict


@settings(max_examples=150)
@given(FLOATS, st.floats(-100, 100), st.sampled_from([np.nan, np.inf, -np.inf]))
def test_no_bound_excuses_an_invented_or_lost_special_value(dtype, finite, special):
    assume(dtype.has_infinity or np.isnan(special))
    assert not passes(special, finite, dtype, ErrorBound(1e6))
    assert not passes(finite, special, dtype, ErrorBound(np.inf))


def test_the_sign_of_zero_is_free_and_that_of_infinity_is_not():
    assert passes(-0.0, 0.0, F32)
    assert not passes(-np.inf, np.inf, F32)


def test_overflow_is_right_only_within_reach_of_the_threshold():
    assert passes(np.inf, 65519.999, F16, ErrorBound(1e6))
    assert not passes(np.inf, 65400.0, F16, ErrorBound(1e6))
    assert not passes(65504.0, 70000.0, F16, ErrorBound(1e6))


def test_saturation_is_required_once_it_is_declared():
    assert passes(np.nan, 1000.0, E4M3) and not passes(448.0, 1000.0, E4M3)
    assert passes(448.0, 1000.0, E4M3, saturate=True)
    assert not passes(np.nan, 1000.0, E4M3, saturate=True)


@pytest.mark.parametrize(
    ("rounding", "down", "up"),
    [("nearest", False, True), ("toward_zero", True, False), ("any", True, True)],
)
def test_rounding_follows_the_declaration(rounding, down, up):
    value = 1 + 0.75 * 2**-10
    assert passes(1.0, value, F16, rounding=rounding) == down
    assert passes(1 + 2**-10, value, F16, rounding=rounding) == up


def test_a_tie_must_go_to_even_where_the_op_says_so():
    tie = 1 + 2**-11
    assert passes(1 + 2**-10, tie, F16)
    assert not passes(1 + 2**-10, tie, F16, ErrorBound(underflow=0.0, ties_to_even=True))


def test_flushing_must_be_declared_and_covers_subnormals_only():
    assert not passes(0.0, 1e-40, F32)
    assert passes(0.0, 1e-40, F32, subnormals="flush")
    assert not passes(0.0, 1e-37, F32, subnormals="flush")


def test_a_tolerance_replaces_the_bound():
    loose, tight = Tolerance(rtol=1e-2), Tolerance(rtol=1e-6)
    assert passes(1.005, 1.0, F32, tolerance=loose)
    assert not passes(1.005, 1.0, F32, ErrorBound(1e9), tolerance=tight)


def test_integers_are_compared_beyond_the_precision_of_a_double():
    dtype = DTYPES["int64"]
    expected = Expected(np.array([2**62 + 1]), EXACT, dtype, Precision({"y": dtype}, Numerics()))
    assert compare(np.array([2**62]), expected).wrong.tolist() == [0]


def test_wrong_elements_are_found_in_every_chunk():
    value = np.ones(2 * CHUNK + 5)
    got = value.copy()
    got[[0, CHUNK - 1, CHUNK, -1]] = 2
    assert comparison(got, value, F32).wrong.tolist() == [0, CHUNK - 1, CHUNK, value.size - 1]


def test_the_share_of_the_bound_is_recorded():
    found = comparison(1 + 50.5 * 2**-23 + 2**-30, 1.0, F32, ErrorBound(200.0))
    assert found.wrong is None and found.bound_used == pytest.approx(0.5, abs=0.01)
