"""References and kernels in NumPy, which need no torch."""

from functools import partial

import numpy as np


def _normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def _floats(*arrays):
    return [array.astype(np.float32) for array in arrays]


def _serial_sum(x, dtype=np.float32):
    return np.cumsum(x, axis=-1, dtype=dtype)[..., -1:].astype(np.float32)


def _tree_sum(x):
    while x.shape[-1] > 1:
        if x.shape[-1] % 2:
            x = np.concatenate([x, np.zeros_like(x[..., :1])], -1)
        x = x[..., ::2] + x[..., 1::2]
    return x


def _tailless_sum(x):
    size = x.shape[-1]
    return _tree_sum(x[..., : size if size < 16 else size - size % 16])


def biased_softmax(x, bias, scale):
    scores = x * scale + bias
    e = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def biased_softmax_example():
    return [*_normal((6, 256), 256), 0.3]


def _biased_softmax(x, bias, scale, *, add=_tree_sum, peak=lambda s: s.max(-1, keepdims=True)):
    wide, bias = _floats(x, bias)
    scores = (wide * scale + bias) * np.float32(np.log2(np.e))
    with np.errstate(all="ignore"):
        e = np.exp2(scores - peak(scores))
        return (e * (1 / add(e))).astype(x.dtype)


biased_softmax_tree = partial(_biased_softmax)
biased_softmax_serial = partial(_biased_softmax, add=_serial_sum)

biased_softmax_no_max = partial(_biased_softmax, peak=lambda scores: 0)
biased_softmax_drops_tail = partial(_biased_softmax, add=_tailless_sum)
biased_softmax_half_accumulator = partial(_biased_softmax, add=partial(_serial_sum, dtype="f2"))


def distances(x, y):
    return np.sqrt(((x[:, None, :] - y[None, :, :]) ** 2).sum(-1))


def distances_example():
    return _normal((7, 32), (9, 32))


def _distances(x, y, *, add):
    a, b = _floats(x, y)
    return np.sqrt(add(np.square(b - a[:, None]))[..., 0]).astype(x.dtype)


distances_tree = partial(_distances, add=_tree_sum)
distances_serial = partial(_distances, add=_serial_sum)

distances_drops_tail = partial(_distances, add=_tailless_sum)
distances_eps_inside = partial(_distances, add=lambda x: _tree_sum(x) + 1e-6)


def distances_by_product(x, y):
    a, b = _floats(x, y)
    squares = _tree_sum(a * a) + _tree_sum(b * b).T - 2 * a @ b.T
    return np.sqrt(np.maximum(squares, 0)).astype(x.dtype)


def standardise(x, eps=1e-5):
    mean, variance = x.mean(axis=0), x.var(axis=0)
    return (x - mean) / np.sqrt(variance + eps), mean, variance


def standardise_example():
    return _normal((40, 6))


def _standardise(x, eps=1e-5, *, add=_tree_sum, fault=None):
    columns, count = x.astype(np.float32).T, len(x)
    mean = add(columns) / count
    variance = add(np.square(columns - mean)) / (max(count - 1, 1) if fault == "count" else count)
    if fault == "raw":
        variance = np.maximum(add(columns * columns) / count - mean * mean, 0)
    root = np.sqrt(variance) + eps if fault == "eps" else np.sqrt(variance + eps)
    outputs = (((columns - mean) * (1 / root)).T, mean[:, 0], variance[:, 0])
    return tuple(np.ascontiguousarray(output, x.dtype) for output in outputs)


standardise_tree = partial(_standardise)
standardise_serial = partial(_standardise, add=_serial_sum)

standardise_unbiased = partial(_standardise, fault="count")
standardise_raw_moments = partial(_standardise, fault="raw")
standardise_eps_outside = partial(_standardise, fault="eps")
