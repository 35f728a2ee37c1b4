"""Losses over a vocabulary."""

from functools import partial

import torch
import torch.nn.functional as F
from arithmetic import (
    floats,
    naive_logsumexp,
    online_logsumexp,
    plain_logsumexp,
    rounded,
    split_k_product,
    tailless_logsumexp,
)

IGNORED = -100


def linear_cross_entropy(hidden, weight, target):
    return F.cross_entropy(F.linear(hidden, weight).float(), target, ignore_index=IGNORED)


def linear_cross_entropy_example():
    target = torch.randint(0, 48, (12,))
    target[::4] = IGNORED
    return [torch.randn(12, 32), torch.randn(48, 32) / 6, target]


def _linear_cross_entropy(hidden, weight, target, *, logsumexp=online_logsumexp, count=torch.sum):
    logits, kept = split_k_product(*floats(hidden, weight), hidden.dtype), target != IGNORED
    losses = logsumexp(logits) - logits.gather(1, target.clamp(min=0)[:, None])
    return torch.where(kept, losses[:, 0], 0).sum() / count(kept)


class LinearCrossEntropy(torch.autograd.Function):
    """Works out the logits' gradient in the forward pass, as fused losses do."""

    @staticmethod
    def forward(ctx, hidden, weight, target, clears_ignored):
        logits = rounded(hidden.float() @ weight.float().T, hidden.dtype)
        kept, chosen = (target != IGNORED)[:, None], target.clamp(min=0)[:, None]
        log_p = logits.log_softmax(-1)
        d_logits = log_p.exp().scatter_add(1, chosen, -kept.float()) / kept.sum().clamp(min=1)
        ctx.save_for_backward(hidden, weight, d_logits * kept if clears_ignored else d_logits)
        return (-log_p.gather(1, chosen) * kept).sum() / kept.sum()

    @staticmethod
    def backward(ctx, dy):
        dtype = ctx.saved_tensors[0].dtype
        hidden, weight, d_logits = floats(*ctx.saved_tensors)
        d_logits = rounded(d_logits * dy, dtype)
        return (d_logits @ weight).to(dtype), (d_logits.T @ hidden).to(dtype), None, None


def linear_cross_entropy_own_backward(hidden, weight, target):
    return LinearCrossEntropy.apply(hidden, weight, target, True)


linear_cross_entropy_online = partial(_linear_cross_entropy)

linear_cross_entropy_counts_ignored = partial(_linear_cross_entropy, count=len)
linear_cross_entropy_no_max = partial(_linear_cross_entropy, logsumexp=naive_logsumexp)
linear_cross_entropy_drops_tail = partial(_linear_cross_entropy, logsumexp=tailless_logsumexp)


def linear_cross_entropy_backward_keeps_ignored(hidden, weight, target):
    return LinearCrossEntropy.apply(hidden, weight, target, False)


def distillation(student, teacher, temperature):
    log_q = F.log_softmax(student.float() / temperature, dim=-1)
    log_p = F.log_softmax(teacher.float() / temperature, dim=-1)
    per_token = F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)
    return {"loss": per_token.mean() * temperature**2, "per_token": per_token}


def distillation_example():
    return [torch.randn(6, 64) * 2, torch.randn(6, 64) * 2, 1.5]


def _distillation(student, teacher, temperature, *, logsumexp=online_logsumexp, floor=None):
    scaled = [x * (1 / temperature) for x in floats(student, teacher)]
    shifted = [x - x.detach().amax(-1, keepdim=True) for x in scaled]
    log_q, log_p = (x - logsumexp(x) for x in shifted)
    if floor:
        log_q = torch.log(log_q.exp() + floor)
    per_token = (log_p.exp() * (log_p - log_q)).sum(-1)
    return {"loss": (per_token * (temperature**2 / len(per_token))).sum(), "per_token": per_token}


distillation_online = partial(_distillation)
distillation_two_pass = partial(_distillation, logsumexp=plain_logsumexp)

distillation_floors_probability = partial(_distillation, floor=1e-10)
distillation_drops_tail = partial(_distillation, logsumexp=tailless_logsumexp)
