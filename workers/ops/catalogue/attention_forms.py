"""Attention with windows, caps, biases and sinks, on dense, packed or ragged tensors.

Queries are the last positions of their sequence, so a causal mask ends at the bottom right.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops.attending import (
    BASE2,
    CAUSAL,
    HEAD_SIZES,
    SCALE,
    SOFTCAP,
    WINDOW,
    alibi,
    attend,
    attention_op,
    draw_slopes,
    sees,
)
from workers.ops.derived import derived, logsumexp, softmax, unrounded
from workers.ops.inputs import ExtraCases, varied
from workers.ops.op import Domain, Draw, Op
from workers.ops.segments import cuts, made_together, segment_of_row

GROUPS = ("g > 0", "h % g == 0")

LONGEST_SQUARE = 2_051
"""The most queries, where there are at least as many keys and all scores are in memory."""


def _dense(
    q: Any, k: Any, v: Any, causal: bool, window: int = 0, slopes: Any = None, **more: Any
) -> tuple[Any, Any]:
    keys = np.arange(k.shape[2])
    positions = keys[None, len(keys) - q.shape[2] :]
    bias = None if slopes is None else alibi(slopes, positions, keys)
    return attend(q, k, v, sees(positions, keys, causal, window), bias=bias, **more)


def _dense_op(name: str, summary: str, tensors: str, cases: ExtraCases, **more: Any) -> Op:
    """`tensors` is the signature after q, k and v."""
    small = (1, 2, 1, 3, 5, 4)
    return attention_op(
        name=name,
        summary=summary,
        signature=f"q[b,h,s,d], k[b,g,t,d], v[b,g,t,d]{tensors}",
        dims=("b", "h", "g", "s", "t", "d"),
        where=(*GROUPS, "t > 0", "s <= t"),
        shapes=[Shape((2, 6, 2, 5, 9, 7))],
        extra_cases=[
            *varied(small, (0, 1), positions=(0, 3)),
            *varied(small, (1, *HEAD_SIZES), positions=(5,)),
            *varied(small, (33, 64, 257, 4_099), positions=(4,)),
            *[(Shape((1, h, g, 2, 3, 4)), "normal") for h, g in ((3, 3), (12, 1), (32, 8))],
            *[(Shape((1, 1, 1, s, t, 8)), "normal") for s, t in ((1, 1), (64, 64), (67, 130))],
            *cases,
        ],
        longest={"s": LONGEST_SQUARE},
        timed_sizes=(2, 4, 2, 128, 128, 64),
        flops="4 * b * h * s * t * d",
        **{"differentiable": ("q", "k", "v"), **more},
    )


def _windows(sizes: tuple[int, ...], *windows: int) -> ExtraCases:
    return [(Shape(sizes, attrs={"window": window}), "normal") for window in windows]


def _large_sinks(draw: Draw) -> Mapping[str, Array]:
    """Sinks that overflow exp unless the maximum takes them in, and ones that must vanish."""
    return {"sinks": np.resize([1.0, 120.0, -120.0, 4.0], draw.shapes["sinks"])}


def _packed(qkv: Any) -> Any:
    keys = np.arange(qkv.shape[1])
    q, k, v = np.transpose(qkv, (2, 0, 3, 1, 4))
    y, _ = attend(q, k, v, sees(keys[None], keys, True, 0))
    return np.swapaxes(y, 1, 2)


def _packed_opposed(draw: Draw) -> Mapping[str, Array]:
    """Scores that are all below a finite stand-in for minus infinity, or in 16 bits below 0."""
    qkv = draw.rng.standard_normal(draw.shapes["qkv"])
    root = 128 if draw.dtypes["qkv"].size > 2 else 3
    qkv[:, :, 0, :, 0], qkv[:, :, 1, :, 0] = root, -root * draw.dims["d"] ** 0.5
    return {"qkv": qkv}


def _packed_peaked(draw: Draw) -> Mapping[str, Array]:
    qkv = draw.rng.standard_normal(draw.shapes["qkv"])
    qkv[:, :, 0] *= 60 if draw.dtypes["qkv"].size > 2 else 6
    return {"qkv": qkv}


def _ragged(
    q: Any,
    k: Any,
    v: Any,
    q_offsets: Array,
    k_offsets: Array,
    causal: bool,
    window: int,
    **more: Any,
) -> tuple[Any, Any]:
    sequence = segment_of_row(q_offsets)
    positions = np.arange(len(q)) + (k_offsets - q_offsets)[sequence + 1]
    visible = sees(positions, np.arange(len(k)), causal, window)
    visible &= sequence[:, None] == segment_of_row(k_offsets)
    q, k, v = (np.swapaxes(x, 0, 1)[None] for x in (q, k, v))
    y, lse = attend(q, k, v, visible[None], **more)
    return np.swapaxes(y[0], 0, 1), lse[0].T


def _ragged_offsets(draw: Draw) -> Mapping[str, Array]:
    """A sequence has at least as many keys as queries, unless m > n or under `keyless`."""
    rng, m, n, b = draw.rng, draw.dims["m"], draw.dims["n"], draw.dims["b"]
    queries = cuts(rng, m, b)
    if m > n or draw.profile == "keyless":
        return {"q_offsets": queries, "k_offsets": cuts(rng, n, b)}
    return {"q_offsets": queries, "k_offsets": queries + cuts(rng, n - m, b)}


def _merged(parts: Any, lses: Any, base2: bool) -> tuple[Any, Any]:
    """Merges parts[m,n,h,d] along n."""
    unit = np.log(lses.dtype.type(2))
    with unrounded(lses):
        is_empty = np.isneginf(lses).all(1, keepdims=True)
        lses = np.where(is_empty, 0, lses * unit if base2 else lses)
        weights, lse = softmax(lses, 1), logsumexp(lses, 1)
        lse = np.where(is_empty, -np.inf, lse / unit if base2 else lse)
    return (np.where(is_empty, 0, weights)[..., None] * parts).sum(1), lse[:, 0]


def _merged_pair(a: Any, a_lse: Any, b: Any, b_lse: Any, base2: bool) -> tuple[Any, Any]:
    return _merged(np.stack([a, b], 1), np.stack([a_lse, b_lse], 1), base2)


def _merge_op(states: Mapping[str, str], **fields: Any) -> Op:
    """`states` has the name of each output to merge, with that of its log-sum-exp."""

    def distant(draw: Draw) -> Mapping[str, Array]:
        return {lse: draw.rng.standard_normal(draw.shapes[lse]) * 100 for lse in states.values()}

    def keyless(draw: Draw) -> Mapping[str, Array]:
        made = {}
        for part, lse in states.items():
            is_empty = draw.rng.random(draw.shapes[lse]) < 0.6
            made[lse] = np.where(is_empty, -np.inf, draw.rng.standard_normal(is_empty.shape))
            made[part] = draw.rng.standard_normal(draw.shapes[part]) * ~is_empty[..., None]
        return made

    return derived(
        attrs=BASE2,
        statistics=("lse",),
        own_profiles={"distant": distant, "keyless": keyless},
        profiles=("normal", "ties", "shifted", "small", "distant", "keyless"),
        **fields,
    )


OPS = [
    _dense_op(
        "windowed_attention",
        "grouped-query attention with a sliding window, a soft cap and a log-sum-exp",
        " -> y[b,h,s,d], lse[b,h,s]:float32",
        [
            *_windows((1, 1, 1, 70, 133, 8), 1, 16, 33, 128),
            (Shape((1, 2, 1, 9, 40, 16), attrs={"window": 17, "causal": False}), "normal"),
            (Shape((1, 2, 1, 9, 40, 16), attrs={"window": 17, "softcap": 50.0}), "peaked"),
        ],
        attrs=SCALE | CAUSAL | WINDOW | SOFTCAP | BASE2,
        reference=_dense,
    ),
    _dense_op(
        "alibi_attention",
        "grouped-query attention with slopes[head]·distance taken from each score",
        ", slopes[h]:float32 -> y[b,h,s,d]",
        [],
        attrs=SCALE | CAUSAL,
        domains={"slopes": Domain(low=0, nan=False, make=draw_slopes)},
        reference=lambda q, k, v, slopes, **attrs: _dense(q, k, v, slopes=slopes, **attrs)[0],
    ),
    _dense_op(
        "sink_attention",
        "grouped-query attention whose softmax has one more score, sinks[head], with no value",
        ", sinks[h]:float32 -> y[b,h,s,d]",
        _windows((1, 1, 1, 70, 133, 8), 128),
        attrs=SCALE | CAUSAL | WINDOW,
        reference=lambda q, k, v, sinks, **attrs: _dense(q, k, v, sinks=sinks, **attrs)[0],
        differentiable=("q", "k", "v", "sinks"),
        own_profiles={"large_sinks": _large_sinks},
    ),
    derived(
        name="packed_attention",
        signature="qkv[b,s,3,h,d] -> y[b,s,h,d]",
        summary="causal attention on each token's queries, keys and values, side by side",
        where=("s > 0", "h > 0", "d > 0"),
        reference=_packed,
        differentiable=("qkv",),
        own_profiles={"peaked": _packed_peaked, "opposed": _packed_opposed},
        profiles=("normal", "ones", "positive", "small", "peaked", "opposed"),
        shapes=[Shape((2, 9, 3, 7))],
        extra_cases=[
            *varied((2, 3, 2, 4), (0, 1, 12), positions=(0, 2)),
            *varied((1, 3, 1, 8), (1, 2, 32, 33, 64, 130), positions=(1,)),
            *varied((1, 5, 2, 4), (1, *HEAD_SIZES), positions=(3,)),
        ],
        longest={"s": LONGEST_SQUARE},
        timed_sizes=(2, 128, 4, 64),
        flops="4 * b * h * s * s * d",
    ),
    attention_op(
        name="varlen_attention",
        signature="q[m,h,d], k[n,g,d], v[n,g,d], q_offsets[b+1]:int32, k_offsets[b+1]:int32 "
        "-> y[m,h,d], lse[m,h]:float32",
        dims=("b", "m", "n", "h", "g", "d"),
        summary="windowed_attention on b sequences of any lengths, laid end to end",
        attrs=SCALE | CAUSAL | WINDOW | SOFTCAP | BASE2,
        where=(*GROUPS, "b > 0", "n > 0"),
        domains=made_together(_ragged_offsets, "q_offsets", "k_offsets"),
        reference=_ragged,
        differentiable=("q", "k", "v"),
        own_profiles={"keyless": lambda draw: {}},
        shapes=[Shape((5, 13, 21, 4, 2, 7))],
        extra_cases=[
            *varied((2, 5, 9, 2, 1, 4), (1, 33, 257), positions=(0,)),
            *varied((2, 5, 9, 2, 1, 4), (0, 1, 9), positions=(1,)),
            *varied((2, 5, 9, 2, 1, 4), (1, *HEAD_SIZES), positions=(5,)),
            *[(Shape((2, 3, 4, h, g, 4)), "normal") for h, g in ((3, 3), (32, 8))],
            *[(Shape((b, m, n, 1, 1, 8)), "normal") for b, m, n in ((1, 64, 64), (3, 150, 150))],
            *_windows((2, 40, 300, 1, 1, 8), 0, 33),
            (Shape((2, 3, 4_099, 1, 1, 4)), "normal"),
            (Shape((3, 19, 7, 2, 1, 4), attrs={"causal": False}), "keyless"),
        ],
        timed_sizes=(4, 256, 256, 4, 2, 64),
        flops="4 * m * n * h * d",
    ),
    _merge_op(
        {"a": "a_lse", "b": "b_lse"},
        name="merge_attention",
        signature="a[m,h,d], a_lse[m,h]:float32, b[m,h,d], b_lse[m,h]:float32 "
        "-> y[m,h,d], lse[m,h]:float32",
        summary="attention over two sets of keys, from its output and log-sum-exp over each",
        reference=_merged_pair,
        shapes=[Shape((7, 3, 19)), Shape((4, 2, 64))],
        extra_cases=[
            *varied((3, 2, 8), (0, 1, 33, 1_025)),
            *varied((3, 2, 8), (128, 256, 512), positions=(2,)),
        ],
        timed_sizes=(256, 32, 128),
    ),
    _merge_op(
        {"parts": "lses"},
        name="merge_attention_splits",
        signature="parts[m,n,h,d], lses[m,n,h]:float32 -> y[m,h,d], lse[m,h]:float32",
        summary="merge_attention over n sets of keys",
        where=("n > 0",),
        reference=_merged,
        shapes=[Shape((7, 3, 2, 19)), Shape((4, 8, 2, 64))],
        extra_cases=[
            *varied((3, 2, 2, 8), (0, 1, 33, 129)),
            *varied((3, 2, 2, 8), (128, 512), positions=(3,)),
        ],
        timed_sizes=(64, 8, 32, 128),
    ),
]
