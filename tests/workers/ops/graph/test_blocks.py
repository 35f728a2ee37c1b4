"""A reference that is followed in blocks of rows gets the values and bounds of the whole."""

import ml_dtypes
import numpy as np
import pytest

from tests.workers.ops.graph.judging import analysed
from workers.ops.graph import blocks

ROWS, WIDTH = 67, 24


def compared(monkeypatch, function, framework="numpy", dtype=np.float32, wanted=(), fill=None):
    """Whether blocks were used. Their results must be those of the whole."""
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, ROWS, WIDTH))
    x = x if fill is None else np.full_like(x, fill)
    arrays = [x.astype(dtype), rng.standard_normal(WIDTH).astype(dtype)]
    about = (lambda x, w: [function(x, w)]), framework, arrays, [dy] if wanted else None, wanted
    (whole,) = analysed(*about)
    used, joined = [], blocks.joined
    monkeypatch.setattr(blocks, "BLOCK", 5 * WIDTH)
    monkeypatch.setattr(blocks, "joined", lambda *given: used.append(joined(*given)) or used[0])
    (found,) = analysed(*about)
    np.testing.assert_allclose(found.value, whole.value, 1e-12)
    for name in ("scale", "typical", "underflow", "unjudged"):
        ours, theirs = getattr(found.bound, name), getattr(whole.bound, name)
        assert ours is theirs or np.allclose(ours, theirs, 1e-9, 0)
    return bool(used)


def norm(x, w):
    return x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * (1 + w)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("wanted", [(), (0,)])
def test_independent_rows_are_followed_in_blocks(monkeypatch, dtype, wanted):
    assert compared(monkeypatch, norm, dtype=dtype, wanted=wanted)


def test_a_gradient_that_adds_up_rows_is_followed_whole(monkeypatch):
    assert not compared(monkeypatch, norm, wanted=(1,))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x - x.mean(0),
        lambda x, w: x / np.abs(x).max(),
        lambda x, w: x * len(x),
        lambda x, w: np.cumsum(x, 0),
        lambda x, w: x + (np.arange(len(x)) == ROWS - 1)[:, None],
        lambda x, w: x.sum(0),
        lambda x, w: x.reshape(ROWS, 2, -1).sum(1),
    ],
)
def test_rows_that_depend_on_others_are_followed_whole(monkeypatch, function):
    assert not compared(monkeypatch, function)


def test_a_mean_of_equal_rows_keeps_the_errors_of_all_its_terms(monkeypatch):
    assert not compared(monkeypatch, lambda x, w: x + x.mean(0), fill=0.5)


@pytest.mark.extras
@pytest.mark.parametrize("wanted", [(), (0,)])
def test_torch_is_followed_in_blocks(monkeypatch, wanted):
    pytest.importorskip("torch")

    def gated(x, w):
        return (x.float() * x.float().square().mean(1, True).rsqrt()).to(x.dtype).softmax(1) * w

    assert compared(monkeypatch, gated, "torch", ml_dtypes.bfloat16, wanted)
