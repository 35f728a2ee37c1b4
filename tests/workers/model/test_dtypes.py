import numpy as np
import pytest

from workers.model.dtypes import BFLOAT16, DTYPES, E8M0, round_to

NARROW = [dtype for dtype in DTYPES.values() if dtype.kind == "float" and dtype.size < 4]


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_a_narrow_float_is_rounded_once(dtype):
    with np.errstate(invalid="ignore"):
        every = np.arange(256**dtype.size).astype(dtype.bits).view(dtype.numpy).astype(np.float64)
    grid = np.unique(every[np.isfinite(every)])
    middles = (grid[:-1] + grid[1:]) / 2

    def rounded(values):
        return round_to(values, dtype).astype(np.float64)

    assert (rounded(grid) == grid).all()
    assert (rounded(np.nextafter(middles, -np.inf)) == grid[:-1]).all()
    assert (rounded(np.nextafter(middles, np.inf)) == grid[1:]).all()
    if dtype is not E8M0:
        assert not (round_to(middles, dtype).view(dtype.bits) & 1).any()


def test_rounding_keeps_the_shape_and_what_is_not_finite():
    values = np.array([[np.nan, np.inf, 1e300], [-np.inf, -0.0, -1e-300]]).T
    assert str(round_to(values, BFLOAT16).astype(float).T.tolist()) == (
        "[[nan, inf, inf], [-inf, -0.0, -0.0]]"
    )
    assert round_to(np.array(2**25 + 2**17 + 1), BFLOAT16).astype(float) == 2**25 + 2**18
