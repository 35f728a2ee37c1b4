"""The references of the structured ops, against SciPy, mpmath and plain loops."""

import itertools
import math
import statistics
from functools import partial, reduce

import mpmath
import numpy as np
import pytest
from scipy import linalg, ndimage, signal, sparse, special, stats
from scipy.spatial import distance

from workers.ops import all_ops

NAN, INF = math.nan, math.inf


def reference(name, *inputs, **attrs):
    op = all_ops()[name]
    defaults = {key: attr.default for key, attr in op.attrs.items()}
    with np.errstate(all="ignore"):
        return op.reference(*map(np.asarray, inputs), **defaults | attrs)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def assert_close(got, expected):
    assert np.shape(got) == np.shape(expected)
    np.testing.assert_allclose(got, expected, rtol=1e-11, atol=1e-13)


ALONG_AN_AXIS = {
    "sum": math.fsum,
    "mean": statistics.fmean,
    "prod": math.prod,
    "var": statistics.pvariance,
    "std": statistics.pstdev,
    "logsumexp": special.logsumexp,
    "l1_norm": lambda line: linalg.norm(line, 1),
    "l2_norm": lambda line: math.hypot(*line),
    "amax": max,
    "amin": min,
    "argmax": lambda line: list(line).index(max(line)),
    "argmin": lambda line: list(line).index(min(line)),
    "cumsum": lambda line: list(itertools.accumulate(line)),
    "cumprod": lambda line: list(itertools.accumulate(line, lambda a, b: a * b)),
}


@pytest.mark.parametrize("name", ALONG_AN_AXIS)
def test_an_axis_op_works_along_the_middle_axis(name):
    x = np.round(normal(2, 9, 3) * 2) + 0.5  # With ties.
    assert_close(reference(name, x), np.apply_along_axis(ALONG_AN_AXIS[name], 1, x))


@pytest.mark.parametrize(
    ("name", "line", "expected"),
    [
        ("sum", [], 0),
        ("prod", [], 1),
        ("mean", [], NAN),
        ("var", [], NAN),
        ("logsumexp", [], -INF),
        ("logsumexp", [-INF, -INF], -INF),
        ("logsumexp", [1, INF], INF),
        ("logsumexp", [INF, NAN], NAN),
        ("logsumexp", [-1e300, -1e300], -1e300),
        ("var", [1, INF], NAN),
        ("var", [1e9 + 1, 1e9 - 1], 1),
        ("amax", [1, NAN, INF], NAN),
        ("amin", [-INF, NAN], NAN),
        ("argmax", [INF, NAN, NAN], 1),
        ("argmin", [-INF, 0, NAN], 2),
    ],
)
def test_a_reduction_of_an_unusual_line(name, line, expected):
    np.testing.assert_equal(reference(name, np.reshape(line, (1, -1, 1)) * 1.0), [[expected]])


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_is_scipy_s_with_masks_and_huge_logits(name):
    x = normal(4, 7) + np.array([[0], [1e4], [-1e4], [0]])
    x[3, :3] = -INF
    assert_close(reference(name, x), getattr(special, name)(x, axis=1))


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="long double is no wider here")
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm", "rms_norm"])
def test_references_for_float64_kernels_keep_the_digits_of_long_double(name):
    row = normal(11)
    with mpmath.workprec(200):
        x = [mpmath.mpf(value) for value in row]
        total, centre = sum(map(mpmath.exp, x)), sum(x) / 11 if name == "layer_norm" else 0
        root = mpmath.sqrt(sum((value - centre) ** 2 for value in x) / 11 + 1e-5)
        formulas = {
            "softmax": lambda value: mpmath.exp(value) / total,
            "log_softmax": lambda value: value - mpmath.log(total),
        }
        formula = formulas.get(name, lambda value: (value - centre) / root)
        expected = np.array([np.longdouble(str(formula(value))) for value in x])
    inputs = (row[None], np.ones(11), np.zeros(11))[: len(all_ops()[name].parsed.inputs)]
    got = reference(name, *(array.astype(np.longdouble) for array in inputs))
    assert np.abs(got[0] - expected).max() < 2.0**-60 * np.abs(expected).max()


def test_norms_are_z_scores_of_their_own_sets():
    x, weight, bias = normal(3, 6, 5), normal(6), normal(6)[::-1]
    scaled = lambda z: z * weight[:, None] + bias[:, None]  # noqa: E731
    groups = stats.zscore(x.reshape(3, 2, 15), axis=2).reshape(x.shape)
    channels = np.stack([stats.zscore(x[:, c], axis=None) for c in range(6)], axis=1)
    assert_close(reference("group_norm", x, weight, bias, eps=0), scaled(groups))
    assert_close(reference("batch_norm", x, weight, bias, eps=0), scaled(channels))
    rows = x[..., 0]
    expected = stats.zscore(rows, axis=1) * weight + bias
    assert_close(reference("layer_norm", rows, weight, bias, eps=0), expected)
    expected = rows / stats.pmean(np.abs(rows), 2, axis=1)[:, None] * weight
    assert_close(reference("rms_norm", rows, weight, eps=0), expected)


def test_row_losses():
    logits, target = normal(4, 5), [4, -100, 0, 2]
    p, shares = special.softmax(logits, axis=1), special.softmax(normal(5, 4).T, axis=1)
    expected = [0 if t < 0 else -math.log(p[i, t]) for i, t in enumerate(target)]
    assert_close(reference("cross_entropy", logits, target), expected)
    assert_close(reference("nll_loss", np.log(p), target), expected)
    expected = stats.entropy(shares, axis=1) + stats.entropy(shares, p, axis=1)
    assert_close(reference("soft_cross_entropy", logits, shares), expected)
    expected = [1 - distance.cosine(a, b) for a, b in zip(logits, shares, strict=True)]
    assert_close(reference("cosine_similarity", logits, shares), expected)


def test_sorts_are_stable_and_put_nan_above_infinity():
    x = [[2, NAN, -INF, 2, INF, NAN, 0]]
    assert reference("argsort", x).tolist() == [[2, 6, 0, 3, 4, 1, 5]]
    assert reference("argsort", x, descending=True).tolist() == [[1, 5, 4, 0, 3, 6, 2]]
    np.testing.assert_equal(reference("sort", x)[0], [[-INF, 0, 2, 2, INF, NAN, NAN]])
    np.testing.assert_equal(reference("topk", x, top=4), ([[NAN, NAN, INF, 2]], [[1, 5, 4, 0]]))


def test_matrix_products_are_sums_of_products():
    a, b, bias, rows = normal(3, 4), normal(4, 5), normal(5), normal(3)
    y = np.array([[math.fsum(row * column) for column in b.T] for row in a])
    assert_close(reference("matmul", a, b), y)
    assert_close(reference("batched_matmul", [a, 2 * a], [b, -b]), [y, -2 * y])
    assert_close(reference("linear", a, b.T, bias), y + bias)
    assert_close(reference("scaled_matmul", a, b, rows, bias), np.outer(rows, bias) * y)


@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
def test_blas_routines_are_scipy_s(trans_a, trans_b):
    a, b, c = normal(3, 4), normal(4, 5), normal(3, 5)
    x, a, b = b[:, 0], a.T if trans_a else a, b.T if trans_b else b
    for beta, start in ((1.3, c), (0, c * NAN)):
        attrs = {"alpha": 0.7, "beta": beta, "trans_a": trans_a}
        expected = linalg.blas.dgemm(a=a, b=b, c=start, trans_b=trans_b, **attrs)
        assert_close(reference("gemm", a, b, start, trans_b=trans_b, **attrs), expected)
        assert_close(reference("gemv", a, x, start[:, 0], **attrs), expected[:, 0])
    assert_close(reference("dot", c[0], c[1]), linalg.blas.ddot(c[0], c[1]))
    assert_close(reference("axpy", c[0], c[1]), linalg.blas.daxpy(c[0], c[1].copy(), a=0.7))


@pytest.mark.parametrize(
    ("stride", "padding", "dilation", "groups"), [(1, 0, 1, 1), (2, 1, 1, 2), (3, 2, 2, 2)]
)
def test_conv2d_is_scipy_s_correlation(stride, padding, dilation, groups):
    x, weight = normal(2, 4, 7, 9), normal(6, 4 // groups, 3, 2)
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    spread = np.zeros((*weight.shape[:2], 2 * dilation + 1, dilation + 1))
    spread[..., ::dilation, ::dilation] = weight
    expected = [
        [
            signal.correlate(np.split(image, groups)[o * groups // 6], spread[o], "valid")[0]
            for o in range(6)
        ]
        for image in padded
    ]
    attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    got = reference("conv2d", x, weight, **attrs)
    assert_close(got, np.array(expected)[..., ::stride, ::stride])


def test_the_other_convolutions_are_conv2d_or_its_transpose():
    x, weight, steps = normal(2, 4, 7, 10), normal(8, 2, 3, 2), {"stride": 2, "dilation": 2}
    y = reference("conv2d", x[:, :, :1], weight[:, :, :1], groups=2, **steps)
    assert_close(reference("conv1d", x[:, :, 0], weight[:, :, 0], groups=2, **steps), y[:, :, 0])
    y = reference("conv2d", x, weight[:, :1], groups=4, padding=1)
    assert_close(reference("depthwise_conv2d", x, weight[:, :1], multiplier=2), y)
    attrs = {"groups": 2, "padding": 1, **steps}
    for rank, image, taps in ((2, normal(2, 4, 8, 10), weight), (1, x[:, :, 0], weight[:, :, 0])):
        y = reference(f"conv{rank}d", image, taps, **attrs)
        back = reference(
            f"conv_transpose{rank}d", other := normal(*y.shape), taps, output_padding=1, **attrs
        )
        assert_close(np.vdot(back, image), np.vdot(other, y))


@pytest.mark.parametrize("sizes", [(11, 5), (2, 27)])
def test_interpolation_is_scipy_s_zoom(sizes):
    x, attrs = normal(2, 3, 5, 9), {"out_h": sizes[0], "out_w": sizes[1]}
    zoom = partial(ndimage.zoom, x, (1, 1, sizes[0] / 5, sizes[1] / 9), mode="nearest")
    for corners in (False, True):
        got = reference("interpolate_bilinear", x, align_corners=corners, **attrs)
        assert_close(got, zoom(order=1, grid_mode=not corners))
    got = reference("interpolate_nearest", x, half_pixel=True, **attrs)
    assert_close(got, zoom(order=0, grid_mode=True))
    row = reference("interpolate_nearest", [[[[0, 1, 2]]]], out_h=1, out_w=5)
    assert row.ravel().tolist() == [0, 0, 1, 1, 2]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("constant", [0, 0, 1, 2, 3, 0]),
        ("reflect", [3, 2, 1, 2, 3, 2]),
        ("replicate", [1, 1, 1, 2, 3, 3]),
        ("circular", [2, 3, 1, 2, 3, 1]),
    ],
)
def test_padding_of_a_row_and_of_a_column(mode, expected):
    row, pad = np.reshape([1, 2, 3], (1, 1, 1, 3)), partial(reference, f"pad_{mode}")
    assert pad(row, left=2, right=1, top=0, bottom=0).ravel().tolist() == expected
    assert pad(row.mT, left=0, right=0, top=2, bottom=1).ravel().tolist() == expected


def test_pooling_is_scipy_s_filter_at_every_other_pixel():
    x, size = normal(2, 3, 7, 8) - 5, (1, 1, 3, 3)
    largest = ndimage.maximum_filter(x, size, mode="constant", cval=-INF)
    assert_close(reference("max_pool2d", x), largest[..., ::2, ::2])
    average = ndimage.uniform_filter(x, size, mode="constant")
    assert_close(reference("avg_pool2d", x), average[..., ::2, ::2])


def attend(q, k, v, sees):
    y = np.empty_like(q)
    for b, h, i in np.ndindex(q.shape[:3]):
        g = h // (q.shape[1] // k.shape[1])
        keys = [j for j in range(k.shape[2]) if sees(b, i, j)]
        scores = [q[b, h, i] @ k[b, g, j] / math.sqrt(q.shape[3]) for j in keys]
        y[b, h, i] = special.softmax(scores) @ v[b, g, keys]
    return y


def test_attention_is_a_softmax_over_the_keys_that_each_query_sees():
    q, (k, v), mask = normal(2, 4, 3, 6), normal(2, 2, 4, 5, 6), normal(2, 3, 5) > 0
    mask[..., 2] = True
    assert_close(reference("attention", q, k, v), attend(q, k, v, lambda b, i, j: True))
    expected = attend(q, k, v, lambda b, i, j: mask[b, i, j])
    assert_close(reference("masked_attention", q, k, v, mask), expected)
    for name, heads in (("attention", 4), ("grouped_query_attention", 2)):
        shared = k[:, :heads], v[:, :heads]
        expected = attend(q, *shared, lambda b, i, j: j <= i)
        assert_close(reference(name, q, *shared, causal=True), expected)


@pytest.mark.parametrize(
    ("interleaved", "real", "imaginary"),
    [(False, np.s_[..., :3], np.s_[..., 3:]), (True, np.s_[..., ::2], np.s_[..., 1::2])],
)
def test_rope_multiplies_each_pair_by_a_complex_phase(interleaved, real, imaginary):
    x, angles = normal(2, 5, 4, 6), normal(5, 3)
    y = reference("rope", x, np.cos(angles), np.sin(angles), interleaved=interleaved)
    expected = (x[real] + 1j * x[imaginary]) * np.exp(1j * angles)[:, None]
    assert_close(y[real] + 1j * y[imaginary], expected)


def test_movement_by_position():
    x = [[1, 2, 3], [4, 5, 6]]
    assert reference("transpose", x).tolist() == [[1, 4], [2, 5], [3, 6]]
    assert reference("concat", x, [[7], [8]]).tolist() == [[1, 2, 3, 7], [4, 5, 6, 8]]
    assert reference("tril", x, diagonal=1).tolist() == [[1, 2, 0], [4, 5, 6]]


def test_movement_by_index_adds_up_what_meets():
    x, src, index = normal(2, 4), normal(2, 3), np.array([[3, 0, 3], [1, 1, 1]])
    assert_close(reference("gather", x, index), [x[0, [3, 0, 3]], x[1, [1, 1, 1]]])
    assert_close(reference("embedding", x, [1, 1, 0]), [x[1], x[1], x[0]])
    added = sparse.coo_array((src.ravel(), ([0, 0, 0, 1, 1, 1], index.ravel())), shape=(2, 4))
    assert_close(reference("scatter_add", x, index, src), x + added.toarray())
    expected = [np.zeros(2), reduce(np.add, x.T[:3]), np.zeros(2), x.T[3]]
    assert_close(reference("segment_sum", x.T, [0, 0, 3, 3, 4]), expected)
