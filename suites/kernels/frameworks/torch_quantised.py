"""Torch's own quantisers and quantised products, in the arguments of the ops."""

import torch
import torch.ao.quantization.fx._decomposed

OPS = torch.ops.quantized_decomposed
INT8 = (-128, 127, torch.int8)


def quantize_static(x, y_scale):
    return OPS.quantize_per_tensor(x, y_scale.item(), 0, *INT8)


def quantize_rows(x):
    scale, zero = OPS.choose_qparams_per_token(x, torch.int8)
    return OPS.quantize_per_token(x, scale, zero, *INT8), scale


def dequantize(x, x_scale, x_zero):
    return OPS.dequantize_per_token(x, x_scale, x_zero.float(), 0, 255, torch.uint8, torch.float32)


def linear_int8(x, w, w_scale):
    return torch._weight_int8pack_mm(x, w, w_scale[:, 0].contiguous())


def linear_int4(x, w, w_scale):
    """Torch adds 8 to each code, and packs in a way of its own."""
    codes = torch.stack([w & 15, w >> 4], -1).flatten(1).int() ^ 8
    packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    scales = torch.stack([w_scale.T, torch.zeros_like(w_scale.T)], -1)
    return torch._weight_int4pack_mm_for_cpu(x, packed, 32, scales)


def quantized_matmul(a, a_scale, b, b_scale):
    return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=torch.float32)


def fake_quantize(x, scale, zero_point, low, high):
    return torch.fake_quantize_per_channel_affine(x, scale, zero_point, 0, low, high)
