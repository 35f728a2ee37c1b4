"""Liger's kernels, with their usual references and examples. Needs `pip install liger-kernel`."""

import torch
import torch.nn.functional as F
from liger_kernel.transformers import functional as liger

EPS = 1e-6
GROUPS = 2


def rows():
    return [torch.randn(6, 96)]


def two_rows():
    return [torch.randn(6, 96), torch.randn(6, 96)]


def rows_and_weight():
    return [torch.randn(6, 96), torch.randn(96)]


def rows_weight_and_bias():
    return [torch.randn(6, 96), torch.randn(96), torch.randn(96)]


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def liger_rms_norm(x, weight):
    return liger.liger_rms_norm(x, weight, EPS, in_place=False)


def add_rms_norm(x, residual, weight):
    return rms_norm(x + residual, weight), x + residual


def add_rms_norm_example():
    return [*two_rows(), torch.randn(96)]


def liger_add_rms_norm(x, residual, weight):
    return liger.liger_fused_add_rms_norm(x, residual, weight, EPS, in_place=False)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias, EPS)


def liger_layer_norm(x, weight, bias):
    return liger.liger_layer_norm(x, weight, bias, EPS)


def group_norm(x, weight, bias):
    return F.group_norm(x, GROUPS, weight, bias, EPS)


def group_norm_example():
    return [torch.randn(3, 4, 24), torch.randn(4), torch.randn(4)]


def liger_group_norm(x, weight, bias):
    return liger.liger_group_norm(x, weight, bias, len(weight), GROUPS, EPS)


def swiglu(gate, up):
    return F.silu(gate) * up


def liger_swiglu(gate, up):
    return liger.liger_swiglu(gate.clone(), up.clone())  # Its backward overwrites them.


def geglu(gate, up):
    return F.gelu(gate, approximate="tanh") * up


def liger_geglu(gate, up):
    return liger.liger_geglu(gate.clone(), up.clone())


def softmax(x):
    return x.softmax(-1)


def liger_softmax(x):
    return liger.liger_softmax(x)


def rope(q, k, cos, sin):
    def rotated(x):
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return rotated(q), rotated(k)


def rope_example():
    angles = torch.randn(1, 5, 8).repeat(1, 1, 2)
    heads = [torch.randn(2, count, 5, 16, requires_grad=True) for count in (4, 3)]
    return [*heads, angles.cos(), angles.sin()]


def liger_rope(q, k, cos, sin):
    return liger.liger_rope(q.clone(), k.clone(), cos, sin)


def cross_entropy(logits, target):
    return F.cross_entropy(logits, target)


def cross_entropy_example():
    return [torch.randn(6, 96), torch.tensor([3, 95, -100, 0, 41, 41])]


def liger_cross_entropy(logits, target):
    return liger.liger_cross_entropy(logits.clone(), target)  # It stores the gradient there.


def kl_div(log_q, p):
    return F.kl_div(log_q, p, reduction="batchmean")


def kl_div_example():
    return [torch.randn(6, 96).log_softmax(-1).requires_grad_(), torch.randn(6, 96).softmax(-1)]


def liger_kl_div(log_q, p):
    return liger.liger_kl_div(log_q, p, reduction="batchmean")
