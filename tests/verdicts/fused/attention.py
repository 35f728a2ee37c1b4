"""Attention, on tensors of [batch, heads, positions, features], and rotary embeddings."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from arithmetic import LOG2E, floats, product, rounded, tf32_product, tiles, whole_tiles


def flash(scores, v, dtype, *, rescales=True):
    """softmax(scores) @ v in one pass over tiles of keys, with probabilities stored as `dtype`."""
    peak = torch.full_like(scores[..., :1], torch.finfo(scores.dtype).min)
    total = out = 0.0
    for tile in tiles(scores.shape[-1]):
        new_peak = torch.maximum(peak, scores[..., tile].detach().amax(-1, keepdim=True))
        p = torch.exp2((scores[..., tile] - new_peak) * LOG2E)
        decay = torch.exp2((peak - new_peak) * LOG2E)
        total = total * decay + p.sum(-1, keepdim=True)
        out = (out * decay if rescales else out) + rounded(p, dtype) @ v[..., tile, :]
        peak = new_peak
    return out / total


def base_two(scores, v, dtype):
    """Folds log2(e) into the scores, and keeps float32 throughout."""
    scores = scores * LOG2E
    p = torch.exp2(scores - scores.detach().amax(-1, keepdim=True))
    return p @ v * p.sum(-1, keepdim=True).reciprocal()


def no_max(scores, v, dtype):
    p = scores.exp()
    return p / p.sum(-1, keepdim=True) @ v


def max_from_zero(scores, v, dtype):
    p = (scores - scores.amax(-1, keepdim=True).clamp(min=0)).exp()
    return p / p.sum(-1, keepdim=True) @ v


def _scores(q, k, dot=product):
    return dot(q.float(), k.float(), q.dtype) * q.shape[-1] ** -0.5


def _distances(q, k):
    return torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])


def causal_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def causal_attention_example():
    return [torch.randn(1, 2, 24, 16) for _ in range(3)]


def _causal_attention(q, k, v, *, attend=flash, dot=product, masked=-math.inf):
    scores = _scores(q, k, dot).masked_fill(_distances(q, k) < 0, masked)
    return attend(scores, v.float(), q.dtype).to(q.dtype)


causal_attention_flash = partial(_causal_attention)
causal_attention_base_two = partial(_causal_attention, attend=base_two)

causal_attention_no_max = partial(_causal_attention, attend=no_max)
causal_attention_no_rescale = partial(_causal_attention, attend=partial(flash, rescales=False))
causal_attention_tf32 = partial(_causal_attention, dot=tf32_product)
causal_attention_finite_mask = partial(_causal_attention, masked=-1e4)


def windowed_attention(q, k, v, window):
    positions = torch.arange(q.shape[-2], device=q.device)
    distance = positions[:, None] - positions[None, :]
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
    scores = scores.masked_fill((distance < 0) | (distance >= window), float("-inf"))
    return torch.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype) @ v


def windowed_attention_example():
    return [*(torch.randn(1, 2, 20, 8) for _ in range(3)), 12]


def _windowed_attention(q, k, v, window, *, attend=flash, extra=0):
    distance = _distances(q, k)
    scores = torch.where((distance >= 0) & (distance < window + extra), _scores(q, k), -math.inf)
    return attend(scores, v.float(), q.dtype).to(q.dtype)


windowed_attention_flash = partial(_windowed_attention)
windowed_attention_base_two = partial(_windowed_attention, attend=base_two)

windowed_attention_one_too_wide = partial(_windowed_attention, extra=1)
windowed_attention_max_from_zero = partial(_windowed_attention, attend=max_from_zero)


def capped_attention(q, k, v, cap):
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k) * q.shape[-1] ** -0.5
    scores = torch.tanh(scores / cap) * cap
    return torch.einsum("bhqk,bhkd->bhqd", scores.float().softmax(-1).to(v.dtype), v)


def capped_attention_example():
    return [torch.randn(1, 2, 6, 8), torch.randn(1, 2, 32, 8), torch.randn(1, 2, 32, 8), 30.0]


def _capped_attention(q, k, v, cap, *, attend=flash, squash=torch.tanh):
    return attend(cap * squash(_scores(q, k) * (1 / cap)), v.float(), q.dtype).to(q.dtype)


capped_attention_flash = partial(_capped_attention)
capped_attention_base_two = partial(_capped_attention, attend=base_two)

capped_attention_hard_cap = partial(_capped_attention, squash=F.hardtanh)
capped_attention_tanh_overflows = partial(
    _capped_attention, squash=lambda x: torch.expm1(2 * x) / (torch.exp(2 * x) + 1)
)


def capped_attention_drops_last_keys(q, k, v, cap):
    end = whole_tiles(k.shape[-2])
    return _capped_attention(q, k[..., :end, :], v[..., :end, :], cap)


def grouped_attention(q, k, v):
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    scores = torch.matmul(q, k.transpose(2, 3)) / math.sqrt(q.shape[-1])
    return torch.matmul(F.softmax(scores, dim=-1), v)


def grouped_attention_example():
    return [torch.randn(2, 6, 3, 16), torch.randn(2, 2, 32, 16), torch.randn(2, 2, 32, 16)]


def _grouped_attention(q, k, v, *, attend=flash):
    packed = q.reshape(*k.shape[:2], -1, q.shape[-1])
    out = attend(_scores(packed, k), v.float(), q.dtype)
    return out.reshape(*q.shape[:-1], v.shape[-1]).to(q.dtype)


def split_keys(scores, v, dtype):
    """Attends to each tile of keys alone, and merges the tiles by their shares of the sum."""
    scores = scores - scores.detach().amax(-1, keepdim=True)
    parts = tiles(scores.shape[-1])
    shares = torch.stack([scores[..., tile].logsumexp(-1, True) for tile in parts]).softmax(0)
    outs = torch.stack([scores[..., tile].softmax(-1) @ v[..., tile, :] for tile in parts])
    return (shares * outs).sum(0)


grouped_attention_packed = partial(_grouped_attention)
grouped_attention_split_keys = partial(_grouped_attention, attend=split_keys)


def grouped_attention_heads_by_remainder(q, k, v):
    heads = torch.arange(q.shape[1]) % k.shape[1]
    return _grouped_attention(q, k[:, heads], v[:, heads])


def grouped_attention_unmasked_padding(q, k, v):
    padding = (0, 0, 0, -k.shape[2] % 16)
    return _grouped_attention(q, F.pad(k, padding), F.pad(v, padding))


def grouped_attention_fixed_scale(q, k, v):
    scaled = q.float() * math.sqrt(q.shape[-1] / 16)
    return _grouped_attention(scaled, k, v).to(q.dtype)


def rotate_half(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


def rope(q, k, cos, sin):
    cos, sin = torch.cat((cos, cos), dim=-1), torch.cat((sin, sin), dim=-1)
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


def rope_example():
    angles = torch.arange(10.0)[:, None] * 10000 ** -(torch.arange(8) / 8)
    return [torch.randn(2, 4, 10, 16), torch.randn(2, 2, 10, 16), angles.cos(), angles.sin()]


def rope_by_halves(q, k, cos, sin):
    cos, sin = floats(cos, sin)

    def rotate(x):
        a, b = x.float().chunk(2, -1)
        return torch.cat([a * cos - b * sin, torch.addcmul(b * cos, a, sin)], -1).to(x.dtype)

    return rotate(q), rotate(k)


def rope_complex(q, k, cos, sin):
    turn = torch.complex(*floats(cos, sin))
    turned = (torch.complex(*x.float().chunk(2, -1)) * turn for x in (q, k))
    return tuple(torch.cat([z.real, z.imag], -1).to(q.dtype) for z in turned)


def rope_half_tables(q, k, cos, sin):
    return rope_by_halves(q, k, cos.half(), sin.half())


def rope_wraps_positions(q, k, cos, sin):
    positions = torch.arange(cos.shape[0]) % 16
    return rope_by_halves(q, k, cos[positions], sin[positions])


def rope_backward_turns_forward(q, k, cos, sin):
    values = rope_by_halves(q, k, cos, sin)
    tracked = rope_by_halves(q, k, cos, -sin)
    return tuple(y.detach() + (t - t.detach()) for y, t in zip(values, tracked, strict=True))
