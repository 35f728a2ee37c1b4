"""Ops written in terms of others, which have rules.

torch has its own decompositions of nearly all ops, and they serve for those that are not here. The
first use of one takes up to two seconds of imports, so the common ops are written out.
"""

from collections.abc import Callable
from typing import Any

import torch

MEAN, SUM = 1, 2


def _reduced(losses: Any, reduction: int) -> Any:
    return losses.mean() if reduction == MEAN else losses.sum() if reduction == SUM else losses


def _share(grad: Any, x: Any, reduction: int) -> Any:
    return grad / x.numel() if reduction == MEAN else grad


def _huber(x: Any, target: Any, reduction: int = MEAN, delta: float = 1.0) -> Any:
    gap = (x - target).abs()
    inside = gap.clamp(max=delta)
    return _reduced(inside * (gap - inside / 2), reduction)


def _huber_backward(grad: Any, x: Any, target: Any, reduction: int, delta: float) -> Any:
    return (x - target).clamp(-delta, delta) * _share(grad, x, reduction)


def _smooth_l1(x: Any, target: Any, reduction: int = MEAN, beta: float = 1.0) -> Any:
    return _huber(x, target, reduction, beta) / beta if beta else NotImplemented


def _smooth_l1_backward(grad: Any, x: Any, target: Any, reduction: int, beta: float) -> Any:
    return _huber_backward(grad, x, target, reduction, beta) / beta if beta else NotImplemented


def _xlogy(x: Any, y: Any) -> Any:
    if not isinstance(x, torch.Tensor) or not isinstance(y, torch.Tensor):
        return NotImplemented
    return x * torch.where((x == 0) & ~y.isnan(), 1, y).log()


def _logit_loss(
    x: Any, target: Any, weight: Any = None, pos: Any = None, reduction: int = MEAN
) -> Any:
    logs = torch.nn.functional.logsigmoid(x)
    losses = (1 - target) * x - (logs if pos is None else logs * ((pos - 1) * target + 1))
    return _reduced(losses if weight is None else losses * weight, reduction)


def _nll_loss_backward(
    grad: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: int, total: Any
) -> Any:
    axis, counts = min(x.ndim - 1, 1), target != ignored
    classes = torch.where(counts, target, 0)
    shares = -grad / total if reduction == MEAN else -grad
    shares = torch.where(counts, shares if weight is None else shares * weight[classes], 0)
    return torch.zeros_like(x).scatter(axis, classes.unsqueeze(axis), shares.unsqueeze(axis))


def _elu_backward(grad: Any, alpha: Any, scale: Any, inner: Any, is_result: bool, x: Any) -> Any:
    if is_result:
        below = (x.clamp(max=0) + alpha * scale) * inner
    else:
        below = (x.clamp(max=0) * inner).exp() * (alpha * scale * inner)
    return grad * torch.where(x > 0, scale, below)


def _glu(x: Any, dim: int = -1) -> Any:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


def _glu_backward(grad: Any, x: Any, dim: int) -> Any:
    value, gate = x.chunk(2, dim)
    sigmoid = gate.sigmoid()
    return torch.cat([grad * sigmoid, grad * value * sigmoid * (1 - sigmoid)], dim)


_OURS: dict[str, Callable[..., Any]] = {
    "mse_loss": lambda x, y, reduction=MEAN: _reduced((x - y).square(), reduction),
    "mse_loss_backward": lambda grad, x, y, reduction: 2 * (x - y) * _share(grad, x, reduction),
    "huber_loss": _huber,
    "huber_loss_backward": _huber_backward,
    "smooth_l1_loss": _smooth_l1,
    "smooth_l1_loss_backward": _smooth_l1_backward,
    "xlogy": _xlogy,
    "binary_cross_entropy_with_logits": _logit_loss,
    "nll_loss_backward": _nll_loss_backward,
    "nll_loss2d_backward": _nll_loss_backward,
    "glu": _glu,
    "glu_backward": _glu_backward,
    "elu_backward": _elu_backward,
    "threshold": lambda x, threshold, value: torch.where(x <= threshold, value, x),
    "leaky_relu_backward": lambda grad, x, slope, _: torch.where(x > 0, grad, grad * slope),
    "hardtanh_backward": lambda grad, x, low, high: torch.where((x > low) & (x < high), grad, 0),
    "softplus_backward": lambda grad, x, beta, threshold: (
        grad * torch.where(x * beta > threshold, 1, (x * beta).sigmoid())
    ),
    "log_sigmoid_backward": lambda grad, x, buffer: grad * (-x).sigmoid(),
}


def decomposition_of(op: Any, name: str) -> Callable[..., Any] | None:
    """The function may return `NotImplemented`."""
    if name in _OURS and not op._schema.is_mutable:
        return _OURS[name]
    from torch._decomp import decomposition_table

    found: Callable[..., Any] | None = decomposition_table.get(op)
    return found
