"""The kernel under test. It is called as the reference is."""

import torch


def fused(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    total = x.float() + residual
    mean_square = (total * total).sum(-1, keepdim=True) / x.shape[-1]
    return (weight.float() * total / torch.sqrt(mean_square + 1e-6)).to(x.dtype)
