"""Paddle's own functions, where their parameters differ from those of the op."""

import paddle
import paddle.nn.functional as F


def bernoulli_log_prob(x, probs):
    return paddle.distribution.Bernoulli(probs).log_prob(x)


def normal_diag_sample(mean, scale, eps):
    return mean + scale * eps


def cvm(x, cvm, offsets, use_cvm):
    """A tensor of the Python API is dense, so each row is given the counters of its sequence."""
    rows = paddle.arange(x.shape[0], dtype="int64")
    sequence = paddle.searchsorted(offsets, rows, right=True) - 1
    return paddle._C_ops.cvm(x, paddle.gather(cvm, sequence), use_cvm)


def layer_norm(x, weight, bias, eps):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def var(x, axis):
    return paddle.var(x, axis, unbiased=False)
