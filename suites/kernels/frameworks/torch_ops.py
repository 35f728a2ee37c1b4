"""Torch's own functions, where their parameters differ from those of the op."""

from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch.optim.adamw import adamw as functional_adamw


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


def multinomial(weights):
    rows = weights.reshape(-1, weights.shape[-1])
    return torch.multinomial(rows, 1).reshape(weights.shape[:-1])


def categorical_logits(logits, temperature):
    return multinomial(torch.softmax(logits / temperature, -1))


def top_k_top_p_sample(probs, top_k=None, top_p=None):
    ordered, order = probs.float().sort(descending=True)
    if top_k is not None:
        ordered = ordered * (torch.arange(probs.shape[-1], device=probs.device) < top_k[..., None])
    if top_p is not None:
        ahead = ordered.cumsum(-1) - ordered
        ordered = ordered * (ahead <= top_p[..., None] * ordered.sum(-1, keepdim=True))
    return order.gather(-1, multinomial(ordered)[..., None])[..., 0]


def top_k_sample(probs, top_k):
    return top_k_top_p_sample(probs, top_k=top_k)


def top_p_sample(probs, top_p):
    return top_k_top_p_sample(probs, top_p=top_p)


def min_p_sample(probs, min_p):
    return multinomial(probs * (probs >= min_p[..., None] * probs.amax(-1, keepdim=True)))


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


cross_entropy = soft_cross_entropy = smoothed_cross_entropy = per_row(F.cross_entropy)
nll_loss = per_row(F.nll_loss)


@contextmanager
def without_shortcuts():
    """On a GPU, torch by default convolves float32 as tf32, and may add bfloat16 products in
    bfloat16. The switches are put back, since other kernels may run in this process.
    """
    cudnn, cublas = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, cublas.allow_bf16_reduced_precision_reduction
    cudnn.allow_tf32 = cublas.allow_bf16_reduced_precision_reduction = False
    try:
        yield
    finally:
        cudnn.allow_tf32, cublas.allow_bf16_reduced_precision_reduction = before


class FullPrecision(torch.autograd.Function):
    """Holds `without_shortcuts` over the backward pass too, which runs after the entry returns."""

    @staticmethod
    def forward(context, function, attrs, *tensors):
        context.function, context.attrs = function, attrs
        context.save_for_backward(*tensors)
        with without_shortcuts():
            return function(*tensors, **attrs)

    @staticmethod
    def backward(context, dy):
        leaves = [tensor.detach().requires_grad_() for tensor in context.saved_tensors]
        with without_shortcuts(), torch.enable_grad():
            y = context.function(*leaves, **context.attrs)
            return None, None, *torch.autograd.grad(y, leaves, dy, materialize_grads=True)


def in_full_precision(function):
    def entry(*tensors, **attrs):
        if tensors[0].is_cuda:
            return FullPrecision.apply(function, attrs, *tensors)
        return function(*tensors, **attrs)

    return entry


matmul, batched_matmul = map(in_full_precision, (torch.matmul, torch.bmm))
linear, conv2d = map(in_full_precision, (F.linear, F.conv2d))


def padded_scaled_matmul(a, b, a_scale, b_scale):
    """For a GPU, where k and n must be multiples of 16, and a float32 output may not have a scale
    for each row and column.
    """

    def padded(rows, more_rows):
        sizes = len(rows) + more_rows, rows.shape[1] + -rows.shape[1] % 16
        zeros = torch.zeros(sizes, dtype=torch.uint8, device=rows.device)
        zeros[: len(rows), : rows.shape[1]] = rows.view(torch.uint8)
        return zeros.view(rows.dtype)

    n, one = b.shape[1], a_scale.new_ones(())
    y = torch._scaled_mm(padded(a, 0), padded(b.T, -n % 16).T, one, one, out_dtype=torch.float32)
    return y[:, :n] * a_scale[:, None] * b_scale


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


def _transposed(x, is_transposed):
    return x.T if is_transposed else x


@in_full_precision
def gemm(a, b, c, alpha, beta, trans_a, trans_b):
    return torch.addmm(c, _transposed(a, trans_a), _transposed(b, trans_b), alpha=alpha, beta=beta)


@in_full_precision
def gemv(a, x, c, alpha, beta, trans_a):
    return torch.addmv(c, _transposed(a, trans_a), x, alpha=alpha, beta=beta)


def axpy(x, c, alpha):
    return torch.add(c, x, alpha=alpha)


conv1d, conv_transpose1d, conv_transpose2d = map(
    in_full_precision, (F.conv1d, F.conv_transpose1d, F.conv_transpose2d)
)


def depthwise_conv2d(x, weight, multiplier, **attrs):
    return conv2d(x, weight, groups=x.shape[1], **attrs)


def interpolate_nearest(x, out_h, out_w, half_pixel):
    return F.interpolate(x, (out_h, out_w), mode="nearest-exact" if half_pixel else "nearest")


def interpolate_bilinear(x, out_h, out_w, align_corners):
    return F.interpolate(x, (out_h, out_w), mode="bilinear", align_corners=align_corners)


def padding(mode):
    def pad(x, left, right, top, bottom, value=None):
        return F.pad(x, (left, right, top, bottom), mode, value)

    return pad


pad_constant, pad_reflect, pad_replicate, pad_circular = map(
    padding, ("constant", "reflect", "replicate", "circular")
)


def linear_cross_entropy(x, weight, target, ignore_index):
    logits = in_full_precision(F.linear)(x, weight)
    return F.cross_entropy(logits, target, ignore_index=ignore_index, reduction="none")


def kl_div(x, target, log_target):
    return F.kl_div(x, target, reduction="none", log_target=log_target).sum(-1)


def adamw(param, grad, exp_avg, exp_avg_sq, step, fused, **settings):
    # The fused kernel takes its tensors as dense.
    tensors = (
        x.clone(memory_format=torch.contiguous_format) for x in (param, grad, exp_avg, exp_avg_sq)
    )
    param, grad, exp_avg, exp_avg_sq = tensors
    before = torch.tensor(step - 1.0, device=param.device)
    lists = [param], [grad], [exp_avg], [exp_avg_sq], [], [before]
    functional_adamw(*lists, fused=fused, foreach=False, amsgrad=False, maximize=False, **settings)
    return param, exp_avg, exp_avg_sq


def causal_conv1d(x, weight, bias, silu):
    y = conv1d(F.pad(x, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight))
    return F.silu(y) if silu else y
