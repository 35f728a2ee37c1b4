"""Matrix products with what is fused before and after them."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from arithmetic import (
    LOG2E,
    floats,
    narrow_product,
    product,
    rounded,
    split_k_product,
    tailless_product,
    tf32_product,
)


def linear_gelu(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


def linear_gelu_example():
    return [torch.randn(8, 128), torch.randn(24, 128) / 11, torch.randn(24)]


def erf_gelu(x):
    return 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5)))


def _linear_gelu(x, weight, bias, *, dot=product, gelu=erf_gelu):
    return gelu(dot(x.float(), weight.float(), x.dtype) + bias.float()).to(x.dtype)


linear_gelu_split_k = partial(_linear_gelu, dot=split_k_product)
linear_gelu_erfc = partial(_linear_gelu, gelu=lambda x: 0.5 * x * torch.erfc(-x / math.sqrt(2)))

linear_gelu_tanh = partial(_linear_gelu, gelu=partial(F.gelu, approximate="tanh"))
linear_gelu_tf32 = partial(_linear_gelu, dot=tf32_product)
linear_gelu_narrow_accumulator = partial(_linear_gelu, dot=narrow_product)
linear_gelu_drops_tail = partial(_linear_gelu, dot=tailless_product)


def swiglu_block(x, w_gate, w_up, w_down):
    return F.linear(F.silu(F.linear(x, w_gate)) * F.linear(x, w_up), w_down)


def swiglu_block_example():
    weights = [torch.randn(48, 32) / 6, torch.randn(48, 32) / 6, torch.randn(32, 48) / 7]
    return [torch.randn(2, 5, 32), *weights]


def _swiglu_block(x, w_gate, w_up, w_down, *, first=product, second=product, silu=F.silu):
    gate, up = first(x.float(), torch.cat([w_gate, w_up]).float(), x.dtype).chunk(2, -1)
    hidden = rounded(silu(gate) * up, x.dtype)
    return second(hidden, w_down.float(), x.dtype).to(x.dtype)


swiglu_block_packed = partial(_swiglu_block, silu=lambda x: x * torch.sigmoid(x))
swiglu_block_split_k = partial(_swiglu_block, first=split_k_product, second=split_k_product)

swiglu_block_tf32_down = partial(_swiglu_block, second=tf32_product)
swiglu_block_drops_hidden_tail = partial(_swiglu_block, second=tailless_product)
swiglu_block_exp_overflows = partial(_swiglu_block, silu=lambda x: x * (x.exp() / (1 + x.exp())))


def lora_linear(x, weight, down, up, alpha):
    return x @ weight.T + (x @ down.T) @ up.T * (alpha / down.shape[0])


def lora_linear_example():
    weights = [torch.randn(20, 64) / 8, torch.randn(8, 64) / 8, torch.randn(20, 8) / 8]
    return [torch.randn(6, 64), *weights, 12.0]


def _lora_linear(x, weight, down, up, alpha, *, dot=split_k_product, rank=None):
    wide, weight, down, up = floats(x, weight, down, up)
    low = rounded(dot(wide, down, x.dtype), x.dtype)
    scale = alpha / (rank or down.shape[0])
    return torch.addmm(dot(wide, weight, x.dtype), low, up.T, alpha=scale).to(x.dtype)


def lora_linear_one_product(x, weight, down, up, alpha):
    wide, weight, down, up = floats(x, weight, down, up)
    low = wide @ down.T * (alpha / down.shape[0])
    return (torch.cat([wide, low], 1) @ torch.cat([weight, up], 1).T).to(x.dtype)


lora_linear_split_k = partial(_lora_linear)

lora_linear_fixed_rank = partial(_lora_linear, rank=8)
lora_linear_tf32 = partial(_lora_linear, dot=tf32_product)


def dequant_matmul(x, codes, scales, bias):
    weight = codes.float() * scales[:, None]
    return (x.float() @ weight.T + bias.float()).to(x.dtype)


def dequant_matmul_example():
    codes = torch.randint(-128, 128, (24, 128), dtype=torch.int8)
    scales = torch.rand(24) / 500 + 1e-4
    return [torch.randn(4, 128).bfloat16(), codes, scales, torch.randn(24).bfloat16()]


def _dequant_matmul(x, codes, scales, bias, *, dot=split_k_product):
    return (dot(x.float(), codes.float(), x.dtype) * scales + bias.float()).to(x.dtype)


def dequant_matmul_by_columns(x, codes, scales, bias):
    weight = codes.T.float() * scales
    return torch.addmm(bias.float(), x.float().flip(1), weight.flip(0)).to(x.dtype)


dequant_matmul_scales_last = partial(_dequant_matmul)

dequant_matmul_narrow_accumulator = partial(_dequant_matmul, dot=narrow_product)
dequant_matmul_drops_tail = partial(_dequant_matmul, dot=tailless_product)


def dequant_matmul_half_sums(x, codes, scales, bias):
    """The unscaled sums pass through float16, which ends at 65,504."""
    sums = (x.float() @ codes.float().T).half()
    return (sums * scales + bias.float()).to(x.dtype)


def silu_and_mul(gate, up):
    return F.silu(gate) * up


def silu_and_mul_example():
    return [torch.rand(6, 40), torch.rand(6, 40)]


class SiluAndMul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up, slope):
        ctx.save_for_backward(gate, up)
        ctx.slope = slope
        return (gate.float() / (1 + torch.exp2(gate.float() * -LOG2E)) * up.float()).to(up.dtype)

    @staticmethod
    def backward(ctx, dy):
        gate, up, wide = floats(*ctx.saved_tensors, dy)
        sigmoid = torch.sigmoid(gate)
        d_gate = wide * up * ctx.slope(gate, sigmoid)
        return d_gate.to(dy.dtype), (wide * (gate * sigmoid)).to(dy.dtype), None


def silu_and_mul_own_backward(gate, up):
    return SiluAndMul.apply(gate, up, lambda x, s: s * (1 + x * (1 - s)))


def silu_and_mul_rounds_silu(gate, up):
    wide = gate.float()
    return (wide * torch.sigmoid(wide)).to(up.dtype) * up


def silu_and_mul_backward_lacks_term(gate, up):
    return SiluAndMul.apply(gate, up, lambda x, s: s)


def silu_and_mul_positive_only(gate, up):
    wide = gate.float()
    return (wide / (1 + torch.exp(-wide.abs())) * up.float()).to(up.dtype)


def silu_and_mul_clamps_gate(gate, up):
    return (F.silu(gate.float().clamp(max=100)) * up.float()).to(up.dtype)
