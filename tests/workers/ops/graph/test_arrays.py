"""Every rule for NumPy: it finds NumPy's own value and slope, and tells right from wrong."""
# ruff: noqa: E501

import subprocess
import sys

import numpy as np
import pytest
from scipy import special

from tests.workers.ops.graph.judging import analysed, passes, slightly_off
from workers.ops.graph import WHOLE_FUNCTION, UnusableReference

# Each is an expression in x and y, of [4, 6, 8], and w, of [8, 8].
DIFFERENTIABLE = """
x * y + 0.3 - x / (np.abs(y) + 1) + np.square(x) - np.reciprocal(y * y + 1)
2 - x ** 2 + x ** 3 + 2 ** y + (abs(y) + 1) ** -0.75
np.exp(x) + np.expm1(x) + np.log1p(x * x) + np.log2(y * y + 1) + np.sqrt(y * y + 1)
np.sin(x) * np.cos(y) + np.arctan(x) + np.tanh(x) + np.arcsinh(y) + np.arctan2(x, np.exp(y))
special.erf(x) + special.expit(y) + special.ndtr(x) + special.log_expit(y) + special.erfc(y)
np.maximum(x, y) + np.clip(x, -0.3, 0.7) + y.clip(min=0.1) + np.where(x > y, x, y * 2)
np.logaddexp(x, y) + np.hypot(x, y) + np.logaddexp.reduce(x, -1, keepdims=True)
x.sum(1) + np.mean(y, axis=1) + x.max(1) + np.min(y, 1, initial=0.5) + np.add.reduce(x, 1)
x.var(-1) + y.std(-1, ddof=1) + np.linalg.norm(x, axis=-1) + np.linalg.norm(y, 1, -1)
x.cumsum(1) + np.cumprod(np.tanh(y), -1) + y.prod(1, keepdims=True)
np.sort(x)[..., :3] + np.take_along_axis(y * 3, np.argsort(x)[..., :3], -1) + np.diff(x)[..., :3]
x @ w + np.dot(y, w.T) + (x @ w[0])[..., None] + np.tensordot(x, w, (2, 1)) + np.inner(y, w)
np.einsum("bik,bjk,k->bij", x, y, w[0]) + np.outer(w[0, :6], w[1, :6]) + np.einsum("ii", w)
np.einsum("...k,kj", x, w) + np.einsum("bik,bik->bi", x, y)[..., None] + np.trace(w)
np.concatenate([x, y * 2], 1)[::-1] + np.roll(np.stack([x, y], 1).reshape(4, 12, 8), 2, 1)
np.tril(x * 3).transpose(0, 2, 1).swapaxes(1, 2) + np.tile(w[0], (6, 1)) + np.split(w, 8)[3]
np.pad(x, ((0, 0), (1, 1), (0, 0)), constant_values=0.3) + np.pad(y, ((0, 0), (2, 0), (0, 0)), "edge")
np.lib.stride_tricks.sliding_window_view(x * 3, 3, -1) @ w[0, :3] + np.repeat(y, 2, 1)[:, :6, :6]
(w * 3)[y.argmax(-1)] + (x * 3)[y > 0].sum() + np.take(w, [1, 1, 3], 0).sum(0)
np.array([x[0] * 3, y[1]]) + np.asarray(x)[:2] * np.arange(8) / 7 + np.ones_like(y)[:2]
special.softmax(x, axis=-1) + special.log_softmax(y, 1) + special.logsumexp(x, -1, keepdims=True)
written(x, y, w)
"""
FORWARD_ONLY = """
np.clip(np.rint(x * 20), -128, 127).astype(np.int8)
np.floor(x * 3) + (y * 3) % 2 + np.sign(x * 3) + np.round(y * 3, 1)
(x * 3).argmax(-1) + (y > 0).sum(-1) + np.bincount((y > 0).ravel() * 1)[0]
((x * 3 > 1) & ~(y < 0) | np.isnan(x)).any(1)
np.nan_to_num(np.where(y > 1, np.nan, x) * 3) + np.maximum.accumulate(x * 3, 1)
"""


def written(x, y, w):
    out = np.zeros(x.shape, x.dtype)
    for row, view in enumerate(out):
        view.T[:4] = (x[row] @ w).T[:4]
        view[:, 4:] += y[row, :, 4:] * 0.3
    out[1:] *= y[1:]
    out[y > 1] = 0.3
    np.add.at(out, [0, 0, 2], x[:3])
    np.put_along_axis(out, y.argmax(1, keepdims=True), x[:, :1], 1)
    return out


def function_of(expression):
    names = {"np": np, "special": special, "written": written}
    return lambda x, y, w: [eval(expression, names, {"x": x, "y": y, "w": w})]


def drawn(dtype):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in ((4, 6, 8), (4, 6, 8), (8, 8))]


def as_kernel(function, arrays):
    (got,) = function(*(x.astype(np.promote_types(x.dtype, np.float32)) for x in arrays))
    return got.astype(arrays[0].dtype) if got.dtype.kind == "f" else got


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("expression", (DIFFERENTIABLE + FORWARD_ONLY[1:]).strip().splitlines())
def test_values(expression, dtype):
    function, arrays = function_of(expression), drawn(dtype)
    (expected,), got = analysed(function, "numpy", arrays), as_kernel(function, arrays)
    assert not expected.bound.estimated
    assert passes(expected, got) and not passes(expected, slightly_off(got))


@pytest.mark.parametrize("expression", DIFFERENTIABLE.strip().splitlines())
def test_gradients_agree_with_differences(expression):
    function, arrays, rng = function_of(expression), drawn("float32"), np.random.default_rng(1)
    wide = [x.astype(np.float64) for x in arrays]
    upstream = rng.standard_normal(function(*wide)[0].shape).astype(np.float32)
    found = analysed(function, "numpy", arrays, [upstream], (0, 1, 2))
    steps = [rng.standard_normal(x.shape) * 1e-7 for x in wide]
    above, below = (
        function(*(x + sign * step for x, step in zip(wide, steps, strict=True)))[0]
        for sign in (1, -1)
    )
    change = sum((each.value * step).sum() for each, step in zip(found, steps, strict=True))
    assert change == pytest.approx(((above - below) * upstream).sum() / 2, rel=1e-5)
    assert not passes(found[0], slightly_off(found[0].value.astype(np.float32)))


@pytest.mark.parametrize(
    ("expression", "label"),
    [
        ("special.i0(x * 0.3) * y", "i0"),
        ("np.linalg.inv(w + 9 * np.eye(8)) + 1", "inv"),
        ("np.tanh(x) * float(y[0, 0, 0])", WHOLE_FUNCTION),
    ],
)
def test_what_has_no_rule_is_estimated_and_named(expression, label):
    function, arrays = function_of(expression), drawn("float32")
    (expected,), got = analysed(function, "numpy", arrays), as_kernel(function, arrays)
    assert expected.bound.estimated == (label,)
    assert passes(expected, got) and not passes(expected, slightly_off(got))
    with pytest.raises(UnusableReference, match="gradient cannot be followed"):
        analysed(function, "numpy", arrays, [np.ones(got.shape)], (0, 1, 2))


def test_an_exception_of_the_function_is_passed_on_and_numpy_is_left_as_it_was():
    zeros = np.zeros
    with pytest.raises(ValueError, match="could not be broadcast"):
        analysed(function_of("np.zeros(3) + x"), "numpy", drawn("float32"))
    assert np.zeros is zeros


def test_it_needs_no_torch():
    code = "import sys, workers.ops.graph.arrays; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
