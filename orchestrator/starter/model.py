"""What the kernel must compute, and one example of its arguments."""

import torch


def add_rms_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    total = x.float() + residual.float()
    scale = torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)
    return (total * scale * weight).to(x.dtype)


def inputs() -> list[torch.Tensor]:
    return [torch.randn(8, 256), torch.randn(8, 256), torch.randn(256)]
