"""The layers of state-space and linear-attention models, in the layouts of their usual kernels.

An op with `state` takes what earlier tokens left, and gives what later ones need.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops import derived as steps
from workers.ops.derived import derived, log_decay, solve_unit_lower, stored, undecayed
from workers.ops.inputs import ExtraCases, varied
from workers.ops.op import Attr, Domain, Draw

CHUNK = 64
NORM_EPS = 1e-6
RATES = {"normal": (-2.5, 0.0), "lasting": (-4.0, -2.5), "forgetting": (0.0, 1.5)}
"""The range of log10 of a step's decay rate in each profile. Under `forgetting`, the decay of a
whole chunk underflows, and its reciprocal overflows."""


def _convolved(history: Any, weight: Any, bias: Any, silu: bool) -> Any:
    width = weight.shape[1]
    count = history.shape[2] - width + 1
    windows = history[:, :, np.arange(count)[:, None] + np.arange(width)]
    y = (windows * weight[:, None]).sum(-1) + bias[:, None]
    return steps.silu(y) if silu else y


def _causal_conv1d(x: Any, weight: Any, bias: Any, silu: bool) -> Any:
    return _convolved(np.pad(x, ((0, 0), (0, 0), (weight.shape[1] - 1, 0))), weight, bias, silu)


def _causal_conv1d_update(x: Any, state: Any, weight: Any, bias: Any, silu: bool) -> Any:
    history = np.concatenate([state, x], 2)
    return _convolved(history, weight, bias, silu), history[:, :, x.shape[2] :]


def _scan(a: Any, b: Any, times: Callable[[Any, Any], Any]) -> Any:
    """h[t] = times(a[t], h[t − 1]) + b[t] from h[0] = b[0]. It joins pairs, to take few steps."""
    if len(b) < 2:
        return b
    later, earlier = a[1::2], slice(0, len(b) - 1, 2)
    odd = _scan(times(later, a[earlier]), times(later, b[earlier]) + b[1::2], times)
    even = times(a[2::2], odd[: (len(b) - 1) // 2]) + b[2::2]
    places = np.concatenate([[0], np.arange(2, len(b), 2), np.arange(1, len(b), 2)])
    return np.concatenate([b[:1], even, odd])[np.argsort(places)]


def _scan_from(state: Any, a: Any, b: Any, times: Callable[[Any, Any], Any]) -> Any:
    """The states before each step, and after the last."""
    unused = np.zeros_like(a, shape=(1, *a.shape[1:]))
    return _scan(np.concatenate([unused, a]), np.concatenate([state[None], b]), times)


def _selective_scan_update(
    u: Any,
    delta: Any,
    a: Any,
    b: Any,
    c: Any,
    skip: Any,
    z: Any,
    delta_bias: Any,
    state: Any,
    softplus: bool,
    gate: bool,
) -> tuple[Any, Any]:
    u, delta, b, c = (np.moveaxis(x, 2, 0) for x in (u, delta, b, c))
    delta = delta + delta_bias
    delta = steps.softplus(delta) if softplus else delta
    logs = log_decay(delta[..., None] * a)
    added = undecayed(stored(delta * u)[..., None] * b[:, :, None], logs)
    states = _scan_from(state, np.exp(logs), added, np.multiply)
    y = (states[1:] @ c[..., None])[..., 0] + skip * u
    y = np.moveaxis(y, 0, 2)
    return stored(y) * steps.silu(z) if gate else y, states[-1]


def _selective_scan(u: Any, delta: Any, a: Any, *others: Any, **attrs: Any) -> Any:
    inputs: Any = u, delta, a, *others, np.zeros_like(u, shape=(len(u), *a.shape))
    return _selective_scan_update(*inputs, **attrs)[0]


def _in_chunks(x: Any) -> Any:
    """From [b,t,h,width] to [chunk,b,h,step,width]. Steps of zeros change no state."""
    b, t, h, width = x.shape
    size = min(max(t, 1), CHUNK)
    x = np.pad(x, ((0, 0), (0, -t % size), (0, 0), (0, 0))) if t % size else x
    return x.reshape(b, -(-t // size), size, h, width).transpose(1, 0, 3, 2, 4)


def _gated_delta_rule(
    q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, normalize: bool
) -> tuple[Any, Any]:
    """In the chunked form, which has the errors of the kernels that train with it."""
    (b, t, h, e), d = v.shape, k.shape[3]
    if normalize:
        q, k = (stored(x * steps.rsqrt((x * x).sum(-1, keepdims=True) + NORM_EPS)) for x in (q, k))
    g = log_decay(g.swapaxes(0, 1)).swapaxes(0, 1)
    q, k, v, g, beta = map(_in_chunks, (q * d**-0.5, k, v, g[..., None], beta[..., None]))
    totals, seen = np.cumsum(g, 3), np.tri(g.shape[3], dtype=bool)
    decays = np.exp(np.where(seen, totals - totals.mT, -np.inf))
    from_start, to_end = np.exp(totals), decays[..., -1:, :].mT
    overlaps = np.where(np.tril(seen, -1), (beta * k) @ k.mT * decays, 0)
    solved = solve_unit_lower(overlaps, beta * np.concatenate([v, k * from_start], -1))
    written, read, keys = solved[..., :e], solved[..., e:], (k * to_end).mT
    transitions = from_start[..., -1:, :] * np.eye(d) - keys @ read
    states = _scan_from(state, transitions, keys @ written, np.matmul)
    y = (q * from_start) @ states[:-1] + (q @ k.mT * decays) @ (written - read @ states[:-1])
    y = y.transpose(1, 0, 3, 2, 4).reshape(b, len(g) * g.shape[3], h, e)
    return y[:, :t], states[-1]


def _rates(draw: Draw, shape: tuple[int, ...]) -> Array:
    return np.asarray(10 ** draw.rng.uniform(*RATES.get(draw.profile, RATES["normal"]), shape))


def _state_space(draw: Draw) -> Mapping[str, Array]:
    """Under `forgetting`, some time steps pass 88, where a plain softplus overflows."""
    rng, (_, d, _) = draw.rng, draw.shapes["u"]
    sizes = _rates(draw, (d, 1)) * rng.lognormal(0, 0.5, draw.shapes["delta"])
    if draw.profile == "forgetting":
        sizes = np.where(rng.random(sizes.shape) < 0.03, rng.uniform(15, 120, sizes.shape), sizes)
    total = sizes + np.log(-np.expm1(-sizes)) if draw.attrs["softplus"] else sizes
    # Half of a channel's least total, so that rounding leaves every time step positive.
    bias = total.min((0, 2), initial=1) / 2
    a = -rng.uniform(0.3, 3, draw.shapes["A"])
    return {"delta": total - bias[:, None], "delta_bias": bias, "A": a}


def _delta_net(draw: Draw) -> Mapping[str, Array]:
    """Under `repeated`, keys come back, so that a step overwrites what an earlier one stored."""
    rng, (_, _, h, _) = draw.rng, draw.shapes["k"]
    q, k = rng.standard_normal((2, *draw.shapes["k"]))
    if draw.profile == "repeated" and k.size:
        k = k[:, rng.integers(min(k.shape[1], 3), size=k.shape[1])] + 0.1 * k
    if draw.attrs["normalize"]:
        k *= rng.choice([0, 1e-3, 1, 1, 1, 1, 1, 30], (*k.shape[:3], 1))
    else:
        k /= np.linalg.norm(k, axis=-1, keepdims=True)
    g = -_rates(draw, (h,)) * rng.lognormal(0, 0.5, draw.shapes["g"])
    return {"q": q, "k": k, "g": g, "beta": rng.uniform(-0.1, 1.1, g.shape).clip(0, 1)}


def _long(*shapes: tuple[int, ...]) -> ExtraCases:
    """Cases whose state must last from one chunk into the next."""
    return [(Shape(sizes), "lasting") for sizes in shapes]


_convolution = partial(
    derived,
    attrs={"silu": Attr(True, others=(False,))},
    where=("width > 0",),
    dims=("b", "d", "l", "width"),
    profiles=("normal", "special", "large", "whole"),
    shapes=[Shape((2, 5, 21, 4))],
    extra_cases=[
        *varied((2, 3, 5, 4), (0, 1, 2, 3, 8, 33, 129, 1_031), positions=(2,)),
        *varied((2, 3, 5, 4), (0, 1, 65), positions=(0, 1)),
        *varied((2, 3, 9, 4), (1, 2, 3, 5), positions=(3,)),
        *varied((1, 1, 1, 2), (66_001,), positions=(2,)),
    ],
    longest={"width": 33},
    timed_sizes=(2, 512, 512, 4),
    flops="2 * b * d * l * width",
)
_SCAN_INPUTS = (
    "u[b,d,l], delta[b,d,l], A[d,n]:float32, B[b,n,l], C[b,n,l], D[d]:float32, z[b,d,l], "
    "delta_bias[d]:float32"
)
_selective = partial(
    derived,
    attrs={"softplus": Attr(True, others=(False,)), "gate": Attr(True, others=(False,))},
    domains={"A": Domain(high=0, nan=False)},
    rounds_steps=False,
    profiles=tuple(RATES),
    own_profiles=dict.fromkeys(RATES, _state_space),
    ordinary_profiles=tuple(RATES),
    shapes=[Shape((2, 3, 21, 4))],
    extra_cases=[
        *varied((1, 2, 3, 2), (0, 1, 2, 16), positions=(2,)),
        *varied((1, 2, 3, 2), (0, 33), positions=(0, 1)),
        *varied((1, 2, 3, 2), (1, 16, 65), positions=(3,)),
        *varied((1, 2, 3, 2), (131,), ("forgetting",), positions=(2,)),
        *_long((1, 2, 65, 2), (1, 2, 256, 2), (1, 1, 2_051, 2)),
    ],
    longest={"n": 256},
    timed_sizes=(1, 256, 512, 16),
    flops="8 * b * d * l * n",
)

OPS = [
    _convolution(
        name="causal_conv1d",
        signature="x[b,d,l], weight[d,width], bias[d] -> y[b,d,l]",
        summary="bias + Σⱼ weight[j]·x[t − width + 1 + j] in each channel, with zeros before x; "
        "then silu, if set",
        reference=_causal_conv1d,
        differentiable=("x", "weight", "bias"),
    ),
    _convolution(
        name="causal_conv1d_update",
        signature="x[b,d,l], state[b,d,width-1], weight[d,width], bias[d] -> "
        "y[b,d,l], new_state[b,d,width-1]",
        summary="causal_conv1d with state before x; new_state holds the last steps of both",
        reference=_causal_conv1d_update,
    ),
    _selective(
        name="selective_scan",
        signature=f"{_SCAN_INPUTS} -> y[b,d,l]",
        summary="h = exp(Δ·A)·h + Δ·B·u from h = 0, and y = Σ C·h + D·u; Δ is delta + delta_bias, "
        "or its softplus; with gate, y is times silu(z)",
        reference=_selective_scan,
        differentiable=("u", "delta", "A", "B", "C", "D", "z", "delta_bias"),
    ),
    _selective(
        name="selective_scan_update",
        signature=f"{_SCAN_INPUTS}, state[b,d,n]:float32 -> y[b,d,l], new_state[b,d,n]:float32",
        summary="selective_scan from h = state; new_state is the last h",
        reference=_selective_scan_update,
    ),
    derived(
        name="gated_delta_rule",
        signature="q[b,t,h,d], k[b,t,h,d], v[b,t,h,e], g[b,t,h]:float32, beta[b,t,h], "
        "state[b,h,d,e]:float32 -> y[b,t,h,e], new_state[b,h,d,e]:float32",
        summary="S = exp(g)·S, then S += beta·k ⊗ (v − kᵀS), and y = qᵀS / √d, from S = state; "
        "keys have length 1, or with normalize q and k are divided by √(Σx² + 10⁻⁶)",
        attrs={"normalize": Attr(False, others=(True,))},
        where=("d > 0",),
        domains={"g": Domain(high=0, nan=False), "beta": Domain(0, 1, nan=False)},
        reference=_gated_delta_rule,
        rounds_steps=False,
        differentiable=("q", "k", "v", "g", "beta", "state"),
        profiles=(*RATES, "repeated"),
        own_profiles=dict.fromkeys((*RATES, "repeated"), _delta_net),
        ordinary_profiles=(*RATES, "repeated"),
        shapes=[Shape((2, 19, 2, 8, 5))],
        extra_cases=[
            *varied((1, 3, 2, 4, 3), (0, 1, 64), positions=(1,)),
            *varied((1, 3, 2, 4, 3), (0, 17), positions=(0, 2)),
            *varied((1, 3, 1, 4, 3), (1, 65), positions=(3, 4)),
            *varied((1, 3, 1, 16, 4), (70,), ("forgetting", "repeated"), positions=(1,)),
            *_long((1, 65, 1, 32, 32), (1, 261, 1, 16, 3)),
        ],
        longest={"t": 4_099, "d": 129, "e": 256},  # The reference has t × 64 and d × d matrices.
        timed_sizes=(1, 512, 4, 64, 64),
        flops=f"2 * b * t * h * (3 * d * e + min(t, {CHUNK}) * (d + e))",
    ),
]
