"""Tensor expressions for TVM: ops of `classic.toml`, and others from its library TOPI."""

import tvm
from tvm import te, topi


def relu6(x):
    return te.compute(x.shape, lambda *i: te.min(te.max(x(*i), _like(x, 0)), _like(x, 6)))


def relu6_grad(x, dy):
    def gradient(*i):
        return tvm.tirx.Select(te.all(x(*i) > 0, x(*i) < 6), dy(*i), _like(dy, 0))

    return te.compute(x.shape, gradient)


def bernoulli_log_prob(x, probs):
    def log_prob(*i):
        p = probs(*i).astype("float32")
        return tvm.tirx.Select(x(*i) > 0, te.log(p), tvm.tirx.log1p(-p)).astype(probs.dtype)

    x, probs = _broadcast(x, probs)
    return te.compute(x.shape, log_prob)


def normal_diag_sample(mean, scale, eps):
    return te.compute(eps.shape, lambda i, j: mean[j] + scale[j] * eps[i, j])


def normal_diag_sample_grad(mean, scale, eps, dy):
    wide = topi.cast(dy, "float32")
    sums = topi.sum(wide, 0), topi.sum(wide * topi.cast(eps, "float32"), 0)
    return [topi.cast(total, dy.dtype) for total in sums]


def cvm(x, cvm, offsets, use_cvm):
    m, k = x.shape
    if not use_cvm:
        return te.compute((m, k - 2), lambda i, j: x[i, j + 2])

    def column(i, j):
        show, click = te.log(x[i, 0] + 1), te.log(x[i, 1] + 1)
        return tvm.tirx.Select(j == 0, show, tvm.tirx.Select(j == 1, click - show, x[i, j]))

    return te.compute(x.shape, column)


def cvm_grad(x, cvm, offsets, dy, use_cvm):
    q = te.reduce_axis((1, offsets.shape[0]))
    sequence = te.compute(x.shape[:1], lambda i: te.sum((offsets[q] <= i).astype("int32"), q))
    dropped = 0 if use_cvm else 2
    return te.compute(
        x.shape, lambda i, j: te.if_then_else(j < 2, cvm[sequence[i], j], dy[i, j - dropped])
    )


def layer_norm(x, weight, bias, eps):
    return topi.nn.layer_norm(x, weight, bias, [len(x.shape) - 1], eps)


def rms_norm(x, weight, eps):
    return topi.nn.rms_norm(x, weight, [len(x.shape) - 1], eps)


def matmul(a, b, TILE):
    """Scheduled, so it returns its function instead of the expression."""
    schedule = tvm.s_tir.Schedule(te.create_prim_func([a, b, topi.matmul(a, b)]))
    if min(int(size) for size in (*a.shape, *b.shape)) > 1:
        row, column, inner = schedule.get_loops(schedule.get_sblock("T_matmul"))
        tile, lane = schedule.split(column, [None, TILE])
        schedule.reorder(row, tile, inner, lane)
    return schedule


def _like(tensor, value):
    return tvm.tirx.const(value, tensor.dtype)


def _broadcast(a, b):
    shape = (a + b).shape
    return topi.broadcast_to(a, shape), topi.broadcast_to(b, shape)
