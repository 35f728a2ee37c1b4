"""Steps of training that update tensors in place, or take lists of them."""

import math
from functools import partial

import torch
from arithmetic import floats, tiled_sum, whole_tiles


def adamw(param, grad, exp_avg, exp_avg_sq, step, lr, betas, eps, weight_decay):
    beta1, beta2 = betas
    param.mul_(1 - lr * weight_decay)
    exp_avg.mul_(beta1).add_(grad, alpha=1 - beta1)
    exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    denominator = (exp_avg_sq.sqrt() / math.sqrt(1 - beta2**step)).add_(eps)
    param.addcdiv_(exp_avg, denominator, value=-lr / (1 - beta1**step))


def adamw_example():
    state = [torch.randn(200) / 10, torch.rand(200) / 100]
    return [torch.randn(200), torch.randn(200), *state, 7, 1e-2, (0.9, 0.999), 1e-8, 0.1]


def _adamw(param, grad, exp_avg, exp_avg_sq, step, lr, betas, eps, weight_decay, *, fault=None):
    p, g, m, v = floats(param, grad, exp_avg, exp_avg_sq)
    beta1, beta2 = betas
    m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * (g * g)
    m_hat, v_hat = (m, v) if fault == "bias" else (m / (1 - beta1**step), v / (1 - beta2**step))
    update = m_hat / ((v_hat + eps).sqrt() if fault == "eps" else v_hat.sqrt() + eps)
    if fault == "order":
        param.copy_((p - lr * update) * (1 - lr * weight_decay))
    else:
        param.copy_(p - lr * (update + weight_decay * p))
    exp_avg.copy_(m)
    if fault != "store":
        exp_avg_sq.copy_(v)


def adamw_folded_corrections(param, grad, exp_avg, exp_avg_sq, step, lr, betas, eps, weight_decay):
    p, g, m, v = floats(param, grad, exp_avg, exp_avg_sq)
    m, v = torch.lerp(m, g, 1 - betas[0]), torch.lerp(v, g * g, 1 - betas[1])
    root = math.sqrt(1 - betas[1] ** step)
    size = lr * root / (1 - betas[0] ** step)
    param.copy_(p * (1 - lr * weight_decay) - size * m / (v.sqrt() + eps * root))
    exp_avg.copy_(m)
    exp_avg_sq.copy_(v)


adamw_rounds_once = partial(_adamw)

adamw_no_bias_correction = partial(_adamw, fault="bias")
adamw_eps_inside = partial(_adamw, fault="eps")
adamw_decays_last = partial(_adamw, fault="order")
adamw_loses_second_moment = partial(_adamw, fault="store")


def clip_by_norm(grads, max_norm):
    total = torch.stack([grad.float().norm() for grad in grads]).norm()
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    return [(grad * factor).to(grad.dtype) for grad in grads], total


def clip_by_norm_example():
    return [[torch.randn(6, 16), torch.randn(32), torch.randn(3, 4, 4)], 1.0]


def _clip_by_norm(grads, max_norm, *, norm, most=1.0):
    total = norm([grad.float().flatten() for grad in grads]).reshape(())
    factor = (max_norm * (total + 1e-6).reciprocal()).clamp(max=most)
    return [(grad.float() * factor).to(grad.dtype) for grad in grads], total


def _flat_norm(parts):
    return tiled_sum(torch.cat(parts).square()).sqrt()


clip_by_norm_flat = partial(_clip_by_norm, norm=_flat_norm)
clip_by_norm_dots = partial(_clip_by_norm, norm=lambda parts: sum(x @ x for x in parts).sqrt())

clip_by_norm_scales_up = partial(_clip_by_norm, norm=_flat_norm, most=math.inf)
clip_by_norm_drops_tails = partial(
    _clip_by_norm, norm=lambda parts: _flat_norm([x[: whole_tiles(len(x))] for x in parts])
)
