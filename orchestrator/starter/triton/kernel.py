"""The kernel under test. Its wrapper is called as the reference is."""

import torch
import triton
import triton.language as tl


@triton.jit
def add_rms_norm_kernel(x, residual, weight, y, columns, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    inside = column < columns
    at = tl.program_id(0).to(tl.int64) * columns + column
    total = tl.load(x + at, inside, 0).to(tl.float32) + tl.load(residual + at, inside, 0)
    scale = tl.rsqrt(tl.sum(total * total) / columns + 1e-6)
    tl.store(y + at, total * scale * tl.load(weight + column, inside), inside)


def fused(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    x, residual, weight = x.contiguous(), residual.contiguous(), weight.contiguous()
    y = torch.empty_like(x)
    rows, columns = x.shape
    block = triton.next_power_of_2(columns)
    add_rms_norm_kernel[(rows,)](x, residual, weight, y, columns, BLOCK=block)
    return y
