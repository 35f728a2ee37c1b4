"""Scans in chunks: within one, decays are exps of differences of a running total."""

import torch
import torch.nn.functional as F


def decays_of(totals):
    """exp(totals[..., i] − totals[..., j]) for j ≤ i, and 0 above."""
    return (totals[..., :, None] - totals[..., None, :]).tril().exp().tril()


def selective_scan(u, delta, a, b, c, skip, z, delta_bias, softplus, gate, chunk):
    dtype, (u, b, c) = u.dtype, (x.float() for x in (u, b, c))
    delta = delta + delta_bias[:, None]
    delta = F.softplus(delta) if softplus else delta
    logs, added = delta[:, :, None] * a[..., None], (delta * u)[:, :, None] * b[:, None]
    state, states = 0, []
    for log, fresh in zip(logs.split(chunk, -1), added.split(chunk, -1), strict=True):
        totals = log.cumsum(-1)
        states.append((decays_of(totals) * fresh[..., None, :]).sum(-1) + totals.exp() * state)
        state = states[-1][..., -1:]
    y = (torch.cat(states, -1) * c[:, None]).sum(2) + skip[:, None] * u
    return (y * F.silu(z.float()) if gate else y + 0 * z).to(dtype)


def gated_delta_rule(q, k, v, g, beta, state, normalize, chunk):
    dtype = q.dtype

    def product(left, right):
        """As a matrix unit does it: operands in the tensors' dtype, and a float32 sum."""
        return left.to(dtype).float() @ right.to(dtype).float()

    q, k, v, g, beta = (x.float().transpose(1, 2) for x in (q, k, v, g[..., None], beta[..., None]))
    if normalize:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    outputs = []
    for query, key, value, log, rate in zip(
        *(x.split(chunk, 2) for x in (q, k, v, g, beta)), strict=True
    ):
        totals = log.cumsum(2)
        decays, last = decays_of(totals[..., 0]), totals[:, :, -1:]
        overlaps = (product(key * rate, key.mT) * decays).tril(-1)
        identity = torch.eye(key.shape[2], device=key.device)
        inverse = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)
        read = product(inverse, key * rate * totals.exp())
        fresh = product(inverse, value * rate) - product(read, state)
        inner = product(product(query, key.mT) * decays, fresh)
        outputs.append((product(query, state) * totals.exp() + inner) * key.shape[3] ** -0.5)
        state = state * last.exp() + product(key.mT, fresh * (last - totals).exp())
    return torch.cat(outputs, 2).transpose(1, 2).to(dtype), state
