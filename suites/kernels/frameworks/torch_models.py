"""The layers of language models, from torch's own functions."""

import torch
import torch.nn.functional as F
from torch_ops import in_full_precision


def geglu(a, b):
    return F.gelu(a) * b


def geglu_tanh(a, b):
    return F.gelu(a, approximate="tanh") * b


def reglu(a, b):
    return F.relu(a) * b


def clamped_swiglu(a, b, alpha, limit):
    a = a.clamp(max=limit)
    return a * torch.sigmoid(a * alpha) * (b.clamp(-limit, limit) + 1)


def of_halves(function):
    return lambda x: function(*x.tensor_split(2, -1))


glu = F.glu
silu_and_mul = of_halves(lambda a, b: F.silu(a) * b)
gelu_and_mul, gelu_tanh_and_mul = of_halves(geglu), of_halves(geglu_tanh)


def add_rms_norm(x, residual, weight, eps):
    total = x + residual
    return F.rms_norm(total, x.shape[-1:], weight, eps), total


def add_layer_norm(x, residual, weight, bias, eps):
    total = x + residual
    return F.layer_norm(total, x.shape[-1:], weight, bias, eps), total


def gemma_rms_norm(x, weight, eps):
    return F.rms_norm(x, x.shape[-1:], 1 + weight, eps)


def unweighted_rms_norm(x, eps):
    return F.rms_norm(x, x.shape[-1:], eps=eps)


def unweighted_layer_norm(x, eps):
    return F.layer_norm(x, x.shape[-1:], eps=eps)


def layer_norm_with_statistics(x, weight, bias, eps):
    y, mean, rstd = torch.native_layer_norm(x, x.shape[-1:], weight, bias, eps)
    return y, mean[..., 0], rstd[..., 0]


def rope_from_table(q, k, table, positions, interleaved):
    def turned(x):
        given = x.transpose(0, 1)[None], *table.chunk(2, 1), positions[None]
        attrs = {"interleaved": interleaved, "rotary_embedding_dim": table.shape[1]}
        return torch.onnx.ops.rotary_embedding(*given, **attrs)[0].transpose(0, 1)

    return turned(q), turned(k)


def token_position_embedding(weight, positional, index):
    return F.embedding(index, weight) + positional[: index.shape[1]]


def log_loss(probs, target):
    return -probs.gather(-1, target.long()[..., None])[..., 0].log()


def attend(q, k, v, behind, scale, causal, window=0, allowed=True, bias=0.0):
    """`behind` is how many positions each key is behind each query."""
    visible = ((behind >= 0) | (not causal)) & ((behind.abs() < window) | (not window)) & allowed
    mask = torch.where(visible, bias, -torch.inf)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale or None, enable_gqa=True)


def distances(q, k):
    keys = torch.arange(k.shape[2], device=k.device)
    return keys[len(keys) - q.shape[2] :, None] - keys


def windowed_attention(q, k, v, scale, causal, window, softcap, base2):
    return attend(q, k, v, distances(q, k), scale, causal, window)


def alibi_attention(q, k, v, slopes, scale, causal):
    behind = distances(q, k)
    return attend(q, k, v, behind, scale, causal, bias=-slopes[None, :, None, None] * behind.abs())


def packed_attention(qkv):
    heads_first = qkv.permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)


def varlen_attention(q, k, v, q_offsets, k_offsets, scale, causal, window, softcap, base2):
    queries, keys = (torch.repeat_interleave(each.diff()) for each in (q_offsets, k_offsets))
    positions = torch.arange(len(q), device=q.device) + (k_offsets - q_offsets)[queries + 1]
    behind = positions[:, None] - torch.arange(len(k), device=k.device)
    heads_first = (x.transpose(0, 1)[None] for x in (q, k, v))
    y = attend(*heads_first, behind, scale, causal, window, queries[:, None] == keys)
    return y[0].transpose(0, 1)


def write_kv_cache(k, v, k_cache, v_cache, slots):
    kept = slots >= 0
    places = slots[kept] // k_cache.shape[1], slots[kept] % k_cache.shape[1]
    return k_cache.index_put(places, k[kept]), v_cache.index_put(places, v[kept])


def topk_softmax(logits, top, renormalise):
    weights, experts = logits.softmax(-1, dtype=torch.float32).topk(top)
    return weights / weights.sum(-1, keepdim=True) if renormalise else weights, experts.int()


def permute_tokens(x, experts, e):
    order = experts.flatten().argsort(stable=True)
    offsets = F.pad(experts.flatten().bincount(minlength=e).cumsum(0), (1, 0))
    return x[order // experts.shape[1]], offsets.int(), order.argsort().int().view(experts.shape)


@in_full_precision
def grouped_matmul(x, weight, offsets):
    return F.grouped_mm(x, weight.mT, offs=offsets[1:])
