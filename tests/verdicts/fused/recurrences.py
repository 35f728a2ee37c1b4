"""Ops that carry a state through time."""

from functools import partial

import torch
import torch.nn.functional as F
from arithmetic import (
    LOG2E,
    floats,
    product,
    split_k_product,
    tailless_product,
    tf32_product,
)


def selective_scan(u, delta, a_log, b, c, skip):
    dtype = u.dtype
    u, b, c = u.float(), b.float(), c.float()
    delta, a = F.softplus(delta.float()), -torch.exp(a_log.float())
    state = u.new_zeros(u.shape[0], *a.shape)
    ys = []
    for t in range(u.shape[1]):
        step = delta[:, t, :, None]
        state = torch.exp(step * a) * state + step * b[:, t, None, :] * u[:, t, :, None]
        ys.append(torch.einsum("bdn,bn->bd", state, c[:, t]))
    return (torch.stack(ys, dim=1) + u * skip.float()).to(dtype)


def selective_scan_example():
    u, delta = torch.randn(2, 10, 6), torch.randn(2, 10, 6) - 2
    return [
        u,
        delta,
        torch.randn(6, 4) - 1,
        torch.randn(2, 10, 4),
        torch.randn(2, 10, 4),
        torch.randn(6),
    ]


def serial_scan(decays, inputs, *, restart=None):
    states = []
    for t, (decay, state) in enumerate(zip(decays.unbind(1), inputs.unbind(1), strict=True)):
        if t and not (restart and t % restart == 0):
            state = torch.addcmul(state, decay, states[-1])
        states.append(state)
    return torch.stack(states, 1)


def parallel_scan(decays, states):
    reach = 1
    while reach < states.shape[1]:
        later = decays[:, reach:]
        states = torch.cat([states[:, :reach], states[:, reach:] + later * states[:, :-reach]], 1)
        decays = torch.cat([decays[:, :reach], later * decays[:, :-reach]], 1)
        reach *= 2
    return states


def _selective_scan(u, delta, a_log, b, c, skip, *, scan=serial_scan, softplus=F.softplus):
    x, delta, a_log, b, c, skip = floats(u, delta, a_log, b, c, skip)
    delta = softplus(delta)
    decays = torch.exp2(delta[..., None] * (a_log.exp() * -LOG2E))
    states = scan(decays, (delta * x)[..., None] * b[:, :, None])
    return ((states * c[:, :, None]).sum(-1) + x * skip).to(u.dtype)


selective_scan_serial = partial(_selective_scan)
selective_scan_parallel = partial(_selective_scan, scan=parallel_scan)

selective_scan_loses_carry = partial(_selective_scan, scan=partial(serial_scan, restart=16))
selective_scan_softplus_overflows = partial(_selective_scan, softplus=lambda x: x.exp().log1p())


def lstm_cell(x, state, weights):
    h, c = state
    gates = F.linear(x, weights["input"], weights["bias"]) + F.linear(h, weights["hidden"])
    i, f, g, o = gates.chunk(4, dim=1)
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(c), c


def lstm_cell_example():
    weights = {"input": torch.randn(48, 20) / 4, "hidden": torch.randn(48, 12) / 4}
    state = (torch.randn(5, 12), torch.randn(5, 12))
    return [torch.randn(5, 20), state, weights | {"bias": torch.randn(48)}]


def _lstm_cell(x, state, weights, *, dot=product, tanh=torch.tanh, cell_limit=None):
    packed = torch.cat([weights["input"], weights["hidden"]], 1).float()
    gates = dot(torch.cat([x, state[0]], 1).float(), packed, x.dtype) + weights["bias"].float()
    i, f, g, o = gates.chunk(4, 1)
    c = torch.addcmul(f.sigmoid() * state[1].float(), i.sigmoid(), tanh(g))
    if cell_limit:
        c = c.clamp(-cell_limit, cell_limit)
    return (o.sigmoid() * tanh(c)).to(x.dtype), c.to(x.dtype)


def rational_tanh(x):
    """A Padé approximation, off by up to 0.0014."""
    x = x.clamp(-4, 4)
    return (x * (945 + x**2 * (105 + x**2)) / (945 + x**2 * (420 + 15 * x**2))).clamp(-1, 1)


lstm_cell_packed = partial(_lstm_cell)
lstm_cell_split_k = partial(_lstm_cell, dot=split_k_product)

lstm_cell_rational_tanh = partial(_lstm_cell, tanh=rational_tanh)
lstm_cell_clips_cell = partial(_lstm_cell, cell_limit=50)
lstm_cell_tf32 = partial(_lstm_cell, dot=tf32_product)
lstm_cell_drops_tail = partial(_lstm_cell, dot=tailless_product)
