"""Normalisations."""

from functools import partial

import torch
import torch.nn.functional as F
from arithmetic import (
    floats,
    narrow_sum,
    raw_moments,
    rounded,
    tiled_sum,
    two_pass_moments,
    unbiased_moments,
    welford_moments,
    whole_tiles,
)


def add_rms_norm(x, residual, weight, eps):
    residual = x + residual
    hidden = residual.float()
    hidden = hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + eps)
    return weight * hidden.to(x.dtype), residual


def add_rms_norm_example():
    return [torch.randn(6, 256), torch.randn(6, 256), 1 + torch.randn(256) / 4, 1e-6]


def add_rms_norm_rounds_once(x, residual, weight, eps):
    total = x.float() + residual.float()
    root = torch.sqrt(tiled_sum(total * total) * (1 / x.shape[-1]) + eps)
    return (total * weight.float() / root).to(x.dtype), total.to(x.dtype)


def _add_rms_norm(x, residual, weight, eps, *, add=tiled_sum, rstd=lambda v, e: (v + e).rsqrt()):
    total = rounded(x.float() + residual.float(), x.dtype)
    normed = rounded(total * rstd(add(total * total) / x.shape[-1], eps), x.dtype)
    return (normed * weight.float()).to(x.dtype), total.to(x.dtype)


add_rms_norm_tiled = partial(_add_rms_norm)

add_rms_norm_eps_outside = partial(_add_rms_norm, rstd=lambda v, eps: 1 / (v.sqrt() + eps))
add_rms_norm_other_eps = partial(_add_rms_norm, rstd=lambda v, eps: (v + 1e-5).rsqrt())


def add_rms_norm_narrow_accumulator(x, residual, weight, eps):
    return _add_rms_norm(x, residual, weight, eps, add=partial(narrow_sum, dtype=x.dtype))


def add_rms_norm_stale_residual_tail(x, residual, weight, eps):
    normed, total = _add_rms_norm(x, residual, weight, eps)
    end = whole_tiles(x.shape[-1])
    return normed, torch.cat([total[..., :end], residual[..., end:]], -1)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias, 1e-5)


def layer_norm_example():
    return [torch.randn(10, 48), 1 + torch.randn(48) / 4, torch.randn(48) / 4]


def _standardised(x, moments, eps):
    mean, variance = moments(x)
    return (x - mean) * torch.rsqrt(variance + eps)


def _layer_norm(x, weight, bias, *, moments=two_pass_moments):
    return (_standardised(x.float(), moments, 1e-5) * weight.float() + bias.float()).to(x.dtype)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, centres):
        mean, variance = two_pass_moments(x.float())
        rstd = 1 / torch.sqrt(variance + 1e-5)
        ctx.save_for_backward(x, weight, mean, rstd)
        ctx.centres = centres
        return ((x.float() - mean) * rstd * weight.float() + bias.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, weight, mean, rstd, wide = floats(*ctx.saved_tensors, dy)
        normed, scaled = (x - mean) * rstd, wide * weight
        dx = scaled - normed * (normed * scaled).mean(-1, keepdim=True)
        if ctx.centres:
            dx = dx - scaled.mean(-1, keepdim=True)
        gradients = (dx * rstd, (wide * normed).sum(0), wide.sum(0))
        return *(gradient.to(dy.dtype) for gradient in gradients), None


def layer_norm_own_backward(x, weight, bias):
    return LayerNorm.apply(x, weight, bias, True)


layer_norm_welford = partial(_layer_norm, moments=welford_moments)

layer_norm_raw_moments = partial(_layer_norm, moments=raw_moments)
layer_norm_unbiased = partial(_layer_norm, moments=unbiased_moments)


def layer_norm_backward_lacks_mean(x, weight, bias):
    return LayerNorm.apply(x, weight, bias, False)


def group_norm_silu(x, weight, bias, groups):
    return F.silu(F.group_norm(x, groups, weight, bias, eps=1e-6))


def group_norm_silu_example():
    return [torch.randn(2, 12, 5, 6), 1 + torch.randn(12) / 4, torch.randn(12) / 4, 4]


def _group_norm_silu(x, weight, bias, groups, *, moments=two_pass_moments, eps=1e-6):
    normed = _standardised(x.float().reshape(x.shape[0], groups, -1), moments, eps)
    y = normed.reshape(x.shape) * weight.float()[:, None, None] + bias.float()[:, None, None]
    return (y * torch.sigmoid(y)).to(x.dtype)


group_norm_silu_two_pass = partial(_group_norm_silu)
group_norm_silu_welford = partial(_group_norm_silu, moments=welford_moments)

group_norm_silu_default_eps = partial(_group_norm_silu, eps=1e-5)
group_norm_silu_raw_moments = partial(_group_norm_silu, moments=raw_moments)
group_norm_silu_unbiased = partial(_group_norm_silu, moments=unbiased_moments)


def modulated_norm(x, modulation):
    normed = F.layer_norm(x, x.shape[-1:], eps=1e-6)
    return normed * (1 + modulation["scale"].unsqueeze(1)) + modulation["shift"].unsqueeze(1)


def modulated_norm_example():
    return [torch.randn(2, 7, 32), {"scale": torch.randn(2, 32) / 2, "shift": torch.randn(2, 32)}]


def _modulated_norm(x, modulation, *, moments=two_pass_moments, eps=1e-6):
    scale, shift = floats(modulation["scale"][:, None], modulation["shift"][:, None])
    return torch.addcmul(shift, _standardised(x.float(), moments, eps), 1 + scale).to(x.dtype)


modulated_norm_two_pass = partial(_modulated_norm)
modulated_norm_welford = partial(_modulated_norm, moments=welford_moments)

modulated_norm_default_eps = partial(_modulated_norm, eps=1e-5)


def modulated_norm_two_batches(x, modulation):
    rows = torch.arange(x.shape[0]) & 1
    return _modulated_norm(x, {name: tensor[rows] for name, tensor in modulation.items()})


def cosine_scores(queries, keys, temperature):
    return (
        F.normalize(queries, dim=-1, eps=1e-4) @ F.normalize(keys, dim=-1, eps=1e-4).T / temperature
    )


def cosine_scores_example():
    return [torch.randn(6, 32), torch.randn(10, 32), 0.07]


def _length(x):
    return tiled_sum(x * x).clamp(min=1e-8).sqrt()


def _cosine_scores(queries, keys, temperature, *, length=_length):
    a, b = floats(queries, keys)
    return (a @ b.T / (length(a) * length(b).T * temperature)).to(queries.dtype)


def cosine_scores_rsqrt(queries, keys, temperature):
    a, b = (
        rounded(x * (x * x).sum(-1, keepdim=True).clamp(min=1e-8).rsqrt(), keys.dtype)
        for x in floats(queries, keys)
    )
    return (a @ b.T * (1 / temperature)).to(keys.dtype)


cosine_scores_divides_last = partial(_cosine_scores)

cosine_scores_eps_inside = partial(
    _cosine_scores, length=lambda x: (tiled_sum(x * x) + 1e-4).sqrt()
)
cosine_scores_drops_tail = partial(
    _cosine_scores, length=lambda x: _length(x[:, : whole_tiles(x.shape[1])])
)
