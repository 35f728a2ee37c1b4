"""Triton kernels with one planted fault each."""

import torch
import triton
import triton.language as tl


@triton.jit
def _sum_in_parts(x, y, k, BLOCK: tl.constexpr):
    row, j = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    part = tl.sum(tl.load(x + row * k + j, j < k, 0))
    tl.store(y + row, tl.load(y + row) + part)


def sum_without_atomic(x, axis):
    """Programs add to one output. The interpreter runs them in turn, and so sees nothing."""
    x, (m, k) = x.contiguous(), x.shape
    y = torch.zeros(m, dtype=x.dtype, device=x.device)
    _sum_in_parts[m, triton.cdiv(k, 64)](x, y, k, BLOCK=64)
    return y


@triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 256)], key=["n"])
@triton.jit
def _neg(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, 128)
    tl.store(y + i, -tl.load(x + i, i < n), i < n)


def neg_second_configuration(x):
    """Right only if the autotuner picks its first configuration."""
    x = x.contiguous()
    y = torch.empty_like(x)
    _neg[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel())
    return y
