"""Torch's own functions, where their parameters differ from those of the op."""

import torch
import torch.nn.functional as F


def cast(x, dtype):
    return x.to(getattr(torch, dtype))


def swiglu(a, b):
    return F.silu(a) * b


def bernoulli_log_prob(x, probs):
    return torch.distributions.Bernoulli(probs).log_prob(x)


def bce_with_logits(logits, target):
    return F.binary_cross_entropy_with_logits(
        *torch.broadcast_tensors(logits, target), reduction="none"
    )


def mse_loss(x, target):
    return F.mse_loss(*torch.broadcast_tensors(x, target), reduction="none")


def l1_loss(x, target):
    return F.l1_loss(*torch.broadcast_tensors(x, target), reduction="none")


def huber_loss(x, target, delta):
    return F.huber_loss(*torch.broadcast_tensors(x, target), reduction="none", delta=delta)


def normal_diag_sample(mean, scale, eps):
    return torch.addcmul(mean, scale, eps)


def uniform(low, high):
    return torch.distributions.Uniform(low, high, validate_args=False).sample()


def along(function):
    """Keeps the dtype of x, which torch would widen to int64 for integers."""
    return lambda x, axis: function(x, axis, dtype=x.dtype)


sum, prod, cumsum, cumprod = map(along, (torch.sum, torch.prod, torch.cumsum, torch.cumprod))


def vector_norm(x, axis, ord):
    return torch.linalg.vector_norm(x, ord, axis)


def topk(x, top):
    return torch.topk(x, top)


def layer_norm(x, weight, bias, eps):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def rms_norm(x, weight, eps):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def batch_norm(x, weight, bias, eps):
    return F.batch_norm(x, None, None, weight, bias, training=True, eps=eps)


def group_norm(x, weight, bias, eps, groups):
    return F.group_norm(x, groups, weight, bias, eps)


def per_row(loss):
    """Torch's losses look for the classes along axis 1."""

    def along_last_axis(x, target, **attrs):
        rows = x.shape[:-1]
        target = target.reshape(rows.numel(), *target.shape[len(rows) :])
        flat = loss(x.reshape(rows.numel(), x.shape[-1]), target, reduction="none", **attrs)
        return flat.reshape(rows)

    return along_last_axis


cross_entropy = soft_cross_entropy = per_row(F.cross_entropy)
nll_loss = per_row(F.nll_loss)


def scaled_matmul(a, b, a_scale, b_scale):
    columns_first = b.T.contiguous().T
    return torch._scaled_mm(
        a.contiguous(),
        columns_first,
        a_scale[:, None].contiguous(),
        b_scale[None].contiguous(),
        out_dtype=torch.float32,
    )


def attention(q, k, v, causal):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def masked_attention(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask[:, None])


def grouped_query_attention(q, k, v, causal):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def rope(x, cos, sin, interleaved):
    positions = torch.arange(x.shape[1], device=x.device).expand(x.shape[0], -1)
    heads_first = x.transpose(1, 2)
    y = torch.onnx.ops.rotary_embedding(heads_first, cos, sin, positions, interleaved=interleaved)
    return y.transpose(1, 2)


def transpose(x):
    return x.T.contiguous()


def concat(a, b):
    return torch.cat([a, b], 1)


def gather(x, index):
    return torch.gather(x, 1, index)


def embedding(weight, index):
    return F.embedding(index, weight)


def scatter_add(x, index, src):
    return torch.scatter_add(x, 1, index, src)


def segment_sum(x, offsets):
    return torch.segment_reduce(x, "sum", offsets=offsets)
