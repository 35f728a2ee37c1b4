"""torch functions that run as one op, written in several, which autograd can differentiate."""

from collections.abc import Callable
from typing import Any

import torch


def _cdist(x1: Any, x2: Any, p: float = 2.0, compute_mode: str = "use_mm") -> Any:
    if p != 2 or compute_mode.startswith("donot"):
        return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    # torch itself expands the square for all but small matrices, so any kernel may.
    squares = x1.square().sum(-1).unsqueeze(-1) + x2.square().sum(-1).unsqueeze(-2)
    return (squares - 2 * (x1 @ x2.mT)).clamp_min(0).sqrt()


def _embedding_bag(
    input: Any,
    weight: Any,
    offsets: Any = None,
    mode: str = "mean",
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    **others: Any,
) -> Any:
    if others.get("max_norm") or others.get("scale_grad_by_freq"):
        return NotImplemented
    if input.ndim == 2:
        offsets, include_last_offset = torch.arange(len(input)) * input.shape[1], False
    indices, count = input.flatten().long(), len(offsets) - include_last_offset
    bags = torch.searchsorted(offsets.contiguous(), torch.arange(len(indices)), right=True) - 1
    kept = bags < count
    if padding_idx is not None:
        kept &= indices != padding_idx % len(weight)
    rows, bags = weight[indices[kept]], bags[kept]
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.flatten()[kept, None]
    out = weight.new_zeros(count, weight.shape[1])
    if mode == "max":
        return out.scatter_reduce(
            0, bags[:, None].expand_as(rows), rows, "amax", include_self=False
        )
    wide = torch.promote_types(weight.dtype, torch.float32)
    total = out.to(wide).index_add(0, bags, rows.to(wide))
    sizes = torch.bincount(bags, minlength=count).clamp_min(1)[:, None]
    return (total / sizes if mode == "mean" else total).to(weight.dtype)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    torch.cdist: _cdist,
    torch.nn.functional.embedding_bag: _embedding_bag,
}
"""Each is called after the function itself, which checks the arguments, and may decline."""
