"""Layer norm and its gradients, with one program for each row."""

import torch
import triton
import triton.language as tl


@triton.jit
def _normalised(x_row, cols, k, eps):
    x = tl.load(x_row + cols, mask=cols < k, other=0).to(tl.float32)
    centred = tl.where(cols < k, x - tl.sum(x) / k, 0)
    rstd = 1 / tl.sqrt(tl.sum(centred * centred) / k + eps)
    return centred * rstd, rstd


@triton.jit
def _forward(x, weight, bias, y, k, eps, BLOCK: tl.constexpr):
    start, cols = tl.program_id(0) * k, tl.arange(0, BLOCK)
    normalised, _ = _normalised(x + start, cols, k, eps)
    scale = tl.load(weight + cols, mask=cols < k).to(tl.float32)
    shift = tl.load(bias + cols, mask=cols < k).to(tl.float32)
    tl.store(y + start + cols, normalised * scale + shift, mask=cols < k)


@triton.jit
def _backward(x, weight, dy, dx, dweight_rows, k, eps, BLOCK: tl.constexpr):
    start, cols = tl.program_id(0) * k, tl.arange(0, BLOCK)
    normalised, rstd = _normalised(x + start, cols, k, eps)
    upstream = tl.load(dy + start + cols, mask=cols < k, other=0).to(tl.float32)
    scaled = upstream * tl.load(weight + cols, mask=cols < k, other=0).to(tl.float32)
    correction = (tl.sum(scaled) + normalised * tl.sum(scaled * normalised)) / k
    tl.store(dx + start + cols, (scaled - correction) * rstd, mask=cols < k)
    tl.store(dweight_rows + start + cols, upstream * normalised, mask=cols < k)


def layer_norm(x, weight, bias, eps):
    x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
    k = x.shape[-1]
    y = torch.empty_like(x)
    _forward[(x.numel() // k,)](x, weight, bias, y, k, eps, triton.next_power_of_2(k))
    return y


def layer_norm_backward(x, weight, bias, dy, eps):
    x, weight, dy = x.contiguous(), weight.contiguous(), dy.contiguous()
    k = x.shape[-1]
    dx = torch.empty_like(x)
    rows = x.new_empty((x.numel() // k, k), dtype=torch.float32)
    _backward[(len(rows),)](x, weight, dy, dx, rows, k, eps, triton.next_power_of_2(k))
    dbias = dy.reshape(-1, k).sum(0, dtype=torch.float32)
    return dx, rows.sum(0).to(weight.dtype), dbias.to(bias.dtype)
