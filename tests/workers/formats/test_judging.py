"""When a quantiser is right. suites/faults/quantised.toml has wrong ones in C."""

import numpy as np
import pytest

from workers.formats import wording
from workers.formats.built_in import DECLARATIONS, built_in
from workers.formats.elements import element
from workers.formats.judging import Conventions, Judge
from workers.formats.tensor import quantise, usual_sizes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
X = np.random.default_rng(0).standard_normal((8, 256)).astype(np.float32)


def plain(name, x=X):
    format = built_in(name)
    sizes = usual_sizes(format, 4.0)
    given = {
        f.name: np.full((1, 1, 1), np.float32(sizes[f.name]), float)
        for f in format.fields
        if f.given
    }
    return quantise(format, x, given)


def fault(got, x=X, slack=0.0, **conventions):
    judge = Judge(got, x, slack, Conventions(**conventions))
    wrong = judge.wrong_field()
    return wrong and (wrong.cause, wording.pattern(judge, wrong))


@pytest.mark.parametrize("name", DECLARATIONS)
def test_the_rules_pass_and_one_neighbouring_code_fails(name):
    got = plain(name)
    assert fault(got) is None
    (step, offset), kind = got.line(), element(got.format.codes.dtype)
    exact = (X - offset) / step
    below, above = kind.neighbours(exact)
    other = np.where(got.codes == below, above, below)
    farthest = np.argmax(np.nan_to_num(np.abs(other - exact) / (above - below), posinf=0))
    got.codes.flat[farthest] = other.flat[farthest]
    assert fault(got.changed({}))[0] == "code"


@pytest.mark.parametrize("name", ["q4_0", "int8_row", "mxfp4", "nvfp4", "awq_g128", "q4_k", "q6_k"])
@pytest.mark.parametrize("factor", [0.5, 2])
def test_nearest_codes_under_a_scale_that_is_one_exponent_off_fail(name, factor):
    right = plain(name)
    scale = next(f.name for f in right.format.fields if f.is_float and f.rule)
    kept = {name: values for name, values in right.fields.items() if name != "q"}
    got = quantise(right.format, X, kept | {scale: kept[scale] * factor})
    assert fault(got)[0] == ("loss" if right.format.searched else "scale")


@pytest.mark.parametrize("low", [-1.97e-6, -1.8e-6, -5.7e-6])
def test_a_searched_format_may_round_its_subnormal_scale_last(low):
    """ggml's Q4_K gives these fields for a constant block: `dmin` is near float16's least."""
    x = np.full((1, 256), low)
    got = plain("q4_k", x)
    got = got.changed({"m": np.full_like(got.fields["m"], 63)})
    assert not fault(got, x)
    assert fault(got.changed({"dmin": got.fields["dmin"] + 2 * 2.0**-24}), x)[0] == "loss"


def test_either_sign_of_a_tied_peak_is_right():
    x = np.tile([2.0, -2.0, 0.3, 1.1], 8)
    for sign in (1, -1):
        assert not fault(quantise(built_in("q4_0"), x, {"d": np.full((1, 1, 1), sign / 4)}), x)


def test_codes_may_come_from_a_precise_scale_before_it_is_rounded():
    got = plain("q8_0")
    amax = np.abs(X).reshape(8, -1, 32).max(2).repeat(32, 1)
    codes = np.rint(X * (127 / amax))[None].astype(float)
    assert (codes != got.codes).any()
    assert not fault(got.changed({"q": codes}))


def test_ties_follow_the_format_unless_the_kernel_declares_its_own():
    x = np.array([127, 0.5, 1.5, -2.5])
    away = plain("int8_row", x).changed({"q": np.array([[[127.0, 1, 2, -3]]])})
    assert fault(away, x) == ("code", "only ties, which it rounds away from zero")
    assert not fault(away, x, ties="away") and not fault(away, x, ties="any")
    assert fault(plain("int8_row", x), x, ties="away")
    assert not fault(away, x, slack=1e-6)


def test_truncation_passes_only_if_it_is_declared():
    got = plain("int8_row")
    cut = got.changed({"q": np.trunc(X / got.fields["scale"])})
    assert fault(cut) == ("code", "rounded toward zero")
    assert not fault(cut, rounding="toward_zero") and not fault(cut, rounding="any")
    assert fault(got, rounding="toward_zero")


@pytest.mark.parametrize(
    ("scale", "code", "is_right"),
    [
        (0, 0, True),
        (1, 0, True),
        (1e-10, -0.0, True),
        (0, 448, False),
        (0, np.nan, False),
        (np.nan, 0, False),
    ],
)
def test_a_group_of_zeros_may_have_any_scale_but_only_the_code_of_zero(scale, code, is_right):
    x = np.zeros(4)
    fields = {"scale": np.full((1, 1, 1), float(scale)), "q": np.full((1, 1, 4), float(code))}
    assert (fault(plain("fp8_row", x).changed(fields), x) is None) == is_right


def test_a_least_scale_must_be_declared():
    x = X * 1e-9
    floored = quantise(built_in("fp8_row"), x, {"scale": np.full((1, 8, 1), 2.0**-20)})
    assert fault(floored, x) == ("scale", "never below 9.536743e-07")
    assert not fault(floored, x, min_scale=1e-6) and fault(floored, x, min_scale=1e-7)


def test_a_nan_or_an_overflow_leaves_only_its_own_group_open():
    x = X.copy()
    x[0, 3], x[1, 40] = np.nan, 1e30
    judge = Judge(plain("q8_0", x), x, 0.0, Conventions())
    assert judge.wrong_field() is None
    assert np.flatnonzero(judge.open).tolist() == [*range(32), *range(288, 320)]
